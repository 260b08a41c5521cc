"""On a device without float64, operators give the very same results as on the CPU."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from onnx import TensorProto

import onnx2torch_bridge as bridge
from model_zoo.fake_gpu import CUDA, fake_cuda
from model_zoo.gpu import FAKE, FAKE_WITHOUT_FLOAT64, run_on_gpu
from onnx2torch_bridge.ops import precision
from onnx2torch_bridge.ops.quantized.qlinear import _multiply_add
from onnx2torch_bridge.ops.tensor.number_formats import to_dtype
from tests.helpers import floats, ints, node_model

MICROSOFT = {"domain": "com.microsoft"}
HALF, STEP = np.float32(0.5), np.float32(0.0137)


def whole(*shape, dtype=np.uint8, low=None, high=None):
    limits = np.iinfo(dtype)
    low, high = limits.min if low is None else low, limits.max if high is None else high
    return np.random.default_rng(len(shape)).integers(low, high, shape, dtype, endpoint=True)


SMALL = whole(1, 2, 4, 4, dtype=np.int32, low=1, high=9)
EVERY_BYTE = np.arange(256, dtype=np.uint8)
BIG = whole(2, 3000, low=250), whole(3000, 3, low=250)
STAYING = {
    "cast to float16": ("Cast", [ints(2049, -2051, 65519, 2**40)], {"to": TensorProto.FLOAT16}),
    "long product": ("MatMulInteger", [*BIG, np.uint8(1), whole(3, high=5)]),
    "batched product": ("MatMulInteger", [whole(2, 1, 3, 300), whole(4, 300, 2, dtype=np.int8)]),
    "vector product": ("MatMulInteger", [whole(600), whole(600)]),
    "empty product": ("MatMulInteger", [whole(2, 0), whole(0, 3)]),
    "convolution": (
        "ConvInteger",
        [whole(2, 80, 5, 5, low=250), whole(3, 80, 3, 3, low=250), np.uint8(3)],
        {"pads": [1, 0, 2, 1], "strides": [2, 1]},
    ),
    "grouped convolution": (
        "ConvInteger",
        [whole(2, 6, 9), whole(9, 2, 3, dtype=np.int8), np.uint8(7), whole(9, dtype=np.int8)],
        {"group": 3, "pads": [1, 1], "dilations": [2]},
    ),
    "sum": (
        "QLinearAdd",
        [EVERY_BYTE[:, None], STEP, np.uint8(9), EVERY_BYTE, STEP * 3, np.uint8(77), STEP * 6],
        {},
        MICROSOFT,
    ),
    "nearest resize": ("Resize", [SMALL, None, None, ints(1, 2, 5, 7)], {}, {"constant": [3]}),
}
BY_WAY_OF_THE_CPU = {
    "int64 product": ("MatMul", [whole(2, 3, dtype=np.int64), whole(3, 2, dtype=np.int64)]),
    "gemm": ("Gemm", [SMALL[0, 0], SMALL[0, 1], SMALL[0, 0]], {"alpha": 0.5}),
    "einsum": ("Einsum", [SMALL[0], SMALL[0]], {"equation": "bij,bjk->ik"}),
    "power": ("Pow", [floats(5), ints(3)]),
    "root": ("Pow", [SMALL, HALF]),
    "shrink": ("Shrink", [SMALL], {"bias": 1.5, "lambd": 2.5}),
    "erf": ("Erf", [SMALL], {}, {"opset": 9}),
    **{name: (name, [SMALL]) for name in ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp")},
    "resize": ("Resize", [SMALL, None, None, ints(1, 2, 5, 7)], {"mode": "linear"}),
    "grid": ("GridSample", [SMALL, floats(1, 3, 3, 2)]),
    "stft": ("STFT", [floats(1, 40, 1), np.int64(4), floats(8)]),
    "int32 scale": ("QuantizeLinear", [SMALL, np.int32(2)], {}, {"opset": 23}),
    "text": ("Cast", [np.array(["0.1", "-INF"], object)], {"to": TensorProto.FLOAT16}),
}


def converted(op_type, inputs, attributes=None, options=None):
    model, feeds = node_model(op_type, inputs, attributes, **options or {})
    given = [x if x.dtype == object else torch.from_numpy(x) for x in feeds.values()]
    return bridge.convert(model), given


@pytest.mark.parametrize("name", [*STAYING, *BY_WAY_OF_THE_CPU])
def test_result_is_the_same_on_gpu(name, gpu):
    module, inputs = converted(*(STAYING | BY_WAY_OF_THE_CPU)[name])
    run = run_on_gpu(module, inputs, FAKE_WITHOUT_FLOAT64 if gpu == FAKE else gpu)
    exact = {"rtol": 0, "atol": 0} if gpu == FAKE or name in STAYING else {}
    torch.testing.assert_close(run.outputs, module(*inputs), **exact)


@pytest.mark.parametrize("name", STAYING)
def test_the_work_stays_on_the_device(name, fake_gpu):
    module, inputs = converted(*STAYING[name])
    with fake_cuda(has_float64=False) as device:
        module, inputs = module.to(CUDA), [each.to(CUDA) for each in inputs]
        with device.reporting(lambda: pytest.fail("it waited")):
            assert module(*inputs).is_cuda


def test_the_fake_device_refuses_float64(fake_gpu):
    with fake_cuda(has_float64=False), pytest.raises(TypeError, match="has no torch"):
        torch.ones(1).to(CUDA).double()


def test_autocast_leaves_a_product_exact(monkeypatch):
    module, inputs = converted("MatMulInteger", [BIG[0], BIG[1][None]])
    monkeypatch.setattr(precision, "WITHOUT_FLOAT64", ("cpu",))
    with torch.autocast("cpu"):
        assert module(*inputs)[0].tolist() == (BIG[0].astype(int) @ BIG[1]).tolist()


def rounded(number, bits):
    """To a mantissa of this many bits, ties to even."""
    exponent = abs(number.numerator).bit_length() - number.denominator.bit_length() + 1
    unit = Fraction(2) ** (exponent - bits)
    return float(round(number / unit) * unit)


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint32, torch.int64, torch.uint64], ids=str)
def test_an_integer_is_rounded_once_to_bfloat16(dtype):
    ties = [tie << shift for tie in (257, 259, 511) for shift in range(56)]
    numbers = [sign * (tie + off) for tie in ties for off in (-1, 0, 1) for sign in (1, -1)]
    limits = torch.iinfo(dtype)
    numbers = [limits.min, limits.max, *(n for n in numbers if limits.min <= n <= limits.max)]
    actual = to_dtype(torch.tensor(numbers, dtype=dtype), torch.bfloat16)
    assert actual.tolist() == [rounded(Fraction(number), 8) for number in numbers]


def test_a_multiply_add_rounds_once(monkeypatch):
    monkeypatch.setattr(precision, "WITHOUT_FLOAT64", ("cpu",))
    a = torch.randint(-128, 256, (4000,)).float()
    b = torch.randn(4000) * 2.0 ** torch.randint(-12, 6, (4000,))
    # The smallest of these only break ties.
    c = torch.randn(4000) * 2.0 ** torch.randint(-70, 12, (4000,))
    triples = zip(*(map(Fraction, each.tolist()) for each in (a, b, c)), strict=True)
    assert _multiply_add(a, b, c).tolist() == [rounded(x * y + z, 24) for x, y, z in triples]
