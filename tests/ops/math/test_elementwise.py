import operator
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import onnx2torch_bridge as bridge
from onnx2torch_bridge.ops.math import comparisons, elementwise
from onnx2torch_bridge.ops.nn import activations
from tests.helpers import assert_same, floats, node_model
from tests.ops.math_support import (
    BROADCASTS,
    INTEGERS,
    check,
    element_types,
    full_range,
    run,
    values,
)

UNARY = (
    *("Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "BitwiseNot", "Ceil", "Cos"),
    *("Cosh", "Erf", "Exp", "Floor", "IsInf", "IsNaN", "Log", "Neg", "Not", "Reciprocal"),
    *("Round", "Sign", "Sin", "Sinh", "Sqrt", "Tan"),
)
BINARY = (
    *("Add", "Sub", "Mul", "Div", "And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min", "Sum", "Mean"),
)
SPECIAL = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 0.5, 1.5, 2.5, -2.5, 1], np.float32)


@pytest.mark.parametrize("op_type", UNARY)
def test_unary(op_type):
    for dtype in element_types(op_type):
        check(op_type, values((2, 5), dtype))
    for shape in [(), (0, 2)]:
        check(op_type, values(shape, dtype))
    if np.float32 in element_types(op_type):
        check(op_type, SPECIAL)


@pytest.mark.parametrize("op_type", ["Expm1", "Log1p"])
def test_precise_near_zero(op_type):
    x = np.array([1e-20, -1e-10, 3e-8], np.float32)
    np.testing.assert_allclose(run(op_type, x), x, rtol=1e-6)


def test_erf_took_integers():
    assert_same(run("Erf", np.int32([-9, 0, 1, 9]), opset=9), np.int32([-1, 0, 0, 1]))


@pytest.mark.parametrize("op_type", BINARY)
def test_binary(op_type):
    for index, dtype in enumerate(element_types(op_type)):
        check(op_type, values((2, 3), dtype), values((2, 3), dtype, 1), constant=[1][: index % 2])
    for left, right in BROADCASTS[op_type == "Mean" :]:
        check(op_type, values(left, dtype), values(right, dtype, 1))


@pytest.mark.parametrize("op_type", ["Max", "Min", "Sum", "Mean"])
def test_variadic(op_type):
    check(op_type, floats(3))
    check(op_type, floats(2, 3), floats(3, seed=1), floats(2, 1, seed=2), floats())
    check(op_type, SPECIAL, SPECIAL[::-1].copy())


