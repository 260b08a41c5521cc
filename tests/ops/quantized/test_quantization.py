import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest
import torch
from onnx import TensorProto as T
from onnx import helper

import onnx2torch_bridge as bridge
from onnx2torch_bridge.compare import Tolerance
from onnx2torch_bridge.ops import dtypes
from onnx2torch_bridge.ops.quantized.quantization import FakeQuantize, to_quantized
from onnx2torch_bridge.ops.tensor.number_formats import INTEGER_RANGES, SMALL_FLOATS
from tests.helpers import (
    assert_matches_onnxruntime,
    assert_same,
    floats,
    make_model,
    node_model,
    run_bridge,
    run_reference,
)

EXACT = Tolerance(0, 0)
INTEGERS = [kind for kind in INTEGER_RANGES if kind != T.INT32]
GRANULARITIES = [
    ((), {}),
    ((1,), {}),
    ((10,), {}),
    ((3,), {"axis": -1}),
    ((4, 3, 3), {"block_size": 4}),
    ((2, 10, 3), {"block_size": 2, "axis": 0}),
]


def pair(x, scale, zero, attributes=None, second=None, *, outputs=("y",), domain="", opset=25):
    """QuantizeLinear, then DequantizeLinear with copies of its constants."""
    given = {"s": scale} if zero is None else {"s": scale, "z": zero}
    copies = {name + "2": value for name, value in given.items()}
    attributes = attributes or {}
    second = {k: v for k, v in attributes.items() if k in ("axis", "block_size")} | (second or {})
    if "s2" in second:
        copies["s2"] = second.pop("s2")
    nodes = [
        helper.make_node("QuantizeLinear", ["x", *given], ["q"], domain=domain, **attributes),
        helper.make_node("DequantizeLinear", ["q", *copies], ["y"], domain=domain, **second),
    ]
    return make_model(nodes, {"x": x}, outputs, given | copies, opset=opset), {"x": x}


def scales(shape, dtype=np.float32):
    return np.asarray(np.abs(floats(*shape, seed=1)) / 8 + 0.01, dtype)


@pytest.mark.parametrize(("shape", "attributes"), GRANULARITIES)
@pytest.mark.parametrize("kind", INTEGERS)
def test_integers_match_onnxruntime(kind, shape, attributes):
    low, high = INTEGER_RANGES[kind]
    zero = np.random.default_rng(0).integers(low, high + 1, shape).astype(ir.DataType(kind).numpy())
    x = floats(4, 10, 3) * (high - low) / 16
    if kind in (T.INT2, T.UINT2) and "block_size" in attributes:  # onnxruntime has no kernel.
        model, feeds = pair(x, scales(shape), zero, attributes)
        assert_same(run_bridge(model, feeds), run_reference(model, feeds), EXACT)
    else:
        assert_matches_onnxruntime(*pair(x, scales(shape), zero, attributes), EXACT)


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("kind", SMALL_FLOATS)
def test_small_floats_match_the_reference(kind, saturate):
    x = floats(4, 10, 3) * SMALL_FLOATS[kind].largest / 8
    attributes = {"output_dtype": kind, "saturate": saturate}
    model, feeds = pair(x, scales((10,)), None, attributes, outputs=["q", "y"], opset=28)
    assert_same(run_bridge(model, feeds), run_reference(model, feeds), EXACT)


@pytest.mark.parametrize("opset", [10, 13, 19, 21])
@pytest.mark.parametrize("x", [np.arange(-9, 600, dtype="f") / 4, floats(), floats(0, 2)])
def test_ties_scalars_and_empties_at_each_opset(x, opset):
    model, feeds = pair(x, np.float32(0.5), np.uint8(3), outputs=["q", "y"], opset=opset)
    assert_matches_onnxruntime(model, feeds, EXACT)


@pytest.mark.parametrize("zero", [None, np.int16([3, -4, 500])])
def test_the_microsoft_pair(zero):
    model, feeds = pair(floats(2, 3), scales((3,)), zero, {"axis": 1}, domain="com.microsoft")
    assert_matches_onnxruntime(model, feeds, EXACT)


