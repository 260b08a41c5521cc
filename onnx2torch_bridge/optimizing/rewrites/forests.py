"""Ensembles of small trees, as look-ups in place of walks."""

from contextlib import suppress

from ...ops.ml.forest import Forest
from ..graph import Region
from ..kernels.leaf_masks import MaskedForest, Unsuited


def mask_leaves(region: Region) -> None:
    for node in region.nodes:
        forest = node.target
        if not isinstance(forest, Forest) or forest.has_sets or forest.is_double:
            continue
        if forest.table("roots").is_cpu:
            with suppress(Unsuited):
                node.target = MaskedForest(forest)
