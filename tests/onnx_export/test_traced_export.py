"""export() of modules that have to be traced, and check=True on both paths."""

import sys

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper
from onnx.helper import make_node
from torch import nn

import onnx2torch_bridge as bridge
from onnx2torch_bridge.errors import ExportError
from tests.helpers import assert_same, floats, make_model, node_model, run_onnxruntime


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y=None):
        return self.function(x) if y is None else self.function(x, y)


def signature(model):
    return str(bridge.inspect(model).signature)


def dense():
    nodes = [
        make_node("Shape", ["x"], ["rows"], end=1),
        make_node("Concat", ["rows", "rest"], ["shape"], axis=0),
        make_node("Reshape", ["x", "shape"], ["flat"]),
        make_node("MatMul", ["flat", "w"], ["y"]),
    ]
    weights = {"w": floats(6, 4), "rest": np.array([-1])}
    return bridge.convert(make_model(nodes, {"x": floats(2, 2, 3)}, ["y"], weights, dynamic=True))


def test_a_module_that_contains_a_converted_one(tmp_path, capfd, recwarn):
    net = nn.Sequential(dense(), nn.BatchNorm1d(4), nn.Dropout(), nn.Mish()).train()
    net[1].eval()
    modes = [each.training for each in net.modules()]
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "batch"}}}
    bridge.export(net, tmp_path / "net.onnx", args=torch.randn(1, 2, 3), check=True, **names)
    assert capfd.readouterr() == ("", "")
    assert not recwarn
    assert [each.training for each in net.modules()] == modes
    assert signature(tmp_path / "net.onnx") == "(x: float32[batch, 2, 3]) -> (y: float32[batch, 4])"
    x = floats(5, 2, 3)
    expected = net.eval()(torch.tensor(x)).detach().numpy()
    assert_same(run_onnxruntime(tmp_path / "net.onnx", {"x": x}), [expected])


def test_nested_and_repeated_arguments_and_a_module_that_writes_to_them():
    x = torch.randn(2, 3)
    net = Calls(lambda x, y: {"sum": x.add_(y["a"][0]) * y["scale"], "none": None})
    axes = {"x": {-2: "n"}, "y_a_0": {0: "n"}, "sum": {0: "rows"}}
    args, before = (x, {"a": [x], "scale": 2}), x.clone()
    model = bridge.export(net, args=args, dynamic_axes=axes, output_names=["sum"], check=True)
    assert torch.equal(x, before)
    declared = (*model.graph.input, *model.graph.output)
    sizes = {value.name: value.type.tensor_type.shape.dim[0].dim_param for value in declared}
    assert sizes == {"x": "n", "y_a_0": "n", "sum": "rows"}
    a, b = floats(4, 3), floats(4, 3, seed=1)
    assert_same(run_onnxruntime(model, {"x": a, "y_a_0": b}), [(a + b) * 2])


@pytest.mark.parametrize("opset", [13, 23])
def test_the_opset_that_was_asked_for(opset):
    model = bridge.export(nn.Linear(3, 2), args=torch.randn(2, 3), opset=opset, check=True)
    assert model.opset_import[0].version == opset


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (torch.neg, {"dynamic_axes": {"z": {0: "n"}}}, r"names 'z', which is none of \['x'\]"),
        (torch.neg, {"dynamic_axes": {"x": {2: "n"}}}, "some of the 2 axes of 'x'"),
        (torch.neg, {"dynamic_axes": {"x": [0]}}, "as in {0: 'batch'}"),
        (torch.neg, {"input_names": ["a", "b"]}, "2 input_names, but args holds 1"),
        (torch.neg, {"input_names": "a"}, "takes a list"),
        (torch.neg, {"output_names": ["x"]}, "must differ"),
        (torch.neg, {"output_names": ["a", "b"]}, "2 output_names for 1"),
        (torch.neg, {"opset": 99}, "opset is 99"),
        (torch.neg, {"args": ()}, "does not fit the module's forward"),
        (nn.functional.mish, {"opset": 11}, "at opset 11. Pass opset=18"),
        (lambda x: x.view(6), {"dynamic_axes": {"x": {0: "n"}}}, "static shape of 2"),
        (lambda x: x if x.sum() > 0 else -x, {}, "failed: .*data-dependent"),
    ],
)
def test_refusals(function, options, message, capfd):
    with pytest.raises(ExportError, match=message):
        bridge.export(Calls(function), **{"args": torch.ones(2, 3), **options})
    assert capfd.readouterr() == ("", "")


