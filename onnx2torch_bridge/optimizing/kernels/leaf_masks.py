"""Finds the leaves of small trees without walking them, in a few calls whatever their depth.

Each leaf of a tree is a bit. A feature's thresholds cut its values into bins, and each bin has a
mask for each tree, of the leaves that it does not rule out. One bit survives all features' masks.
"""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...ops.ml.forest import ABOVE, BELOW, EQUAL, MISSING, Forest, Ints
from .base import Kernel

_MOST_LEAVES = 64
_MOST_MASKS = 1 << 22
_MOST_FEATURES_FOR_A_LEVEL = 6
"""A level of a walk costs as much as this many features' masks."""
_MASKS_AT_ONCE = 1 << 17
_EXPONENT_BIAS = 127


class Unsuited(Exception):
    """The trees are too large, or a walk is quicker."""


class MaskedForest(Kernel):
    """Stands for a tree ensemble, which still counts the votes."""

    def __init__(self, plain: Forest) -> None:
        self.plain, self._masked = plain, copy.copy(plain)
        self._masked.find_leaves = _LeafFinder(plain)  # type: ignore[method-assign, assignment]
        vars(self)["reads_data"] = plain.reads_data

    def __call__(self, x: Tensor) -> Any:
        return (self.plain if x.dtype == torch.float64 else self._masked).forward(x)


class _LeafFinder:
    def __init__(self, forest: Forest) -> None:
        trees = _Trees(forest)
        self._features = torch.from_numpy(trees.used)
        self._thresholds = torch.from_numpy(trees.thresholds)
        starts = torch.from_numpy(trees.starts).unsqueeze(1)
        self._first_bins, self._missing_bins = starts[:-1], starts[1:] - 1
        masks, leaves = trees.masks()
        is_narrow = (leaves[:, 32:] < 0).all()
        self._masks = torch.from_numpy(masks.astype(np.int32 if is_narrow else np.int64))
        self._leaves = torch.from_numpy(leaves.ravel())
        self._offsets = (torch.arange(len(leaves)) * _MOST_LEAVES - _EXPONENT_BIAS).int()
        self._rows_at_once = max(_MASKS_AT_ONCE // (len(trees.used) * len(leaves)), 1)

    def __call__(self, x: Tensor, _: Tensor) -> Tensor:
        values = x.t().index_select(0, self._features)
        ranks = torch.searchsorted(self._thresholds, values).clamp_(
            max=self._thresholds.shape[1] - 1
        )
        is_equal = self._thresholds.gather(1, ranks) == values
        bins = torch.add(self._first_bins, ranks, alpha=2).add_(is_equal)
        bins = torch.where(values.isnan(), self._missing_bins, bins)
        if len(x) <= self._rows_at_once:
            bits = self._surviving(bins)
        else:
            bits = torch.cat([self._surviving(part) for part in bins.split(self._rows_at_once, 1)])
        # As a float, a single bit has its position in the exponent.
        places = (bits.float().view(torch.int32) >> 23).bitwise_and_(255).add_(self._offsets)
        return self._leaves.index_select(0, places.ravel()).view(places.shape)

    def _surviving(self, bins: Tensor) -> Tensor:
        masks = torch.embedding(self._masks, bins)
        while (count := len(masks)) > 1:
            half = (count + 1) // 2  # The middle one may be in both halves.
            masks = masks[:half] & masks[-half:]
        return masks[0]


class _Trees:
    """A feature's bins are: below its first threshold, at it, below the next, ..., and NaN."""

    def __init__(self, forest: Forest) -> None:
        names = ("roots", "features", "thresholds", "children")
        self.roots, self.features, limits, children = (forest.table(n).numpy() for n in names)
        self.children = np.tile(children.reshape(len(limits), -1), 4 // forest.outcomes)
        self.is_leaf = self.children[:, 0] == np.arange(len(limits))
        self.used = np.unique(self.features[~self.is_leaf])
        if not 0 < len(self.used) <= _MOST_FEATURES_FOR_A_LEVEL * forest.depth:
            raise Unsuited
        self.columns = self.used.searchsorted(self.features)
        self.own_bins = np.zeros(len(limits), np.int64)
        sorted_limits = []
        for feature in self.used:
            asks = (self.features == feature) & ~self.is_leaf
            sorted_limits.append(np.unique(np.append(limits[asks], np.float32(np.inf))))
            self.own_bins[asks] = 2 * sorted_limits[-1].searchsorted(limits[asks]) + 1
        counts = np.array([len(each) for each in sorted_limits])
        self.starts = np.append(0, (2 * counts + 1).cumsum())
        if self.starts[-1] * len(self.roots) > _MOST_MASKS:
            raise Unsuited
        self.thresholds = np.full((len(counts), counts.max()), np.inf, np.float32)
        for row, each in zip(self.thresholds, sorted_limits, strict=True):
            row[: len(each)] = each

    def masks(self) -> tuple[Any, Ints]:
        """The masks by bin and tree, and the leaves by tree and bit."""
        masks = np.full((len(self.roots), self.starts[-1]), ~np.uint64(0))
        leaves = np.full((len(self.roots), _MOST_LEAVES), -1)
        for root, row, places in zip(self.roots, masks, leaves, strict=True):
            found: list[int] = []
            row &= np.uint64(self._visit(root, row, found))
            places[: len(found)] = found
        return np.ascontiguousarray(masks.T), leaves

    def _visit(self, node: int, masks: Any, found: list[int], depth: int = 0) -> int:
        """Adds the leaves below this node to `found`, and gives their bits."""
        if len(found) == _MOST_LEAVES or depth > _MOST_LEAVES:
            raise Unsuited
        if self.is_leaf[node]:
            found.append(node)
            return 1 << (len(found) - 1)
        column = self.columns[node]
        ends, bits = self._ends(node), 0
        bins = masks[self.starts[column] : self.starts[column + 1]]
        for end in np.unique(ends):
            below = self._visit(end, masks, found, depth + 1)
            bins[ends != end] &= ~np.uint64(below)
            bits |= below
        return bits

    def _ends(self, node: int) -> Ints:
        """For each bin, the first node on its way that asks about another feature.

        Exporters write a set of categories as a chain of tests, which all lead to one subtree.
        """
        column = self.columns[node]
        bins = np.arange(self.starts[column + 1] - self.starts[column])
        at = np.full(len(bins), node)
        while (asks := (self.columns[at] == column) & ~self.is_leaf[at]).any():
            outcomes = np.array((EQUAL, ABOVE, BELOW))[np.sign(bins - self.own_bins[at])]
            outcomes[-1] = MISSING
            at = np.where(asks, self.children[at, outcomes], at)
        return at
