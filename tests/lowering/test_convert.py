"""What convert takes, what it gives, and how it refuses."""

import copy
import pickle

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from onnx.helper import make_function, make_node, make_opsetid
from torch import nn

import onnx2torch_bridge as bridge
from onnx2torch_bridge.errors import InputError, NodeError
from onnx2torch_bridge.ops.base import HostInts
from tests.helpers import (
    assert_matches_onnxruntime,
    assert_same,
    floats,
    ints,
    make_model,
    node_model,
    run_bridge,
)

X, W, B = floats(2, 4), floats(4, 3, seed=1), floats(3, seed=2)


def dense():
    nodes = [make_node("MatMul", ["x", "w"], ["h"]), make_node("Add", ["h", "b"], ["y"])]
    return make_model(nodes, {"x": X}, ["y"], {"w": W, "b": B})


def difference():
    nodes = [make_node("Sub", ["a", "input.1"], ["y"]), make_node("Neg", ["a"], ["z"])]
    return bridge.convert(make_model(nodes, {"a": X, "input.1": X}, ["z", "y"]))


@pytest.mark.parametrize("form", ["str", "path", "bytes", "proto", "ir"])
def test_every_kind_of_source_gives_the_same_module_and_is_left_alone(form, tmp_path):
    proto, path = dense(), tmp_path / "m.onnx"
    onnx.save(proto, path)
    content, model = path.read_bytes(), ir.from_proto(dense())
    before = ir.to_proto(model)
    source = {"str": str(path), "path": path, "bytes": content, "proto": proto, "ir": model}[form]

    module = bridge.convert(source)

    assert isinstance(module, torch.fx.GraphModule)
    assert not any(each.training for each in module.modules())
    assert_same(module(torch.from_numpy(X)).detach().numpy(), X @ W + B)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.zero_()
    assert proto == dense() and ir.to_proto(model) == before
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == content


def test_converting_draws_no_random_numbers():
    state = torch.get_rng_state()
    bridge.convert(dense())
    assert torch.equal(torch.get_rng_state(), state)


def test_device_takes_every_tensor():
    module = bridge.convert(dense(), device="meta")
    assert {tensor.device.type for tensor in module.parameters()} == {"meta"}


def test_the_default_dtype_and_grad_mode_do_not_matter():
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode():
            module = bridge.convert(dense())
    finally:
        torch.set_default_dtype(torch.float32)
    module(torch.from_numpy(X)).sum().backward()
    assert module.linear.weight.grad.dtype == torch.float32


def test_inputs_go_by_position_or_name_and_outputs_keep_their_order():
    module, a, b = difference(), torch.ones(2, 4), torch.zeros(2, 4)
    for z, y in (module(a, b), module(a, **{"input.1": b}), module(input_1=b, a=a)):
        assert torch.equal(z, -a) and torch.equal(y, a)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ([], {}, r"'input\.1', float32\[2, 4\], is missing"),
        ([torch.ones(4)], {}, r"'input\.1' must be float32\[2, 4\], but got float32\[4\]"),
        ([torch.ones(2, 5)], {}, r"but got float32\[2, 5\]"),
        ([torch.ones(2, 4, dtype=torch.int64)], {}, r"but got int64\[2, 4\]"),
        ([X], {}, "numpy array"),
        ([torch.ones(2, 4)] * 2, {}, "Got 3 inputs"),
        ([], {"a": torch.ones(2, 4)}, "'a' was given twice"),
        ([], {"b": torch.ones(2, 4)}, "no input 'b'"),
    ],
)
def test_a_bad_call_names_the_input(args, kwargs, message):
    with pytest.raises(InputError, match=message):
        difference()(torch.ones(2, 4), *args, **kwargs)


def test_narrow_integers_are_widened_and_wide_ones_refused():
    module = bridge.convert(node_model("Add", [ints(1), ints(1)])[0])
    small = torch.tensor([200], dtype=torch.uint8)
    assert module(small, small).tolist() == [400]
    module = bridge.convert(node_model("Abs", [np.ones(1, np.int8)])[0])
    with pytest.raises(InputError, match="must be int8"):
        module(torch.tensor([300]))


def test_one_error_lists_every_unsupported_operator():
    nodes = [
        make_node("Foo", ["x"], ["a"], "first_foo", domain="com.acme"),
        make_node("Foo", ["a"], ["b"], domain="com.acme"),
        make_node("Bar", ["b"], ["y"], "the_bar"),
    ]
    model = make_model(nodes, {"x": X}, ["y"])
    with pytest.raises(bridge.BridgeError) as caught:
        bridge.convert(model)
    for part in ("'Foo' of domain 'com.acme': 2 nodes", "first_foo", "'Bar': 1 node", "the_bar"):
        assert part in str(caught.value)
    assert "register_op" in str(caught.value)
    report = bridge.inspect(model)
    assert [(each.op_type, each.count) for each in report.unsupported] == [("Foo", 2), ("Bar", 1)]
    assert report.operators == {"com.acme.Foo": 2, "Bar": 1}


