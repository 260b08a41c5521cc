import numpy as np
import pytest
import torch

import onnx2torch_bridge as bridge
from onnx2torch_bridge.ops.tensor import indexing, scattering, sorting
from tests.helpers import assert_same, floats, ints, node_model, run_reference
from tests.ops.structure_cases import CLASSIC, FLOATS, INTEGERS, check, counting, retyped, run

X = counting(2, 3, 4)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("Gather", [X, np.int32([[-1, 0], [2, -3]])], {"axis": -2}),
        ("Gather", [X, np.int32(-2)], {"axis": 2}),
        ("Gather", [X, ints().reshape(2, 0)], {"axis": 1}),
        ("Gather", [X[:0], ints(1)], {"axis": 1}),
        ("GatherElements", [X, np.int32([[[-1, 0, 1, 1, 2]]])], {"axis": -1}),
        ("GatherND", [X, ints(-1, 0, 1, 2).reshape(2, 1, 2)], {"batch_dims": 1}),
        ("GatherND", [X, ints(0, 1, 2, 3, -1, -2).reshape(2, 3, 1)], {"batch_dims": 2}),
        ("GatherND", [X, ints(1, 2, -1)], {}),
        ("GatherND", [X, ints().reshape(0, 2)], {}),
        ("ScatterND", [X, ints(1, 2, -1), np.float32(-5)], {}),
        ("ScatterND", [X, ints().reshape(0, 2), counting(0, 4)], {"reduction": "add"}),
        ("ScatterElements", [X, np.int32([[[-1, 0]]]), -counting(1, 1, 2)], {"axis": -2}),
        ("Compress", [X, np.array([False, True, True])], {}),
        ("Compress", [X, np.zeros(4, bool)], {"axis": -1}),
        ("NonZero", [X % 3], {}),
        ("NonZero", [X[:0]], {}),
        ("ReverseSequence", [X, ints(2, 1, 2)], {}),
        ("Trilu", [X, np.int64(-1)], {"upper": 0}),
        ("Trilu", [X, ints(9)], {}),
        ("Trilu", [X * np.inf, np.int64(1)], {}),
    ],
)
def test_matches_onnxruntime(op_type, inputs, attributes):
    check(op_type, inputs, attributes)


def test_scatter_is_scatter_elements():
    check("Scatter", [X, ints(1, 0).reshape(1, 1, 2), -counting(1, 1, 2)], {"axis": 1}, opset=9)


def test_nonzero_of_every_type_and_of_a_scalar():
    for dtype in CLASSIC:
        assert_same(run("NonZero", [retyped(ints(0, 2, 0, 1), dtype)]), [ints(1, 3)[None]])
    assert run("NonZero", [np.float32(2)])[0].shape == (0, 1)


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
def test_reductions_combine_repeated_indices(reduction):
    combine = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}[reduction]
    indices = ints(0, -1, 0, 2)
    types = [*INTEGERS, *FLOATS, np.bool_, np.complex64 if reduction in ("add", "mul") else object]
    for dtype in types:
        data, updates = retyped(ints(2, 5, 0), dtype), retyped(ints(3, -1, 0, 4), dtype)
        expected = data.copy()
        combine.at(expected, indices, updates)
        for op_type, places in (("ScatterElements", indices), ("ScatterND", indices[:, None])):
            assert_same(run(op_type, [data, places, updates], {"reduction": reduction}), [expected])


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_means_round_down_and_never_wrap(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    data, updates = np.array([high, low, 7], dtype), np.array([high, high - 1, low + 1], dtype)
    (mean,) = run(
        "ScatterElements", [data, ints(0, 0, 1), updates], {"reduction": "mean"}, opset=29
    )
    assert mean.tolist() == [high - 1, low, 7]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_float_means_do_not_overflow(dtype):
    big = np.full(1, np.finfo(dtype).max)
    assert_same(run("ScatterND", [big, ints(0)[None], big], {"reduction": "mean"}, opset=29), [big])


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("Gather", [X, ints(-3)], {}),
        ("Gather", [X, ints(0)], {"axis": 3}),
        ("GatherND", [X, ints(0, 3)], {}),
        ("ScatterND", [X, ints(0, 3), counting(4)], {"reduction": "add"}),
        ("ScatterND", [X, ints(0, 1), counting(1)], {}),
        ("ScatterElements", [counting(2), ints(0), counting(1)], {"reduction": "sum"}),
        ("ReverseSequence", [X, ints(3, 1, 1)], {}),
        ("TopK", [X, ints(5)], {}),
    ],
)
def test_refuses(op_type, inputs, attributes):
    with pytest.raises(bridge.BridgeError, match="the_node"):
        run(op_type, inputs, attributes, outputs=2 if op_type == "TopK" else 1)


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_breaks_ties_by_lowest_index(largest):
    x = np.random.default_rng(0).integers(-3, 4, (3, 300, 2)).astype(np.float32)
    x[0, ::7], x[1, ::5] = np.inf, -np.inf
    x[0, ::9], x[2, 5:] = np.nan, np.nan
    for k in (0, 1, 2, 70, 300):
        check("TopK", [x, ints(k)], {"axis": 1, "largest": largest}, outputs=2)


