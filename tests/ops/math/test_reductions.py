import numpy as np
import pytest

from tests.helpers import assert_same, floats, ints
from tests.ops.math_support import INTEGERS, check, element_types, full_range, run, values

KINDS = ("Sum", "Mean", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp", "Max", "Min")
REDUCTIONS = [f"Reduce{kind}" for kind in KINDS]


@pytest.mark.parametrize("op_type", REDUCTIONS)
def test_random_axes_at_every_version(op_type):
    rng = np.random.default_rng(0)
    for seed in range(16):
        rank = rng.integers(0, 5)
        x = np.asarray(np.abs(floats(*rng.integers(1, 4, rank), seed=seed)))
        axes = rng.permutation(rank)[: rng.integers(0, rank + 1)]
        axes -= rank * rng.integers(0, 2, len(axes))
        keepdims, opset = int(rng.integers(2)), int(rng.choice([7, 11, 12, 18, 20]))
        if opset < 18:
            check(op_type, x, opset=opset, keepdims=keepdims, axes=axes.tolist() or None)
        else:
            check(op_type, x, axes, opset=opset, keepdims=keepdims, constant=[1][: seed % 2])


@pytest.mark.parametrize("op_type", REDUCTIONS)
def test_types(op_type):
    for dtype in element_types(op_type):
        x = values((2, 3, 2), dtype)
        if dtype.kind == "u":  # onnxruntime has few kernels for these.
            expected = run(op_type, x.astype(np.int64), ints(0, -1)).astype(dtype)
            assert_same(run(op_type, x, ints(0, -1)), expected)
        else:
            check(op_type, x, ints(0, -1), keepdims=0)


@pytest.mark.parametrize(
    ("op_type", "alone", "of_nothing"),
    [
        ("ReduceSum", np.positive, 0),
        ("ReduceMean", np.positive, np.nan),
        ("ReduceProd", np.positive, 1),
        ("ReduceL1", np.abs, 0),
        ("ReduceL2", np.abs, 0),
        ("ReduceSumSquare", np.square, 0),
        ("ReduceLogSum", np.log, -np.inf),
        ("ReduceLogSumExp", np.positive, -np.inf),
        ("ReduceMax", np.positive, -np.inf),
        ("ReduceMin", np.positive, np.inf),
    ],
)
def test_no_axes_and_no_elements(op_type, alone, of_nothing):
    x = floats(2, 3)
    with np.errstate(invalid="ignore"):
        assert_same(run(op_type, x, noop_with_empty_axes=1), alone(x))
        assert_same(run(op_type, x, ints(), noop_with_empty_axes=1, keepdims=0), alone(x))
    assert_same(run(op_type, floats(2, 0), ints(1)), np.full((2, 1), of_nothing, np.float32))
    assert_same(run(op_type, floats(2, 0), ints(0), keepdims=0), floats(0))
    assert_same(run(op_type, floats(2, 0), keepdims=0), np.float32(of_nothing))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_order_over_the_whole_range(dtype):
    x = full_range((4, 5), dtype)
    assert_same(run("ArgMax", x, keepdims=0), x.argmax(0))
    assert_same(run("ArgMin", x, keepdims=0), x.argmin(0))
    if dtype in element_types("ReduceMax"):
        assert_same(run("ReduceMax", x, ints(1), keepdims=0), x.max(1))
        assert_same(run("ReduceMax", x[:0], keepdims=0), dtype.type(np.iinfo(dtype).min))
        assert_same(run("ReduceMin", x[:0], keepdims=0), dtype.type(np.iinfo(dtype).max))


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_integer_totals_are_exact(dtype):
    x = full_range((6, 5), dtype)
    assert_same(run("ReduceSum", x, ints(1), keepdims=0), x.sum(1, dtype))
    assert_same(run("ReduceProd", x, ints(1), keepdims=0), x.prod(1, dtype))
    assert_same(run("CumSum", x, np.int64(1)), x.cumsum(1, dtype))
    assert_same(run("CumProd", x, np.int64(1)), x.cumprod(1, dtype))
    means = [abs(total) // 5 * (1 if total > 0 else -1) for total in x.astype(object).sum(1)]
    assert_same(run("ReduceMean", x, ints(1), keepdims=0), np.array(means, dtype))


@pytest.mark.parametrize(
    ("op_type", "expected"),
    [
        ("ReduceMean", 100),
        ("ReduceL2", 100 * 80000**0.5),
        ("ReduceLogSum", np.log(8e6)),
        ("ReduceLogSumExp", 100 + np.log(8e4)),
    ],
)
def test_halves_do_not_overflow_on_the_way(op_type, expected):
    assert run(op_type, np.full(80000, 100, np.float16), keepdims=0) == np.float16(expected)


def test_log_sums_took_integers():
    x = np.int32([[3, 9], [20, 20]])
    assert_same(run("ReduceLogSum", x, opset=13, axes=[1]), np.int32([[2], [3]]))
    assert_same(run("ReduceLogSumExp", x, opset=13, axes=[1]), np.int32([[9], [20]]))


@pytest.mark.parametrize("op_type", ["ArgMax", "ArgMin"])
def test_arg_extremes(op_type):
    for index, dtype in enumerate(element_types(op_type)):
        x = values((4, 5, 6), dtype).astype(np.int8).astype(dtype)  # For ties.
        for last in (0, 1):
            check(op_type, x, axis=index % 6 - 3, keepdims=index % 2, select_last_index=last)
    check(op_type, floats(2, 3), opset=7)
    check(op_type, floats(0, 3), axis=1)


@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize("reverse", [0, 1])
@pytest.mark.parametrize("op_type", ["CumSum", "CumProd"])
def test_running_totals(op_type, exclusive, reverse):
    options = {"opset": 26, "exclusive": exclusive, "reverse": reverse}
    for index, dtype in enumerate(element_types(op_type)):
        check(op_type, values((2, 3), dtype), np.int32(index % 4 - 2), constant=[1], **options)
    check(op_type, floats(2, 0), np.int64(1), **options)
    check(op_type, np.float32([1, np.inf, 2]), ints(0), **options)


def test_log_cum_sum_exp():
    inf, nan = np.inf, np.nan
    x = np.float32([[-inf, -inf, 1000, 1000], [1, inf, inf, -inf], [inf, nan, inf, 0]])
    expected = [[-inf, -inf, 1000, 1000 + np.log(2)], [1, inf, inf, inf], [inf, nan, nan, nan]]
    assert_same(run("LogCumSumExp", x, axis=-1), np.float32(expected))
    assert run("LogCumSumExp", np.zeros(9000, np.float16))[-1] == np.float16(np.log(9000))
