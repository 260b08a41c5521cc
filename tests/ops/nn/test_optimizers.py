import numpy as np
import pytest
from onnx import helper

import onnx2torch_bridge as bridge
from tests.helpers import assert_same, floats, make_model, node_model, run_bridge, run_reference

TRAINING = "ai.onnx.preview.training"
MOMENTUM = {"alpha": 0.9, "beta": 0.3, "norm_coefficient": 0.1}


@pytest.mark.parametrize("step", [0, 3])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("op_type", "states", "attributes"),
    [
        ("Adagrad", 1, {"decay_factor": 0.2, "epsilon": 0.01, "norm_coefficient": 0.1}),
        ("Adam", 2, {"epsilon": 0.01, "norm_coefficient": 0.1, "norm_coefficient_post": 0.2}),
        ("Momentum", 1, {"mode": "standard", **MOMENTUM}),
        ("Momentum", 1, {"mode": "nesterov", **MOMENTUM}),
    ],
)
def test_steps(step, dtype, op_type, states, attributes):
    tensors = [abs(floats(2, 3, seed=seed, dtype=dtype)) for seed in range(2 + states)]
    inputs = [dtype(0.1), np.int64(step), *tensors]
    case = node_model(op_type, inputs, attributes, outputs=1 + states, domain=TRAINING)
    assert_same(run_bridge(*case), [each.astype(dtype) for each in run_reference(*case)])


def gradient(inputs, outputs, **attributes):
    return helper.make_node("Gradient", inputs, outputs, domain=TRAINING, **attributes)


X, OTHER, W = floats(3), floats(3, seed=1), floats(3, seed=2)
CUBE = [
    helper.make_node("Mul", ["x", "x"], ["square"]),
    helper.make_node("Mul", ["square", "x"], ["cube"]),
    helper.make_node("Mul", ["cube", "w"], ["y"]),
]


def differentiate(nodes, outputs):
    feeds = {"x": X, "other": OTHER}
    return run_bridge(make_model([*CUBE, *nodes], feeds, outputs, {"w": W}), feeds)


def test_gradient_is_taken_at_the_inputs_and_not_at_the_named_values():
    node = gradient(["other", "w"], ["dx", "dw"], xs=["x", "w"], y="y")
    assert_same(differentiate([node], ["dx", "dw"]), [3 * OTHER**2 * W, OTHER**3])


def test_gradient_of_an_intermediate_value_with_a_skipped_output():
    node = gradient(["w", "square", "x"], ["", "d"], xs=["w", "square"], zs=["x"], y="y")
    assert_same(differentiate([node], ["d", "y"]), [X * W, X**3 * W])


def test_second_derivative_with_a_weight_that_is_not_named():
    nodes = [gradient(["x"], ["d"], xs=["x"], y="y"), gradient(["x"], ["dd"], xs=["x"], y="d")]
    assert_same(differentiate(nodes, ["d", "dd"]), [3 * X**2 * W, 6 * X * W])


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"xs": ["x"], "y": "nothing"}, "no value 'nothing'"),
        ({"xs": ["x", "w"], "y": "y"}, "one value for each input"),
        ({"xs": ["x"], "y": "d"}, "own result"),
    ],
)
def test_malformed_gradients_are_refused(attributes, message):
    with pytest.raises(bridge.BridgeError, match=message):
        differentiate([gradient(["x"], ["d"], **attributes)], ["d"])