def test_top_k_of_every_type_and_version():
    for dtype in (*INTEGERS, *FLOATS):
        x = ints(3, -1, 3, 0, 5).astype(dtype)
        order = np.array(sorted(range(5), key=lambda i: -float(x[i]))[:3])
        assert_same(run("TopK", [x, ints(3)], outputs=2, opset=24), [x[order], order])
    check("TopK", [X], {"k": 2}, outputs=2, opset=9)
    check("TopK", [X, ints(2)], {"axis": 1}, outputs=2, opset=10)


@pytest.mark.parametrize("in_order", [0, 1])
@pytest.mark.parametrize("axis", [None, 0, -1])
def test_unique(axis, in_order):
    x = np.random.default_rng(1).integers(0, 2, (9, 1, 2)) * 3
    x = x.T if axis == -1 else x
    attributes = {"sorted": in_order} | ({} if axis is None else {"axis": axis})
    values, *rest = check("Unique", [x], attributes, outputs=4)
    for dtype in CLASSIC:
        found = run("Unique", [retyped(x, dtype)], attributes, outputs=4)
        assert_same(found, [retyped(values, dtype), *rest])


def test_unique_of_nans_zeros_and_nothing():
    x = np.float32([np.nan, 0, np.inf, -0.0, np.nan])
    assert_same(run("Unique", [x], outputs=4), run_reference(*node_model("Unique", [x], outputs=4)))
    assert_same(run("Unique", [x[:0]], outputs=2), [x[:0], ints()])
    assert_same(run("Unique", [np.uint64([2**64 - 1, 1])]), [np.uint64([1, 2**64 - 1])])


ROWS = torch.tensor([[0], [-1], [0]])
DIFFERENTIABLE = {
    "Gather": lambda x: indexing.Gather(axis=1)(x, ROWS),
    "GatherND": lambda x: indexing.GatherND(batch_dims=1)(x, ROWS),
    "ScatterND": lambda x: scattering.ScatterND()(x, ROWS[:2], x[1:] * 2),
    "mul": lambda x: scattering.ScatterND(reduction="mul")(x, ROWS, x + 1),
    "mean": lambda x: scattering.ScatterElements(reduction="mean")(x, ROWS, x[:, 1:2]),
    "TopK": lambda x: sorting.TopK()(x, 2)[0],
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_and_vmap(name):
    function, batch = DIFFERENTIABLE[name], torch.from_numpy(floats(2, 3, 4, dtype=np.float64))
    assert torch.autograd.gradcheck(function, batch[0].clone().requires_grad_())
    torch.testing.assert_close(torch.vmap(function)(batch), torch.stack([*map(function, batch)]))
