"""optimize() on tree ensembles."""

import pickle

import numpy as np
import pytest

import onnx2torch_bridge as bridge
from onnx2torch_bridge.optimizing.kernels import leaf_masks
from tests.helpers import assert_same, run_onnxruntime
from tests.ops.ml.test_trees import MODES, model_of, random_forest, rows
from tests.optimizing.support import CALLS, run, step_names


def steps_after_checking(model, feeds):
    fast = pickle.loads(pickle.dumps(bridge.optimize(bridge.convert(model))))
    for call in range(CALLS):
        given = {name: np.roll(x, call) for name, x in feeds.items()}
        assert_same(run(fast, given), run_onnxruntime(model, given))
    return step_names(fast)


@pytest.mark.parametrize("modes", [MODES, *([mode] for mode in MODES)])
@pytest.mark.parametrize("threshold", [0.5, -0.0, np.inf, -np.inf, np.nan])
def test_each_kind_of_branch(modes, threshold):
    attributes = random_forest("target", 2, modes=modes) | {"n_targets": 2}
    attributes["nodes_values"][0] = threshold
    if np.isnan(threshold):
        del attributes["nodes_missing_value_tracks_true"]
    case = model_of("TreeEnsembleRegressor", rows(), attributes)
    assert steps_after_checking(*case) == ["MaskedForest"]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
@pytest.mark.parametrize("count", [0, 1, 60])
def test_classifier_in_pieces(dtype, count, monkeypatch):
    monkeypatch.setattr(leaf_masks, "_MASKS_AT_ONCE", 120)
    attributes = random_forest("class", 3, votes=2, low=0.01, high=0.1)
    attributes["classlabels_strings"] = ["a", "b", "c"]
    x = rows(dtype, count) + dtype(1e-12)
    assert "MaskedForest" in steps_after_checking(
        *model_of("TreeEnsembleClassifier", x, attributes)
    )


def chain(length, shared):
    """Node i asks whether the feature is i. If so, a leaf or a shared branch follows."""
    branch, leaves = length, list(range(length + 1, 2 * length + 4))
    if_true = [branch if shared else leaf for leaf in leaves[:length]]
    count, unused = leaves[-1] + 1, [0] * len(leaves)
    return {
        "nodes_treeids": [0] * count,
        "nodes_nodeids": list(range(count)),
        "nodes_featureids": [0] * length + [1] + unused,
        "nodes_values": [float(each) for each in (*range(length), 0, *unused)],
        "nodes_modes": ["BRANCH_EQ"] * length + ["BRANCH_LEQ"] + ["LEAF"] * len(leaves),
        "nodes_truenodeids": [*if_true, leaves[-3], *unused],
        "nodes_falsenodeids": [*range(1, length), leaves[-1], leaves[-2], *unused],
        "n_targets": 1,
        "target_treeids": unused,
        "target_nodeids": leaves,
        "target_ids": unused,
        "target_weights": [float(leaf) for leaf in leaves],
    }


@pytest.mark.parametrize(
    ("length", "shared", "is_masked"),
    [(31, False, True), (32, False, True), (63, False, True), (64, False, False), (70, True, True)],
)
def test_every_leaf_of_a_long_chain(length, shared, is_masked):
    x = np.float32([(category, sign) for category in range(-1, length + 1) for sign in (-1, 1)])
    model, feeds = model_of("TreeEnsembleRegressor", x, chain(length, shared))
    plain = bridge.convert(model)
    fast = bridge.optimize(plain)
    assert (step_names(fast) == ["MaskedForest"]) == is_masked
    assert_same(run(fast, feeds), run(plain, feeds))
