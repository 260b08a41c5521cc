import numpy as np
import pytest
import torch
from onnx.helper import make_node

import onnx2torch_bridge as bridge
from tests.helpers import assert_matches_onnxruntime, floats, ints, make_model


def mean(scale, outputs=("y",), **attributes):
    nodes = [
        make_node("ReduceSum", ["x", "axes"], ["sum"], **attributes),
        make_node("Mul", ["scale", "sum"], ["y"]),
    ]
    weights = {"axes": ints(1), "scale": np.float32(scale)}
    return make_model(nodes, {"x": floats(2, 512)}, outputs, weights)


def test_a_sum_too_large_for_half_still_gives_its_mean():
    module = bridge.convert(mean(1 / 512)).half()
    assert module(torch.full((2, 512), 300.0).half()).tolist() == [[300], [300]]


@pytest.mark.parametrize(
    "model",
    [
        mean(0.25),
        mean(0.25, keepdims=0),
        mean(0.25, ["y", "sum"]),
        mean([[[0.25]]]),
        mean([0.5, 2]),
    ],
)
def test_results_stay_the_same(model):
    feeds = {"x": floats(2, 512)}
    assert_matches_onnxruntime(model, feeds)
    exported = bridge.export(bridge.convert(model), check=True)
    assert [node.op_type for node in exported.graph.node] == ["ReduceSum", "Mul"]
