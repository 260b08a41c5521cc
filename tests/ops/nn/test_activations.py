import math

import numpy as np
import pytest
import torch

import onnx2torch_bridge as bridge
from onnx2torch_bridge.ops.nn.activations import LogSoftmax
from tests.helpers import (
    assert_matches_onnxruntime,
    assert_same,
    floats,
    node_model,
    run_onnxruntime,
)
from tests.ops.math_support import HALVES, check, element_types, run, values

MICROSOFT = "com.microsoft"


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        *[(name, {}) for name in ("HardSwish", "Mish", "Relu", "Sigmoid", "Softplus", "Softsign")],
        *[(name, {}) for name in ("Tanh", "Gelu", "Selu", "HardSigmoid", "Shrink")],
        ("Gelu", {"approximate": "tanh"}),
        ("Elu", {"alpha": -0.5}),
        ("Selu", {"alpha": 2.0, "gamma": -3.0}),
        ("LeakyRelu", {"alpha": 1.5}),
        ("ThresholdedRelu", {"alpha": -1.0}),
        ("HardSigmoid", {"alpha": 1 / 6}),
        ("HardSigmoid", {"alpha": -0.5, "beta": 0.25}),
        ("Shrink", {"bias": 1.5, "lambd": 2.5}),
    ],
)
def test_activation(op_type, attributes):
    for dtype in element_types(op_type):
        check(op_type, values((2, 9), dtype), **attributes)
    for x in (floats(), floats(0, 2), np.float32([-100, -30, 0, 30, 100])):
        check(op_type, x, **attributes)


@pytest.mark.parametrize("alpha", [1.0, 0.5, -2.0])
def test_celu_and_swish(alpha):
    x = floats(9)
    check("Celu", x, alpha=alpha)
    swish = x / (1 + np.exp(-alpha * x))
    assert_same(run("Swish", x, alpha=alpha), swish)
    assert_same(run("SwiGLU", x, x[::-1], alpha=alpha), swish * x[::-1])


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_geglu(approximate):
    gate, value = np.float16([-4, -3, -1, 2]), np.float16([900, 50, 3, -0.1])
    model = node_model("Gelu", [gate.astype(np.float32)], {"approximate": approximate})
    expected = (run_onnxruntime(*model)[0] * value).astype(np.float16)
    actual = run("GeGLU", gate, value, approximate=approximate)
    assert_same(actual, expected, HALVES[gate.dtype])


def test_geglu_is_precise_for_negative_gates():
    gate = np.linspace(-8, -3, 40, dtype=np.float32)
    expected = [x * math.erfc(-x / 2**0.5) / 2 for x in gate.tolist()]
    np.testing.assert_allclose(run("GeGLU", gate, np.ones_like(gate)), expected, rtol=1e-4)


def test_softplus_is_exact_in_float64():
    x = np.float64([21, 30, 50, 1000])
    np.testing.assert_allclose(run("Softplus", x), np.logaddexp(x, 0), rtol=1e-15)


def test_selu_1_had_other_defaults():
    np.testing.assert_allclose(run("Selu", np.float64([1]), opset=1), 1.0507, rtol=1e-7)


@pytest.mark.parametrize(
    ("shape", "slope"),
    [
        *[((3, 3, 3), slope) for slope in [(), (1,), (3,), (3, 1), (1, 3, 1), (3, 1, 1), (3, 3)]],
        *[((3, 3, 3, 3), slope) for slope in [(3,), (3, 1), (3, 1, 1), (1, 1, 1, 1)]],
        *[((3, 3), (3,)), ((3, 3), (3, 1)), ((3,), (3,)), ((3,), (1,)), ((), ()), ((0, 3), (3,))],
    ],
)
def test_prelu_broadcasts_from_the_last_axis(shape, slope):
    check("PRelu", floats(*shape), floats(*slope, seed=1), constant=[1])


def test_prelu_types():
    for dtype in element_types("PRelu"):
        check("PRelu", values((2, 3, 2), dtype), values((3, 1), dtype, 1))


@pytest.mark.parametrize("constant", [(), (1,)])
@pytest.mark.parametrize("slope_shape", [(3,), (3, 1, 1)])
def test_prelu_6_lay_along_the_channels(constant, slope_shape):
    x, slope = floats(3, 3, 3, 3), floats(*slope_shape, seed=1)
    expected = np.where(x < 0, x * slope.reshape(3, 1, 1), x)
    assert_same(run("PRelu", x, slope, opset=6, constant=constant), expected)


def test_microsoft_gelus():
    x, bias = floats(2, 3, 8), floats(8, seed=1)
    check("Gelu", x, domain=MICROSOFT)
    check("BiasGelu", x, bias, domain=MICROSOFT, constant=[1])
    check("FastGelu", x, domain=MICROSOFT)
    check("FastGelu", x, bias, domain=MICROSOFT)
    check("QuickGelu", x, domain=MICROSOFT)
    check("QuickGelu", x, domain=MICROSOFT, alpha=1.0)
    value, gate = np.split(x + bias, 2, -1)
    expected = value * run_onnxruntime(*node_model("Gelu", [gate]))[0]
    assert_same(run("BiasSplitGelu", x, bias, domain=MICROSOFT), expected)


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
def test_softmax_family_at_random_ranks_and_axes(op_type):
    rng = np.random.default_rng(0)
    for seed in range(40):
        shape = rng.choice([0, 1, 2, 3], rng.integers(1, 5), p=[0.05, 0.15, 0.4, 0.4])
        opset = int(rng.choice([7, 11, 13]))
        attributes = {"axis": int(rng.integers(-len(shape), len(shape)))}
        if len(shape) > 1 and seed % 4 == 0:
            attributes = {}
        x = floats(*shape, seed=seed).round()  # For ties.
        options = {"opset": opset, "dynamic": seed % 2}
        assert_matches_onnxruntime(*node_model(op_type, [x], attributes, **options))
    for dtype in element_types(op_type):
        check(op_type, values((2, 3), dtype), axis=0)


def test_log_softmax_keeps_probabilities_near_one():
    np.testing.assert_allclose(run("LogSoftmax", np.float32([0, -30])), [-np.exp(-30), -30], 1e-6)
    tied = torch.tensor([2.0, 2.0, -1.0], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(LogSoftmax(), tied)


def test_old_softmax_over_the_last_axis_is_one_node():
    model = bridge.convert(node_model("Softmax", [floats(2, 3)], opset=11)[0])
    assert [type(child).__name__ for child in model.children()] == ["Softmax"]
    torch.testing.assert_close(model(torch.ones(2, 3)), torch.full((2, 3), 1 / 3))


@pytest.mark.parametrize(
    ("op_type", "attributes"), [("Gelu", {"approximate": "fast"}), ("Celu", {"alpha": 0.0})]
)
def test_refusals(op_type, attributes):
    with pytest.raises(bridge.BridgeError, match=next(iter(attributes))):
        run(op_type, floats(2), **attributes)
