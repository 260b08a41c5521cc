"""Writes the steps of each `forward`, and names the modules and constants that it uses."""

import operator
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from ...ir_tools.naming import Path, is_inside, variable
from ...ops.base import Op
from ..origin import ELEMENT_TYPE, INPUT
from ..steps import Reference, Step, swapped
from .layout import Folder, Frame, Layout, Member, is_host, is_unpacking
from .ordering import in_units

_PARAMETERS = ("x", "y", "z")


@dataclass
class Plan:
    """A block that is yet to be made."""

    steps: list[Step]
    original: Path
    """Its path in the original model, whose later calls may have paths of their own here."""


class CallsDiffer(Exception):
    """A module with weights did different things in its calls, so it cannot be one block."""

    def __init__(self, path: Path) -> None:
        self.path = path


class Nesting:
    def __init__(self, layout: Layout, root: Folder, dropped: dict[fx.Node, Path]) -> None:
        self.layout, self.root, self.dropped = layout, root, dropped
        self.placed: dict[Path, Member | Plan] = {}
        """In the order of first use."""
        paths = {member.path for member in layout.members.values()}
        self.holds_state = {path[:depth] for path in paths for depth in range(len(path))}
        self.names: dict[tuple[Path, Path, int], Path] = {}
        """By caller, wish and count, so that each call of one block arrives at the same names."""
        self.repeated: list[Path] = []

    def root_steps(self) -> list[Step]:
        graph = self.layout.graph
        writer = _Forward(self, (), (), 0)
        for node in graph.find_nodes(op="placeholder"):
            writer.values[node] = writer.add(node.op, node.name, node.target, node.args, node.meta)
        writer.run([node for node in graph.nodes if node.op not in ("placeholder", "output")])
        writer.add("output", "output", "output", writer.looked_up(graph.output_node().args), {})
        return writer.steps

    def side_input(self, value: fx.Node) -> str | None:
        """The name of the one input that a value stems from without any weight, as a mask does."""
        inputs = self._sources[value]
        return next(iter(inputs)) if inputs is not None and len(inputs) == 1 else None

    @cached_property
    def _sources(self) -> dict[fx.Node, frozenset[str] | None]:
        sources: dict[fx.Node, frozenset[str] | None] = {}
        for node in self.layout.graph.nodes:
            member = self.layout.members.get(node)
            parts = [] if is_host(node) else [sources[each] for each in node.all_input_nodes]
            if INPUT in node.meta:
                sources[node] = frozenset([node.name])
            elif (member and member.is_state) or None in parts:
                sources[node] = None
            else:
                names = frozenset[str]().union(*filter(None, parts))
                sources[node] = names if len(names) < 2 else None
        return sources

    def place(self, path: Path, thing: Member | Plan) -> None:
        first = self.placed.setdefault(path, thing)
        if first is not thing and not _are_equal(first, thing):
            raise CallsDiffer(self.repeated[0] if self.repeated else path)


