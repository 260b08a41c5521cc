"""Computes once whatever depends only on weights, and drops steps that do nothing."""

from torch import Tensor, fx, nn

from ...ops.tensor.shapes import Identity
from ..graph import calls, is_foreign, is_repeatable, replace
from ..options import Options
from ..replay.listing import leaves


def fold_constants(graph: fx.Graph, options: Options) -> None:
    for node in graph.nodes:
        # Foreign code may write to what it is given, and must get it anew each time.
        if not is_repeatable(node) or any(map(is_foreign, node.users)):
            continue
        if calls(node, Identity, nn.Identity, nn.Dropout):
            replace(node, node.args[0])
        elif not node.all_input_nodes:
            try:
                value = node.target(*node.args, **node.kwargs)
            except Exception:  # It may lie in a branch that never runs; if it runs, it fails then.
                continue
            if all(isinstance(leaf, Tensor | int | float) for leaf in leaves(value)):
                replace(node, value)
