"""Finds torch's weights in ONNX's, whose gates are in another order and whose directions stack."""

from math import prod
from typing import NamedTuple

import onnx_ir as ir

from ....ir_tools.editing import Constant, attribute, input_at, is_op, literal

_RESHAPES = ("Unsqueeze", "Squeeze", "Reshape")


class Gate(NamedTuple):
    """One of the equal parts of a flattened constant."""

    constant: Constant
    place: int


class Selection(NamedTuple):
    """One of torch's weights, as parts of a constant."""

    constant: Constant
    places: tuple[int, ...]
    shape: tuple[int, ...]

    def weight(self) -> Constant:
        """A layer that is called again gets the same one."""
        made: dict[Selection, Constant] = self.constant.meta.setdefault("selections", {})
        if self not in made:
            size = prod(self.shape) // len(self.places)
            made[self] = self.constant.moved(
                ("reshape", (-1, size)), ("__getitem__", list(self.places)), ("reshape", self.shape)
            )
        return made[self]


def selections(
    value: ir.Value | None, count: int, shape: tuple[int, ...], order: tuple[int, ...]
) -> list[Selection] | None:
    """The `count` weights of this shape that the value holds, each with its gates in `order`."""
    gates = _gates(value, prod(shape) // len(order))
    if gates is None or len(gates) != count * len(order):
        return None
    found = []
    for start in range(0, len(gates), len(order)):
        constants, places = zip(*(gates[start + index] for index in order), strict=True)
        if len(set(constants)) > 1 or len(set(places)) < len(places):
            return None
        found.append(Selection(constants[0], places, shape))
    return found


def _gates(value: ir.Value | None, size: int) -> list[Gate] | None:
    """The value's elements in parts of this size. torch's dynamo exporter reorders large weights
    in the graph, by slicing and joining them."""
    if isinstance(value, Constant):
        count, rest = divmod(value.tensor.numel(), size)
        return None if rest or not value.is_state else [Gate(value, i) for i in range(count)]
    node = value.producer() if value else None
    if node is None:
        return None
    if is_op(node, *_RESHAPES):
        return _gates(node.inputs[0], size)
    if is_op(node, "Concat") and attribute(node, "axis") == 0:
        parts = [_gates(part, size) for part in node.inputs]
        return None if None in parts else [gate for part in parts for gate in part or ()]
    source, rows = input_at(node, 0), sliced_rows(node)
    if rows is None or not isinstance(source, Constant):
        return None
    width = prod(source.tensor.shape[1:])
    gates = _gates(source, size)
    if gates is None or rows.start * width % size or rows.stop * width % size:
        return None
    return gates[rows.start * width // size : rows.stop * width // size]


def sliced_rows(node: ir.Node | None) -> range | None:
    """What a Slice takes of its input's first axis, if that is all it does."""
    if node is None or not is_op(node, "Slice"):
        return None
    starts, ends, axes, steps = (input_at(node, index) for index in range(1, 5))
    given = [literal(axes) if axes else [0], literal(steps) if steps else [1]]
    match [literal(starts), literal(ends), *given]:
        case [[int(start)], [int(stop)], [0], [1]] if 0 <= start < stop:
            return range(start, stop)
    return None


def final_readers(value: ir.Value) -> set[ir.Node]:
    """The nodes that use a weight, behind any that only rearrange it."""
    readers = set()
    for node, _ in value.uses():
        moves = is_op(node, "Slice", "Concat", *_RESHAPES)
        readers |= final_readers(node.outputs[0]) if moves else {node}
    return readers
