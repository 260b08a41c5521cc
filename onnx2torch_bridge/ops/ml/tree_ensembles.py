"""The three tree ensembles. Each only reads its attributes into a Forest."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..base import ML, check_choice, op
from .forest import LEAF, MEMBER, MODES, Floats, Forest, Ints, Nodes, Votes, check_range
from .scoring import POST_TRANSFORMS, Classifier, both_sides, check_transform, transform
from .tables import Strings, check_length, only_one

_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
"""In the order of TreeEnsemble's codes."""


@op(domain=ML)
class TreeEnsemble(Forest):
    """Branches and leaves are listed apart, and each leaf casts one vote."""

    aggregate_function: int = 1
    leaf_targetids: tuple[int, ...]
    leaf_weights: Tensor
    membership_values: Tensor | None = None
    n_targets: int | None = None
    nodes_falseleafs: tuple[int, ...]
    nodes_falsenodeids: tuple[int, ...]
    nodes_featureids: tuple[int, ...]
    nodes_hitrates: Tensor | None = None
    nodes_missing_value_tracks_true: tuple[int, ...] | None = None
    nodes_modes: Tensor
    nodes_splits: Tensor
    nodes_trueleafs: tuple[int, ...]
    nodes_truenodeids: tuple[int, ...]
    post_transform: int = 0
    tree_roots: tuple[int, ...]

    def __post_init__(self) -> None:
        check_choice("aggregate_function", self.aggregate_function, *range(len(_AGGREGATES)))
        check_choice("post_transform", self.post_transform, *range(len(POST_TRANSFORMS)))
        modes, roots = (
            self.nodes_modes.numpy().astype(np.int64),
            np.array(self.tree_roots, np.int64),
        )
        branches, leaves = len(modes), len(self.leaf_weights)
        check_range("a mode", modes, MEMBER + 1)
        check_range("a root", roots, branches)
        check_length("nodes_splits", self.nodes_splits, branches)

        def children(side: str) -> Ints:
            ids = _column(self, f"nodes_{side}nodeids", branches)
            is_leaf = _column(self, f"nodes_{side}leafs", branches) != 0
            check_range("a child", ids[~is_leaf], branches)
            check_range("a leaf", ids[is_leaf], leaves)
            return np.pad(ids + branches * is_leaf, (0, leaves))

        nodes = Nodes(
            roots=roots,
            modes=np.pad(modes, (0, leaves), constant_values=LEAF),
            features=np.pad(_column(self, "nodes_featureids", branches), (0, leaves)),
            thresholds=np.pad(self.nodes_splits.numpy(), (0, leaves)),
            if_true=children("true"),
            if_false=children("false"),
            missing_is_true=np.pad(_missing_is_true(self, branches), (0, leaves)),
            members=None if self.membership_values is None else self.membership_values.numpy(),
        )
        targets = _column(self, "leaf_targetids", leaves)
        votes = Votes(branches + np.arange(leaves), targets, self.leaf_weights.numpy())
        count = _target_count(self.n_targets, votes)
        self.plant(nodes, votes, count, _AGGREGATES[self.aggregate_function])

    def forward(self, X: Tensor) -> Tensor:
        return transform(self.tally(X), POST_TRANSFORMS[self.post_transform]).to(X.dtype)


class _ForestWithIds(Forest):
    """The older layout, where a node is named by a tree id and a node id."""

    base_values: tuple[float, ...] | None = None
    base_values_as_tensor: Tensor | None = None
    nodes_falsenodeids: tuple[int, ...] | None = None
    nodes_featureids: tuple[int, ...] | None = None
    nodes_hitrates: tuple[float, ...] | None = None
    nodes_hitrates_as_tensor: Tensor | None = None
    nodes_missing_value_tracks_true: tuple[int, ...] | None = None
    nodes_modes: tuple[str, ...] | None = None
    nodes_nodeids: tuple[int, ...] | None = None
    nodes_treeids: tuple[int, ...] | None = None
    nodes_truenodeids: tuple[int, ...] | None = None
    nodes_values: tuple[float, ...] | None = None
    nodes_values_as_tensor: Tensor | None = None
    post_transform: str = "NONE"

    def read(self, vote_prefix: str) -> tuple[Nodes, Votes]:
        modes = _mode_codes(self.nodes_modes or ())
        count, is_branch = len(modes), modes != LEAF
        trees = _column(self, "nodes_treeids", count)
        directory = _Directory(trees, _column(self, "nodes_nodeids", count))
        thresholds = self.numbers("nodes_values")
        check_length("nodes_values", thresholds, count)

        def children(attribute: str) -> Ints:
            ids = _column(self, attribute, count)
            ids[is_branch] = directory.find(trees[is_branch], ids[is_branch])
            return ids

        nodes = Nodes(
            roots=np.sort(np.unique(trees, return_index=True)[1]),
            modes=modes,
            features=_column(self, "nodes_featureids", count),
            thresholds=thresholds,
            if_true=children("nodes_truenodeids"),
            if_false=children("nodes_falsenodeids"),
            missing_is_true=_missing_is_true(self, count),
        )
        weights = self.numbers(f"{vote_prefix}_weights")
        tree_ids, node_ids, targets = (
            _column(self, f"{vote_prefix}_{name}", len(weights))
            for name in ("treeids", "nodeids", "ids")
        )
        return nodes, Votes(directory.find(tree_ids, node_ids), targets, weights)

    def numbers(self, attribute: str) -> Floats:
        listed, tensor = getattr(self, attribute), getattr(self, f"{attribute}_as_tensor")
        if tensor is None or not tensor.numel():
            return np.array(listed or (), np.float32)
        if listed:
            raise ValueError(f"only one of {attribute} and {attribute}_as_tensor may be set")
        return np.array(tensor.reshape(-1).numpy())

    def keep_base(self, base: Floats) -> None:
        check_length("base_values", base, 0, self.target_count)
        self.keep(base=torch.from_numpy(base) if base.size else torch.zeros(1))

    def scores(self, x: Tensor) -> Tensor:
        return self.tally(x) + self.table("base")


