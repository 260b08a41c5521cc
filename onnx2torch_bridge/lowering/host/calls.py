"""Writes Python calls on sizes into an fx graph, each once."""

import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import onnx_ir as ir
import torch
from torch import fx

from ...module.origin import ELEMENT_TYPE, ORIGIN, Origin
from ...ops import dtypes

# These give no negative result from operands that are not negative.
_KEEP_SIGN = (operator.add, operator.mul, operator.floordiv, operator.mod, torch.sym_min)


class Calls:
    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._made: dict[tuple[Any, ...], fx.Node] = {}
        self._sizes: set[fx.Node] = set()
        """Numbers that cannot be negative, and tuples of such."""
        self._origin = lru_cache(maxsize=1)(Origin.of)
        self.node: ir.Node
        """The ONNX node that is being written."""

    def remove_unused(self) -> None:
        for node in reversed(self._made.values()):
            if not node.users:
                self._graph.erase_node(node)

    def call(
        self, function: Callable[..., Any], *args: Any, kind: int, name: str | None = None
    ) -> Any:
        leaves = [x for arg in args for x in (arg if isinstance(arg, tuple) else (arg,))]
        if not any(isinstance(leaf, fx.Node) for leaf in leaves):
            return function(*args)
        key = (function, kind, repr(args))
        if key not in self._made:
            made = self._graph.create_node("call_function", function, args, name=name)
            made.meta.update({ORIGIN: self._origin(self.node), ELEMENT_TYPE: kind})
            self._made[key] = made
            if function in _KEEP_SIGN and all(map(self.is_size, args)):
                self._sizes.add(made)
        return self._made[key]

    def size(self, function: Callable[..., Any], *args: Any, name: str | None = None) -> Any:
        made = self.call(function, *args, kind=dtypes.INT64, name=name)
        self._sizes.add(made)
        return made

    def item(self, sizes: fx.Node, index: int | slice) -> Any:
        if sizes in self._sizes:
            return self.size(operator.getitem, sizes, index, name="size")
        return self.call(operator.getitem, sizes, index, kind=dtypes.INT64)

    def is_size(self, item: Any) -> bool:
        return item in self._sizes if isinstance(item, fx.Node) else bool(item >= 0)
