import numpy as np
import pytest
import torch
from onnx.helper import make_node

from onnx2torch_bridge import BridgeError, backend
from tests.helpers import assert_same, floats, ints, node_model

X = floats(2, 3)


def test_inputs_come_as_one_array_a_list_or_a_dict():
    prepared = backend.prepare(node_model("Neg", [X])[0])
    for inputs in (X, [X], {"in0": X}):
        results = prepared.run(inputs)
        assert_same(results[0], -X)
        assert_same(results["out0"], -X)


def test_run_node_reads_the_opset_that_is_asked_for():
    x, node = floats(2, 3, 4), make_node("Softmax", ["x"], ["y"])
    assert_same(backend.run_node(node, [x])[0].sum(2), np.ones((2, 3), np.float32))
    assert_same(
        backend.run_node(node, [x], opset_version=11)[0].sum((1, 2)), np.ones(2, np.float32)
    )


@pytest.mark.parametrize(
    ("given", "declared"),
    [
        (np.array([0.1]), np.float32),
        (ints(7), np.int32),
        (ints(7), np.float32),
        (np.array([2.0]), np.int64),
    ],
)
def test_inputs_are_cast_where_only_rounding_is_lost(given, declared):
    model, _ = node_model("Identity", [np.zeros(1, declared)])
    assert_same(backend.run_model(model, [given])[0], given.astype(declared))


@pytest.mark.parametrize(
    ("given", "declared"),
    [
        (np.array([0.5]), np.int64),
        (ints(2**40), np.int32),
        (ints(-1), np.uint64),
        (np.array([1e300]), np.float32),
        (ints(2), np.bool_),
        (np.array(["1"]), np.float32),
    ],
)
def test_a_cast_that_changes_values_is_refused(given, declared):
    model, _ = node_model("Identity", [np.zeros(1, declared)])
    with pytest.raises(BridgeError, match="'in0' must be"):
        backend.run_model(model, [given])


def test_results_do_not_share_memory_with_inputs():
    x = X.copy()
    backend.run_model(node_model("Identity", [x])[0], [x])[0][:] = 0
    assert_same(x, X)


def test_devices():
    assert backend.supports_device("CPU") and not backend.supports_device("TPU")
    assert backend.supports_device("CUDA") == torch.cuda.is_available()
    with pytest.raises(BridgeError, match="CUDA:99"):
        backend.prepare(node_model("Neg", [X])[0], "CUDA:99")
