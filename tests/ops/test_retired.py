"""The experimental operators that ONNX dropped, against onnxruntime."""

import numpy as np
import pytest
from onnx.helper import make_node

import onnx2torch_bridge as bridge
from onnx2torch_bridge.compare import Tolerance
from onnx2torch_bridge.errors import UnsupportedError
from tests.helpers import (
    assert_matches_onnxruntime,
    assert_same,
    floats,
    ints,
    make_model,
    node_model,
    run_bridge,
    run_onnxruntime,
)
from tests.ops.microsoft_support import assert_trains_optimizes_and_exports

X = floats(2, 3, 5, 6)
SCALER = {"scale": 0.5, "bias": [0.1, -0.2, 0.3]}


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("Affine", {}),
        ("Affine", {"alpha": 1.5, "beta": -0.2}),
        ("Crop", {"border": [1, 0, 0, 2]}),
        ("Crop", {"border": [0, 1, 2, 0]}),
        ("Crop", {"border": [2, 1, 1, 1], "scale": [2, 4]}),
        ("ImageScaler", SCALER),
        ("MeanVarianceNormalization", {"across_channels": 0}),
        ("MeanVarianceNormalization", {"across_channels": 1, "normalize_variance": 1}),
        ("MeanVarianceNormalization", {"normalize_variance": 0}),
        ("MemcpyFromHost", {}),
        ("MemcpyToHost", {}),
        ("ParametricSoftplus", {"alpha": 0.7, "beta": 40.0}),
        ("Scale", {"scale": -2.0}),
        ("ScaledTanh", {"alpha": 1.7, "beta": 0.6}),
        ("ThresholdedRelu", {"alpha": 0.3}),
    ],
    ids=str,
)
def test_after_a_layer_that_trains(op_type, attributes):
    nodes = [make_node("Conv", ["x", "w"], ["h"]), make_node(op_type, ["h"], ["y"], **attributes)]
    model = make_model(nodes, {"x": X}, ["y"], {"w": floats(3, 3, 1, 1)}, opset=8)
    assert_matches_onnxruntime(model, {"x": X})
    assert_trains_optimizes_and_exports(model, {"x": X}, 1, run_onnxruntime)


@pytest.mark.parametrize("axes", [[], [ints(3, 1)]])
def test_dynamic_slice(axes):
    model, feeds = node_model("DynamicSlice", [X, ints(1, -2), ints(-1, 99), *axes], opset=9)
    assert_matches_onnxruntime(model, feeds)
    assert_trains_optimizes_and_exports(model, feeds, 0, run_onnxruntime)


def test_in_half_precision_as_winml_writes_them():
    nodes = [make_node("ImageScaler", [x], [y], **SCALER) for x, y in ("xh", "hy")]
    (expected,) = run_onnxruntime(make_model(nodes, {"x": X}, ["y"], opset=7), {"x": X})
    feeds = {"x": X.astype(np.float16)}
    model, tolerance = make_model(nodes, feeds, ["y"], opset=7), Tolerance(rtol=1e-2, atol=1e-3)
    exported = bridge.export(bridge.convert(model))
    for actual in (run_bridge(model, feeds), run_onnxruntime(exported, feeds)):
        assert_same(actual, [expected.astype(np.float16)], tolerance)


@pytest.mark.parametrize(
    ("op_type", "attributes", "message"),
    [
        ("Affine", {"gamma": 1.0}, "gamma"),
        ("Affine", {"alpha": [1.0, 2.0]}, "number"),
        ("ScaledTanh", {"alpha": 1.0}, "beta"),
        ("Crop", {"border": [1, 1]}, "border"),
    ],
)
def test_refusals(op_type, attributes, message):
    with pytest.raises(UnsupportedError, match=f"the_node.*{message}"):
        bridge.convert(node_model(op_type, [X], attributes, opset=8)[0])
