"""Products of one kind that read the same input, as one product and a split."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import fx

from ..graph import STRETCH, insert, insert_item, is_foreign, nodes_calling, replace
from .projections import SplitColumns


def merge_siblings(
    graph: fx.Graph,
    cls: type,
    kind: Callable[[Any], Hashable],
    merge: Callable[[list[Any]], tuple[Any, Sequence[int]]],
) -> None:
    """`merge` gives the kernel for several of one `kind`, and the width of each one's result."""
    groups: dict[Hashable, list[Any]] = {}
    for node in nodes_calling(graph, cls):
        if len(node.args) == 1 and not any(map(is_foreign, node.users)):
            key = (id(node.args[0]), node.meta[STRETCH], kind(node.target))
            groups.setdefault(key, []).append(node)
    for nodes in groups.values():
        if len(nodes) > 1:
            first = nodes[0]
            kernel, widths = merge([node.target for node in nodes])
            parts = insert(first, SplitColumns(tuple(widths)), insert(first, kernel, first.args[0]))
            items = [insert_item(first, parts, index) for index in range(len(nodes))]
            for node, item in zip(nodes, items, strict=True):
                replace(node, item)
