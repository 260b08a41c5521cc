import pickle

import numpy as np
import pytest
import torch
from onnx import numpy_helper

import onnx2torch_bridge as bridge
from onnx2torch_bridge.ops.ml import forest
from tests.helpers import assert_matches_onnxruntime, assert_same, node_model, run_bridge

ML = "ai.onnx.ml"
MODES = [f"BRANCH_{mode}" for mode in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]


def model_of(op_type, x, attributes, version=3):
    outputs = 2 if op_type.endswith("Classifier") else 1
    return node_model(
        op_type, [x], attributes, outputs=outputs, domain=ML, domains={ML: version}, dynamic=True
    )


def rows(dtype=np.float32, count=60):
    """Small integers, so that values often equal thresholds."""
    rng = np.random.default_rng(1)
    x = rng.integers(-2, 3, (count, 4)).astype(dtype)
    if x.dtype.kind == "f":
        x.flat[::7], x.flat[3::19], x.flat[5::23] = np.nan, np.inf, -np.inf
    return x


def random_forest(prefix, targets, *, modes=MODES, votes=1, low=-1.0, high=1.0):
    rng = np.random.default_rng(0)
    nodes, cast = [], []
    for tree, depth in enumerate((3, 0, 5, 2)):
        pending, count = [(0, depth)], 1
        while pending:
            node, left = pending.pop(0)
            if left == 0 or (node and rng.random() < 0.2):
                nodes.append((tree, node, "LEAF", 0, 0.0, 0, 0, 0))
                for target in rng.permutation(targets)[:votes].tolist():
                    cast.append((tree, node, target, rng.uniform(low, high)))
                continue
            feature, threshold, missing = rng.integers((0, -2, 0), (4, 3, 2)).tolist()
            mode = str(rng.choice(modes))
            nodes.append((tree, node, mode, feature, float(threshold), count, count + 1, missing))
            pending += [(count, left - 1), (count + 1, left - 1)]
            count += 2
    names = "treeids nodeids modes featureids values truenodeids falsenodeids"
    names = [f"nodes_{name}" for name in (*names.split(), "missing_value_tracks_true")]
    names += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    columns = [*zip(*nodes, strict=True), *zip(*cast, strict=True)]
    return dict(zip(names, map(list, columns), strict=True))


def stump(**changes):
    return {
        "nodes_treeids": [0, 0, 0],
        "nodes_nodeids": [0, 1, 2],
        "nodes_featureids": [0, 0, 0],
        "nodes_values": [0.1, 0.0, 0.0],
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0],
        "n_targets": 1,
        "target_treeids": [0, 0],
        "target_nodeids": [1, 2],
        "target_ids": [0, 0],
        "target_weights": [1.0, 2.0],
        **changes,
    }


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize(("targets", "votes"), [(1, 1), (3, 2), (12, 2)])
def test_regressor_aggregates(aggregate, targets, votes):
    attributes = random_forest("target", targets, votes=votes)
    attributes.update(n_targets=targets, aggregate_function=aggregate)
    assert_matches_onnxruntime(*model_of("TreeEnsembleRegressor", rows(), attributes))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("version", [1, 3])
def test_each_mode_alone(mode, version):
    attributes = random_forest("target", 1, modes=[mode]) | {"n_targets": 1}
    assert_matches_onnxruntime(*model_of("TreeEnsembleRegressor", rows(), attributes, version))
    del attributes["nodes_missing_value_tracks_true"]
    attributes["nodes_values"][0] = np.nan
    assert_matches_onnxruntime(*model_of("TreeEnsembleRegressor", rows(), attributes, version))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, np.int32])
@pytest.mark.parametrize("post_transform", TRANSFORMS)
def test_classifier(dtype, post_transform):
    attributes = random_forest("class", 3, votes=2, low=0.01, high=0.1)
    attributes.update(classlabels_strings=["a", "b", "c"], post_transform=post_transform)
    assert_matches_onnxruntime(*model_of("TreeEnsembleClassifier", rows(dtype), attributes))


@pytest.mark.parametrize("low", [0.0, -0.3])
@pytest.mark.parametrize("post_transform", ["NONE", "LOGISTIC"])
@pytest.mark.parametrize(("class_id", "base"), [(0, None), (0, [0.05]), (1, None)])
def test_binary_classifier(low, post_transform, class_id, base):
    attributes = random_forest("class", 1, low=low, high=0.25)
    attributes.update(classlabels_int64s=[5, 9], post_transform=post_transform, base_values=base)
    attributes["class_ids"] = [class_id] * len(attributes["class_ids"])
    assert_matches_onnxruntime(*model_of("TreeEnsembleClassifier", rows(), attributes))


