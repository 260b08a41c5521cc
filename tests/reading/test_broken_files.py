"""A broken file gets a BridgeError that names the cause, and nothing else is printed."""

import gzip
import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper
from onnx.helper import make_node

import onnx2torch_bridge as bridge
from tests.helpers import floats, ints, make_model

X, W = floats(2, 64), floats(64, 80)
OPSETS = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]


def product():
    return make_model([make_node("MatMul", ["x", "w"], ["y"], "mm")], {"x": X}, ["y"], {"w": W})


def checkpoint():
    torch.save({"w": torch.ones(2)}, buffer := io.BytesIO())
    return buffer.getvalue()


def graph_of(*nodes):
    return make_model(nodes, {"x": X}, ["y"]).SerializeToString()


def with_weight(**fields):
    model = product()
    model.graph.initializer[0].CopyFrom(TensorProto(name="w", **{"data_type": 1, **fields}))
    return model.SerializeToString()


def calling(bodies):
    """A model that calls F0, where function Fi calls each of `bodies[i]` in a row."""
    model = make_model([make_node("F0", ["x"], ["y"], domain="local")], {"x": X}, ["y"])
    for index, callees in enumerate(bodies):
        nodes = [
            make_node(f"F{callee}", [f"v{i}"], [f"v{i + 1}"], domain="local")
            for i, callee in enumerate(callees)
        ] or [make_node("Relu", ["v0"], ["v1"])]
        model.functions.append(
            helper.make_function("local", f"F{index}", ["v0"], nodes[-1].output, nodes, OPSETS)
        )
    return model.SerializeToString()


def nested(depth):
    node = make_node("Relu", ["x"], ["y0"])
    for level in range(depth):
        then = helper.make_graph([node], "t", [], [onnx.ValueInfoProto(name=f"y{level}")])
        other = helper.make_graph(
            [make_node("Neg", ["x"], ["n"])], "e", [], [onnx.ValueInfoProto(name="n")]
        )
        node = make_node("If", ["c"], [f"y{level + 1}"], then_branch=then, else_branch=other)
    return make_model([node], {"x": X, "c": np.array(True)}, node.output)


def huge_sparse():
    model = product()
    values, indices = (onnx.numpy_helper.from_array(a, "w") for a in (floats(1), ints(0)))
    model.graph.ClearField("initializer")
    model.graph.sparse_initializer.append(
        helper.make_sparse_tensor(values, indices, [10**6, 10**6])
    )
    return model.SerializeToString()


