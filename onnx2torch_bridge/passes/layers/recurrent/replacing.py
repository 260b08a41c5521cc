"""Puts one layer in the place of a stack of recurrent nodes, and of the steps around them."""

import onnx_ir as ir

from ....ir_tools.cleanup import remove_unused_nodes
from ....ir_tools.editing import SCOPE, STOCK, Rewrite, attribute, is_op
from ....ir_tools.naming import path_of_tensor
from ....ops.base import BRIDGE
from ...scopes import scope_of
from ..recognition import CLAIM, are_together
from .matching import Level, stacked_state, stacks
from .surroundings import (
    DIRECTIONS_AFTER_BATCH,
    SWAP_TIME_AND_BATCH,
    is_transpose,
    last_step_taker,
    picks_direction,
)


def recognise_recurrent_layers(graph: ir.Graph) -> None:
    if found := stacks(graph):
        # From the end, so that the values that a stack was found to take are still in use.
        for stack in reversed(found):
            _replace(stack)
        remove_unused_nodes(graph)


def _replace(stack: list[Level]) -> None:
    first = stack[0]
    node, x = first.node, first.node.inputs[0]
    swap = _batch_first_step(node)
    if swap is not None:
        x = swap.inputs[0]
        node.meta[SCOPE] = scope_of(node) or scope_of(swap)
    rewrite = Rewrite(node)
    states = [_initial_state(rewrite, stack, part) for part in range(len(first.states))]
    layer = rewrite.add_node(
        node.op_type,
        [x, *(*states, None, None)[:2], *(w.weight() for level in stack for w in level.weights)],
        {
            "input_size": first.input_size,
            "num_layers": len(stack),
            "batch_first": swap is not None,
            **first.keywords,
        },
        domain=STOCK,
        outputs=3 if node.op_type == "LSTM" else 2,
    )
    path = path_of_tensor(first.weights[0].constant.original_name)
    layer.meta[CLAIM] = path[:-1] if path[-1:] == ("weight_ih_l0",) else ()
    for value in layer.outputs:
        value.type, value.shape = x.type if x else None, ir.Shape([None] * 3)
    _hand_on_steps(stack[-1], layer.outputs[0], batch_first=swap is not None)
    for index in range(1, len(layer.outputs)):
        _hand_on_final_state(stack, index, layer.outputs[index])


def _batch_first_step(node: ir.Node) -> ir.Node | None:
    swap = node.inputs[0].producer() if node.inputs[0] else None
    is_own = swap and is_transpose(swap, SWAP_TIME_AND_BATCH) and are_together(swap, node)
    return swap if is_own else None


def _initial_state(rewrite: Rewrite, stack: list[Level], part: int) -> ir.Value:
    state, rows = stacked_state(stack, part), len(stack) * stack[0].directions
    if state is None:
        state = stack[0].states[part]
    elif state.shape is None or state.shape[0] != rows:
        state = rewrite.add("Slice", state, [0], [rows], [0])
    return rewrite.add("RowMajor", state, domain=BRIDGE)  # cuDNN takes no other.


def _hand_on_steps(level: Level, y: ir.Value, *, batch_first: bool) -> None:
    """Gives the readers of the last level's Y the layer's result, in the layout that each wants."""
    rewrite, old = Rewrite(level.node), level.node.outputs[0]
    by_time = rewrite.add("Transpose", y, perm=SWAP_TIME_AND_BATCH) if batch_first else y
    for merged in level.results():
        for reader, _ in merged.outputs[0].uses():
            if batch_first and is_transpose(reader, SWAP_TIME_AND_BATCH):
                Rewrite(reader).replace(y)
            elif squeeze := last_step_taker(reader):
                last = Rewrite(squeeze)
                last.replace(last.add("Gather", y, -1, axis=int(batch_first)))
        Rewrite(merged).replace(by_time)
    for reader, _ in old.uses():
        sizes = [0, 0, level.directions, level.width // level.directions]
        apart = rewrite.add("Reshape", by_time, sizes)
        if picks_direction(reader):
            reader.replace_input_with(
                0, rewrite.add("Transpose", apart, perm=DIRECTIONS_AFTER_BATCH)
            )
        else:
            Rewrite(reader).replace(apart)


def _hand_on_final_state(stack: list[Level], index: int, stacked: ir.Value) -> None:
    parts = [level.node.outputs[index] for level in stack if index < len(level.node.outputs)]
    for reader in {reader for part in parts for reader, _ in part.uses()}:
        joins = is_op(reader, "Concat") and attribute(reader, "axis") in (0, -3)
        if joins and len(parts) == len(stack) and list(reader.inputs) == parts:
            Rewrite(reader).replace(stacked)
    for depth, level in enumerate(stack):
        if index < len(level.node.outputs):
            rows = [depth * level.directions], [(depth + 1) * level.directions]
            own = Rewrite(level.node).add("Slice", stacked, *rows, [0]) if stack[1:] else stacked
            level.node.outputs[index].replace_all_uses_with(own)
