"""convert's inputs=, outputs=, dynamic_batch= and trainable=."""

import numpy as np
import pytest
import torch
from onnx.helper import make_node

import onnx2torch_bridge as bridge
from tests.helpers import MINILM, floats, hub_file, ints, make_model, shared

X, W = floats(1, 4), floats(4, 4, seed=1)


def chain(last="Neg"):
    nodes = [
        make_node("MatMul", ["x", "w"], ["product"]),
        make_node("Add", ["product", "b"], ["hidden"]),
        make_node("Mul", ["hidden", "mask"], ["masked"]),
        make_node("Mul", ["masked", "gain"], ["scaled"]),
        make_node(last, ["scaled"], ["y"]),
    ]
    weights = {"w": W, "b": floats(4), "gain": np.float32(2)}
    return make_model(nodes, {"x": X, "mask": X}, ["y"], weights)


def test_any_value_can_be_an_output_even_inside_a_layer():
    x = torch.from_numpy(X)
    product, hidden = bridge.convert(chain("Unheard"), outputs=["product", "hidden"])(x, x)
    torch.testing.assert_close(product, x @ torch.from_numpy(W))
    torch.testing.assert_close(hidden, product + torch.from_numpy(floats(4)))


def test_named_inputs_come_first_and_needed_ones_follow():
    module = bridge.convert(chain(), inputs=["hidden"])
    assert str(module.signature).startswith("(hidden: float32[1, 4], mask: float32[1, 4])")
    assert module(torch.ones(1, 4), torch.ones(1, 4)).tolist() == [[-2] * 4]
    assert not list(module.parameters())


def test_a_weight_can_become_an_input():
    module = bridge.convert(chain(), inputs=["w"], outputs=["product"])
    assert torch.equal(module(torch.eye(4), x=torch.from_numpy(X)), torch.from_numpy(X))


def test_the_two_halves_of_a_real_model_make_the_whole():
    path, cut = hub_file(MINILM), "/encoder/layer.2/output/LayerNorm/Add_1_output_0"
    ids = torch.randint(1000, (2, 7))
    mask, types = torch.ones_like(ids), torch.zeros_like(ids)
    middle = bridge.convert(path, outputs=[cut])(ids, mask, types)
    tail = bridge.convert(path, inputs=[cut])
    torch.testing.assert_close(tail(middle, mask), bridge.convert(path)(ids, mask, types))


@pytest.mark.parametrize("options", [{"outputs": ["hiden"]}, {"inputs": ["hiden"]}])
def test_a_misspelt_name_gets_a_suggestion(options):
    with pytest.raises(bridge.BridgeError, match=r"no value 'hiden'.*'hidden'"):
        bridge.convert(chain(), **options)


def test_trainable_overrides_by_name():
    module = bridge.convert(chain(), trainable={"gain": True, "b": False})
    assert sorted(dict(module.named_parameters())) == ["gain", "linear.weight"]
    with pytest.raises(bridge.BridgeError, match="no constant 'gains'"):
        bridge.convert(chain(), trainable={"gains": True})
    with pytest.raises(bridge.BridgeError, match="no gradient"):
        bridge.convert(chain("Sign"), trainable={"gain": True})


@pytest.mark.parametrize(
    ("folder", "shape"),
    [("zoo/mnist-12", (1, 28, 28)), ("cases/batch_one_baked_into_reshape", (3, 2, 2))],
)
def test_a_baked_batch_is_freed(folder, shape):
    path, batch = shared(folder) / "model.onnx", torch.rand(32, *shape)
    fixed, free = bridge.convert(path), bridge.convert(path, dynamic_batch=True)
    with pytest.raises(bridge.BridgeError, match="dynamic_batch=True"):
        fixed(batch)
    torch.testing.assert_close(free(batch), torch.cat([fixed(row[None]) for row in batch]))
    assert next(iter(free.signature.inputs.values())).shape == ("batch", *shape)
    assert list(free.state_dict()) == list(fixed.state_dict())


def test_merged_heads_and_a_class_token_are_freed():
    nodes = [
        make_node("Concat", ["token", "x"], ["joined"], axis=1),
        make_node("Reshape", ["joined", "heads"], ["split"]),
        make_node("Softmax", ["split"], ["weights"]),
        make_node("Reshape", ["weights", "flat"], ["y"]),
    ]
    weights = {"token": floats(1, 2), "heads": ints(2, 3), "flat": ints(1, -1)}
    model, batch = make_model(nodes, {"x": X}, ["y"], weights), torch.rand(5, 4)
    rows = torch.cat([bridge.convert(model)(row[None]) for row in batch])
    torch.testing.assert_close(bridge.convert(model, dynamic_batch=True)(batch), rows)


@pytest.mark.parametrize(
    "culprit",
    [
        make_node("ReduceMean", ["a"], ["b"], "culprit"),
        make_node("Softmax", ["a"], ["b"], "culprit", axis=0),
        make_node("Gather", ["a", "zero"], ["b"], "culprit"),
    ],
    ids=lambda node: node.op_type,
)
def test_a_node_that_mixes_rows_is_named(culprit):
    nodes = [make_node("Relu", ["x"], ["a"]), culprit, make_node("Mul", ["a", "b"], ["y"])]
    with pytest.raises(bridge.BridgeError, match=r"Cannot free the batch size.*'culprit'"):
        bridge.convert(make_model(nodes, {"x": X}, ["y"], {"zero": ints(0)}), dynamic_batch=True)
