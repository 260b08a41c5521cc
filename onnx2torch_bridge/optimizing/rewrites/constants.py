"""Computes once whatever depends only on weights, and drops steps that do nothing."""

from torch import Tensor

from ...ops.tensor.shapes import Identity
from ..graph import Region, calls, is_repeatable, replace
from ..replay.listing import leaves


def fold_constants(region: Region) -> None:
    for node in region.nodes:
        if not is_repeatable(node):
            continue
        if calls(node, Identity):
            replace(node, node.args[0])
        elif not node.all_input_nodes:
            try:
                value = node.target(*node.args, **node.kwargs)
            except Exception:  # It may lie in a branch that never runs; if it runs, it fails then.
                continue
            if all(isinstance(leaf, Tensor | int | float) for leaf in leaves(value)):
                replace(node, value)
