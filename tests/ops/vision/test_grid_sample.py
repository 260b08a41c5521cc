from io import BytesIO

import numpy as np
import pytest
import torch
from PIL import Image

from onnx2torch_bridge.ops.vision.grid_sample import GridSample
from tests.helpers import (
    assert_matches_onnxruntime,
    assert_same,
    floats,
    ints,
    node_model,
    run_bridge,
    run_reference,
)

PADDINGS = ["zeros", "border", "reflection"]


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
class TestGridSample:
    @pytest.mark.parametrize("sizes", [(5,), (4, 5), (3, 2, 4)])
    def test_ranks(self, mode, padding, corners, sizes):
        rank = len(sizes)
        inputs = [floats(2, 2, *sizes), floats(2, *[1] * (rank - 1), 5, rank, seed=1)]
        if (mode, padding) == ("cubic", "border"):
            # Outside, the reference clamps the point; onnxruntime and torch clamp each tap.
            inputs[1] = np.tanh(inputs[1])
        attributes = {"mode": mode, "padding_mode": padding, "align_corners": corners}
        model, feeds = node_model("GridSample", inputs, attributes)
        assert_same(run_bridge(model, feeds), run_reference(model, feeds))

    def test_opset_16(self, mode, padding, corners):
        mode = mode if mode == "nearest" else f"bi{mode}"
        attributes = {"mode": mode, "padding_mode": padding, "align_corners": corners}
        inputs = [floats(2, 2, 4, 5), floats(2, 6, 7, 2, seed=1)]
        assert_matches_onnxruntime(*node_model("GridSample", inputs, attributes, opset=16))

    @pytest.mark.parametrize("height", [1, 4])
    def test_general_path_equals_the_kernel(self, mode, padding, corners, height):
        sample = GridSample(mode=mode, padding_mode=padding, align_corners=corners)
        x, grid = torch.tensor(floats(2, 2, height, 5)), torch.tensor(floats(2, 6, 7, 2)) * 2
        torch.testing.assert_close(sample(x * 1j, grid).imag, sample(x, grid))


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8", "i1", "i8", "f2", "f8", "?", "O"])
def test_nearest_samples_every_type(dtype):
    x = np.array([[["a", "b"]]], object) if dtype == "O" else np.array([[[-1, 3]]]).astype(dtype)
    grid = np.array([[[0.6], [-0.6], [5]]], np.float32)
    expected = np.array([[[x[0, 0, 1], x[0, 0, 0], "" if dtype == "O" else 0]]], dtype)
    assert_same(run_bridge(*node_model("GridSample", [x, grid], {"mode": "nearest"})), [expected])


def test_linear_integers_are_truncated():
    inputs = [np.array([[[0, -7]]], np.int32), np.array([[[0], [0.25]]], np.float32)]
    assert_same(run_bridge(*node_model("GridSample", inputs)), [np.array([[[-3, -5]]], np.int32)])


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("sizes", [(3, 4), (1, 4), (2, 3, 4), (2, 3, 1)])
def test_affine_grid(sizes, corners):
    inputs = [floats(2, len(sizes), len(sizes) + 1), ints(2, 3, *sizes)]
    model, feeds = node_model("AffineGrid", inputs, {"align_corners": corners})
    # A lone aligned point is at -1 in the standard's function body, but at 1 in onnxruntime.
    with np.errstate(divide="ignore"):
        assert_same(run_bridge(model, feeds), run_reference(model, feeds))


def decode(stream, pixel_format="RGB"):
    inputs = [np.frombuffer(stream, np.uint8)]
    return run_bridge(*node_model("ImageDecoder", inputs, {"pixel_format": pixel_format}))[0]


def encode(pixels, kind="PNG"):
    Image.fromarray(pixels).save(stream := BytesIO(), kind)
    return stream.getvalue()


def test_decoded_channels_follow_the_pixel_format():
    rgba = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    assert_same(decode(encode(rgba)), rgba[..., :3])
    assert_same(decode(encode(rgba), "BGR"), rgba[..., 2::-1])
    assert_same(decode(encode(rgba[..., 0])), rgba[..., [0, 0, 0]])
    assert_same(decode(encode(rgba[..., 0]), "Grayscale"), rgba[..., :1])


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_16_bit_greys_are_scaled(kind):
    stream = encode(np.array([[0, 0x8080, 0xFFFF]], np.uint16), kind)
    assert decode(stream, "Grayscale").ravel().tolist() == [0, 128, 255]


def test_bad_streams_decode_to_an_empty_image():
    whole = encode(np.arange(250, dtype=np.uint8).reshape(10, 25))
    assert {decode(stream).shape for stream in (b"", b"text", whole[:45])} == {(0, 0, 3)}
