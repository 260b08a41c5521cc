"""A free batch gives each row the answers that it gets alone, or the model is refused."""

import numpy as np
import pytest
import torch
from onnx import ValueInfoProto, helper
from onnx.helper import make_node
from torch import nn

import onnx2torch_bridge as bridge
from onnx2torch_bridge.errors import UnsupportedError
from onnx2torch_bridge.ops.registry import CUSTOM
from tests.helpers import assert_same, floats, ints, make_model, run_onnxruntime
from tests.ops.test_traits import assert_equal, calls, declaring, tensors

CONSTANTS = {
    "eight": np.float32(8),
    "w": floats(4, 4),
    "bias": floats(4),
    "zero": ints(0),
    "one": ints(1),
    "back": ints(-1),
    "far": ints(-(2**62)),
    "axis": np.int64(0),
    "twice": np.int64(2),
    "pairs": ints(2, 1, 3, 4),
    "tall": ints(4, 3),
}


def model_of(nodes, shape=(1, 3, 4)):
    used = {name for node in nodes for name in node.input} | {"eight", "zero"}
    weights = {name: array for name, array in CONSTANTS.items() if name in used}
    return make_model(nodes, {"x": floats(*shape)}, ["y"], weights)


def hidden(*nodes):
    """`b` shows in the result only where it is far above the input."""
    return [*nodes, make_node("Sub", ["b", "eight"], ["c"]), make_node("Max", ["x", "c"], ["y"])]


def loop(*nodes):
    names = [ValueInfoProto(name=name) for name in ("i", "going", "s", "still", "t")]
    body = [*nodes, make_node("Identity", ["going"], ["still"])]
    graph = helper.make_graph(body, "body", names[:3], names[3:])
    return make_node("Loop", ["twice", "", "x"], ["y"], "culprit", body=graph)


MIXING = {
    "maximum": hidden(make_node("ReduceMax", ["x"], ["b"], "culprit")),
    "over rows": hidden(make_node("ReduceMin", ["x", "zero"], ["b"], "culprit")),
    "softmax": hidden(make_node("Softmax", ["x"], ["b"], "culprit", axis=0)),
    "running sum": hidden(make_node("CumSum", ["x", "axis"], ["b"], "culprit")),
    "flip": hidden(make_node("Slice", ["x", "back", "far", "zero", "back"], ["b"], "culprit")),
    "moved": hidden(
        make_node("Transpose", ["x"], ["t"], perm=[2, 1, 0]),
        make_node("LpNormalization", ["t"], ["n"], "culprit"),
        make_node("Transpose", ["n"], ["b"], perm=[2, 1, 0]),
    ),
    "pooled": hidden(
        make_node("Transpose", ["x"], ["t"], perm=[2, 1, 0]),
        make_node("MaxPool", ["t"], ["n"], "culprit", kernel_shape=[3], pads=[1, 1]),
        make_node("Transpose", ["n"], ["b"], perm=[2, 1, 0]),
    ),
    "in a loop": [
        loop(
            make_node("Tanh", ["s"], ["tame"]),
            make_node("ReduceMax", ["tame"], ["top"]),
            make_node("Sub", ["top", "eight"], ["floor"]),
            make_node("Max", ["s", "floor"], ["t"]),
        )
    ],
}


@pytest.mark.parametrize("name", MIXING)
def test_mixing_that_samples_would_hide_is_refused(name):
    with pytest.raises(UnsupportedError, match=r"Cannot free the batch size.*'culprit'"):
        bridge.convert(model_of(MIXING[name]), dynamic_batch=True)


def branch(node):
    return helper.make_graph([node], "branch", [], [ValueInfoProto(name=node.output[0])])


def squeezed(*nodes):
    return [make_node("Squeeze", ["x", "zero"], ["a"]), *nodes]


