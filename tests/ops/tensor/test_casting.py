import itertools

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest
import torch
from onnx import TensorProto as T
from onnx import helper

import onnx2torch_bridge as bridge
from onnx2torch_bridge.compare import Tolerance
from onnx2torch_bridge.ops.tensor.casting import Cast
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
FLOAT8 = [T.FLOAT8E4M3FN, T.FLOAT8E4M3FNUZ, T.FLOAT8E5M2, T.FLOAT8E5M2FNUZ]
SMALL_FLOATS = [*FLOAT8, T.FLOAT6E2M3, T.FLOAT6E3M2, T.FLOAT4E2M1]
NUMBERS = [t for t in range(1, 29) if t not in (T.STRING, T.COMPLEX64, T.COMPLEX128)]
EVERY_HALF = np.arange(2**16, dtype=np.uint16).view(np.float16)


def numpy_type(element_type):
    return ir.DataType(element_type).numpy()


def cast(x, to, **attributes):
    return run_bridge(*node_model("Cast", [x], {"to": to, **attributes}, opset=28))[0]


def test_every_pair_of_types_keeps_a_value_that_both_hold():
    one = torch.ones(2)
    casts = [Cast(to_=kind) for kind in NUMBERS]
    for source, target in itertools.product(casts, casts):
        assert target(source(one)).double().tolist() == [1, 1], (source, target)
        assert target(source(one[0])).shape == ()
        assert target(source(one[:0])).shape == (0,)


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("to", SMALL_FLOATS)
def test_every_half_rounds_as_the_reference_does(to, saturate):
    attributes = {"to": to, "saturate": saturate}
    model, feeds = node_model("Cast", [EVERY_HALF[~np.isnan(EVERY_HALF)]], attributes, opset=28)
    [actual], [expected] = run_bridge(model, feeds), run_reference(model, feeds)
    assert_same(actual, expected, EXACT)
    is_zero = expected.astype(np.float32) == 0
    assert np.array_equal(actual.view(np.uint8)[is_zero], expected.view(np.uint8)[is_zero])


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("round_mode", ["up", "down", "nearest"])
def test_powers_of_two(round_mode, saturate):
    x = np.array([0, 1e-45, 1.3 * 2.0**-127, 0.7, 1, 1.49, 1.5, 3e38, np.inf, np.nan], np.float32)
    nodes = [
        helper.make_node(
            "Cast", ["x"], ["p"], to=T.FLOAT8E8M0, round_mode=round_mode, saturate=saturate
        ),
        helper.make_node("Cast", ["p"], ["y"], to=T.FLOAT),
    ]
    assert_matches_onnxruntime(make_model(nodes, {"x": x}, ["y"], opset=24), {"x": x}, EXACT)


@pytest.mark.parametrize("to", [T.FLOAT16, T.BFLOAT16, *SMALL_FLOATS])
def test_a_double_just_past_a_tie_rounds_once(to):
    step = float(ml_dtypes.finfo(numpy_type(to)).eps)
    tie = 1 + step / 2
    y = cast(np.array([tie + 2.0**-40, tie, -tie - 2.0**-40]), to)
    assert y.astype(float).tolist() == [1 + step, 1, -1 - step]


@pytest.mark.parametrize(("dtype", "bits"), [("i4", 30), ("u4", 31), ("i8", 62), ("u8", 63)])
def test_a_wide_integer_just_past_a_tie_rounds_once(dtype, bits):
    tie = 2**bits + 2 ** (bits - 8)
    y = cast(np.array([tie + 1, tie], dtype), T.BFLOAT16)
    assert y.astype(float).tolist() == [2**bits + 2 ** (bits - 7), 2**bits]


def test_doubles_keep_their_special_values_and_gradient():
    x = torch.tensor([-0.0, np.inf, np.nan, 1e300, 0.1], dtype=torch.float64, requires_grad=True)
    y = Cast(to_=T.FLOAT16)(x)
    assert str(y.tolist()) == str([-0.0, np.inf, np.nan, np.inf, float(np.float16(0.1))])
    y.sum().backward()
    assert x.grad.tolist() == [1] * 5


@pytest.mark.parametrize("to", [T.INT2, T.UINT2, T.INT4, T.UINT4, T.INT8, T.UINT16, T.UINT64])
def test_integers_lose_their_high_bits(to):
    model, feeds = node_model("Cast", [np.arange(-300, 300)], {"to": to}, opset=25)
    assert_same(run_bridge(model, feeds), run_reference(model, feeds))


@pytest.mark.parametrize(
    "x",
    [
        np.array([[314.15926, 1, -0.0], [np.nan, np.inf, -np.inf], [1e-7, 1e20, 0.1]], np.float32),
        np.array([0.1, 1 / 3]),
        np.array(0.1, np.float16),
        np.array([2**64 - 1], np.uint64),
        np.array([-128], np.int8),
        np.array([True, False]),
        np.zeros((0, 2), np.float32),
    ],
)
def test_numbers_to_strings(x):
    assert_matches_onnxruntime(*node_model("Cast", [x], {"to": T.STRING}))


@pytest.mark.parametrize(
    ("texts", "to"),
    [
        (["3.14", "1E8", "+INF", "-inf", "NaN"], T.FLOAT),
        (["0.1", "1e-5"], T.FLOAT16),
        (["-9007199254740993", "100.5"], T.INT64),
        (["18446744073709551615"], T.UINT64),
        (["0", "2"], T.BOOL),
    ],
)
def test_strings_to_numbers(texts, to):
    assert_matches_onnxruntime(*node_model("Cast", [np.array(texts, object)], {"to": to}), EXACT)


def test_opset_1_names_the_type():
    [y] = run_bridge(*node_model("Cast", [np.float32([2.5, -1.5])], {"to": "INT32"}, opset=1))
    assert_same(y, np.int32([2, -1]))


def test_a_cast_to_float_follows_the_module():
    module = bridge.convert(node_model("Cast", [np.arange(3)], {"to": T.FLOAT})[0])
    assert module.double()(torch.arange(3)).dtype == torch.float64


def test_cast_like_tells_a_narrow_type_from_its_carrier():
    like = np.zeros(1, ml_dtypes.float4_e2m1fn)
    [y] = run_bridge(*node_model("CastLike", [np.float32([1.2, 100]), like], opset=25))
    assert y.astype(float).tolist() == [1, 6]


@pytest.mark.parametrize(
    ("source", "to"),
    [
        *itertools.permutations([T.INT4, T.UINT4, T.FLOAT4E2M1], 2),
        (T.INT2, T.UINT2),
        (T.UINT8, T.FLOAT8E8M0),
        (T.FLOAT8E5M2, T.INT8),
    ],
)
def test_bit_cast_keeps_every_pattern(source, to):
    bits = np.arange(2 ** ir.DataType(source).bitwidth, dtype=np.uint8)
    [y] = run_bridge(*node_model("BitCast", [bits.view(numpy_type(source))], {"to": to}, opset=26))
    assert_same(y, bits.view(numpy_type(to)), EXACT)


@pytest.mark.parametrize(
    ("op_type", "attributes", "message"),
    [
        ("BitCast", {"to": T.INT8}, "32 bits"),
        ("Cast", {"to": T.FLOAT8E8M0, "round_mode": "sideways"}, "round_mode"),
        ("Cast", {"to": 99}, "99"),
    ],
)
def test_refusals(op_type, attributes, message):
    with pytest.raises(bridge.BridgeError, match=message):
        bridge.convert(node_model(op_type, [floats(2)], attributes, opset=26)[0])
