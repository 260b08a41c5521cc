"""Computes once what the graph computes twice."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor, fx

from ...ops.base import Op, Placed
from ..graph import is_foreign, is_repeatable, replace
from ..options import Options


def merge_duplicates(graph: fx.Graph, options: Options) -> None:
    if any(map(is_foreign, graph.nodes)):
        return  # It might write to one of two values that are otherwise equal.
    seen: dict[Hashable, fx.Node] = {}
    for node in graph.nodes:
        if is_repeatable(node) and not node.kwargs:
            first = seen.setdefault((_callee_key(node.target), _key(node.args)), node)
            if first is not node:
                replace(node, first)


def _callee_key(target: Any) -> Any:
    """Wrappers are equal if their attributes are, unless they hold more than those."""
    if not isinstance(target, Op) or target._modules or target._parameters:
        return id(target)
    if isinstance(target, Placed) and len(target._buffers) == 1:
        return type(target), _key(tuple(target.keywords().items())), target.made_dtype
    return id(target) if target._buffers else (type(target), _key(tuple(target.keywords().items())))


def _key(value: Any) -> Hashable:
    if isinstance(value, tuple | list):
        return type(value), *map(_key, value)
    if isinstance(value, slice):
        return slice, _key((value.start, value.stop, value.step))
    if isinstance(value, Tensor) and value.numel() == 1 and value.is_cpu:
        return value.dtype, value.ndim, repr(value.item())
    return repr(value) if isinstance(value, int | float | str | None) else id(value)