@pytest.mark.parametrize(("precision", "expected"), [(0, 21840), (T.FLOAT, 21835)])
def test_the_scale_sets_the_precision_of_the_division(precision, expected):
    inputs = [np.float16([65504]), np.float16(3), np.uint16(0)]
    [y] = run_bridge(*node_model("QuantizeLinear", inputs, {"precision": precision}, opset=23))
    assert y.tolist() == [expected]


def test_scales_that_are_integers_or_powers_of_two():
    for scale in np.int32(4), np.array(4, ml_dtypes.float8_e8m0fnu):
        [y] = run_bridge(*node_model("QuantizeLinear", [np.int32([6, 10, 2000]), scale], opset=24))
        assert y.tolist() == [2, 2, 255]
    dequantize = node_model("DequantizeLinear", [y, scale], {"output_dtype": T.FLOAT16}, opset=24)
    assert_same(run_bridge(*dequantize), [np.float16([8, 8, 1020])], EXACT)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_bias_is_dequantized_from_int32(dtype):
    inputs = [np.int32([70001, -123457, 5]), scales((3,), dtype) / 8]
    assert_matches_onnxruntime(*node_model("DequantizeLinear", inputs, {"axis": 0}), EXACT)


@pytest.mark.parametrize(("shape", "attributes"), [((3,), {}), ((4, 5), {"block_size": 4})])
def test_a_scale_that_does_not_fit_is_an_error(shape, attributes):
    model, feeds = node_model("QuantizeLinear", [floats(4, 10), scales(shape)], attributes)
    with pytest.raises(Exception, match="does not fit"):
        run_bridge(model, feeds)


@pytest.mark.parametrize(
    "x", [floats(50, 40), floats(9) + 9, floats(9) - 9, floats(3) * 0, floats(), floats(0, 2)]
)
def test_dynamic_quantization(x):
    assert_matches_onnxruntime(*node_model("DynamicQuantizeLinear", [x], outputs=3), EXACT)


def joined(module):
    return [layer for layer in module.modules() if isinstance(layer, FakeQuantize)]


@pytest.mark.parametrize("domain", ["", "com.microsoft"])
def test_the_gradient_passes_straight_through_until_saturation(domain):
    x = np.float32([-np.inf, -70, -0.1, 0.3, 62.2, 62.3])
    model, _ = pair(x, np.float32(0.5), np.int8(3), outputs=["y", "q"], domain=domain)
    module, leaf = bridge.convert(model), torch.tensor(x, requires_grad=True)
    y, q = module(leaf)
    y.sum().backward()
    assert q.tolist() == [-128, -128, 3, 4, 127, 127]
    assert y.tolist() == [-65.5, -65.5, 0, 0.5, 62, 62]
    assert leaf.grad.tolist() == [0, 0, 1, 1, 1, 0]
    assert [layer.pair_domain for layer in joined(module)] == [domain]
    assert not list(module.parameters())


def test_a_float_weight_behind_a_pair_trains():
    nodes = [
        helper.make_node("QuantizeLinear", ["w", "s", "z"], ["q"]),
        helper.make_node("DequantizeLinear", ["q", "s", "z"], ["rounded"]),
        helper.make_node("MatMul", ["x", "rounded"], ["y"]),
    ]
    weights = {"w": floats(4, 3), "s": np.full(3, 0.05, np.float32), "z": np.zeros(3, np.int8)}
    module = bridge.convert(make_model(nodes, {"x": floats(16, 4)}, ["y"], weights))
    [weight] = module.parameters()
    x, optimizer = torch.tensor(floats(16, 4, seed=2)), torch.optim.SGD([weight], lr=0.5)
    for _ in range(60):
        optimizer.zero_grad()
        loss = (module(x) - x[:, :3]).square().mean()
        loss.backward()
        optimizer.step()
    assert loss < 0.01


@pytest.mark.parametrize("second", [{"axis": 0}, {"s2": np.float32([1, 2, 3])}])
def test_nodes_that_disagree_are_not_joined(second):
    model, feeds = pair(floats(3, 3), scales((3,)), np.int8([0, 1, 2]), second=second)
    assert not joined(bridge.convert(model))
    assert_matches_onnxruntime(model, feeds, EXACT)


def test_int32_levels_saturate():
    levels = to_quantized(torch.tensor([1e10, -1e10]), None, dtypes.INT32)
    assert levels.tolist() == [2**31 - 1, -(2**31)]
