"""Finds the recurrent nodes that torch's layers compute, and those that were one layer's stack."""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ....ir_tools.editing import element_type, input_at, is_op, walk
from ....ir_tools.wrappers import build_wrapper
from ....ops.nn.recurrent import Recurrent
from ....reading.value_types import dims
from ..recognition import are_together, is_float
from .gates import Selection, final_readers, selections, sliced_rows
from .surroundings import Sizes, drops_directions, in_torchs_layout, is_zero, picks_direction


@dataclass
class Level:
    """A node as one of a layer's `num_layers`."""

    node: ir.Node
    keywords: dict[str, Any]
    """Those that all of a layer's levels share."""
    weights: list[Selection]
    """In the order of torch's parameters."""
    states: list[ir.Value | None]
    """Empty where it starts from zeros."""
    time_and_batch: Sizes

    def results(self) -> list[ir.Node]:
        """The nodes that give its Y as torch's layer does."""
        return in_torchs_layout(self.node.outputs[0], (*self.time_and_batch, self.width))

    @property
    def directions(self) -> int:
        return 2 if self.keywords["bidirectional"] else 1

    @property
    def width(self) -> int:
        return int(self.directions * self.keywords["hidden_size"])

    @property
    def input_size(self) -> int:
        return self.weights[0].shape[1]


def stacks(graph: ir.Graph) -> list[list[Level]]:
    found = (_level(node) for node in walk(graph) if is_op(node, "RNN", "GRU", "LSTM"))
    levels = {level.node: level for level in found if level}
    # A weight changes its layout for all that read it, or for none.
    while shared := [node for node, level in levels.items() if _shares_weights(level, levels)]:
        for node in shared:
            del levels[node]
    result = []
    while levels:
        stack = [levels.pop(next(iter(levels)))]
        while following := _next_level(stack, levels):
            following.time_and_batch = stack[0].time_and_batch
            stack.append(levels.pop(following.node))
        result.append(stack)
    return result


def _shares_weights(level: Level, levels: dict[ir.Node, Level]) -> bool:
    readers = (node for each in level.weights for node in final_readers(each.constant))
    return not all(node in levels for node in readers)


def _level(node: ir.Node) -> Level | None:
    op = build_wrapper(node)
    assert isinstance(op, Recurrent)
    x, w, r, b, lengths, h, c, peepholes = (input_at(node, index) for index in range(8))
    if op.layout or op.direction == "reverse" or lengths or peepholes or not is_float(x):
        return None
    if (activation := op.torch_activation()) is None:
        return None
    directions, order = 1 + (op.direction == "bidirectional"), op.torch_gate_order
    match [tuple(each.shape or ()) if each else () for each in (w, r)]:
        case [(_, _, int(width)), (_, _, int(hidden))] if width and hidden:
            rows = len(order) * hidden
        case _:
            return None
    wanted = [(w, (directions, rows, width)), (r, (directions, rows, hidden))]
    wanted += [(b, (directions, 2 * rows))] if b else []  # type: ignore[list-item]
    if op.hidden_size not in (None, hidden) or not all(
        value and tuple(value.shape or ()) == shape and element_type(value) == element_type(x)
        for value, shape in wanted
    ):
        return None
    # A node whose Y is read in ONNX's own layout was no layer of torch's, nor of Keras's.
    readers = (reader for reader, _ in node.outputs[0].uses())
    if not all(drops_directions(each, directions) or picks_direction(each) for each in readers):
        return None
    inner = selections(w, directions, (rows, width), order)
    outer = selections(r, directions, (rows, hidden), order)
    biases = selections(b, 2 * directions, (rows,), order) if b else []
    states = [h, c] if node.op_type == "LSTM" else [h]
    states = [] if all(map(is_zero, states)) else states
    if inner is None or outer is None or biases is None or None in states:
        return None
    weights = [
        weight
        for side in range(directions)
        for weight in (inner[side], outer[side], *biases[2 * side : 2 * side + 2])
    ]
    keywords = {"hidden_size": hidden, "bias": b is not None, "bidirectional": directions == 2}
    sizes = (*((x and dims(x.shape)) or ()), None, None)
    nonlinearity = {"nonlinearity": activation} if node.op_type == "RNN" else {}
    return Level(node, keywords | nonlinearity, weights, states, sizes[:2])


def _next_level(stack: list[Level], levels: dict[ir.Node, Level]) -> Level | None:
    last = stack[-1]
    y = last.node.outputs[0]
    merged = last.results()
    if len(merged) != 1 or len(y.uses()) != 1 or len(merged[0].outputs[0].uses()) != 1:
        return None
    ((reader, index),) = merged[0].outputs[0].uses()
    level = levels.get(reader)
    if level is None or index or not are_together(last.node, reader):
        return None
    is_alike = (reader.op_type, level.keywords) == (last.node.op_type, last.keywords)
    if not is_alike or level.input_size != last.width or len(level.states) != len(last.states):
        return None
    longer = [*stack, level]
    are_sliced = all(stacked_state(longer, part) for part in range(len(level.states)))
    return level if are_sliced and _ends_in(y, merged[0]) else None


def _ends_in(value: ir.Value, end: ir.Node) -> bool:
    """Whether all that is computed from the value passes through this node."""
    readers = [node for node, _ in value.uses() if node is not end]
    steps = ("Transpose", "Shape", "Slice", "Mul", "Reshape", "Concat")
    return all(is_op(node, *steps) and _ends_in(node.outputs[0], end) for node in readers)


def stacked_state(stack: list[Level], part: int) -> ir.Value | None:
    """The tensor whose first rows the levels take, in turn, as their hidden or their cell state."""
    sources = set()
    for depth, level in enumerate(stack):
        state, count = level.states[part], level.directions
        node = state.producer() if state else None
        if node is None or sliced_rows(node) != range(depth * count, (depth + 1) * count):
            return None
        sources.add(node.inputs[0])
    return sources.pop() if len(sources) == 1 else None
