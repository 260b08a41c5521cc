"""torch's own `replicate`, with copies on the CPU in place of its broadcast to GPUs."""

import copy
import importlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from onnx import helper

import onnx2torch_bridge as bridge
from tests.helpers import floats, make_model, node_model
from tests.ops.structure_cases import parsed

replication = importlib.import_module("torch.nn.parallel.replicate")


def nested():
    nodes, x = [], "x"
    for n in "01":
        nodes += [
            helper.make_node(
                "MatMul", [x, f"layers.{n}.fc.weight"], [f"a{n}"], f"/layers.{n}/fc/M"
            ),
            helper.make_node("Mul", [f"a{n}", f"layers.{n}.gain"], [f"b{n}"], f"/layers.{n}/Mul"),
            helper.make_node("Add", [f"b{n}", x], [x := f"y{n}"], f"/layers.{n}/Add"),
        ]
    weights = {f"layers.{n}.fc.weight": floats(2, 2, seed=n) for n in (0, 1)}
    weights |= {f"layers.{n}.gain": floats(2, seed=n) for n in (0, 1)}
    return make_model(nodes, {"x": floats(3, 2)}, [x], weights, dynamic=True)


BRANCHING = """g (float[n, 2] x) => (float[n, 2] y)
<float[2, 2] w = {1, 2, 3, 4}, float zero = {0}> {
    top = ReduceMax<keepdims = 0>(x) c = Greater(top, zero)
    y = If(c) <
        then_branch = a () => (float[n, 2] p) <float[2, 2] v = {0.5, 0.1, 0.2, 0.3}> {
            h = MatMul(x, w) p = MatMul(h, v)
        },
        else_branch = b () => (float[n, 2] q) { q = Neg(x) }>
}"""
LSTM = [floats(3, 1, 2), floats(1, 8, 2), floats(1, 8, 2, seed=1), floats(1, 16)]
MODELS = {
    "blocks": (nested(), (3, 2)),
    "subgraphs": (parsed(BRANCHING), (3, 2)),
    "lstm": (node_model("LSTM", LSTM, {"hidden_size": 2}, constant=(1, 2, 3))[0], (3, 1, 2)),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_replica_uses_its_own_copies(name, monkeypatch):
    def broadcast(tensors, devices, detach=False):
        """Scaled by the device's number, so that a use of another's tensor shows."""
        return [[x * n if x.requires_grad else x.clone() for x in tensors] for n in devices]

    monkeypatch.setattr(replication, "_broadcast_coalesced_reshape", broadcast)
    model, x = bridge.convert(MODELS[name][0]), torch.rand(MODELS[name][1])
    before, members = model(x), dict(model.named_modules())
    assert name != "blocks" or len(model.layers) == 2

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda each: each(x), replication.replicate(model, [2, 3])))
    sum(results).sum().backward()

    gradients = []
    for factor, result in zip((2, 3), results, strict=True):
        scaled = copy.deepcopy(model)
        for weight in scaled.parameters():
            weight.data *= factor
        torch.testing.assert_close(result, expected := scaled(x))
        gradients.append(torch.autograd.grad(expected.sum() * factor, list(scaled.parameters())))
    totals = [a + b for a, b in zip(*gradients, strict=True)]
    torch.testing.assert_close([weight.grad for weight in model.parameters()], totals)
    assert dict(model.named_modules()) == members
    assert torch.equal(model(x), before)
