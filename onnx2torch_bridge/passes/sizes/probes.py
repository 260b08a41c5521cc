"""Shows which sizes depend on the free ones, by running a graph at several sizes side by side.

Probe 0 has the file's sizes, and each further probe doubles one free size. The operators
themselves give the shapes, so none needs a shape rule here.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx_ir as ir
from numpy import ndarray
from torch import Tensor

from ...ir_tools.editing import Constant, Operand, Rewrite, is_op, set_input, subgraphs, walk
from ...ops.dtypes import STANDARD_FLOATS
from .running import Lookup, run_node, shrunk, with_data


class Refusal(Exception):
    """Says what keeps a size from being freed."""


class Size(tuple[int, ...]):
    """One size, as it is in each probe."""

    @property
    def baked(self) -> int:
        return self[0]

    @property
    def varies(self) -> bool:
        return len(set(self)) > 1


@dataclass(frozen=True)
class Factor:
    """An axis that varies, as part of an axis that it may have been merged into."""

    size: Size
    value: ir.Value | None
    axis: int
    outer: int = 1
    """The product of the baked sizes that were merged in before it."""

    def measured(self, rewrite: Rewrite) -> ir.Value:
        return rewrite.add("Shape", self.value, start=self.axis, end=self.axis + 1)


class Probes:
    def __init__(self, graph: ir.Graph, inputs: Sequence[Sequence[Any]], batches: int) -> None:
        """`inputs` are by probe. Probes 1 to `batches` each double a batch."""
        self.graph, self.count, self.batches = graph, len(inputs), batches
        self.order = {node: place for place, node in enumerate(walk(graph))}
        """Of the file's nodes. Those that compute sizes for them are run on demand."""
        self.results: dict[ir.Value, Sequence[Any]] = {
            value: list(map(shrunk, given))
            for value, *given in zip(graph.inputs, *inputs, strict=True)
        }
        self.from_data = _stems_from_data(graph)
        self.merged: dict[ir.Value, dict[Size, list[Factor]]] = {}
        self.unknown: set[ir.Value] = set()
        """Values whose shapes the data decides, and those of subgraphs that no probe runs."""

    def __getitem__(self, value: ir.Value) -> Sequence[Any]:
        if isinstance(value, Constant):
            return [value.data] * self.count
        if value not in self.results and (node := value.producer()):
            self.run(node)
        return self.results[value]

    def lookup(self, probe: int) -> Lookup:
        return partial(self._result, probe)

    def _result(self, probe: int, value: ir.Value) -> Any:
        return self[value][probe]

    def run(self, node: ir.Node) -> None:
        by_probe = [self._run_one(node, probe) for probe in range(self.count)]
        for value, *results in zip(node.outputs, *by_probe, strict=False):
            self.results[value] = list(map(shrunk, results))
            sizes = self.sizes(value)
            # Images are often put together again after their tokens had another length.
            self.merged[value] = {
                size: factors
                for source in reversed(node.inputs)
                for size, factors in self.merged.get(source or value, {}).items()
                if size in sizes or len(factors) > 1
            }

    def _run_one(self, node: ir.Node, probe: int) -> list[Any]:
        lookup, table = self.lookup(probe), node.inputs[0] if is_op(node, "Gather") else None
        if probe and isinstance(table, Constant) and table.element_type in STANDARD_FLOATS:
            # A table that is too short for a probe may be long enough for the caller.
            rows = table.tensor.to("meta")
            return run_node(node, lambda value: rows if value is table else lookup(value))
        return run_node(node, lookup)

    def forget_from(self, place: int) -> None:
        """Drops the results of the node at this place in `order`, and of all after it."""
        for value in list(self.results):
            if (node := value.producer()) and self.order.get(node, place) >= place:
                del self.results[value]

    def sizes(self, value: ir.Value | None) -> list[Size]:
        """Empty for anything but a tensor that has one rank in all probes."""
        results = () if value is None else self[value]
        shapes = [each.shape for each in results if isinstance(each, Tensor | ndarray)]
        if len(shapes) < self.count or len(set(map(len, shapes))) > 1:
            return []
        return list(map(Size, zip(*shapes, strict=True)))

    def entries(self, value: ir.Value | None) -> list[Size]:
        """The numbers in a shape, or in a list of indices or bounds."""
        results = () if value is None else self[value]
        return list(
            map(Size, zip(*(with_data(r).reshape(-1).tolist() for r in results), strict=False))
        )

    def baked_shape(self, value: ir.Value | None) -> list[int]:
        return [size.baked for size in self.sizes(value)]

    def baked_entries(self, value: ir.Value | None) -> list[int]:
        return [entry.baked for entry in self.entries(value)]

    def factors(self, value: ir.Value | None, axis: int) -> list[Factor]:
        size = self.sizes(value)[axis]
        if value is None or not size.varies:
            return []
        return self.merged.get(value, {}).get(size) or [Factor(size, value, axis)]

    def is_batch(self, size: Size) -> bool:
        return any(each != size.baked for each in size[1 : 1 + self.batches])

    def is_length(self, size: Size) -> bool:
        """Whether it depends on a free size other than a batch."""
        return any(each != size.baked for each in size[1 + self.batches :])

    def free_lengths(self) -> list[Factor]:
        """The inputs' free axes, but for batches."""
        return [
            Factor(size, value, axis)
            for value in self.graph.inputs
            for axis, size in enumerate(self.sizes(value))
            if self.is_length(size)
        ]

    def has_open_sizes(self) -> bool:
        """Whether the file itself leaves a size open, which is then the same in all probes."""
        return any(
            not isinstance(declared, int) and not size.varies
            for value in self.graph.inputs
            for declared, size in zip(value.shape or (), self.sizes(value), strict=False)
        )

    def set_entries(self, node: ir.Node, index: int, changes: dict[int, Operand]) -> None:
        """Puts numbers, or values of one element, in an input that is a list of sizes."""
        rewrite, old = Rewrite(node), node.inputs[index]
        parts: list[Any] = []
        for place, entry in enumerate(self.entries(old)):
            part = changes.get(place, entry.baked if isinstance(old, Constant) else None)
            if part is None:
                parts.append(rewrite.add("Slice", old, [place], [place + 1]))
            elif not isinstance(part, int):
                parts.append(part)
            elif parts and isinstance(parts[-1], list):
                parts[-1].append(part)
            else:
                parts.append([part])
        set_input(
            node, index, parts[0] if len(parts) == 1 else rewrite.add("Concat", *parts, axis=0)
        )


def recast(node: ir.Node, op_type: str, *inputs: Operand) -> None:
    """Makes a node another operator. Unlike a new node, it keeps its place in `Probes.order`."""
    node.meta.setdefault("op_type", node.op_type)
    node.op_type = op_type
    node.attributes.clear()
    node.resize_inputs(len(inputs))
    for index, operand in enumerate(inputs):
        set_input(node, index, operand)


def _stems_from_data(graph: ir.Graph) -> set[ir.Value]:
    found = set(graph.inputs)
    for node in walk(graph):
        if not is_op(node, "Shape", "Size") and (
            subgraphs(node) or not found.isdisjoint(node.inputs)
        ):
            found.update(node.outputs)
    return found