class _Forward:
    def __init__(self, nesting: Nesting, path: Path, original: Path, depth: int) -> None:
        self.nesting, self.layout = nesting, nesting.layout
        self.path, self.original, self.depth = path, original, depth
        self.steps: list[Step] = []
        self.values: dict[fx.Node, Reference] = {}
        self.wishes: Counter[Path] = Counter()
        self.variables: Counter[str] = Counter()

    def add(self, op: str, name: str, target: Any, args: Any, meta: Any, kwargs: Any = None) -> Any:
        while (count := self.variables[name]) and (unique := f"{name}_{count}") in self.variables:
            self.variables[name] += 1
        self.variables[name] += 1
        if count:
            self.variables[name := unique] += 1
        target = name if op == "placeholder" else target
        self.steps.append(Step(op, name, target, args, kwargs or {}, meta))
        return Reference(len(self.steps) - 1)

    def looked_up(self, argument: Any) -> Any:
        return swapped(argument, self.values.__getitem__)

    def run(self, nodes: list[fx.Node]) -> None:
        for frame, unit in in_units(self.layout, nodes, self.depth):
            if frame is None:
                self._write(unit[0], ())
            elif self._is_one_module(frame, unit):
                for node in unit:
                    self._write(node, frame.path[len(self.original) :])
            else:
                self._call_block(frame, unit)

    def _is_one_module(self, frame: Frame, nodes: list[fx.Node]) -> bool:
        """Whether the scope was a layer, which took just what the node takes."""
        call, *rest = nodes
        return (
            call.op == "call_module"
            and frame.path not in self.nesting.holds_state
            and len(self.layout.stacks[call]) == self.depth + 1
            and all(is_unpacking(node) and node.args[0] is call for node in rest)
            and len(call.args) == len(call.all_input_nodes)
            and all(isinstance(arg, fx.Node) for arg in call.args)
        )

    def _name(self, wish: Path, *, as_folder: bool = False) -> Path:
        key = (self.path, wish, self.wishes[wish])
        self.wishes[wish] += 1
        if key not in self.nesting.names:
            self.nesting.names[key] = self.nesting.root.take(self.path + wish, as_folder=as_folder)
        return self.nesting.names[key]

    def _write(self, node: fx.Node, wish: Path) -> None:
        name, target = _stem(node), node.target
        if member := self.layout.members.get(node):
            path = member.path or self._name(wish or self._wish(node, member))
            self.nesting.place(path, member)
            name, target = self._variable(path), ".".join(path[len(self.path) :])
        args, kwargs = self.looked_up((node.args, node.kwargs))
        self.values[node] = self.add(node.op, name, target, args, node.meta, kwargs)

    def _wish(self, node: fx.Node, member: Member) -> Path:
        if is_inside(member.claim, self.original):
            return member.claim[len(self.original) :]
        return (*self.nesting.dropped.get(node, ()), member.leaf)

    def _variable(self, path: Path) -> str:
        own = path[len(self.path) :]
        return variable("_".join(own[-2:]) if own[-1].isdigit() else own[-1])

    def _call_block(self, frame: Frame, nodes: list[fx.Node]) -> None:
        nesting = self.nesting
        path = frame.path
        if path not in nesting.holds_state:
            path = self._name(path[len(self.original) :], as_folder=True)
        is_repeated = path in nesting.placed
        nesting.repeated += [frame.path] * is_repeated
        inputs, outputs = _ends(nodes)
        inner = _Forward(nesting, path, frame.path, self.depth + 1)
        for index, node in enumerate(inputs):
            name = self._parameter(node, index)
            meta = {ELEMENT_TYPE: node.meta[ELEMENT_TYPE]} if ELEMENT_TYPE in node.meta else {}
            inner.values[node] = inner.add("placeholder", name, name, (), meta)
        inner.run(nodes)
        results = inner.looked_up(outputs[0] if len(outputs) == 1 else tuple(outputs))
        inner.add("output", "output", "output", (results,), {})
        nesting.place(path, Plan(inner.steps, frame.path))
        if is_repeated:
            nesting.repeated.pop()
        target = ".".join(path[len(self.path) :])
        call = self.add(
            "call_module", self._variable(path), target, self.looked_up(tuple(inputs)), {}
        )
        for index, node in enumerate(outputs):
            self.values[node] = (
                call
                if len(outputs) == 1
                else self.add("call_function", "getitem", operator.getitem, (call, index), {})
            )

    def _parameter(self, node: fx.Node, index: int) -> str:
        if is_host(node):
            return "size"
        if node.op == "get_attr":
            member = self.layout.members[node]
            return variable(member.path[-1] if member.path else member.leaf)
        if index and (name := self.nesting.side_input(node)) and name not in _PARAMETERS:
            return name
        return _PARAMETERS[index] if index < len(_PARAMETERS) else "x"


def _stem(node: fx.Node) -> str:
    """Its name without the number that made it unique in the flat graph."""
    return variable(node.name.rstrip("0123456789").rstrip("_") or node.name)


def _ends(nodes: list[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
    """What a block takes and returns. Activations come first, then sizes and weights."""
    inside = set(nodes)
    readers = sorted(nodes, key=is_host)
    inputs = dict.fromkeys(s for node in readers for s in node.all_input_nodes if s not in inside)
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    taken = sorted(inputs, key=lambda n: (n.op == "get_attr", is_host(n)))
    main = set(taken[:1])
    for node in nodes if len(outputs) > 1 else ():
        if not is_host(node) and not main.isdisjoint(node.all_input_nodes):
            main.add(node)
    # What is not made of the first input, such as a position bias, is a by-product.
    return taken, sorted(outputs, key=lambda node: (*_rank(node), node not in main))


def _rank(result: fx.Node) -> tuple[bool, int]:
    """What the model goes on with comes before what it only returns, such as a cache."""
    users = list(result.users)
    returned = users[0].all_input_nodes if len(users) == 1 and users[0].op == "output" else []
    return is_host(result), returned.index(result) if returned else -1


def _are_equal(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, Plan):
        return [repr(step[:-1]) for step in a.steps] == [repr(step[:-1]) for step in b.steps]
    if isinstance(a, Member):
        return _are_equal(a.item, b.item)
    if isinstance(a, Tensor):
        is_comparable = a.dtype == b.dtype and a.itemsize > 1 and not a.is_meta
        return (is_comparable or a.dtype == b.dtype == torch.bool) and torch.equal(a, b)
    if isinstance(a, Op):
        ours, theirs = a.keywords(), b.keywords()
        is_same = ours.keys() == theirs.keys() and all(_are_equal(ours[k], theirs[k]) for k in ours)
        return is_same and not a.random
    if isinstance(a, nn.Module):
        return type(a).__module__.startswith("torch.nn") and repr(a) == repr(b)
    return not isinstance(a, np.ndarray) and bool(a == b)
