"""Walks all the trees of an ensemble at once, a level at a time."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from .tables import Tabled, as_float, as_rows, is_known, pick, search

Ints = NDArray[np.int64]
Floats = NDArray[np.floating]

MODES = (
    *("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"),
    *("BRANCH_MEMBER", "LEAF"),
)
"""In the order of TreeEnsemble's codes."""
NEQ, MEMBER, LEAF = 5, 6, 7

# Comparing x with a threshold t has four outcomes, numbered (x <= t) + 2 * (x >= t).
MISSING, BELOW, ABOVE, EQUAL = range(4)
_TAKES_TRUE_BRANCH = np.array(
    [
        [mode == NEQ, mode in (0, 1, NEQ), mode in (2, 3, NEQ), mode in (0, 2, 4, MEMBER)]
        for mode in range(len(MODES))
    ]
)

_LARGEST_STEP = 1 << 18
"""Elements in a working tensor. Larger batches go through in pieces."""


@dataclass(frozen=True)
class Nodes:
    """Branches and leaves alike, numbered by position."""

    roots: Ints
    modes: Ints
    features: Ints
    thresholds: Floats
    if_true: Ints
    if_false: Ints
    missing_is_true: Ints
    members: Floats | None = None
    """The sets of the MEMBER nodes in order, each ended by a NaN."""


@dataclass(frozen=True)
class Votes:
    nodes: Ints
    targets: Ints
    weights: Floats


def check_range(what: str, values: Ints, end: float) -> None:
    if values.size and not (values.min() >= 0 and values.max() < end):
        raise ValueError(f"{what} is out of range")


