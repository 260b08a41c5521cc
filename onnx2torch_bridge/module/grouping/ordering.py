"""Orders the nodes of one `forward` so that each call of a block is one unbroken run."""

import heapq
from collections.abc import Hashable

from torch import fx

from .layout import Frame, Layout

Unit = tuple[Frame | None, list[fx.Node]]
"""A call of a block with all its nodes, or one node of the caller's own."""

_MOST_ATTEMPTS = 32


def in_units(layout: Layout, nodes: list[fx.Node], depth: int) -> list[Unit]:
    """Where a path leaves a block and comes back, that block's nodes go to the caller."""
    attempts = 0
    while True:
        groups: dict[Hashable, list[int]] = {}
        for position, node in enumerate(nodes):
            stack = layout.stacks[node]
            groups.setdefault(stack[depth] if len(stack) > depth else node, []).append(position)
        units: list[Unit] = [
            (key if isinstance(key, Frame) else None, [nodes[place] for place in places])
            for key, places in groups.items()
        ]
        broken = [i for i, at in enumerate(groups.values()) if at[-1] - at[0] >= len(at)]
        if not broken:
            return units
        if not layout.keeps_order and (attempts := attempts + 1) <= _MOST_ATTEMPTS:
            order, cycle = _sorted(units)
            if not cycle:
                return [units[index] for index in order]
            broken = [min(cycle.intersection(broken))]
        for index in broken:
            for node in units[index][1]:
                stack = layout.stacks[node]
                layout.stacks[node] = stack[:depth] + stack[depth + 1 :]


def _sorted(units: list[Unit]) -> tuple[list[int], set[int]]:
    """An order within the dependencies that stays near the file's, or else the units of a cycle."""
    unit_of = {node: index for index, (_, nodes) in enumerate(units) for node in nodes}
    waits = [
        {unit_of.get(source, index) for node in nodes for source in node.all_input_nodes} - {index}
        for index, (_, nodes) in enumerate(units)
    ]
    readers: list[list[int]] = [[] for _ in units]
    for index, sources in enumerate(waits):
        for source in sources:
            readers[source].append(index)
    order, ready = [], [index for index, sources in enumerate(waits) if not sources]
    while ready:
        order.append(done := heapq.heappop(ready))
        for reader in readers[done]:
            waits[reader].remove(done)
            if not waits[reader]:
                heapq.heappush(ready, reader)
    trail: dict[int, int] = {}
    at = next((index for index, sources in enumerate(waits) if sources), None)
    while at is not None and at not in trail:
        trail[at] = len(trail)
        at = min(waits[at])
    return order, set() if at is None else set(list(trail)[trail[at] :])
