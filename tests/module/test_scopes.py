"""Hooks on the containers that stand for the original model's blocks."""

import copy
import pickle

import pytest
import torch
from onnx.helper import make_graph, make_node, make_tensor_value_info

import onnx2torch_bridge as bridge
from tests.helpers import floats, make_model


def block(name, x, y):
    return [
        make_node("MatMul", [x, f"{name}.fc.weight"], [f"{y}_fc"], f"/{name}/fc/MatMul"),
        make_node("Add", [f"{y}_fc", x], [f"{y}_sum"], f"/{name}/Add"),
        make_node("Tanh", [f"{y}_sum"], [y], f"/{name}/Tanh"),
    ]


WEIGHTS = {"a.fc.weight": floats(3, 3), "b.fc.weight": floats(3, 3, seed=1)}


def by_hand(name, x):
    return torch.tanh(x @ torch.tensor(WEIGHTS[f"{name}.fc.weight"]) + x)


@pytest.fixture
def model():
    """Runs a, b, then a again, and adds its input."""
    nodes = [*block("a", "x", "h1"), *block("b", "h1", "h2"), *block("a", "h2", "h3")]
    nodes.append(make_node("Add", ["h3", "h1"], ["y"]))
    return bridge.convert(make_model(nodes, {"x": floats(2, 3)}, ["y"], WEIGHTS))


X = torch.tensor(floats(2, 3, seed=2))
H1 = by_hand("a", X)
H2 = by_hand("b", H1)
H3 = by_hand("a", H2)


def test_a_hook_sees_each_call_of_the_original_block(model):
    seen, plain = [], model(X)
    model.a.register_forward_hook(lambda _, inputs, output: seen.append((*inputs, output)))
    assert torch.equal(model(X), plain)
    torch.testing.assert_close(seen, [(X, H1), (H2, H3)])


def test_hooks_replace_outputs_and_inputs_for_that_block_alone(model):
    with model.b.register_forward_hook(lambda _, inputs, output: output * 2):
        torch.testing.assert_close(model(X), by_hand("a", H2 * 2) + H1)
    with model.b.register_forward_pre_hook(lambda _, inputs: -inputs[0]):
        torch.testing.assert_close(model(X), by_hand("a", by_hand("b", -H1)) + H1)
    torch.testing.assert_close(model(X), H3 + H1)
    assert bridge.export(model).graph.node, "no trace of the hooks is left"


def test_a_backward_hook(model):
    seen, h2 = [], H2.clone().requires_grad_()
    model.b.register_full_backward_hook(lambda _, inputs, outputs: seen.extend(outputs))
    model(X).sum().backward()
    torch.testing.assert_close(seen, list(torch.autograd.grad(by_hand("a", h2).sum(), h2)))


def double_output(module, inputs, output):
    return output * 2


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_have_hooks_of_their_own(model, clone):
    other = clone(model)
    other.b.register_forward_hook(double_output)
    torch.testing.assert_close(model(X), H3 + H1)
    torch.testing.assert_close(clone(other)(X), by_hand("a", H2 * 2) + H1)


def test_a_hook_that_is_added_after_compiling_is_not_lost(model):
    compiled = torch.compile(model, backend="eager")
    compiled(X)
    model.b.register_forward_hook(double_output)
    torch.testing.assert_close(compiled(X), by_hand("a", H2 * 2) + H1)


def test_export_keeps_what_a_hook_does(model):
    model.b.register_forward_hook(double_output)
    exported = bridge.convert(bridge.export(model, args=X))
    torch.testing.assert_close(exported(X), by_hand("a", H2 * 2) + H1)


def test_a_block_inside_a_branch():
    branches = {
        f"{side}_branch": make_graph(
            block(name, "x", name), side, [], [make_tensor_value_info(name, 1, None)]
        )
        for side, name in (("then", "a"), ("else", "b"))
    }
    node = make_node("If", ["flag"], ["y"], **branches)
    inputs = {"flag": floats() > 0, "x": floats(2, 3)}
    model = bridge.convert(make_model([node], inputs, ["y"], WEIGHTS))
    model.if_.then_branch.a.register_forward_hook(double_output)
    torch.testing.assert_close(model(torch.tensor(True), X), H1 * 2)


def test_calling_a_block_by_itself_says_what_to_do(model):
    with pytest.raises(bridge.BridgeError, match=r"\(fc, .*convert\(inputs=, outputs=\)"):
        model.a(X)