def test_a_failed_check_names_the_output_and_keeps_the_old_file(tmp_path):
    path = tmp_path / "net.onnx"
    path.write_bytes(b"old")
    net = Calls(lambda x: (torch.rand_like(x), x + torch.compiler.is_exporting()))
    with pytest.raises(ExportError, match="does not match the module in 'shifted'"):
        bridge.export(net, path, args=torch.ones(3), output_names=["noise", "shifted"], check=True)
    assert path.read_bytes() == b"old"


def test_a_random_model_passes_and_leaves_the_random_stream_alone():
    module = bridge.convert(node_model("RandomNormalLike", [floats(2, 3)])[0])
    state = torch.get_rng_state()
    assert bridge.export(module, check=True).graph.node[0].op_type == "RandomNormalLike"
    assert torch.equal(torch.get_rng_state(), state)


def test_halves_are_checked_at_their_own_precision():
    nodes = [make_node("MatMul", [f"x{i}", "w"], [f"x{i + 1}"]) for i in range(4)]
    model = make_model(nodes, {"x0": floats(8, 64)}, ["x4"], {"w": floats(64, 64) / 8})
    exported = bridge.export(bridge.convert(model).half(), check=True)
    assert exported.graph.output[0].type.tensor_type.elem_type == TensorProto.FLOAT16


def test_sequences_maps_and_strings_are_checked():
    row, text = (TensorProto.FLOAT, [1, 2]), (TensorProto.STRING, [2])
    nodes = [
        make_node("SequenceInsert", ["rows", "row"], ["longer"]),
        make_node("ZipMap", ["row"], ["maps"], domain="ai.onnx.ml", classlabels_strings=["b", "a"]),
        make_node("StringConcat", ["text", "text"], ["twice"]),
        make_node(
            "DictVectorizer", ["counts"], ["vector"], domain="ai.onnx.ml", string_vocabulary=["a"]
        ),
    ]
    model = make_model(nodes, {}, ["longer", "maps", "twice", "vector"])
    number = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    model.graph.input.extend(
        [
            helper.make_tensor_sequence_value_info("rows", *row),
            helper.make_tensor_value_info("row", *row),
            helper.make_tensor_value_info("text", *text),
            helper.make_value_info(
                "counts", helper.make_map_type_proto(TensorProto.STRING, number)
            ),
        ]
    )
    module = bridge.convert(onnx.shape_inference.infer_shapes(model))
    args = ([torch.ones(1, 2)], torch.tensor([[1.0, 2.0]]), ["x", "é"], {"a": 2.0})
    assert len(bridge.export(module, args=args, check=True).graph.output) == 4
    with pytest.raises(ExportError, match="pass example inputs as args="):
        bridge.export(module, check=True)


def test_made_up_inputs_that_the_model_cannot_take():
    model, _ = node_model("Reshape", [floats(7), np.array([7])], constant=[1], dynamic=True)
    with pytest.raises(ExportError, match=r"pass example inputs as args=.*the_node"):
        bridge.export(bridge.convert(model), check=True)


def test_check_without_onnxruntime_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert bridge.export(dense()).graph.node
    with pytest.raises(bridge.BridgeError, match="pip install onnxruntime"):
        bridge.export(dense(), check=True)
