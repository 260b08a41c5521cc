"""Files that onnxruntime runs are converted or unsupported, and never called invalid."""

import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import onnx2torch_bridge as bridge
from onnx2torch_bridge.errors import UnsupportedError
from onnx2torch_bridge.ir_tools.schemas import newest_schema
from onnx2torch_bridge.ops.registry import built_in, convention
from tests.helpers import (
    assert_matches_onnxruntime,
    assert_same,
    floats,
    ints,
    node_model,
    run_bridge,
    run_onnxruntime,
)

ML = "ai.onnx.ml"


def test_no_class_requires_more_inputs_than_onnxruntime_does():
    schemas = {(schema.domain, schema.name): schema for schema in get_all_operator_schema()}
    stricter = [
        key
        for key, cls in built_in().items()
        if key in schemas
        and newest_schema(*key) is None
        and convention(cls).required_inputs > schemas[key].min_input
    ]
    assert not stricter


def test_an_input_that_onnxruntime_added_is_unsupported():
    inputs = [floats(1, 2, 4), floats(4, 12), None, None, None, None, ints(0)]
    model, _ = node_model("Attention", inputs, {"num_heads": 1}, domain="com.microsoft")
    with pytest.raises(UnsupportedError, match=r"7 inputs on node 'the_node'.*register_op"):
        bridge.convert(model)


def test_a_file_saved_for_one_machine_is_told_how_to_save_it_again():
    model, _ = node_model("ReorderInput", [floats(1, 8, 2, 2)], domain="com.microsoft.nchwc")
    with pytest.raises(UnsupportedError, match=r"the_node.*ORT_ENABLE_EXTENDED"):
        bridge.convert(model)


def without_import(model):
    (entry,) = (entry for entry in model.opset_import if entry.domain == ML)
    model.opset_import.remove(entry)
    return model


def test_a_domain_that_is_not_imported():
    model, feeds = node_model(
        "Scaler", [floats(2, 3)], {"offset": [1.0], "scale": [2.0]}, domain=ML
    )
    assert_matches_onnxruntime(without_import(model), feeds)


STUMP = {
    "n_targets": 1,
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_featureids": [0, 0, 0],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_values": [0.0, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
    "target_treeids": [0, 0],
    "target_nodeids": [1, 2],
    "target_ids": [0, 0],
    "target_weights": [3.0, 5.0],
}


@pytest.mark.parametrize(
    ("op_type", "x", "attributes"),
    [
        ("TreeEnsembleRegressor", floats(4, 2), STUMP),
        ("LabelEncoder", ints(1, 0), {"classes_strings": ["a", "b"]}),
    ],
)
def test_the_missing_opset_is_one_that_has_the_node(op_type, x, attributes):
    model, feeds = node_model(op_type, [x], attributes, domain=ML)
    expected = run_onnxruntime(model, feeds)
    assert_same(run_bridge(without_import(model), feeds), expected)
    assert_same(run_onnxruntime(bridge.export(bridge.convert(model)), feeds), expected)