def test_a_registered_operator_gets_attributes_inputs_and_host_values():
    @bridge.register_op("Scale", domain="com.acme")
    class Scale(nn.Module):
        def __init__(self, by):
            super().__init__()
            self.by = by

        def forward(self, x, shape: HostInts):
            return x.reshape(shape) * self.by, x.sum()

    model, feeds = node_model("Scale", [X, ints(8)], {"by": 2.0}, domain="com.acme", outputs=2)
    assert_same(run_bridge(model, feeds), [X.reshape(8) * 2, X.sum()])


def test_an_override_wins_over_stock_layers_and_folding():
    @bridge.register_op("MatMul")
    class Doubled(nn.Module):
        def forward(self, a, b):
            return 2 * a @ b

    @bridge.register_op("Neg")
    class Kept(nn.Module):
        def forward(self, x):
            return x

    assert_same(run_bridge(dense(), [X]), [2 * X @ W + B])
    assert_same(run_bridge(*node_model("Neg", [ints(3)], constant=[0])), [ints(3)])


@pytest.mark.parametrize(
    ("op_type", "domain", "attribute"),
    [("Relu", "", "slope"), ("MatMul", "", "captures"), ("Gelu", "com.microsoft", "slope")],
)
def test_an_unknown_attribute_is_refused(op_type, domain, attribute):
    model, _ = node_model(op_type, [X], {attribute: 1}, domain=domain)
    with pytest.raises(bridge.BridgeError, match=f"'the_node' \\({op_type}\\).*'{attribute}'"):
        bridge.convert(model)


def test_a_newer_opset_is_refused_by_number():
    with pytest.raises(bridge.BridgeError, match="opset 99"):
        bridge.convert(node_model("Relu", [X], opset=99)[0])


def test_a_failure_while_running_names_the_node(capsys):
    model, _ = node_model("Reshape", [X, ints(3, -1)], constant=[1])
    with pytest.raises(NodeError, match=r"node 'the_node' \(Reshape\).*invalid for input"):
        bridge.convert(model)(torch.from_numpy(X))
    assert capsys.readouterr().err == ""


def test_a_failure_in_a_subgraph_names_the_inner_node():
    inner = make_node("MatMul", ["x", "x"], ["r"], "inner")
    branch = onnx.helper.make_graph([inner], "branch", [], [onnx.ValueInfoProto(name="r")])
    node = make_node("If", ["c"], ["y"], "outer", then_branch=branch, else_branch=branch)
    feeds = {"x": X, "c": np.array(True)}
    with pytest.raises(NodeError, match="'inner'"):
        run_bridge(make_model([node], feeds, ["y"]), feeds)


def test_functions_are_inlined_with_their_attributes():
    leaky = make_node("LeakyRelu", ["a"], ["b"])
    leaky.attribute.add(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    opsets = [make_opsetid("", 21), make_opsetid("local", 1)]
    calls = [
        make_node("Inner", ["a"], ["t"], domain="local", slope=0.5),
        make_node("Inner", ["t"], ["b"], domain="local", slope=0.1),
    ]
    model = make_model([make_node("Outer", ["x"], ["y"], domain="local")], {"x": X}, ["y"])
    model.functions.append(
        make_function("local", "Inner", ["a"], ["b"], [leaky], opsets, ["slope"])
    )
    model.functions.append(make_function("local", "Outer", ["a"], ["b"], calls, opsets))
    assert_matches_onnxruntime(model, {"x": X})


def test_a_function_keeps_its_own_opset():
    softmax = make_node("Softmax", ["a"], ["b"])
    x = floats(2, 3, 4)
    model = make_model([make_node("Old", ["x"], ["y"], domain="local")], {"x": x}, ["y"])
    model.functions.append(
        make_function("local", "Old", ["a"], ["b"], [softmax], [make_opsetid("", 11)])
    )
    assert_same(run_bridge(model, [x]), [np.exp(x) / np.exp(x).sum((1, 2), keepdims=True)])


@pytest.mark.parametrize("indices", [ints(1, 5), ints([0, 1], [1, 2])])
def test_sparse_tensors_become_dense(indices):
    values = onnx.numpy_helper.from_array(np.array([7, 9], np.float32), "w")
    sparse = onnx.helper.make_sparse_tensor(values, onnx.numpy_helper.from_array(indices), [2, 3])
    nodes = [
        make_node("Constant", [], ["c"], sparse_value=sparse),
        make_node("Add", ["w", "c"], ["y"]),
    ]
    model = make_model(nodes, {}, ["y"])
    model.graph.sparse_initializer.append(sparse)
    before = copy.deepcopy(model)
    assert_same(run_bridge(model, []), [np.array([[0, 14, 0], [0, 0, 18]], np.float32)])
    assert model == before


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_copies_keep_the_class_and_the_signature(clone):
    module = bridge.convert(dense())
    other = clone(module)
    assert isinstance(other, bridge.ConvertedModule)
    assert other.signature == module.signature and other.code == module.code
    assert torch.equal(other(x=torch.from_numpy(X)), module(torch.from_numpy(X)))