def test_base_values_reach_targets_without_votes():
    """onnxruntime leaves those at 0, against the standard."""
    case = model_of(
        "TreeEnsembleRegressor", np.float32([0]), stump(n_targets=2, base_values=[5.0, 7])
    )
    assert_same(run_bridge(*case), [np.float32([[6, 7]])])


def test_one_target_is_transformed_too():
    """onnxruntime ignores LOGISTIC here, against the standard."""
    case = model_of("TreeEnsembleRegressor", np.float32([0]), stump(post_transform="LOGISTIC"))
    assert_same(run_bridge(*case), [np.float32([[1 / (1 + np.exp(-1))]])])


def test_double_thresholds_stay_double():
    as_tensor = {"nodes_values_as_tensor": [0.1, 0, 0], "target_weights_as_tensor": [1.0, 2]}
    attributes = stump(nodes_values=None, target_weights=None)
    attributes.update({k: numpy_helper.from_array(np.array(v)) for k, v in as_tensor.items()})
    case = model_of("TreeEnsembleRegressor", np.array([[0.1], [np.nextafter(0.1, 1)]]), attributes)
    assert_same(run_bridge(*case), [np.float32([[1], [2]])])


def test_casting_the_module_keeps_thresholds():
    model, _ = model_of("TreeEnsembleRegressor", rows(), stump(nodes_values=[2049.5, 0, 0]))
    module = pickle.loads(pickle.dumps(bridge.convert(model).half()))
    result = module(torch.tensor([[2048.0], [2050.0]]).half())
    assert (result.dtype, result.tolist()) == (torch.half, [[1], [2]])


@pytest.mark.parametrize("count", [0, 60])
def test_batches_go_through_in_pieces(monkeypatch, count):
    monkeypatch.setattr(forest, "_LARGEST_STEP", 28)
    attributes = random_forest("target", 2) | {"n_targets": 2}
    assert_matches_onnxruntime(*model_of("TreeEnsembleRegressor", rows(count=count), attributes))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("aggregate", range(4))
def test_tree_ensemble_with_sets(dtype, aggregate):
    def tensor(*values, dtype=dtype):
        return numpy_helper.from_array(np.array(values, dtype))

    attributes = {
        "tree_roots": [0, 3],
        "nodes_featureids": [0, 1, 2, 3],
        "n_targets": 2,
        "nodes_modes": tensor(6, 1, 6, 3, dtype=np.uint8),
        "nodes_splits": tensor(0, 1, 0, -1),
        "nodes_truenodeids": [1, 0, 2, 4],
        "nodes_trueleafs": [0, 1, 1, 1],
        "nodes_falsenodeids": [2, 1, 3, 5],
        "nodes_falseleafs": [0, 1, 1, 1],
        "leaf_targetids": [0, 1, 0, 1, 0, 1],
        "leaf_weights": tensor(1, 2, -3, 4, 5, -6),
        "membership_values": tensor(2, -1, np.nan, -2, 1, 2, np.nan),
        "nodes_missing_value_tracks_true": [1, 0, 0, 1],
        "aggregate_function": aggregate,
    }
    assert_matches_onnxruntime(*model_of("TreeEnsemble", rows(dtype), attributes, 5))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_modes": ["BRANCH_LEQ", "BRANCH_LT", "LEAF"]}, "cycle"),
        ({"nodes_truenodeids": [7, 0, 0]}, "does not exist"),
        ({"target_treeids": [0, 1]}, "does not exist"),
        ({"nodes_nodeids": [0, 1, 1]}, "same id"),
        ({"nodes_featureids": [-1, 0, 0]}, "feature id"),
        ({"target_ids": [0, 1]}, "out of range"),
        ({"nodes_values": [0.0]}, "nodes_values has 1"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "a mode"),
        ({"base_values": [1.0, 2.0]}, "base_values"),
    ],
)
def test_malformed_trees_are_refused(changes, message):
    with pytest.raises(bridge.BridgeError, match=message):
        bridge.convert(model_of("TreeEnsembleRegressor", rows(), stump(**changes))[0])
