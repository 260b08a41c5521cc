import pytest
from onnx.helper import make_node

import onnx2torch_bridge as bridge
from tests.helpers import assert_matches_onnxruntime, floats, make_model


@pytest.mark.parametrize(
    ("peak_of", "peak", "total", "last", "is_fused"),
    [
        ("x", {"axes": [1]}, {"axes": [1]}, ["shifted", "log"], True),
        ("y", {"axes": [1]}, {"axes": [1]}, ["shifted", "log"], False),
        ("x", {"axes": [1]}, {"axes": [0]}, ["shifted", "log"], False),
        ("x", {"axes": [0, 1]}, {"axes": [0, 1]}, ["shifted", "log"], False),
        ("x", {"axes": [1]}, {"axes": [1], "keepdims": 0}, ["shifted", "log"], False),
        ("x", {"axes": [1]}, {"axes": [1]}, ["log", "shifted"], False),
        ("x", {"axes": [1]}, {"axes": [1]}, ["x", "log"], False),
    ],
)
def test_only_the_same_function_is_fused(peak_of, peak, total, last, is_fused):
    nodes = [
        make_node("ReduceMax", [peak_of], ["peak"], **peak),
        make_node("Sub", ["x", "peak"], ["shifted"]),
        make_node("Exp", ["shifted"], ["exp"]),
        make_node("ReduceSum", ["exp"], ["total"], **total),
        make_node("Log", ["total"], ["log"]),
        make_node("Sub", last, ["out"]),
    ]
    feeds = {"x": floats(3, 3), "y": floats(3, 3, seed=1)}
    model = make_model(nodes, feeds, ["out"], opset=11)
    kinds = [type(child).__name__ for child in bridge.convert(model).children()]
    assert (kinds == ["LogSoftmax"]) == is_fused
    assert_matches_onnxruntime(model, feeds)