def test_mean_of_halves_does_not_overflow():
    x = np.float16([60000])
    assert_same(run("Mean", x, x), x)


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def wrapped(numbers, dtype):
    return np.array(numbers % 2**64, np.uint64).astype(dtype)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_are_exact_over_their_whole_range(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    edges = [low, low + 1, high, high - 1, high // 2, high // 2 + 1, 0, 1, 2, 3, 7]
    drawn = full_range(24, dtype) >> np.arange(24, dtype=dtype) * 2 % dtype.type(8 * dtype.itemsize)
    a = np.concatenate([np.array(edges + [-1, -3] * (low < 0), dtype), drawn])[:, None]
    b = a[a != 0]
    for op_type, attributes, function in [
        ("Add", {}, operator.add),
        ("Sub", {}, operator.sub),
        ("Mul", {}, operator.mul),
        ("Div", {}, truncated),
        ("Mod", {}, operator.mod),
        ("Mod", {"fmod": 1}, lambda x, y: x - truncated(x, y) * y),
        ("Max", {}, max),
        ("Min", {}, min),
    ]:
        expected = np.frompyfunc(function, 2, 1)(a.astype(object), b.astype(object))
        assert_same(run(op_type, a, b, **attributes), wrapped(expected, dtype))
    assert_same(run("Less", a, b), a < b)
    assert_same(run("Abs", a), np.abs(a))
    assert_same(run("Sign", a), np.sign(a))
    assert_same(run("Where", a < b, a, b), np.minimum(a, b))
    for constant in [(), (1, 2)]:
        bounds = np.array(3, dtype), np.array(high - 1, dtype)
        assert_same(run("Clip", a, *bounds, constant=constant), a.clip(*bounds))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_shifts_by_any_count(dtype):
    bits = 8 * dtype.itemsize
    x = full_range((9, 1), dtype)
    counts = np.array([*range(bits + 2), -1, -bits, np.iinfo(dtype).max // 2 + 1], object)
    counts = wrapped(counts, dtype)
    effective = np.array([n if 0 <= n < bits else bits for n in counts.tolist()], object)
    for direction, shift in [("LEFT", operator.lshift), ("RIGHT", operator.rshift)]:
        expected = wrapped(shift(x.astype(object), effective), dtype)
        assert_same(run("BitShift", x, counts, direction=direction), expected)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(("fmod", "function"), [(0, np.mod), (1, np.fmod)])
def test_float_mod(dtype, fmod, function):
    b = np.tile(np.concatenate([SPECIAL, [60000, -1e-3]]).astype(dtype), 4)
    with np.errstate(all="ignore"):
        expected = function(b[:, None], b)
    actual = run("Mod", b[:, None], b, fmod=fmod)
    assert_array_equal(actual, expected)
    assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("base", element_types("Pow"), ids=str)
def test_pow_has_the_type_of_its_base(base):
    for exponent in element_types("Pow", constraint=1):
        actual = run("Pow", np.array(-3, base), np.array([0, 2, 3], exponent))
        assert_same(actual, np.array([1, 9, -27], base))


def test_pow_corners():
    assert_same(run("Pow", np.int64([3]), np.int32(39)), np.int64([3**39]))
    assert_same(run("Pow", np.int32([10, 16]), np.float32(0.5)), np.int32([3, 4]))
    assert_same(run("Pow", np.int64([2, 1, -1]), np.int64(-1)), np.int64([0, 1, -1]))
    assert_same(run("Pow", np.float16([-1]), np.int64(2**24 + 1)), np.float16([-1]))
    check("Pow", SPECIAL[:, None], SPECIAL)


@pytest.mark.parametrize("constant", [(), (1,), (1, 2)])
def test_clip(constant):
    for dtype in element_types("Clip"):
        check(
            "Clip", values((9,), dtype), np.array(2, dtype), np.array(3, dtype), constant=constant
        )
    for low, high in [(None, None), (None, 0.5), (0.5, None), (1, -1)]:
        bounds = [None if bound is None else np.float32(bound) for bound in (low, high)]
        check("Clip", floats(9), *bounds, constant=constant)


def test_clip_bounds_of_rank_one_leave_the_rank_alone():
    assert_same(run("Clip", np.float32(5), np.float32([0]), np.float32([1])), np.float32(1))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("opset", [1, 6])
def test_clip_with_attributes(dtype, opset):
    x = floats(9, dtype=dtype)
    assert_same(run("Clip", x, opset=opset, min=-0.5, max=0.25), x.clip(-0.5, 0.25))
    assert_same(run("Clip", x[0], opset=opset, max=0.0), x[0].clip(None, 0))
    model, _ = node_model("Clip", [x], {"min": 0.0}, opset=opset)
    assert str(bridge.inspect(model).signature.outputs["out0"]) == f"{x.dtype}[9]"


def test_clip_6_stops_at_the_limit_of_float32():
    check("Clip", SPECIAL, opset=6, min=0.0)


def test_clip_6_keeps_integers():
    assert_same(run("Clip", np.int64([-3, 2**60 + 1]), opset=6, min=0.0), np.int64([0, 2**60 + 1]))


def test_clip_survives_half():
    bounds = np.float32(0), np.finfo(np.float32).max
    model = bridge.convert(node_model("Clip", [floats(2), *bounds], constant=(1, 2))[0]).half()
    assert model(torch.tensor([-1.0, 2.0]).half()).tolist() == [0, 2]


def test_where():
    for dtype in [*element_types("Where", constraint=1), np.complex64, np.complex128]:
        inputs = values((2, 1), bool), values((3,), dtype), values((), dtype, 1)
        assert_same(run("Where", *inputs), np.where(*inputs))


@pytest.mark.parametrize("constant", [(), (1,)])
def test_strings(constant):
    a, b = np.array([["x"], ["é"]], object), np.array(["x", "", "é"], object)
    check("Equal", a, b, constant=constant)
    check("Equal", np.array("x", object), np.array("x", object), constant=constant)
    check("Where", a == b, a, b[::-1].copy(), constant=constant)
    check("Where", np.array(False), np.array("x", object), np.array("y", object), constant=constant)


@pytest.mark.parametrize("dtype", [np.float64, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
def test_finding_special_values(dtype):
    x = SPECIAL.astype(dtype)
    assert_same(run("IsNaN", x), np.isnan(SPECIAL))
    for negative in (0, 1):
        for positive in (0, 1):
            expected = np.isinf(SPECIAL) & np.where(SPECIAL > 0, positive, negative).astype(bool)
            assert_same(
                run("IsInf", x, detect_negative=negative, detect_positive=positive), expected
            )


@pytest.mark.parametrize("constant", [(), (1,)])
@pytest.mark.parametrize(
    ("shape", "axis", "aligned"),
    [
        ((), None, ()),
        ((1, 1), 3, ()),
        ((3,), None, (3,)),
        ((3,), -1, (3,)),
        ((3,), 0, (3, 1, 1, 1)),
        ((3,), 1, (3, 1, 1)),
        ((3, 3), 1, (3, 3, 1)),
        ((3, 3), 2, (3, 3)),
    ],
)
def test_legacy_broadcasting(shape, axis, aligned, constant):
    a, b = floats(3, 3, 3, 3), floats(*shape, seed=1)
    for op_type, function, opset in [("Sub", np.subtract, 6), ("Less", np.less, 1)]:
        actual = run(op_type, a, b, opset=opset, constant=constant, broadcast=1, axis=axis)
        assert_same(actual, function(a, b.reshape(aligned)))


def test_bias_add():
    x, bias, skip = floats(2, 3, 4), floats(4, seed=1), floats(2, 3, 4, seed=2)
    assert_same(run("BiasAdd", x, bias, skip, domain="com.microsoft"), x + bias + skip)


@pytest.mark.parametrize(
    ("op_type", "attributes", "opset"),
    [
        ("BitShift", {"direction": "UP"}, 22),
        ("Mod", {"fmod": 2}, 22),
        ("Add", {"broadcast": 1, "axis": -2}, 6),
    ],
)
def test_refusals(op_type, attributes, opset):
    with pytest.raises(bridge.BridgeError, match=list(attributes)[-1]):
        run(op_type, np.uint32([1]), np.uint32([1]), opset=opset, **attributes)


@pytest.mark.parametrize("cls", [elementwise.Add, comparisons.Less, activations.Relu])
def test_rows_are_ordinary_classes(cls):
    assert type(pickle.loads(pickle.dumps(cls()))) is cls
    assert repr(cls()) == f"{cls.onnx_op[1]}()"