BROKEN = {
    "is empty": b"",
    "truncated": product().SerializeToString()[:9000],
    "no graph": product().SerializeToString()[:2],
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
    "web page": b"\n<!DOCTYPE html><html><body>Not found</body></html>",
    "zip archive": checkpoint(),
    "gzip archive": gzip.compress(product().SerializeToString()),
    "single tensor": onnx.numpy_helper.from_array(X, "x").SerializeToString(),
    "is text": b"Entry not found",
    "cycle": graph_of(make_node("Add", ["x", "y"], ["a"]), make_node("Relu", ["a"], ["y"])),
    "'ghost', which node 'n'": graph_of(make_node("Add", ["x", "ghost"], ["y"], "n")),
    "output 'y' is not defined": graph_of(make_node("Relu", ["x"], ["z"])),
    "malformed.*'y'": graph_of(make_node("Relu", ["x"], ["y"]), make_node("Neg", ["x"], ["y"])),
    "2 inputs on node 'n'": graph_of(make_node("Relu", ["x", "x"], ["y"], "n")),
    "1 inputs on node 'n'": graph_of(make_node("Add", ["x"], ["y"], "n")),
    "input 'A' of node 'n'": graph_of(make_node("Add", ["", "x"], ["y"], "n")),
    "'axis' must be INT": graph_of(make_node("Flatten", ["x"], ["y"], axis="one")),
    "'epsilon' has the wrong type": graph_of(
        make_node("SimplifiedLayerNormalization", ["x", "x"], ["y"], epsilon="small")
    ),
    "argument: 'axis'": graph_of(make_node("Concat", ["x"], ["y"])),
    r"'w' does not fit its shape \[64, 80\]": with_weight(dims=[64, 80], raw_data=bytes(12)),
    r"'w' does not fit its shape \[64, 81\]": with_weight(dims=[64, 81], raw_data=W.tobytes()),
    "it has no data": with_weight(dims=[10**6, 10**6]),
    r"its shape is \[-1, 2\]": with_weight(dims=[-1, 2], raw_data=bytes(8)),
    "'F0' is recursive": calling([[1], [0]]),
    "expand to more than": calling([*([i + 1, i + 1] for i in range(40)), []]),
    "call each other over": calling([*([i + 1] for i in range(60)), []]),
    "nested more than": nested(31).SerializeToString(),
    "sparse tensors would take": huge_sparse(),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_the_error_names_the_cause(cause, tmp_path, capfd, caplog):
    path = tmp_path / "model.onnx"
    path.write_bytes(BROKEN[cause])
    with pytest.raises(bridge.BridgeError, match=cause) as caught:
        bridge.convert(path)
    assert "\n" not in str(caught.value)
    assert capfd.readouterr() == ("", "") and not caplog.records


@pytest.mark.parametrize(
    ("source", "cause"),
    [("nowhere.onnx", "does not exist"), (".", "not a file"), ("hf://a/b", "hf://org"), (7, "int")],
)
def test_what_is_not_a_file(source, cause):
    with pytest.raises(bridge.BridgeError, match=cause):
        bridge.convert(source)


def test_nesting_up_to_the_limit_works():
    module = bridge.convert(nested(30))
    assert torch.equal(module(torch.from_numpy(X), torch.tensor(True)), torch.from_numpy(X).relu())


GREEDY = [
    "s = Constant<value_ints=[1000000, 1000000]>() y = ConstantOfShape(s)",
    "s = Constant<value_ints=[1000000000000]>() o = Constant<value_ints=[1]>() y = Tile(o, s)",
    """a = Constant<value_int=0>() b = Constant<value_int=1000000000000>()
        c = Constant<value_int=1>() y = Range(a, b, c)""",
    """s = Constant<value_ints=[60000, 1]>() a = ConstantOfShape(s) b = Transpose(a)
        y = Add(a, b)""",
    """t = Constant<value=bool {1}>() y = Loop("", t, x) <body = b (i, c, v) => (d, w) {
        d = Identity(c) w = Neg(v) }>""",
    "v0 = Shape(x) "
    + " ".join(f"v{i + 1} = Concat<axis=0>(v{i}, v{i})" for i in range(60))
    + " y = Identity(v60)",
    "v0 = Constant<value_ints=[1]>() "
    + " ".join(f"v{i + 1} = Concat<axis=0>(v{i}, v{i})" for i in range(60))
    + " y = Identity(v60)",
    *(
        f"""s = Constant<value_ints=[1000000000]>() n = ConstantOfShape<value=int64[1] {{1}}>(s)
        y = {call}"""
        for call in ("Reshape(x, n)", "Expand(x, n)", "ConstantOfShape(n)")
    ),
]
UNDER_CAPS = """
import resource, sys, onnx, onnx2torch_bridge as bridge
from onnx2torch_bridge.ops.registry import built_in
built_in(), bridge.convert, bridge.inspect
resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for body in sys.argv[1:]:
    text = '<ir_version: 10, opset_import: ["" : 21]> g (float[2] x) => (y) {%s}' % body
    model = onnx.parser.parse_model(text)
    bridge.inspect(model), bridge.convert(model)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")
def test_a_small_file_that_asks_for_terabytes_converts_under_caps():
    command = [sys.executable, "-c", UNDER_CAPS, *GREEDY]
    megabytes = subprocess.check_output(command, cwd=Path(__file__).parents[2], timeout=120)
    assert int(megabytes) < 300
