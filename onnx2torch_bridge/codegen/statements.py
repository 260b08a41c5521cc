"""Cuts a graph into statements: what is nested in one line, what is unpacked, and what loops."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import fx, nn

from ..ir_tools.naming import Path
from ..module.blocks import Block
from ..module.origin import ELEMENT_TYPE, ORIGIN

_MOST_TERMS = 3
_MOST_LAYERS = 3
_SHORTEST_PARTIAL_LOOP = 4


@dataclass(eq=False)
class Statement:
    node: fx.Node
    results: list[fx.Node | None]
    reads: list[fx.Node]
    layers: list[fx.Node]
    """The calls of modules in it, innermost first."""
    main: fx.Node | None = None
    """The one that the result is named after, if any."""
    unpacks: bool = False
    loop: range | None = None
    """The layers of a list that it calls, of which `node` calls the first."""


def path_of(node: fx.Node) -> Path:
    return tuple(str(node.target).split("."))


def is_numbered(module: nn.Module) -> bool:
    """Whether it is a list of layers, whose names are their places."""
    is_list = isinstance(module, nn.Sequential | nn.ModuleList)
    return is_list and list(module._modules) == list(map(str, range(len(module._modules))))


def is_arithmetic(node: fx.Node) -> bool:
    return node.op == "call_function" and ELEMENT_TYPE in node.meta


def _tensors(node: fx.Node) -> list[fx.Node]:
    return [each for each in node.all_input_nodes if not is_arithmetic(each)]


class Statements(list[Statement]):
    """The last one is the graph's output. Nesting never changes the order of evaluation."""

    def __init__(
        self, owner: nn.Module, graph: fx.Graph, fits: Callable[[fx.Node, set[fx.Node]], bool]
    ) -> None:
        """`fits` says whether a node fits on a line, with these nodes written in place."""
        self._owner, self._fits = owner, fits
        nodes = list(graph.nodes)
        self.inlined = _inlined_sizes(nodes) | set(graph.find_nodes(op="get_attr"))
        done = {None, *self.inlined, *graph.find_nodes(op="placeholder")}
        for node in nodes:
            if node in done:
                continue
            layers = [node] if node.op == "call_module" else []
            statement = Statement(node, [node], [], layers)
            if run := self._run(node):
                first = int(path_of(node)[-1])
                statement.results, statement.loop = [run[-1]], range(first, first + len(run))
            elif parts := self._parts(node):
                statement.results, statement.unpacks = parts, True
            done.update(run, statement.results)
            self._nest(statement)
            statement.reads = list(dict.fromkeys(self._reads(node.all_input_nodes)))
            weighted = [each for each in layers if self._has_weights(each)]
            if layers and (node.op == "call_module" or len(_tensors(node)) == 1):
                statement.main = (weighted or layers)[-1]
            self.append(statement)

    def _reads(self, nodes: Iterable[fx.Node]) -> Iterator[fx.Node]:
        for node in nodes:
            yield from self._reads(node.all_input_nodes) if node in self.inlined else [node]

    def _nest(self, outer: Statement) -> None:
        arguments: list[fx.Node] = []
        fx.map_arg((outer.node.args, outer.node.kwargs), arguments.append)
        for source in reversed(arguments):
            if not self or self[-1].node is not source or not self._may_nest(self[-1], outer):
                continue
            self.inlined.add(source)
            if arguments.count(source) > 1 or not self._fits(outer.node, self.inlined):
                self.inlined.remove(source)
                return
            outer.layers[:0] = self.pop().layers

    def _may_nest(self, inner: Statement, outer: Statement) -> bool:
        if inner.unpacks or inner.loop or outer.loop or len(inner.node.users) > 1:
            return False
        if outer.node.op == "output":
            return len(outer.node.all_input_nodes) == 1
        if len(inner.layers) + len(outer.layers) > _MOST_LAYERS:
            return False
        # Each layer with weights that feeds another gets a line, as do a list's layers.
        if self._has_weights(outer.node) and any(map(self._has_weights, inner.layers)):
            return False
        is_listed = outer.node.op == "call_module" and path_of(outer.node)[-1].isdigit()
        return not (inner.layers and (is_listed or len(_tensors(outer.node)) > 2))

    def _has_weights(self, node: fx.Node) -> bool:
        layer = self._layer(node)
        is_norm = "Norm" in type(layer).__name__
        return layer is not None and not is_norm and next(layer.parameters(), None) is not None

    def _layer(self, node: fx.Node) -> nn.Module | None:
        return self._owner.get_submodule(str(node.target)) if node.op == "call_module" else None

    def _run(self, node: fx.Node) -> list[fx.Node]:
        """The calls from here that hand one value down a list of layers, if worth a loop."""
        *folder, number = path_of(node)
        if node.op != "call_module" or not folder or not node.args or node.kwargs:
            return []
        layers, (first, *rest) = self._owner.get_submodule(".".join(folder)), node.args
        if not is_numbered(layers) or not isinstance(first, fx.Node) or first in self.inlined:
            return []
        others: list[fx.Node] = []
        fx.map_arg(rest, others.append)
        run = [node]
        while len(run[-1].users) == 1 and first not in self._reads(others):
            following, target = run[-1].next, ".".join([*folder, str(int(number) + len(run))])
            is_next = (following.op, following.target) == ("call_module", target)
            if not is_next or following.args != (run[-1], *rest) or following.kwargs:
                break
            run.append(following)
        is_whole = len(run) == len(layers._modules) > 1
        return run if is_whole or len(run) >= _SHORTEST_PARTIAL_LOOP else []

    def _parts(self, node: fx.Node) -> list[fx.Node | None]:
        """The nodes that pick a call's results, by position; none if it is not to be unpacked."""
        layer, origin = self._layer(node), node.meta.get(ORIGIN)
        if isinstance(layer, Block):
            result = layer.steps[-1].args[0]
            count = len(result) if isinstance(result, tuple) else 0
        elif isinstance(layer, nn.RNNBase):
            count = 2
        else:
            is_operator = layer is not None or node.target == "split"
            count = len(origin.outputs) if origin and is_operator else 0
        parts: dict[Any, fx.Node] = {}
        for user in node.users:
            if user.target is not operator.getitem or user in self.inlined:
                return []
            if type(user.args[1]) is not int or not 0 <= user.args[1] < count:
                return []
            parts[user.args[1]] = user
        is_unpacked = count > 1 and 0 < len(parts) == len(node.users)
        return [parts.get(index) for index in range(count)] if is_unpacked else []