class Forest(Tabled):
    """A leaf is its own child, so every row takes as many steps as the deepest tree has levels."""

    def plant(self, nodes: Nodes, votes: Votes, targets: int, aggregate: str) -> None:
        if targets < 1 or not nodes.roots.size:
            raise ValueError("there must be at least one tree and one target")
        check_range("a target or class id", votes.targets, targets)
        self.target_count, self.aggregate = targets, aggregate
        self.is_double = np.float64 in (nodes.thresholds.dtype, votes.weights.dtype)
        precision = np.float64 if self.is_double else np.float32
        self._keep_branches(nodes, precision)
        self._keep_votes(votes, len(nodes.modes), precision)

    def _keep_branches(self, nodes: Nodes, precision: type[np.floating]) -> None:
        is_leaf = nodes.modes == LEAF
        features = np.where(is_leaf, 0, nodes.features)
        check_range("a feature id", features, np.inf)
        self.depth = _depth(np.stack((nodes.if_true, nodes.if_false), 1), is_leaf)
        thresholds = nodes.thresholds.astype(precision)
        self.has_sets = bool((nodes.modes == MEMBER).any())
        if self.has_sets:
            self._keep_sets(nodes, thresholds)
        is_true = _TAKES_TRUE_BRANCH[nodes.modes]
        # A NaN threshold is unordered with every value, and must not make them all look missing.
        is_nan = np.isnan(thresholds)
        is_true[is_nan], thresholds[is_nan] = is_true[is_nan, :1], 0
        is_true[:, MISSING] |= nodes.missing_is_true != 0
        children = np.where(is_true, nodes.if_true[:, None], nodes.if_false[:, None])
        children[is_leaf] = np.flatnonzero(is_leaf)[:, None]
        # Most ensembles only ask whether x <= t.
        if not self.has_sets and np.array_equal(children[:, :ABOVE], children[:, ABOVE:]):
            children = children[:, :ABOVE]
        self.outcomes: int = children.shape[1]
        self.keep(
            roots=torch.from_numpy(nodes.roots),
            features=torch.from_numpy(features),
            thresholds=torch.from_numpy(thresholds),
            children=torch.from_numpy(children.reshape(-1)),
        )

    def _keep_sets(self, nodes: Nodes, thresholds: Floats) -> None:
        """Also gives each MEMBER node one of its members as a threshold, or NaN if it has none."""
        owners = np.flatnonzero(nodes.modes == MEMBER)
        members = np.empty(0) if nodes.members is None else nodes.members
        is_end = np.isnan(members)
        if is_end.sum() + (not is_end[-1:].all()) != len(owners):
            raise ValueError("membership_values must hold one set for each BRANCH_MEMBER node")
        owner = owners[is_end.cumsum()[~is_end]]
        members = members[~is_end].astype(thresholds.dtype)
        thresholds[owners] = np.nan
        thresholds[owner] = members
        distinct, rank = np.unique(members, return_inverse=True)
        pairs = np.unique(owner * (len(distinct) + 1) + rank)
        self.keep(members=torch.from_numpy(distinct), memberships=torch.from_numpy(pairs))

    def _keep_votes(self, votes: Votes, node_count: int, precision: type[np.floating]) -> None:
        voters, voter, counts = np.unique(votes.nodes, return_inverse=True, return_counts=True)
        # The last row is for leaves that cast no vote.
        rows = np.full(node_count, len(voters))
        rows[voters] = np.arange(len(voters))
        most = int(counts.max(initial=1))
        self.is_dense = self.aggregate in ("SUM", "AVERAGE") and self.target_count <= 4 * most
        self.votes_at_once = 1 if self.is_dense else most
        if self.is_dense:
            weights = np.zeros((len(voters) + 1, self.target_count), precision)
            np.add.at(weights, (voter, votes.targets), votes.weights)
        else:
            order = np.argsort(voter, kind="stable")
            slots = (
                voter[order],
                np.arange(len(order)) - np.repeat(counts.cumsum() - counts, counts),
            )
            weights = np.zeros((len(voters) + 1, most), precision)
            # Unused slots vote for a spare target.
            targets = np.full(weights.shape, self.target_count)
            weights[slots], targets[slots] = votes.weights[order], votes.targets[order]
            self.keep(targets=torch.from_numpy(targets))
        self.keep(rows=torch.from_numpy(rows), weights=torch.from_numpy(weights))

    def tally(self, x: Tensor) -> Tensor:
        """The aggregated votes, [N, targets]."""
        x = as_rows(x.detach())
        x = x.double() if self.is_double else as_float(x)
        trees = self.table("roots").shape[0]
        step = max(1, _LARGEST_STEP // (trees * self.votes_at_once))
        thresholds, weights = (self.table(name).to(x.dtype) for name in ("thresholds", "weights"))
        pieces = x.split(step) if is_known(x.shape[0] > step) else (x,)
        total = torch.cat([self._count(self.find_leaves(p, thresholds), weights) for p in pieces])
        return total / trees if self.aggregate == "AVERAGE" else total

    def find_leaves(self, x: Tensor, thresholds: Tensor) -> Tensor:
        features, children = self.table("features"), self.table("children")
        at = self.table("roots").repeat(x.shape[0], 1)
        for _ in range(self.depth):
            value, threshold = x.gather(1, pick(features, at)), pick(thresholds, at)
            outcome = value <= threshold
            if self.outcomes > 2:
                outcome = outcome.byte().add(value >= threshold, alpha=2)
            if self.has_sets:
                outcome = outcome.masked_fill(self._is_member(at, value), EQUAL)
            at = pick(children, outcome.add(at, alpha=self.outcomes))
        return at

    def _is_member(self, at: Tensor, value: Tensor) -> Tensor:
        members, memberships = self.table("members").to(value.dtype), self.table("memberships")
        pair = at * (members.shape[0] + 1) + search(members, value)
        return search(memberships, pair) < memberships.shape[0]

    def _count(self, leaves: Tensor, weights: Tensor) -> Tensor:
        rows = pick(self.table("rows"), leaves)
        if self.is_dense:
            return functional.embedding_bag(rows, weights, mode="sum")
        targets, cast = pick(self.table("targets"), rows).flatten(1), pick(weights, rows).flatten(1)
        reduce = {"MIN": "amin", "MAX": "amax"}.get(self.aggregate, "sum")
        zeros = cast.new_zeros(rows.shape[0], self.target_count + 1)
        return zeros.scatter_reduce(1, targets, cast, reduce, include_self=False)[:, :-1]


def _depth(children: Ints, is_leaf: NDArray[np.bool_]) -> int:
    """Branches on the longest path, found by peeling off the nodes that have no parent left."""
    parents = np.bincount(children[~is_leaf].reshape(-1), minlength=len(is_leaf))
    level, depth = np.flatnonzero((parents == 0) & ~is_leaf), 0
    while level.size:
        below, edges = np.unique(children[level], return_counts=True)
        parents[below] -= edges
        level, depth = below[(parents[below] == 0) & ~is_leaf[below]], depth + 1
    if parents.any():
        raise ValueError("a tree has a cycle")
    return depth
