"""Puts a layer's operators in its place, which is the form that the rewrites know."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from ..module.expansion.table import Operators
from ..module.origin import ORIGIN, Origin
from ..ops.registry import built_in

_EXPANDED = "expanded"


def remove_unread_steps(graph: fx.Graph) -> None:
    """A layer gives all its results, such as an LSTM's last states, even if none reads them."""
    for node in reversed(graph.nodes):
        if node.meta.pop(_EXPANDED, False) and not node.users:
            graph.erase_node(node)


class Steps(Operators):
    """`copy` gives the optimized module's own copy of a tensor."""

    has_shapes = False

    def __init__(self, graph: fx.Graph, origin: Origin | None, copy: Callable[[Any], Any]) -> None:
        super().__init__(origin)
        self._graph, self._origin, self._copy = graph, origin, copy

    def require_rank(self, rank: int) -> None:
        """Even where the file does not say so, its recurrent operators take inputs of rank 3."""
        if not (self.rank is None and rank == 3 and self.source in ("RNN", "GRU", "LSTM")):
            super().require_rank(rank)

    def add(self, op_type: str, *inputs: Any, domain: str = "", **attributes: Any) -> Any:
        keywords = {name: value for name, value in attributes.items() if value is not None}
        while inputs[-1] is None:
            inputs = inputs[:-1]
        node = self._step(built_in()[domain, op_type](**keywords).eval(), *inputs)
        if "outputs" not in keywords:
            return node
        count = keywords["outputs"]
        parts = (self._step(operator.getitem, node, index) for index in range(count))
        return (node,) if count == 1 else tuple(parts)

    def weight(self, *tensors: Tensor | None, made_by: Callable[..., Tensor] | None = None) -> Any:
        if made_by is None:
            return self._copy(*tensors)
        with torch.no_grad():
            return made_by(*tensors).detach().clone()

    def _step(self, target: Any, *args: Any) -> fx.Node:
        node = self._graph.create_node("call_function", target, args, name="step")
        node.meta[ORIGIN], node.meta[_EXPANDED] = self._origin, True
        return node
