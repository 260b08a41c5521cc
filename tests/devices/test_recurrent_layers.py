"""cuDNN wants contiguous states, and the weights in one block."""

import numpy as np
import pytest
import torch
from onnx import helper

import onnx2torch_bridge as bridge
from model_zoo.fake_gpu import CUDA, fake_cuda
from model_zoo.gpu import run_on_gpu
from tests.helpers import floats, ints, make_model

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


pytestmark = pytest.mark.filterwarnings("error:RNN module weights are not part")


@pytest.mark.parametrize("op_type", GATES)
def test_a_stock_layer_on_gpu(op_type, gpu):
    width, options = 3 * GATES[op_type], {"linear_before_reset": 1} if op_type == "GRU" else {}
    weights = {"w": floats(1, width, 4), "r": floats(1, width, 3), "b": floats(1, 2 * width)}
    nodes = [
        helper.make_node(op_type, ["x", "w", "r", "b"], ["steps"], hidden_size=3, **options),
        helper.make_node("Squeeze", ["steps", "axes"], ["y"]),
    ]
    x = torch.from_numpy(floats(5, 2, 4))
    module = bridge.convert(make_model(nodes, {"x": x.numpy()}, ["y"], weights | {"axes": ints(1)}))
    assert any(isinstance(each, torch.nn.RNNBase) for each in module.modules())
    np.testing.assert_allclose(run_on_gpu(module, [x], gpu).outputs, module(x).detach(), 1e-4, 1e-5)


@pytest.mark.parametrize("is_constant", [True, False], ids=["weights", "inputs"])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("op_type", GATES)
def test_a_transposed_state_on_gpu(op_type, direction, is_constant, gpu):
    count, width = 1 + (direction == "bidirectional"), 3 * GATES[op_type]
    weights = {"w": floats(count, width, 4), "r": floats(count, width, 3)}
    weights["b"] = floats(count, 2 * width)
    feeds = {"x": floats(5, 2, 4), "state": floats(3, 2, count), **({} if is_constant else weights)}
    inputs = ["x", "w", "r", "b", "", "h", *["h"] * (op_type == "LSTM")]
    options = {"linear_before_reset": 1} if op_type == "GRU" else {}
    nodes = [
        helper.make_node("Transpose", ["state"], ["h"]),
        helper.make_node(op_type, inputs, ["y"], hidden_size=3, direction=direction, **options),
    ]
    module = bridge.convert(make_model(nodes, feeds, ["y"], weights if is_constant else {}))
    given = list(map(torch.from_numpy, feeds.values()))
    actual = run_on_gpu(module, given, gpu).outputs
    np.testing.assert_allclose(actual, module(*given).detach(), 1e-4, 1e-5)


def test_the_fake_device_holds_to_these_rules(fake_gpu):
    layer = torch.nn.GRU(4, 3).requires_grad_(False)
    with fake_cuda():
        layer, x, state = (
            each.to(CUDA) for each in (layer, torch.ones(5, 2, 4), torch.ones(3, 2, 1))
        )
        assert layer(x)[0].shape == (5, 2, 3)
        with pytest.raises(RuntimeError, match="not contiguous"):
            layer(x, state.permute(2, 1, 0))
        apart = [weight.clone() for weight in layer.parameters()]
        with pytest.raises(RuntimeError, match="not one block"):
            torch.gru(x, x.new_zeros(1, 2, 3), apart, True, 1, 0.0, False, False, False)
