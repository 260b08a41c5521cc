import pickle

import numpy as np
import pytest
import torch

import onnx2torch_bridge as bridge
from onnx2torch_bridge.compare import Tolerance
from onnx2torch_bridge.ops.nn import recurrent
from tests.helpers import assert_same, floats, node_model, run_bridge, run_onnxruntime

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
FUNCTIONS = {"RNN": 1, "GRU": 2, "LSTM": 3}
# How many of alpha and beta each takes.
ACTIVATIONS = {"Relu": 0, "Tanh": 0, "Sigmoid": 0, "Softsign": 0, "Softplus": 0, "Elu": 1}
ACTIVATIONS |= {"LeakyRelu": 1, "ThresholdedRelu": 1, "Affine": 2, "ScaledTanh": 2}
ACTIVATIONS |= {"HardSigmoid": 2}
HIDDEN = 3


def operands(name, steps=4, batch=2, directions=1, seed=0):
    rows, state = GATES[name] * HIDDEN, (directions, batch, HIDDEN)
    shapes = [(steps, batch, 5), (directions, rows, 5), (directions, rows, HIDDEN)]
    shapes += [(directions, 2 * rows), None, state]
    shapes += [state, (directions, 3 * HIDDEN)] if name == "LSTM" else []
    return [shape and floats(*shape, seed=seed + i) / 2 for i, shape in enumerate(shapes)]


def recurrent_model(name, inputs, attributes, **options):
    options.setdefault("outputs", 3 if name == "LSTM" else 2)
    return node_model(name, inputs, {"hidden_size": HIDDEN, **attributes}, **options)


def draw_recurrent(seed):
    rng = np.random.default_rng(seed)
    name = list(GATES)[seed % 3]
    direction = str(rng.choice(["forward", "reverse", "bidirectional"]))
    directions = 1 + (direction == "bidirectional")
    steps, batch = rng.integers(1, 5, 2)
    inputs = operands(name, steps, batch, directions, seed)
    inputs[4] = rng.integers(0, steps + 1, batch).astype(np.int32)
    for index in range(3, len(inputs)):
        if rng.random() < (0.7 if index == 7 else 0.4):
            inputs[index] = None
    attributes = {"direction": direction}
    if rng.random() < 0.2:
        attributes["clip"] = 0.6
    if name == "GRU":
        attributes["linear_before_reset"] = int(rng.random() < 0.6)
    if name == "LSTM":
        attributes["input_forget"] = int(rng.random() < 0.2)
    if rng.random() < 0.35:
        names = rng.choice(list(ACTIVATIONS), FUNCTIONS[name] * directions).tolist()
        attributes["activations"] = names
        for place, key in enumerate(("activation_alpha", "activation_beta")):
            if count := sum(ACTIVATIONS[each] > place for each in names):
                attributes[key] = rng.uniform(0.1, 0.9, count).tolist()
    outputs = int(rng.integers(1, 4 if name == "LSTM" else 3))
    constant = (1, 2, 3, 7) if rng.random() < 0.5 else ()
    return recurrent_model(name, inputs, attributes, outputs=outputs, constant=constant)


@pytest.mark.parametrize("seed", range(120))
def test_random_attributes(seed):
    model, feeds = draw_recurrent(seed)
    assert_same(run_bridge(model, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("name", GATES)
def test_batch_first_layout(name):
    inputs, attributes = operands(name, directions=2)[:7], {"direction": "bidirectional"}
    inputs[4] = np.array([4, 2], np.int32)
    y, *last = run_onnxruntime(*recurrent_model(name, inputs, attributes))
    swapped = [a.swapaxes(0, 1) if i in (0, 5, 6) else a for i, a in enumerate(inputs)]
    actual = run_bridge(*recurrent_model(name, swapped, {**attributes, "layout": 1}))
    assert_same(actual, [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in last)])


@pytest.mark.parametrize("name", GATES)
@pytest.mark.parametrize("opset", [1, 3])
def test_first_opsets(name, opset):
    inputs = operands(name)
    actual = run_bridge(*recurrent_model(name, inputs, {"output_sequence": 1}, opset=opset))
    assert_same(actual, run_onnxruntime(*recurrent_model(name, inputs, {})))


@pytest.mark.parametrize("name", GATES)
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_element_types(name, dtype):
    inputs = operands(name)[:4]
    expected = run_onnxruntime(*recurrent_model(name, inputs, {}))
    actual = run_bridge(*recurrent_model(name, [a.astype(dtype) for a in inputs], {}))
    tolerance = Tolerance(rtol=0, atol=max(1e-5, 4 * np.finfo(dtype).eps))
    assert_same(actual, [a.astype(dtype) for a in expected], tolerance)


@pytest.mark.parametrize("name", GATES)
@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (3, 0)])
def test_empty_inputs(name, steps, batch):
    y, h, *_ = run_bridge(*recurrent_model(name, operands(name, steps, batch)[:4], {}))
    assert (y.shape, h.shape) == ((steps, 1, batch, HIDDEN), (1, batch, HIDDEN))


@pytest.mark.parametrize("name", GATES)
@pytest.mark.parametrize("clip", [None, 50.0])
def test_gradients(name, clip):
    extra = {"linear_before_reset": 1} if name == "GRU" else {}
    layer = pickle.loads(pickle.dumps(getattr(recurrent, name)(clip=clip, **extra)))
    tensors = [torch.tensor(a).double().requires_grad_() for a in operands(name, steps=2)[:4]]
    assert torch.autograd.gradcheck(layer, tensors, fast_mode=True)


@pytest.mark.parametrize(
    ("name", "kernel"), [("RNN", "rnn_tanh"), ("GRU", "gru"), ("LSTM", "lstm")]
)
def test_usual_attributes_reach_the_fused_kernel(name, kernel, monkeypatch):
    calls, original = [], getattr(torch, kernel)
    monkeypatch.setattr(torch, kernel, lambda *args: calls.append(args) or original(*args))
    attributes = {"linear_before_reset": 1} if name == "GRU" else {}
    run_bridge(*recurrent_model(name, operands(name)[:7], attributes))
    assert len(calls) == 1


@pytest.mark.parametrize(
    "attributes",
    [
        {"activations": ["Swish"]},
        {"activations": ["ScaledTanh"]},
        {"activations": ["Tanh"], "direction": "bidirectional"},
        {"direction": "bidirectional"},
        {"hidden_size": 7},
    ],
)
def test_malformed_nodes_are_refused(attributes):
    with pytest.raises(bridge.BridgeError, match=next(iter(attributes)).rstrip("s")):
        run_bridge(*recurrent_model("RNN", operands("RNN"), attributes))


@pytest.mark.parametrize("name", ["RNN", "LSTM"])
def test_vmap(name):
    layer = getattr(recurrent, name)(outputs=1)
    x, *weights = map(torch.tensor, operands(name)[:4])
    mapped = torch.vmap(lambda each: layer(each, *weights))(torch.stack([x, -x]))
    torch.testing.assert_close(mapped[1], layer(-x, *weights))
