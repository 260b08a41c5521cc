"""Computes once what the graph computes twice."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor, fx

from ...ops.base import Op
from ..graph import Region, is_repeatable, replace


def merge_duplicates(region: Region) -> None:
    seen: dict[Hashable, fx.Node] = {}
    for node in region.nodes:
        if is_repeatable(node) and not node.kwargs:
            first = seen.setdefault((_callee_key(node.target), _key(node.args)), node)
            if first is not node:
                replace(node, first)


def _callee_key(target: Any) -> Any:
    """Wrappers are equal if their attributes are, unless they hold more than those."""
    if not isinstance(target, Op) or target._modules or target._parameters:
        return id(target)
    if any(buffer is not None and buffer.numel() for buffer in target._buffers.values()):
        return id(target)
    # An empty buffer only marks the type that the operator makes.
    made = tuple(buffer.dtype for buffer in target.buffers())
    return type(target), _key(tuple(target.keywords().items())), made


def _key(value: Any) -> Hashable:
    if isinstance(value, tuple | list):
        return type(value), *map(_key, value)
    if isinstance(value, slice):
        return slice, _key((value.start, value.stop, value.step))
    if isinstance(value, Tensor) and value.numel() == 1 and value.is_cpu:
        return value.dtype, value.ndim, repr(value.item())
    return repr(value) if isinstance(value, int | float | str | None) else id(value)
