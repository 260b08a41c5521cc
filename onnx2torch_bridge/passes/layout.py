"""Lays images out with their channels last, which the CPU's convolutions take without a copy.

torch keeps that layout from one operator to the next, so one step at the start is enough.
"""

import onnx_ir as ir

from ..ir_tools.cleanup import is_result
from ..ir_tools.editing import (
    SCOPE,
    STOCK,
    Rewrite,
    attribute,
    is_custom,
    is_op,
    rank,
    set_input,
    walk,
)
from ..ops.base import BRIDGE
from ..ops.nn.kernel_faults import has_empty_windows, loses_digits_with_channels_last

_FEWEST_CONVOLUTIONS = 4


def put_channels_last(graph: ir.Graph) -> None:
    convolutions = {node for node in graph if is_op(node, "Conv2d", domain=STOCK)}
    if len(convolutions) < _FEWEST_CONVOLUTIONS or not all(map(_takes_any_layout, walk(graph))):
        return
    laid_out: set[ir.Value] = set()
    for node in list(graph):
        x = node.inputs[0] if node.inputs else None
        if not laid_out.isdisjoint(node.inputs):
            laid_out.update(node.outputs)
            if is_result(node) and (rank(x) or 0) > 2:  # Callers expect to be able to view() it.
                set_input(node, 0, Rewrite(node).add("RowMajor", x, domain=BRIDGE))
        elif node in convolutions and x and not is_op(x.producer(), "RowMajor", domain=BRIDGE):
            step = Rewrite(node).add_node("ChannelsLast", [x], {}, domain=BRIDGE)
            step.meta[SCOPE] = None  # It is no part of the first layer's block.
            set_input(node, 0, step.outputs[0])
            laid_out.update(node.outputs)


def _takes_any_layout(node: ir.Node) -> bool:
    if is_op(node, "Conv2d", domain=STOCK):
        kernel, dilation = attribute(node, "kernel_size"), attribute(node, "dilation")
        return not has_empty_windows(kernel, dilation, attribute(node, "padding", (0, 0)))
    return not (is_custom(node) or loses_digits_with_channels_last(node.op_type))