@op(domain=ML)
class TreeEnsembleRegressor(_ForestWithIds):
    aggregate_function: str = "SUM"
    n_targets: int | None = None
    target_ids: tuple[int, ...] | None = None
    target_nodeids: tuple[int, ...] | None = None
    target_treeids: tuple[int, ...] | None = None
    target_weights: tuple[float, ...] | None = None
    target_weights_as_tensor: Tensor | None = None

    def __post_init__(self) -> None:
        check_choice("aggregate_function", self.aggregate_function, *_AGGREGATES)
        check_transform(self.post_transform)
        self.place()
        nodes, votes = self.read("target")
        self.plant(nodes, votes, _target_count(self.n_targets, votes), self.aggregate_function)
        self.keep_base(self.numbers("base_values"))

    def forward(self, X: Tensor) -> Tensor:
        return transform(self.scores(X), self.post_transform).to(self.made_dtype)


@op(domain=ML)
class TreeEnsembleClassifier(_ForestWithIds, Classifier):
    """With two labels and votes for only one class id, the votes score the second label.

    They are a probability if no weight is negative, and else a margin.
    """

    class_ids: tuple[int, ...] | None = None
    class_nodeids: tuple[int, ...] | None = None
    class_treeids: tuple[int, ...] | None = None
    class_weights: tuple[float, ...] | None = None
    class_weights_as_tensor: Tensor | None = None
    classlabels_int64s: tuple[int, ...] | None = None
    classlabels_strings: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        labels = only_one(
            classlabels_int64s=self.classlabels_int64s, classlabels_strings=self.classlabels_strings
        )
        self.keep_labels(labels, self.post_transform)
        nodes, votes = self.read("class")
        base = self.numbers("base_values")
        voted = np.unique(votes.targets).tolist() if len(labels) == 2 else []
        self.has_one_column = voted == [0]
        self.is_binary = self.has_one_column or (voted == [1] and not base.size)
        self.is_probability = bool((votes.weights >= 0).all())
        self.plant(nodes, votes, 1 if self.has_one_column else len(labels), "SUM")
        self.keep_base(base[:1] if self.has_one_column and base.size == 2 else base)

    def forward(self, X: Tensor) -> tuple[Tensor | Strings, Tensor]:
        scores = self.scores(X)
        if not self.is_binary:
            return self.verdict(scores.argmax(1), scores)
        winner = scores[:, -1] > (0.5 if self.is_probability else 0)
        if self.has_one_column:
            scores = both_sides(scores, self.post_transform, is_probability=self.is_probability)
        return self.verdict(winner, scores)


class _Directory:
    """Finds the positions of nodes from their two ids."""

    def __init__(self, trees: Ints, ids: Ints) -> None:
        if not trees.size:
            raise ValueError("there are no nodes")
        self.trees, self.ids = trees, ids
        self.distinct_trees, self.distinct_ids = np.unique(trees), np.unique(ids)
        self.keys, self.positions = np.unique(self._key(trees, ids), return_index=True)
        if len(self.keys) != len(ids):
            raise ValueError("two nodes of a tree have the same id")

    def _key(self, trees: Ints, ids: Ints) -> Ints:
        tree = self.distinct_trees.searchsorted(trees)
        return tree * len(self.distinct_ids) + self.distinct_ids.searchsorted(ids)

    def find(self, trees: Ints, ids: Ints) -> Ints:
        found = self.positions.take(self.keys.searchsorted(self._key(trees, ids)), mode="clip")
        if (self.trees[found] != trees).any() or (self.ids[found] != ids).any():
            raise ValueError("a branch or a vote names a node that does not exist")
        return found


def _mode_codes(names: Sequence[str]) -> Ints:
    codes = {name: code for code, name in enumerate(MODES) if code != MEMBER}
    for name in set(names):
        check_choice("a mode", name, *codes)
    return np.fromiter(map(codes.__getitem__, names), np.int64)


def _column(forest: Forest, attribute: str, length: int) -> Ints:
    values = np.array(getattr(forest, attribute) or (), np.int64)
    check_length(attribute, values, length)
    return values


def _missing_is_true(forest: TreeEnsemble | _ForestWithIds, length: int) -> Ints:
    if not forest.nodes_missing_value_tracks_true:
        return np.zeros(length, np.int64)
    return _column(forest, "nodes_missing_value_tracks_true", length)


def _target_count(declared: int | None, votes: Votes) -> int:
    return int(votes.targets.max(initial=0)) + 1 if declared is None else declared
