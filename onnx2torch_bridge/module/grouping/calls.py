"""Tells apart the calls of a module that ran several times."""

from collections import Counter, defaultdict
from collections.abc import Hashable

from torch import fx

from .layout import Frame, Layout, is_work


def separate_calls(layout: Layout) -> None:
    _separate(layout, [node for node in layout.graph.nodes if is_work(node)], 0)


def _separate(layout: Layout, nodes: list[fx.Node], depth: int) -> None:
    """`nodes` are one call, and their frames at `depth` are what it calls."""
    positions: dict[Hashable, list[int]] = defaultdict(list)
    for position, node in enumerate(nodes):
        if len(stack := layout.stacks[node]) > depth:
            positions[stack[depth].path].append(position)
    for places in positions.values():
        is_unbroken = places[-1] - places[0] < len(places)
        calls = _calls(layout, [nodes[place] for place in places], depth, is_unbroken)
        for number, call in enumerate(calls):
            for node in call:
                stack = layout.stacks[node]
                if stack[depth].call != number:
                    frame = Frame(stack[depth].path, number)
                    layout.stacks[node] = (*stack[:depth], frame, *stack[depth + 1 :])
            _separate(layout, call, depth + 1)


def _calls(
    layout: Layout, nodes: list[fx.Node], depth: int, is_unbroken: bool
) -> list[list[fx.Node]]:
    if len(nodes) == 1:
        return [nodes]
    uses = Counter(weight for node in nodes for weight in _weights(layout, node))
    told: dict[int, list[fx.Node]] = defaultdict(list)
    for node in nodes:
        if len(layout.stacks[node]) == depth + 1:
            told[layout.stacks[node][depth].call].append(node)
    if not uses and len(told) > 1 and sum(map(len, told.values())) == len(nodes):
        return list(told.values())
    path = layout.stacks[nodes[0]][depth].path
    # Without weights, a pattern that repeats could be one call's. torch's own layers have none.
    may_repeat = (
        len(told) > 1 or not is_unbroken or layout.classes.get(path, "").startswith("torch.nn")
    )
    most = min(uses.values()) if uses else len(nodes) if may_repeat else 1
    pattern = [_kind(layout, node) for node in nodes] if most > 1 else []
    for count in range(most, 1, -1):
        length, rest = divmod(len(nodes), count)
        if not rest and pattern == pattern[:length] * count:
            return [nodes[start : start + length] for start in range(0, len(nodes), length)]
    return [nodes]


def _weights(layout: Layout, node: fx.Node) -> list[Hashable]:
    parts = (node, *(each for each in node.all_input_nodes if each.op == "get_attr"))
    return [m.path for each in parts if (m := layout.members.get(each)) and m.is_state]


def _kind(layout: Layout, node: fx.Node) -> tuple[object, ...]:
    member = layout.members.get(node)
    paths = tuple(frame.path for frame in layout.stacks[node])
    return type(member.item) if member else node.target, paths, tuple(_weights(layout, node))
