"""Stock layers, parameters and module paths."""

import numpy as np
import pytest
import torch
from onnx.helper import make_node
from onnx.numpy_helper import from_array
from torch import nn

import onnx2torch_bridge as bridge
from tests.helpers import assert_matches_onnxruntime, floats, ints, make_model, node_model, shared

X, W = floats(2, 4), floats(4, 4, seed=1)


def converted(nodes, weights, feeds=None, outputs=("y",)):
    feeds = feeds or {"x": X}
    model = make_model(nodes, feeds, outputs, weights)
    assert_matches_onnxruntime(model, feeds)
    return bridge.convert(model)


def test_scopes_become_paths_that_can_be_indexed():
    module = converted(
        [
            make_node("MatMul", ["x", "onnx::MatMul_1"], ["a"], "/blocks/blocks.0/fc/MatMul"),
            make_node("Relu", ["a"], ["b"], "/blocks/blocks.0/act/Relu"),
            make_node("Add", ["a", "b"], ["c"], "/blocks/blocks.0/Add"),
            make_node("Gemm", ["c", "blocks.2.weight"], ["y"], "Gemm_7", transB=1),
        ],
        {"onnx::MatMul_1": W, "blocks.2.weight": W},
    )
    assert list(module.state_dict()) == ["blocks.0.fc.weight", "blocks.2.weight"]
    assert [name for name, _ in module.blocks[0].named_children()] == ["fc", "act", "add"]
    assert type(module.blocks[0].fc) is nn.Linear and module.blocks[0].fc.weight.is_contiguous()
    assert [type(each).__name__ for each in module.blocks] == ["Block", "Identity", "Linear"]


def test_files_without_scopes_get_short_names():
    names = list(bridge.convert(shared("zoo/mnist-12/model.onnx")).state_dict())
    assert {"conv.weight", "conv_1.weight", "linear.weight", "linear.bias"} <= set(names)


@pytest.mark.parametrize(("rows", "columns"), [("table", "t"), ("t", "table")])
def test_an_embedding_tied_to_a_head_stays_one_parameter(rows, columns):
    module = converted(
        [
            make_node("Transpose", ["table"], ["t"]),
            make_node("Gather", [rows, "x"], ["e"]),
            make_node("MatMul", ["e", columns], ["y"]),
        ],
        {"table": floats(5, 4)},
        {"x": ints(0, -1, 3)},
    )
    assert type(module.embedding) is nn.Embedding
    assert module.linear.weight is module.embedding.weight


@pytest.mark.parametrize(
    "second", [("MatMul", ["a", "w"]), ("MatMul", ["w", "a"]), ("Mul", ["a", "w"])]
)
def test_a_weight_used_twice_stays_one_parameter(second):
    nodes = [make_node("MatMul", ["x", "w"], ["a"]), make_node(*second, ["y"])]
    assert len(list(converted(nodes, {"w": W}, {"x": W}).parameters())) == 1


@pytest.mark.parametrize("shape", [(4,), (1, 4), (1, 1, 4), (2, 4), (1,), ()])
def test_only_a_bias_is_taken_for_a_bias(shape):
    nodes = [make_node("MatMul", ["x", "w"], ["a"]), make_node("Add", ["b", "a"], ["y"])]
    module = converted(nodes, {"w": W, "b": floats(*shape)})
    assert (module.linear.bias is not None) == (shape in [(4,), (1, 4)])


@pytest.mark.parametrize("attributes", [{}, {"transB": 1}, {"alpha": 2.0}, {"transA": 1}])
@pytest.mark.parametrize("bias", [None, floats(4), floats(4, 1)])
def test_gemm_with_constant_weights(attributes, bias):
    model, feeds = node_model("Gemm", [W, W.T.copy(), bias], attributes, constant=[1, 2])
    assert_matches_onnxruntime(model, feeds)
    assert hasattr(bridge.convert(model), "linear") == (attributes in ({}, {"transB": 1}))


def test_tied_layers_keep_their_own_paths():
    nodes = [
        make_node("Gather", ["head.weight", "x"], ["e"], "/embed/Gather"),
        make_node("Gemm", ["e", "head.weight"], ["y"], "/head/Gemm", transB=1),
    ]
    module = converted(nodes, {"head.weight": W}, {"x": ints(0, 3)})
    assert list(module.state_dict()) == ["embed.weight", "head.weight"]


def test_an_instance_norm_has_the_keys_of_a_stock_one():
    model, _ = node_model("InstanceNormalization", [floats(1, 4, 3), X[0], X[1]], constant=[1, 2])
    keys = list(bridge.convert(model).instance_norm.state_dict())
    assert keys == list(nn.InstanceNorm1d(4, affine=True).state_dict())


def test_only_weights_are_parameters():
    module = converted(
        [
            make_node("Constant", [], ["anchors"], value=from_array(floats(4))),
            make_node("MatMul", ["x", "w"], ["a"]),
            make_node("Mul", ["a", "gain"], ["b"]),
            make_node("Add", ["b", "epsilon"], ["c"]),
            make_node("Add", ["c", "anchors"], ["d"]),
            make_node("Concat", ["half", "half"], ["scales"], axis=0),
            make_node("Resize", ["d", "", "scales"], ["y"]),
            make_node("Less", ["d", "limits"], ["z"]),
        ],
        {
            "w": W,
            "gain": floats(4),
            "epsilon": floats(1, 1),
            "half": np.ones(1, np.float32),
            "limits": floats(4),
        },
        outputs=["y", "z"],
    )
    assert sorted(dict(module.named_parameters())) == ["gain", "linear.weight"]
    assert sorted(module.state_dict()) == ["gain", "limits", "linear.weight"]


def test_the_dynamo_exporters_notes_tell_parameters_from_tables():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.act, self.std = nn.PReLU(4), nn.Parameter(torch.rand(3))
            self.register_buffer("offsets", torch.rand(3))

        def forward(self, x):
            return self.act(x) * self.std + self.offsets + torch.arange(3).sin()

    program = torch.onnx.export(Net().eval(), (torch.rand(2, 4, 3),), verbose=False)
    assert dict(bridge.convert(program.model_proto).named_parameters()).keys() == {
        "act.weight",
        "std",
    }


def test_a_returned_weight_is_a_copy():
    module = bridge.convert(make_model([], {}, ["w"], {"w": W}))
    with torch.no_grad():
        module().zero_()
        assert torch.equal(module(), torch.from_numpy(W))
