import numpy as np
import pytest

import onnx2torch_bridge as bridge
from onnx2torch_bridge.compare import Tolerance
from onnx2torch_bridge.ops import dtypes
from tests.helpers import (
    assert_matches_onnxruntime,
    assert_same,
    floats,
    node_model,
    run_bridge,
    run_reference,
)


def parts(numbers):
    return np.stack([numbers.real, numbers.imag], -1)


@pytest.mark.parametrize("length", [None, 4, 9])
@pytest.mark.parametrize("axis", [None, 0, 1, -2, -3])
@pytest.mark.parametrize(
    ("width", "inverse", "onesided"),
    [(1, 0, 0), (2, 0, 0), (1, 1, 0), (2, 1, 0), (1, 0, 1), (2, 1, 1)],
)
def test_dft(width, inverse, onesided, axis, length):
    inputs = [floats(3, 6, 5, width), *(n if n is None else np.int64(n) for n in (length, axis))]
    attributes = {"inverse": inverse, "onesided": onesided}
    actual = run_bridge(*node_model("DFT", inputs, attributes))
    inputs[2] = np.int64(-2 if axis is None else axis)  # The reference has no default.
    assert_same(actual, run_reference(*node_model("DFT", inputs, attributes)))


@pytest.mark.parametrize("attributes", [{}, {"axis": 2}, {"axis": -2, "onesided": 1}])
def test_dft_at_opset_17(attributes):
    assert_matches_onnxruntime(*node_model("DFT", [floats(2, 4, 6, 1)], attributes, opset=17))


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_dft_element_types(dtype):
    x = floats(2, 6, 1, dtype=dtype)
    expected = parts(np.fft.fft(x[..., 0].astype(np.float64))).astype(dtype)
    tolerance = Tolerance(rtol=0, atol=4 * np.finfo(dtype).eps)
    assert_same(run_bridge(*node_model("DFT", [x])), [expected], tolerance)


def test_dft_of_an_empty_batch():
    (y,) = run_bridge(*node_model("DFT", [floats(0, 6, 1)], {"onesided": 1}))
    assert y.shape == (0, 4, 2)


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"),
    [
        ([floats(2, 4, 3)], {}, "last axis"),
        ([floats(2, 4, 1), None, np.int64(-1)], {}, "signal axis"),
        ([floats(2, 4, 2)], {"onesided": 1}, "real signal"),
    ],
)
def test_malformed_dft_is_refused(inputs, attributes, message):
    with pytest.raises(bridge.BridgeError, match=message):
        run_bridge(*node_model("DFT", inputs, attributes))


@pytest.mark.parametrize("onesided", [0, 1])
@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize(
    ("window", "length"), [(None, None), (None, 7), (floats(8), None), (floats(8), 8)]
)
def test_stft(window, length, width, onesided):
    x = floats(2, 20, width, seed=1)
    inputs = [x, np.int64(3), window, length and np.int64(length)]
    size = length or (20 if window is None else 8)
    numbers = x @ np.array([1, 1j])[:width]
    frames = np.stack([numbers[:, i : i + size] for i in range(0, 21 - size, 3)], 1)
    spectra = np.fft.fft(frames if window is None else frames * window)
    expected = parts(spectra[..., : size // 2 + 1] if onesided else spectra).astype(np.float32)
    assert_same(run_bridge(*node_model("STFT", inputs, {"onesided": onesided})), [expected])


def test_stft_of_a_signal_without_its_last_axis():
    inputs = [floats(2, 20), np.int64(3), floats(8)]
    assert_matches_onnxruntime(*node_model("STFT", inputs, constant=(1, 2)))


@pytest.mark.parametrize("name", ["HannWindow", "HammingWindow", "BlackmanWindow"])
@pytest.mark.parametrize("periodic", [0, 1])
@pytest.mark.parametrize("kind", [dtypes.FLOAT, dtypes.DOUBLE, dtypes.INT32, dtypes.UINT16])
def test_windows(name, periodic, kind):
    attributes = {"periodic": periodic, "output_datatype": kind}
    assert_matches_onnxruntime(*node_model(name, [np.int32(9 - periodic)], attributes))


def draw_mel(seed):
    rng = np.random.default_rng(seed)
    rate, length = rng.choice([8000, 16000, 22050]), rng.choice([16, 50, 400, 512])
    edges = np.array([rng.choice([0, 20, 125.5]), rate / rng.choice([2, 2.5])], np.float32)
    inputs = [rng.integers(1, 81), length, rate, *edges]
    return node_model("MelWeightMatrix", inputs, constant=range(5) if seed % 2 else ())


@pytest.mark.parametrize("seed", range(20))
def test_mel_weight_matrix(seed):
    assert_matches_onnxruntime(*draw_mel(seed))


def test_stft_keeps_the_faint_bins_of_a_steady_signal():
    window = np.hanning(21)[:20].astype(np.float32)
    inputs = [np.full((1, 20, 1), 0.0123, np.float32), np.int64(5), window]
    (spectra,) = run_bridge(*node_model("STFT", inputs))
    expected = np.abs(np.fft.rfft(inputs[0].ravel() * window.astype(np.float64)))
    np.testing.assert_allclose(np.linalg.norm(spectra[0, 0], axis=1), expected, rtol=1e-4)
