"""Takes a large batch through a chain of light convolutions a few images at a time.

Such a chain waits for memory. In parts, its intermediate results stay in the cache, and are small
enough for the allocator to reuse, where fresh pages would cost more than the arithmetic.
"""

from collections.abc import Iterator
from math import prod
from typing import Any

from torch import Tensor, fx

from ...ops.nn import pooling
from ..graph import Region, calls, has_trait, insert, insert_item, is_fresh, is_pool, replace
from ..kernels.convolution import Convolution
from ..kernels.in_parts import InParts
from ..replay.listing import listing_of

_HEAVIEST_WEIGHTS = 1 << 19
"""Each part reads all the weights again."""
_FEWEST_CONVOLUTIONS = 4
_WIDEST_RANGE = 8
"""A chain ends where images have shrunk this much, and larger parts suit the rest."""


def split_batches(region: Region) -> None:
    for chain, growth in list(_chains(region)):
        if sum(calls(node, Convolution) for node in chain) < _FEWEST_CONVOLUTIONS:
            continue
        listing, (x,), outputs = listing_of(chain)
        whole = insert(chain[0], InParts(listing, growth), x)
        parts = [insert_item(chain[0], whole, index) for index in range(len(outputs))]
        for node, part in reversed(list(zip(outputs, parts, strict=True))):
            replace(node, part)


def _chains(region: Region) -> Iterator[tuple[list[fx.Node], float]]:
    """Runs of neighbouring nodes that have one input, and treat each of its images alone."""
    areas: dict[fx.Node, float] = {}
    """Of the input, and of each result, as a multiple of the input's."""
    growth = channels = 1.0
    node: Any
    for node in region.nodes:
        is_layer = calls(node, Convolution) and _is_by_image(node)
        if areas:
            sources = [areas.get(source) for source in node.all_input_nodes]
            area = sources[0] if sources and None not in sources and _is_by_image(node) else None
            area = area and area / _shrinking(node)
            if area and area * _WIDEST_RANGE >= list(areas.values())[1]:
                areas[node] = area
                growth = max(growth, area * node.target.out_channels / channels if is_layer else 0)
                continue
            yield list(areas)[1:], growth
            areas = {}
        if is_layer and len(node.args) == 1 and isinstance(node.args[0], fx.Node):
            areas = {node.args[0]: 1.0, node: 1 / _shrinking(node)}
            channels = node.target.in_channels
            growth = areas[node] * node.target.out_channels / channels


def _shrinking(node: Any) -> int:
    if calls(node, Convolution):
        return int(prod(node.target.stride))
    return int(prod(node.target.window.strides)) if isinstance(node.target, pooling.Pool) else 1


def _is_by_image(node: Any) -> bool:
    """Given that its other operands are batches of images."""
    constants = [arg for arg in node.args if isinstance(arg, Tensor)]
    if any(each.ndim > 4 or (each.ndim == 4 and len(each) != 1) for each in constants):
        return False
    step = node.target
    if calls(node, Convolution):
        is_light = step.weight.ndim == 4 and step.weight.nbytes <= _HEAVIEST_WEIGHTS
        return is_light and not step.is_transposed and isinstance(node.args[0], fx.Node)
    return is_pool(node) or (has_trait(node, "elementwise") and is_fresh(node))
