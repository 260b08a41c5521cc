"""Computes again in each block what an exporter shared among blocks: sizes, and cheap tensors.

A block then takes and returns only what the original did.
"""

import copy
import operator
from collections import defaultdict
from dataclasses import replace
from typing import Any

from torch import fx

from ...ir_tools.naming import common_start
from ...ops.base import Op
from ..origin import ELEMENT_TYPE
from .layout import Layout, Stack, is_host, is_work

_MOST_STEPS = 16
"""In a tensor that is computed again."""
_DEEPEST_ARITHMETIC = 100


def recompute_tensors(layout: Layout) -> None:
    """Such as a mask that the first layer prepares for itself, and all others then read."""
    stacks = layout.stacks
    for node in reversed(list(layout.graph.nodes)):
        if not _is_cheap(layout, node) or len(node.users) < 2:
            continue
        own, users = stacks[node], sorted(filter(is_work, node.users))
        depth = len(common_start([own, *(stacks[user] for user in users)]))
        branches = {stacks[user][: depth + 1] for user in users}
        if own[: depth + 1] not in branches or min(map(len, (own, *branches))) <= depth:
            continue
        steps = _steps_within(layout, node, own[: depth + 1])
        copies: dict[Stack, fx.Node] = {}
        for user in users if steps else ():
            if stacks[user] not in copies:
                copies[stacks[user]] = _copied(layout, steps, user)
            user.replace_input_with(node, copies[stacks[user]])
        for step in reversed(steps):
            if not step.users:
                _erase(layout, step)


def _is_cheap(layout: Layout, node: fx.Node) -> bool:
    member = layout.members.get(node)
    step = None if member is None or member.path else member.item
    if not isinstance(step, Op) or getattr(step, "outputs", 1) > 1:
        return False
    return step.moves_elements or step.elementwise or step.foldable or step.onnx_op[1] == "ToTensor"


def _steps_within(layout: Layout, last: fx.Node, block: Stack) -> list[fx.Node]:
    """The nodes that make `last` from the block's inputs; none unless all are cheap."""
    steps, pending = {last}, [last]
    while pending:
        for source in pending.pop().all_input_nodes:
            if source.op == "get_attr" and layout.members[source].is_state:
                return []
            is_inside = is_work(source) and layout.stacks[source][: len(block)] == block
            if is_inside and source not in steps:
                if not _is_cheap(layout, source) or len(steps) >= _MOST_STEPS:
                    return []
                steps.add(source)
                pending.append(source)
    return sorted(steps)


def _copied(layout: Layout, steps: list[fx.Node], user: fx.Node) -> fx.Node:
    made: dict[fx.Node, fx.Node] = {}
    with layout.graph.inserting_before(user):
        for step in steps:
            made[step] = node = layout.graph.node_copy(step, lambda each: made.get(each, each))
            member = layout.members[step]
            layout.members[node] = replace(member, item=copy.deepcopy(member.item))
            layout.stacks[node] = layout.stacks[user]
    return made[steps[-1]]


def _erase(layout: Layout, node: fx.Node) -> None:
    layout.graph.erase_node(node)
    layout.members.pop(node, None)
    layout.stacks.pop(node, None)


def recompute_sizes(layout: Layout) -> None:
    originals = [node for node in layout.graph.nodes if is_host(node)]
    if not originals:
        return
    sizes = _Sizes(layout)
    for user in [node for node in layout.graph.nodes if is_work(node) or node.op == "output"]:
        for value in filter(is_host, user.all_input_nodes):
            local = sizes.nearest(value, layout.stacks.get(user, ()), user)
            user.replace_input_with(value, local)
    for node in reversed(list(layout.graph.nodes)):
        if is_host(node) and not node.users:
            _erase(layout, node)


