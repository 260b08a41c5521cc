import numpy as np
import pytest
import torch

import onnx2torch_bridge as bridge
from onnx2torch_bridge.compare import Tolerance
from onnx2torch_bridge.ops.vision import non_max_suppression as suppression
from onnx2torch_bridge.ops.vision import roi_pooling as regions
from tests.helpers import (
    assert_matches_onnxruntime,
    assert_same,
    floats,
    ints,
    node_model,
    run_bridge,
    run_onnxruntime,
)


def draw_suppression(seed):
    rng = np.random.default_rng(seed)
    batches, classes = rng.integers(1, 4, 2)
    count, centred = rng.choice([1, 5, 40, 300, 700]), int(rng.integers(2))
    # Whole numbers make ties in score and overlap, and boxes with no area.
    origins = rng.integers(0, 30, (batches, count, 2))
    origins += 50 * rng.integers(0, rng.choice([1, 4, 200]), (batches, count, 1))
    extents = rng.integers(0 if centred else -3, 14, (batches, count, 2))
    boxes = np.concatenate([origins, extents if centred else origins + extents], 2)
    scores = rng.integers(-10, 40, (batches, classes, count)) / 40
    inputs = [boxes.astype("f"), scores.astype("f"), ints(rng.choice([1, 7, 150, 2**63 - 1]))]
    inputs += [np.array([rng.choice([0, 0.25, 0.5, 0.7, 1])], "f"), np.array([0.25], "f")]
    return node_model(
        "NonMaxSuppression",
        inputs[: rng.choice([3, 4, 5, 5])],
        {"center_point_box": centred},
        constant=(2, 3, 4) if seed % 2 else (),
        opset=10 + seed % 3,
    )


@pytest.mark.parametrize("seed", range(40))
def test_random_suppression(seed, monkeypatch):
    if seed % 4 == 0:
        monkeypatch.setattr(suppression, "_BLOCK", 16)
        monkeypatch.setattr(suppression, "_PAIRS", 1024)
    assert_matches_onnxruntime(*draw_suppression(seed))


def test_a_suppressed_box_suppresses_nothing():
    starts = np.arange(300, dtype="f")
    boxes = np.stack([starts, 0 * starts, starts + 2, 0 * starts + 1], 1)[None]
    inputs = [boxes, -starts[None, None], ints(300), np.float32(0.3)]
    (selected,) = run_bridge(*node_model("NonMaxSuppression", inputs))
    assert selected[:, 2].tolist() == list(range(0, 300, 2))


@pytest.mark.parametrize(
    ("count", "rest"), [(0, [ints(5)]), (3, []), (3, [ints(5), None, np.float32(99)])]
)
def test_nothing_selected(count, rest):
    inputs = [floats(1, count, 4), floats(1, 2, count), *rest]
    assert_same(run_bridge(*node_model("NonMaxSuppression", inputs)), [np.zeros((0, 3), np.int64)])


def test_overlap_out_of_range_is_refused():
    inputs = [floats(1, 2, 4), floats(1, 1, 2), ints(1), np.float32(-1)]
    with pytest.raises(bridge.BridgeError, match="iou_threshold"):
        run_bridge(*node_model("NonMaxSuppression", inputs))


def region_model(name, count=9, seed=0, dtype=np.float32, opset=16, **attributes):
    rng = np.random.default_rng(seed)
    x, starts = floats(2, 3, 9, 12, seed=seed), rng.uniform(-4, 12, (count, 2))
    boxes = np.hstack([starts, starts + rng.uniform(0, 14, (count, 2))])
    boxes, images = (boxes * 8).round() / 8, rng.integers(0, 2, count)
    if name == "RoiAlign":
        inputs = [x.astype(dtype), boxes.astype(dtype), images]
        attributes |= {"output_height": 2, "output_width": 3}
    else:
        inputs = [x.astype(dtype), np.column_stack([images, boxes]).astype(dtype)]
        attributes |= {"pooled_shape": [2 + seed % 6, 3]}
    return node_model(name, inputs, attributes, opset=opset)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("ratio", [0, 1, 2])
@pytest.mark.parametrize("transform", ["half_pixel", "output_half_pixel"])
@pytest.mark.parametrize("scale", [1.0, 0.3])
def test_roi_align(mode, ratio, transform, scale):
    attributes = {"mode": mode, "sampling_ratio": ratio, "spatial_scale": scale}
    attributes["coordinate_transformation_mode"] = transform
    assert_matches_onnxruntime(*region_model("RoiAlign", 30, ratio, **attributes))


def test_roi_align_did_not_shift_pixels_at_opset_10():
    assert_matches_onnxruntime(*region_model("RoiAlign", opset=10))


@pytest.mark.parametrize("seed", range(12))
def test_max_roi_pool(seed):
    scale = (1.0, 0.5, 0.3, 2.0)[seed % 4]
    assert_matches_onnxruntime(*region_model("MaxRoiPool", 30, seed, spatial_scale=scale))


@pytest.mark.parametrize("name", ["RoiAlign", "MaxRoiPool"])
class TestRegions:
    def test_small_batches(self, name, monkeypatch):
        monkeypatch.setattr(regions, "_ELEMENTS", 100)
        assert_matches_onnxruntime(*region_model(name, 30))

    def test_no_regions(self, name):
        assert run_bridge(*region_model(name, 0))[0].shape == (0, 3, 2, 3)

    @pytest.mark.parametrize("dtype", [np.float16, np.float64])
    def test_element_types(self, name, dtype):
        expected = run_onnxruntime(*region_model(name))[0].astype(dtype)
        tolerance = Tolerance(rtol=0, atol=max(1e-5, np.finfo(dtype).eps))
        assert_same(run_bridge(*region_model(name, dtype=dtype)), [expected], tolerance)

    def test_gradients(self, name):
        model, feeds = region_model(name, dtype=np.float64)
        module, (x, *rest) = bridge.convert(model), map(torch.tensor, feeds.values())
        x.requires_grad_()
        assert torch.autograd.gradcheck(lambda x: module(x, *rest), x, fast_mode=True)
