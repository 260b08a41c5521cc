"""Cuts a graph into statements, and those into one `forward` for each scope that runs in one go."""

import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from torch import fx, nn

from ..ir_tools.naming import Path
from ..module.blocks import Container as Scope
from ..module.origin import ELEMENT_TYPE, ORIGIN

_MOST_TERMS = 3
_MOST_INPUTS = 8
_MOST_OUTPUTS = 4


@dataclass(eq=False)
class Step:
    """A statement: a node, or a call of a scope's own `forward`."""

    action: "fx.Node | Function"
    reads: list[fx.Node]
    results: list[fx.Node | None]
    unpacks: bool = False

    @property
    def path(self) -> Path:
        """Of the module that it calls, if any."""
        if isinstance(self.action, Function):
            return self.action.scope
        return path_of(self.action) if self.action.op == "call_module" else ()


@dataclass(eq=False)
class Function:
    scope: Path
    parameters: list[fx.Node]
    steps: list[Step]
    result: Any
    returned: list[fx.Node]
    """The variables that `result` reads."""
    names: list[str] = field(default_factory=list)
    """What the caller calls its arguments."""


def path_of(node: fx.Node) -> Path:
    return tuple(str(node.target).split("."))


def is_list(module: nn.Module) -> bool:
    """Whether it holds just layers, numbered from 0."""
    numbers = {str(number) for number in range(len(module._modules))}
    has_tensors = module._parameters or module._buffers
    return bool(numbers) and module._modules.keys() == numbers and not has_tensors


def is_scope(module: nn.Module) -> bool:
    return type(module) in (Scope, nn.Module)


def is_arithmetic(node: fx.Node) -> bool:
    return node.op == "call_function" and ELEMENT_TYPE in node.meta


class Plan:
    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        nodes = list(module.graph.nodes)
        self.inlined = _inlined(nodes)
        self._steps = list(self._flat_steps(nodes))
        returned = self._reads(nodes[-1].all_input_nodes)
        self._last_read = {v: i for i, step in enumerate(self._steps) for v in step.reads}
        self._last_read.update(dict.fromkeys(returned, len(self._steps)))
        self._homes = _homes(self._steps)
        self._spans = self._unbroken_scopes()
        self.main = Function(
            (),
            [node for node in nodes if node.op == "placeholder"],
            self._nest(0, len(self._steps), ()),
            nodes[-1].args[0],
            returned,
        )

    def _reads(self, nodes: Iterable[fx.Node]) -> list[fx.Node]:
        found: dict[fx.Node, None] = {}
        for node in nodes:
            inner = self._reads(node.all_input_nodes) if node in self.inlined else [node]
            found.update(dict.fromkeys(inner))
        return list(found)

    def _flat_steps(self, nodes: list[fx.Node]) -> Iterator[Step]:
        unpacked: set[fx.Node | None] = set()
        for node in nodes:
            if node.op.startswith("call") and node not in self.inlined and node not in unpacked:
                parts = _parts(node)
                unpacked.update(parts)
                yield Step(node, self._reads(node.all_input_nodes), parts or [node], bool(parts))

    def _unbroken_scopes(self) -> dict[Path, range]:
        positions: dict[Path, list[int]] = {}
        for index, home in enumerate(self._homes):
            for depth in range(len(home)):
                positions.setdefault(home[: depth + 1], []).append(index)
        spans = {}
        for scope, found in positions.items():
            module = self.module.get_submodule(".".join(scope))
            is_run = 1 < len(found) == found[-1] - found[0] + 1
            if is_run and is_scope(module) and not is_list(module):
                spans[scope] = range(found[0], found[-1] + 1)
        # A scope that would only pass the call on needs no forward.
        innermost = {span: scope for scope, span in spans.items()}
        return {scope: span for span, scope in innermost.items()}

    def _nest(self, start: int, stop: int, scope: Path) -> list[Step]:
        steps = []
        while start < stop:
            home, step, following = self._homes[start], self._steps[start], start + 1
            for depth in range(len(scope), len(home)):
                span = self._spans.get(home[: depth + 1])
                if span and span.start == start and (call := self._call(home[: depth + 1], span)):
                    step, following = call, span.stop
                    break
            steps.append(step)
            start = following
        return steps

    def _call(self, scope: Path, span: range) -> Step | None:
        inside = self._steps[span.start : span.stop]
        made = dict.fromkeys(value for step in inside for value in step.results if value)
        read = dict.fromkeys(value for step in inside for value in step.reads)
        inputs = [value for value in read if value not in made and not is_own(value, scope)]
        outputs = [value for value in made if self._last_read.get(value, 0) >= span.stop]
        if len(inputs) > _MOST_INPUTS or not 0 < len(outputs) <= _MOST_OUTPUTS:
            return None
        steps = self._nest(span.start, span.stop, scope)
        result = tuple(outputs) if len(outputs) > 1 else outputs[0]
        function = Function(scope, inputs, steps, result, outputs)
        return Step(function, inputs, [*outputs], len(outputs) > 1)


def is_own(node: fx.Node, scope: Path) -> bool:
    """Whether it is an attribute that code in this scope can reach through `self`."""
    return node.op == "get_attr" and path_of(node)[:-1][: len(scope)] == scope


def _homes(steps: list[Step]) -> list[Path]:
    """The scope of each step. One that calls no module lies in all that surround it."""
    homes = [step.path[:-1] for step in steps]
    previous = None
    for index, step in enumerate(steps):
        if step.path:
            if previous is not None and index - previous > 1:
                pairs = zip(homes[previous], homes[index], strict=False)
                shared = tuple(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
                homes[previous + 1 : index] = [shared] * (index - previous - 1)
            previous = index
    return homes


def _parts(node: fx.Node) -> list[fx.Node | None]:
    """The nodes that pick an operator's outputs, by position; none if it is not to be unpacked."""
    origin = node.meta.get(ORIGIN)
    parts: dict[Any, fx.Node] = {}
    for user in node.users:
        is_part = user.target is operator.getitem and not is_arithmetic(user)
        if not is_part or origin is None or user.meta.get(ORIGIN) != origin:
            return []
        parts[user.args[1]] = user
    if origin is None or not parts or len(parts) != len(node.users):
        return []
    return [parts.get(index) for index in range(len(origin.outputs))]


def _inlined(nodes: list[fx.Node]) -> set[fx.Node]:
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
