"""torch's recurrent layers go through tools in a converted model that refuse them elsewhere."""

import copy

import onnx
import pytest
import torch
from torch import nn

import onnx2torch_bridge as bridge
from tests.passes.test_recurrent_layers import ALL, Net
from tests.passes.test_stock_layers import torch_export

LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4, 2, bidirectional=True, batch_first=True),
    "gru": lambda: nn.GRU(3, 4, bias=False),
    "relu": lambda: nn.RNN(3, 4, nonlinearity="relu", bidirectional=True),
    "tanh": lambda: nn.RNN(3, 4, 2),
}


def pair(name):
    torch.manual_seed(0)
    theirs = Net(LAYERS[name](), ALL).eval()
    free = {"x": {0: "a", 1: "b"}}
    file = torch_export(theirs, torch.randn(5, 2, 3), dynamo=False, dynamic_axes=free)
    ours = bridge.convert(file)
    assert type(ours.rnn) is type(theirs.rnn)
    return ours, theirs


def gradients(model, run, x):
    loss = sum(y.square().sum() for y in run(x))
    return torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("name", LAYERS)
def test_vmap_and_jacrev(name):
    ours, theirs = pair(name)
    xs = torch.randn(3, 5, 2, 3)
    expected = [torch.stack(parts) for parts in zip(*map(theirs, xs), strict=True)]
    torch.testing.assert_close(list(torch.func.vmap(copy.deepcopy(ours))(xs)), expected)
    jacobian = torch.autograd.functional.jacobian(theirs, xs[0])
    torch.testing.assert_close(torch.func.jacrev(ours)(xs[0]), jacobian)


@pytest.mark.parametrize("name", ["gru", pytest.param("lstm", marks=pytest.mark.exhaustive)])
def test_one_graph_serves_every_length(name):
    ours, theirs = pair(name)
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=backend)
    for x in torch.randn(5, 2, 3), torch.randn(7, 6, 3):
        torch.testing.assert_close(compiled(x), theirs(x))
    torch.testing.assert_close(gradients(ours, compiled, x), gradients(theirs, theirs, x))
    assert len(graphs) == 1
    assert not torch._dynamo.config.allow_rnn


@pytest.mark.parametrize("strict", [False, True])
def test_export_leaves_the_length_free(strict):
    ours, theirs = pair("relu")
    example, x = (torch.randn(5, 2, 3),), torch.randn(7, 6, 3)
    program = torch.export.export(ours, example, dynamic_shapes=ours.dynamic_shapes, strict=strict)
    torch.testing.assert_close(program.module()(x), theirs(x))


def test_plain_compiling_keeps_torch_s_kernel():
    ours, theirs = pair("gru")
    x = torch.randn(5, 2, 3)
    compiled = torch.compile(ours, backend="eager")
    torch.testing.assert_close(compiled(x), theirs(x), rtol=0, atol=0)


@pytest.mark.parametrize("tool", ["export", pytest.param("compile", marks=pytest.mark.exhaustive)])
def test_a_layer_in_a_branch(tool):
    file = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        net (float[t, 2, 1] x) => (float[t, 2, 1] y)
        <float[1, 4, 1] w = {1, 2, 3, 4}, float[1, 4, 1] r = {4, 3, 2, 1}, int64[1] one = {1}> {
            total = ReduceSum<keepdims = 0>(x)
            zero = Constant<value = float {0}>()
            is_positive = Greater(total, zero)
            y = If(is_positive) <
                then_branch = recur () => (float[t, 2, 1] a) {
                    steps = LSTM<hidden_size = 1>(x, w, r)
                    a = Squeeze(steps, one)
                },
                else_branch = negate () => (float[t, 2, 1] b) { b = Neg(x) }>
        }""")
    model = bridge.convert(file)
    assert any(type(each) is nn.LSTM for each in model.modules())
    if tool == "export":
        example = (torch.rand(5, 2, 1),)
        run = torch.export.export(model, example, dynamic_shapes=model.dynamic_shapes).module()
    else:
        run = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    for x in torch.rand(7, 2, 1), -torch.rand(4, 2, 1):
        torch.testing.assert_close(run(x), model(x))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.LSTM(3, 3), nn.GRU(3, 3)])

    def forward(self, x, h):
        y, (last, _) = self.layers[0](x, (h, -h))
        return self.layers[1](y + x, last)[0]


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = Stack()

    def forward(self, x, h):
        return self.stack(x.exp(), h).sin()


def test_layers_in_a_block_s_list_with_given_states():
    theirs, x, h = Outer().eval(), torch.randn(5, 2, 3), torch.randn(1, 2, 3)
    ours = bridge.convert(torch_export(theirs, x, h, dynamo=False, dynamic_axes={"x": {0: "t"}}))
    assert [type(each) for each in ours.stack.layers] == [nn.LSTM, nn.GRU]
    jacobian = torch.autograd.functional.jacobian(theirs, (x, h))
    torch.testing.assert_close(torch.func.jacrev(ours, (0, 1))(x, h), jacobian)
    program = torch.export.export(ours, (x, h), dynamic_shapes=ours.dynamic_shapes).module()
    x = torch.randn(8, 2, 3)
    torch.testing.assert_close(program(x, h), theirs(x, h))