class _Sizes:
    """Makes each block's arithmetic anew, in front of its first user there."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.values: dict[Stack, dict[fx.Node, None]] = defaultdict(dict)
        """The variables of each call's `forward`, other than sizes."""
        self.made: dict[tuple[Any, ...], fx.Node] = {}
        self.found: dict[tuple[fx.Node, Stack], fx.Node | None] = {}
        self.depth = 0
        ends: dict[fx.Node, list[Stack]] = defaultdict(list)
        for node in layout.graph.nodes:
            if not is_host(node) and node.op != "get_attr":
                for value in (*node.all_input_nodes, node):
                    ends[value].append(layout.stacks.get(node, ()))
        for value, stacks in ends.items():
            if not is_host(value):
                top = len(common_start(stacks))
                for home in {s[:depth] for s in stacks for depth in range(top, len(s) + 1)}:
                    self.values[home][value] = None

    def nearest(self, value: fx.Node, stack: Stack, user: fx.Node) -> fx.Node:
        """The value, computed in the innermost of these calls that has what it takes."""
        own = self.layout.stacks[value]
        paths = [frame.path for frame in own]
        for depth in range(len(stack), -1, -1):
            if local := self._within(value, stack[:depth], user):
                return local
            if [frame.path for frame in stack[:depth]] == paths:
                own = stack[:depth]
                break
        return self._passed(value, own, user)

    def _passed(self, value: fx.Node, home: Stack, user: fx.Node) -> fx.Node:
        """Computed where the file has it, from operands that may come from elsewhere."""
        if local := self._within(value, home, user):
            return local
        key = (value, home)
        if key not in self.made:
            if self.depth > _DEEPEST_ARITHMETIC:
                return value
            self.depth += 1
            place = self.nearest if _measured(value) is None else self._passed
            args = fx.map_arg(value.args, lambda a: place(a, home, user) if is_host(a) else a)
            self.depth -= 1
            self.made[key] = self._add(value, args, home, user)
        return self.made[key]

    def _within(self, value: fx.Node, home: Stack, user: fx.Node) -> fx.Node | None:
        if not is_host(value):
            return value if value in self.values[home] else None
        if (value, home) not in self.found and self.depth <= _DEEPEST_ARITHMETIC:
            self.depth += 1
            operands = {each: self._within(each, home, user) for each in value.all_input_nodes}
            self.depth -= 1
            self.found[value, home] = (
                self._by_symbol(value, home, user)
                if None in operands.values()
                else self._add(value, fx.map_arg(value.args, operands.__getitem__), home, user)
            )
        return self.found.get((value, home))

    def _by_symbol(self, value: fx.Node, home: Stack, user: fx.Node) -> fx.Node | None:
        """The same size, read from a tensor that the call has."""
        tensor, axis = _measured(value) or (value, 0)
        symbols = self.layout.symbols
        sizes = symbols.get(tensor, ())
        if not (-len(sizes) <= axis < len(sizes) and isinstance(symbol := sizes[axis], str)):
            return None
        for other in self.values[home]:
            if symbol in symbols.get(other, ()) and other < user:
                shape: Any = value.args[0]
                shape = self._add(shape, (other, "shape"), home, user)
                return self._add(value, (shape, symbols[other].index(symbol)), home, user)
        return None

    def _add(self, like: fx.Node, args: Any, home: Stack, user: fx.Node) -> fx.Node:
        key = (like.target, repr(args), home, like.meta.get(ELEMENT_TYPE))
        if key not in self.made:
            with self.layout.graph.inserting_before(user):
                node = self.layout.graph.create_node(like.op, like.target, args, name=like.name)
            node.meta.update(like.meta)
            self.made[key], self.layout.stacks[node] = node, home
        return self.made[key]


def _measured(value: Any) -> tuple[fx.Node, int] | None:
    """The tensor and the axis, if this is `tensor.shape[axis]`."""
    if value.target is operator.getitem and isinstance(value.args[1], int):
        shape, axis = value.args
        return (shape.args[0], axis) if shape.target is getattr else None
    return None
