"""RNN, GRU and LSTM come back as the one layer that they were."""

import numpy as np
import pytest
import torch
from onnx import helper
from torch import nn

import onnx2torch_bridge as bridge
from tests.codegen.test_packages import check
from tests.helpers import assert_same, floats, ints, make_model, run_onnxruntime, shared
from tests.passes.test_stock_layers import operators, torch_export


class Net(nn.Module):
    def __init__(self, rnn, keep):
        super().__init__()
        self.rnn, self.keep = rnn, keep

    def forward(self, x):
        y, last = self.rnn(x)
        return (y, *(last if isinstance(last, tuple) else [last]))[self.keep]


ALL, STEPS, HIDDEN = slice(None), slice(1), slice(1, 2)
CASES = {
    "stacked": (lambda: nn.LSTM(3, 4, 2, bidirectional=True, batch_first=True), ALL),
    "large": (lambda: nn.LSTM(3, 48, 2), STEPS),
    "last": (lambda: nn.GRU(3, 4, 3, batch_first=True, bias=False), HIDDEN),
    "relu": (lambda: nn.RNN(3, 4, 2, "relu", bidirectional=True), ALL),
}


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def check_operators(ours, theirs, *inputs):
    expected = theirs(*inputs)
    torch.testing.assert_close(as_tuple(bridge.optimize(ours)(*inputs)), expected)
    feeds = dict(zip(ours.signature.inputs, (x.numpy() for x in inputs), strict=True))
    for opset in (11, 22):
        file = bridge.export(ours, opset=opset)
        assert_same(run_onnxruntime(file, feeds), [y.detach().numpy() for y in expected])
    assert operators(file)[type(theirs.rnn).__name__] == theirs.rnn.num_layers
    assert bridge.convert(file).state_dict().keys() == theirs.state_dict().keys()


# The dynamo exporter unrolls an nn.RNN.
@pytest.mark.parametrize(
    ("name", "dynamo"),
    [
        *((name, False) for name in CASES),
        ("large", True),
        *(pytest.param(name, True, marks=pytest.mark.exhaustive) for name in ("stacked", "last")),
    ],
)
def test_it_is_the_original_s_layer(name, dynamo):
    torch.manual_seed(0)
    build, keep = CASES[name]
    theirs, x = Net(build(), keep).eval(), torch.randn(5, 2, 3)
    axis = int(not theirs.rnn.batch_first)
    free = {"dynamic_shapes": [{axis: "n"}]} if dynamo else {"dynamic_axes": {"x": {axis: "n"}}}
    ours = bridge.convert(torch_export(theirs, x, dynamo=dynamo, **free))
    assert [repr(each) for each in ours.children()] == [repr(theirs.rnn)]
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    x = torch.cat([x, -x], axis)
    for model in (ours, theirs):
        sum(y.square().sum() for y in as_tuple(model(x))).backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (ours, theirs)))
    check_operators(ours, theirs, x)


class Resuming(Net):
    def forward(self, x, h):
        y, last = self.rnn(x, (h, -h) if isinstance(self.rnn, nn.LSTM) else h)
        return y, *(last if isinstance(last, tuple) else [last])


@pytest.mark.parametrize("rnn", [nn.LSTM(3, 4, 2, bidirectional=True), nn.GRU(3, 4)], ids=repr)
def test_it_takes_its_initial_states_whole_and_contiguous(rnn):
    theirs, rows = Resuming(rnn, ALL).eval(), rnn.num_layers * (1 + rnn.bidirectional)
    inputs = torch.randn(5, 2, 3), torch.randn(4, 2, rows).permute(2, 1, 0)
    ours, seen = bridge.convert(torch_export(theirs, *inputs, dynamo=False)), []
    with ours.rnn.register_forward_pre_hook(lambda _, args: seen.extend(as_tuple(args[1]))):
        torch.testing.assert_close(ours(*inputs), theirs(*inputs))
    assert seen and all(state.is_contiguous() and len(state) == rows for state in seen)
    check_operators(ours, theirs, *inputs)


def test_keras_s_lstm():
    path = shared("exporters/keras-lstm/model.onnx")
    module = bridge.convert(path)
    (lstm,) = (each for each in module.modules() if type(each) is nn.LSTM)
    kinds = {type(each).__name__ for each in module.modules()}
    assert lstm.batch_first and not kinds & {"Transpose", "Squeeze", "Expand"}
    assert bridge.verify(path)


def squeezed_lstm(*extra_nodes, outputs=("y",), **attributes):
    nodes = [
        helper.make_node("LSTM", ["x", "w", "r"], ["steps"], hidden_size=2, **attributes),
        helper.make_node("Squeeze", ["steps", "axes"], ["y"]),
        *extra_nodes,
    ]
    weights = {"w": floats(1, 8, 3), "r": floats(1, 8, 2, seed=1), "axes": ints(1)}
    return make_model(nodes, {"x": floats(4, 2, 3)}, list(outputs), weights, dynamic=True)


@pytest.mark.parametrize(
    ("model", "is_stock"),
    [
        (squeezed_lstm(), True),
        (squeezed_lstm(clip=0.5), False),
        (squeezed_lstm(direction="reverse"), False),
        (squeezed_lstm(activations=["Sigmoid", "Relu", "Tanh"]), False),
        (squeezed_lstm(helper.make_node("Neg", ["w"], ["z"]), outputs="yz"), False),
    ],
)
def test_what_torch_s_layer_cannot_do_stays_a_wrapper(model, is_stock):
    module, x = bridge.convert(model), floats(4, 2, 3)
    assert any(type(each) is nn.LSTM for each in module.modules()) == is_stock
    results = [y.detach().numpy() for y in as_tuple(module(torch.from_numpy(x)))]
    assert_same(results, run_onnxruntime(model, {"x": x}))


def test_source_builds_it(tmp_path):
    check(bridge.convert(squeezed_lstm()), tmp_path, torch.randn(4, 2, 3))


def test_it_exports_with_a_free_length():
    module, x = bridge.convert(squeezed_lstm()), floats(7, 3, 3)
    example = (torch.zeros(4, 2, 3),)
    program = torch.export.export(module, example, dynamic_shapes=module.dynamic_shapes).module()
    (expected,) = run_onnxruntime(squeezed_lstm(), {"x": x})
    np.testing.assert_allclose(program(torch.from_numpy(x)).detach(), expected, atol=1e-6)


def test_keras_s_bidirectional_lstm():
    nodes = [
        helper.make_node("LSTM", [*"xwr"], ["both"], hidden_size=2, direction="bidirectional"),
        helper.make_node("Slice", ["both", "zero", "one", "one"], ["ahead"]),
        helper.make_node("Slice", ["both", "one", "two", "one"], ["back"]),
        helper.make_node("Reshape", ["back", "rows"], ["z"]),
        helper.make_node("Squeeze", ["ahead", "one"], ["y"]),
    ]
    weights = {"w": floats(2, 8, 3), "r": floats(2, 8, 2, seed=1), "rows": ints(0, 0, -1)}
    weights |= {"zero": ints(0), "one": ints(1), "two": ints(2)}
    feeds = {"x": floats(4, 3, 3)}
    file = make_model(nodes, feeds, ["y", "z"], weights, dynamic=True)
    module, expected = bridge.convert(file), run_onnxruntime(file, feeds)
    assert any(type(each) is nn.LSTM and each.bidirectional for each in module.modules())
    assert_same([y.detach().numpy() for y in module(torch.from_numpy(feeds["x"]))], expected)
    assert_same(run_onnxruntime(bridge.export(module), feeds), expected)