def _inlined_sizes(nodes: list[fx.Node]) -> set[fx.Node]:
    """Size arithmetic that is written where it is used, if that is short and frees no less."""
    position = {node: index for index, node in enumerate(nodes)}
    last_use = {
        node: max((position[u] for u in node.users if not is_arithmetic(u)), default=0)
        for node in nodes
    }
    terms: dict[fx.Node, int] = {}
    deadlines: dict[fx.Node, float] = {}
    for node in filter(is_arithmetic, nodes):
        source = node.all_input_nodes[0] if node.all_input_nodes else node
        if node.target is getattr:
            deadlines[node] = last_use[source] if source.op.startswith("call") else math.inf
        elif node.target is operator.getitem and source.target is getattr and source in deadlines:
            deadlines[node] = deadlines[source]
        else:
            count = 1 + sum(terms.get(operand, 0) for operand in node.all_input_nodes)
            if len(node.users) == 1 and count <= _MOST_TERMS:
                terms[node] = count
    reach: dict[fx.Node, int] = {}
    for node in reversed(nodes):
        if node.users and (node in terms or node in deadlines):
            last = max(reach.get(user, position[user]) for user in node.users)
            is_indexed = node.target is getattr and all(user in deadlines for user in node.users)
            if is_indexed or last <= deadlines.get(node, math.inf):
                reach[node] = last
    return set(reach)
