import numpy as np
import pytest
from onnx import TensorProto, defs, helper

import onnx2torch_bridge as bridge
from tests.helpers import (
    assert_matches_onnxruntime,
    assert_same,
    floats,
    ints,
    node_model,
    run_bridge,
)
from tests.ops import window_spec

MODES = ["constant", "reflect", "edge", "wrap"]
TYPES = [name[7:-1] for name in defs.get_schema("Pad").type_constraints[0].allowed_type_strs]


def of_type(values, name):
    if name == "string":
        return np.array(values).astype(str).astype(object)
    dtype = helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(name.upper()))
    return np.array(values, np.float32).astype(dtype)


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("mode", MODES)
def test_every_element_type(name, mode):
    low = 2 if name == "float8e8m0" else 0  # It has no zero.
    data, pads = np.array([[[1, low, low], [low, 1, 1]]]), ints(0, 1, -1, 0, 0, 3)
    (expected,) = window_spec.pad({"mode": mode}, data, pads, 1)
    inputs = [of_type(data, name), pads, of_type(1, name)]
    for constant in [(1, 2), ()][: 1 + (mode == "constant")]:
        model, feeds = node_model("Pad", inputs, {"mode": mode}, constant=constant, opset=25)
        assert_same(run_bridge(model, feeds), [of_type(expected, name)])


def test_strings_are_padded_with_empty_ones():
    texts = np.array(["a", "b"], object)
    assert run_bridge(*node_model("Pad", [texts, ints(1, 0)]))[0].tolist() == ["", "a", "b"]
    assert run_bridge(*node_model("CenterCropPad", [texts, ints(3)]))[0].tolist() == ["a", "b", ""]


@pytest.mark.parametrize("value", [np.int64(2**62 + 1), np.uint64(2**64 - 3), np.float32("-inf")])
@pytest.mark.parametrize("constant", [(1, 2), ()])
def test_the_constant_is_exact(value, constant):
    inputs = [np.ones(1, value.dtype), ints(1, 0), value]
    (padded,) = run_bridge(*node_model("Pad", inputs, constant=constant))
    assert padded.tolist() == [value, 1]


@pytest.mark.parametrize("attributes", [{}, {"value": 1.5}, {"mode": "reflect"}, {"mode": "edge"}])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("opset", "name"), [(1, "paddings"), (2, "pads"), (10, "pads")])
def test_pads_and_value_were_attributes(attributes, dtype, opset, name):
    data, pads = floats(3, 4, dtype=dtype), [0, 2, 1, -1]
    model, feeds = node_model("Pad", [data], attributes | {name: pads}, opset=opset)
    expected = window_spec.pad(attributes, data, ints(*pads), attributes.get("value"))
    assert_same(run_bridge(model, feeds), expected)


@pytest.mark.parametrize(
    "inputs",
    [
        [floats(0, 3), ints(1, 0, 1, 2), np.float32(4)],
        [floats(2, 3), ints(0, 1, 0, 0), floats(1)],
        [floats(2, 3), ints(0, -3, 0, 0)],
        [floats(2, 3), ints(0, -4, 0, 3), np.float32(4)],
        [floats(2, 3), ints(1, 2), None, ints(-1)],
    ],
)
@pytest.mark.parametrize("constant", [(1, 2, 3), ()])
def test_edges_of_constant_padding(inputs, constant):
    assert_matches_onnxruntime(*node_model("Pad", inputs, constant=constant))


@pytest.mark.parametrize("mode", MODES)
def test_a_scalar_and_an_empty_batch(mode):
    assert_same(run_bridge(*node_model("Pad", [floats(), ints()], {"mode": mode})), [floats()])
    inputs = [floats(0, 2, 3), ints(0, 0, 1, 0, 0, 2)]
    assert_same(run_bridge(*node_model("Pad", inputs, {"mode": mode})), [floats(0, 2, 6)])


@pytest.mark.parametrize(
    ("inputs", "mode", "message"),
    [
        ([floats(2, 3), ints(1, 1)], "constant", "2 pads for 2 axes"),
        ([floats(2, 3), ints(1, 1), None, ints(2)], "constant", "axes"),
        ([floats(2, 3), ints(1, 1, 1, 1), None, ints(1, -1)], "constant", "distinct"),
        ([floats(2), ints(-2, 1)], "edge", "empty"),
        ([floats(2), ints(-2, -1)], "constant", "negative"),
        ([floats(2), ints(1, 1)], "symmetric", "mode"),
    ],
)
def test_malformed_nodes_are_refused(inputs, mode, message):
    with pytest.raises(bridge.BridgeError, match=message):
        run_bridge(*node_model("Pad", inputs, {"mode": mode}))


@pytest.mark.parametrize("target", [(1, 8), (2, 7), (5, 4), (8, 3), (9, 2)])
@pytest.mark.parametrize("axes", [[0, 1], [-1, 0]])
def test_center_crop_pad(target, axes):
    inputs = [floats(5, 4, 6), ints(*target)]
    assert_matches_onnxruntime(*node_model("CenterCropPad", inputs, {"axes": axes}))
