from itertools import product

import numpy as np
import onnxruntime
import pytest
import torch

import onnx2torch_bridge as bridge
from onnx2torch_bridge.compare import compare
from onnx2torch_bridge.ops.vision.resize import Resize
from tests.helpers import (
    TIGHT,
    assert_matches_onnxruntime,
    assert_same,
    floats,
    ints,
    node_model,
    run_bridge,
    run_onnxruntime,
    run_reference,
)

TRANSFORM = "coordinate_transformation_mode"
TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"]
TRANSFORMS += ["asymmetric", "tf_crop_and_resize"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def scales(*values):
    return np.array(values, np.float32)


def draw_resize(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    rank, dims = pick(
        *[(4, [2, 3])] * 4, (4, [1, 2]), (3, [2]), (5, [2, 3, 4]), (2, [0, 1]), (1, [0])
    )
    shape = [int(rng.integers(1, 9 if d in dims else 3)) for d in range(rank)]
    attributes = {"mode": pick("nearest", "linear", "cubic"), TRANSFORM: pick(*TRANSFORMS)}
    if attributes["mode"] == "nearest":
        attributes["nearest_mode"] = pick(*ROUNDINGS)
    else:
        attributes["antialias"] = pick(0, 0, 1)
        attributes["cubic_coeff_a"] = pick(-0.75, -0.5)
        if attributes["antialias"] or attributes["mode"] == "cubic":
            attributes["exclude_outside"] = pick(0, 1)
    listed = list(range(rank))
    if pick(True, False):
        listed = [int(d) for d in rng.permutation(dims)]
        attributes["axes"] = [d - pick(0, rank) for d in listed]
    roi = factors = sizes = None
    if attributes[TRANSFORM] == "tf_crop_and_resize":
        starts = [rng.uniform(-0.2, 0.5) if d in dims else 0 for d in listed]
        roi = scales(*starts, *(rng.uniform(0.5, 1.2) if d in dims else 1 for d in listed))
        attributes["extrapolation_value"] = 7.0
    if pick(True, False):
        choices = (0.5, 0.7, 1, 1.5, 2, 2, 3, rng.uniform(0.3, 2.5))
        factors = scales(*(max(pick(*choices), 1.1 / shape[d]) if d in dims else 1 for d in listed))
    else:
        sizes = ints(*(rng.integers(1, 13) if d in dims else shape[d] for d in listed))
        if "axes" in attributes:
            attributes["keep_aspect_ratio_policy"] = pick("stretch", "not_larger", "not_smaller")
    inputs = [floats(*shape, seed=seed), roi, factors, sizes]
    return node_model("Resize", inputs, attributes, constant=pick((), (1, 2, 3)), opset=19)


def oracle_answers(model, feeds):
    """Each oracle refuses some nodes and gets others wrong, so a match with either counts."""
    # onnxruntime misreads negative axes when it keeps the aspect ratio.
    for attribute in model.graph.node[0].attribute:
        if attribute.name == "axes":
            attribute.ints[:] = [axis % feeds["in0"].ndim for axis in attribute.ints]
    for oracle in (run_onnxruntime, run_reference):
        try:
            yield oracle(model, feeds)
        except Exception:
            continue


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", range(150))
def test_random_attributes(seed):
    model, feeds = draw_resize(seed)
    actual = run_bridge(model, feeds)
    assert any(compare(actual, each, TIGHT).matches for each in oracle_answers(model, feeds))


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("factors", [(1, 1, 2, 3), (1, 1, 0.6, 1.7), (1, 1, 1, 2)])
def test_tf_half_pixel_for_nn(rounding, factors):
    inputs = [floats(2, 2, 5, 6), scales(), scales(*factors)]
    attributes = {TRANSFORM: "tf_half_pixel_for_nn", "nearest_mode": rounding}
    assert_matches_onnxruntime(*node_model("Resize", inputs, attributes, opset=11))


@pytest.mark.parametrize("constant", [(), (1,)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("factors", [(2, 2), (1.3, 2.5), (0.6, 0.7), (0.6, 1.7)])
def test_resize_at_opset_10(factors, mode, constant):
    inputs = [floats(1, 2, 10, 10), scales(1, 1, *factors)]
    model, feeds = node_model("Resize", inputs, {"mode": mode}, opset=10, constant=constant)
    assert_matches_onnxruntime(model, feeds)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_upsample_means_the_same_at_every_opset(mode):
    x, factors = floats(1, 2, 3, 4), scales(1, 1, 2, 1.5)
    expected = run_onnxruntime(*node_model("Upsample", [x, factors], {"mode": mode}, opset=9))
    first = {"mode": mode.replace("linear", "bilinear"), "height_scale": 2.0, "width_scale": 1.5}
    for opset, inputs, attributes in [
        (1, [x], first),
        (7, [x], {"mode": mode, "scales": factors.tolist()}),
        (9, [x, factors], {"mode": mode}),
        (13, [x, factors], {"mode": mode}),
    ]:
        model, feeds = node_model("Upsample", inputs, attributes, opset=opset)
        assert_same(run_bridge(model, feeds), expected)


def test_output_size_is_a_float32_product():
    model, feeds = node_model("Resize", [floats(10), None, scales(0.7)])
    assert run_bridge(model, feeds)[0].shape == (7,)
    for factor in np.arange(1, 60, dtype=np.float32) / np.float32(30):
        for size in (*range(10, 400, 10), 3000, 90000):
            resized = Resize()(torch.empty(0, size), None, (1.0, float(factor)))
            assert resized.shape[1] == int(np.float32(size) * factor)


@pytest.mark.parametrize("factor", [2, 41, 47])
def test_whole_scales_repeat_elements(factor):
    x = torch.arange(7.0).view(1, 1, 7)
    resize = Resize(coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    assert torch.equal(resize(x, None, (1.0, 1.0, float(factor))), x.repeat_interleave(factor, 2))


@pytest.mark.parametrize(
    "dtype", ["u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f8", "?", "c8", "c16", "O"]
)
def test_nearest_moves_every_type(dtype):
    x = np.array([["a", "b"]], object) if dtype == "O" else np.array([[-1, 0]]).astype(dtype)
    model, feeds = node_model("Resize", [x, None, scales(2, 3)])
    assert_same(run_bridge(model, feeds), [x.repeat(2, 0).repeat(3, 1)])


@pytest.mark.parametrize("dtype", ["u1", "i1", "i4"])
def test_linear_integers_are_truncated(dtype):
    x = (floats(1, 2, 4, 5) * 40).astype(np.int32).astype(dtype)
    inputs = [x, None, scales(1, 1, 2, 4)]
    assert_matches_onnxruntime(*node_model("Resize", inputs, {"mode": "linear"}))


@pytest.mark.parametrize("dtype", ["u2", "u4", "u8", "i2", "i8", "f2", "f8", "c8"])
def test_linear_keeps_a_flat_image_flat(dtype):
    inputs = [np.full((3, 7), 200, dtype), None, None, ints(7, 11)]
    model, feeds = node_model("Resize", inputs, {"mode": "linear"})
    assert_same(run_bridge(model, feeds), [np.full((7, 11), 200, dtype)])


def test_cubic_integers_saturate():
    inputs = [np.array([0, 0, 255, 255, 3], np.uint8), None, scales(4)]
    model, feeds = node_model("Resize", inputs, {"mode": "cubic"})
    assert_same(run_bridge(model, feeds), run_reference(model, feeds))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_empty_batch(mode):
    inputs = [floats(0, 2, 3, 3), None, scales(1, 1, 2, 2)]
    assert run_bridge(*node_model("Resize", inputs, {"mode": mode}))[0].shape == (0, 2, 6, 6)


@pytest.mark.parametrize(
    "inputs", [[None, scales(2)], [None, scales(1, 2), ints(2, 2)], [None, scales(1, -2)], []]
)
def test_malformed_targets_are_refused(inputs):
    with pytest.raises(bridge.BridgeError, match="scales"):
        run_bridge(*node_model("Resize", [floats(2, 2), *inputs]))


@pytest.mark.parametrize(
    ("attributes", "arguments"),
    [
        ({}, ((1.0, 1.0, 2.0, 2.0),)),
        ({"mode": "linear"}, ((1.0, 1.0, 2.0, 2.0),)),
        ({"mode": "linear", TRANSFORM: "asymmetric"}, ((1.0, 1.0, 1.5, 2.0),)),
        ({}, (None, (1, 2, 12, 12))),
    ],
)
def test_sizes_stay_symbolic(attributes, arguments):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.resize = Resize(**attributes)

        def forward(self, x):
            return self.resize(x, None, *arguments)

    free = dict.fromkeys((2, 3), torch.export.Dim.DYNAMIC)
    program = torch.export.export(Model(), (torch.zeros(1, 2, 4, 6),), dynamic_shapes=(free,))
    x = torch.from_numpy(floats(1, 2, 7, 9))
    torch.testing.assert_close(program.module()(x), Model()(x))


@pytest.mark.parametrize("arguments", [((1.0, 1.0, 0.7, 1.3),), (None, (4, 4, 9, 9))])
def test_float32_sizes_compile_whole(arguments):
    resize = Resize(mode="cubic", keep_aspect_ratio_policy="not_larger")
    compiled = torch.compile(
        lambda x: resize(x, None, *arguments), fullgraph=True, dynamic=True, backend="eager"
    )
    x = torch.from_numpy(floats(2, 3, 10, 7))
    torch.testing.assert_close(compiled(x), resize(x, None, *arguments))


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("transform", ["half_pixel", "asymmetric", "align_corners"])
def test_ties_break_as_in_onnxruntime(transform, rounding):
    attributes = {TRANSFORM: transform, "nearest_mode": rounding}
    model, _ = node_model("Resize", [floats(1), None, None, ints(1)], attributes)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "old"
    session, resize = onnxruntime.InferenceSession(model.SerializeToString()), Resize(**attributes)
    for old, new in product(range(2, 31, 2), range(1, 31)):
        x = torch.arange(float(old))
        (expected,) = session.run(None, {"in0": x.numpy(), "in3": ints(new)})
        assert resize(x, None, None, (new,)).tolist() == expected.tolist()