APART = {
    "row maximum": hidden(make_node("ReduceMax", ["x", "back"], ["b"])),
    "loop": [loop(make_node("Softmax", ["s"], ["t"]))],
    "two views": [
        make_node("Neg", ["x"], ["other"]),
        make_node("Concat", ["x", "other"], ["both"], axis=0),
        make_node("Softmax", ["both"], ["a"]),
        make_node("Reshape", ["a", "pairs"], ["b"]),
        make_node("ReduceMean", ["b", "zero"], ["y"], keepdims=0),
    ],
    "squeeze": squeezed(make_node("Relu", ["a"], ["y"])),
    "squeeze all": [make_node("Squeeze", ["x"], ["y"])],
    "squeeze, softmax": squeezed(make_node("Softmax", ["a"], ["y"], axis=0)),
    "squeeze, reduce": squeezed(
        make_node("ReduceMax", ["a"], ["b"], keepdims=0), make_node("Sub", ["a", "b"], ["y"])
    ),
    "squeeze, product": squeezed(
        make_node("MatMul", ["a", "w"], ["b"]),
        make_node("Transpose", ["b"], ["c"]),
        make_node("MatMul", ["b", "c"], ["d"]),
        make_node("Slice", ["d", "zero", "one"], ["y"]),
    ),
    "squeeze, reshape": squeezed(
        make_node("Reshape", ["a", "tall"], ["b"]), make_node("ArgMax", ["b"], ["y"])
    ),
    "squeeze, dense": squeezed(make_node("Gemm", ["a", "w", "bias"], ["y"], transB=1)),
    "squeeze if one": [
        make_node("Shape", ["x"], ["size"], end=1),
        make_node("Equal", ["size", "one"], ["is_one"]),
        make_node(
            "If",
            ["is_one"],
            ["a"],
            then_branch=branch(make_node("Squeeze", ["x", "zero"], ["less"])),
            else_branch=branch(make_node("Identity", ["x"], ["same"])),
        ),
        make_node("Softmax", ["a"], ["y"], axis=0),
    ],
    "squeeze and back": squeezed(
        make_node("Unsqueeze", ["a", "zero"], ["b"]), make_node("Add", ["b", "x"], ["y"])
    ),
    "squeeze, broadcast": squeezed(make_node("Mul", ["a", "x"], ["y"])),
}


@pytest.mark.parametrize("name", APART)
def test_rows_that_stay_apart_get_the_answers_of_the_file(name, tmp_path):
    model, x = model_of(APART[name]), floats(5, 3, 4) * 10
    module = bridge.convert(model, dynamic_batch=True)
    rows = [bridge.convert(model)(torch.from_numpy(row[None])).detach().numpy() for row in x]
    actual = module(torch.from_numpy(x)).detach().numpy()
    assert actual.shape in (np.stack(rows).shape, np.concatenate(rows).shape)
    assert_same(actual.reshape(5, -1), np.stack(rows).reshape(5, -1))
    if name != "loop":  # Its body declares no types.
        bridge.export(module, tmp_path / "m.onnx")
        assert_same(run_onnxruntime(tmp_path / "m.onnx", {"x": x}), [actual])


@pytest.mark.parametrize("mixes", [False, True])
def test_an_unknown_operator_is_tried_on_extreme_rows(mixes, monkeypatch):
    class Floor(nn.Module):
        def forward(self, x):
            return x.maximum((x.max() if mixes else x.amax(1, keepdim=True)) - 8)

    monkeypatch.setitem(CUSTOM, ("mine", "Floor"), Floor)
    model = model_of([make_node("Floor", ["x"], ["y"], "culprit", domain="mine")])
    if mixes:
        with pytest.raises(UnsupportedError, match="'culprit'"):
            bridge.convert(model, dynamic_batch=True)
    else:
        x = torch.randn(4, 3, 4) * 20
        assert torch.equal(bridge.convert(model, dynamic_batch=True)(x), Floor()(x))


@declaring("per_sample")
def test_per_sample_operators_give_a_row_the_same_in_any_batch(cls):
    for forward, (x, *others), (result, *_) in calls(cls):
        batched = tensors(forward(torch.cat([x, x.flip(-1) * 3]), *others))[0]
        assert_equal(batched[: len(x)], result)
