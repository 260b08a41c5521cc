"""Products that read the same input, such as query, key and value, as one product and a split."""

from typing import Any

from ..backends.private import forget_former_targets
from ..graph import Region, insert, insert_item, nodes_calling, replace
from ..kernels.base import Product, SplitColumns
from ..kernels.decoding import AttendToCache


def merge_decoder_products(region: Region) -> None:
    """For one token at a time, a call saved is worth more than an activation fused."""
    if any(nodes_calling(region, AttendToCache)):
        merge_sibling_products(region)


def merge_sibling_products(region: Region) -> None:
    groups: dict[Any, list[Any]] = {}
    for node in region.nodes:
        if isinstance(node.target, Product) and len(node.args) == 1:
            key = (id(node.args[0]), type(node.target), node.target.sibling_key())
            groups.setdefault(key, []).append(node)
    for nodes in (group for group in groups.values() if len(group) > 1):
        first = nodes[0]
        kernel, widths = first.target.merged([node.target for node in nodes])
        parts = insert(first, SplitColumns(tuple(widths)), insert(first, kernel, first.args[0]))
        items = [insert_item(first, parts, index) for index in range(len(nodes))]
        for node, item in zip(nodes, items, strict=True):
            replace(node, item)
        forget_former_targets(region)
