"""Lays images out with their channels last, which the CPU's convolutions take without a copy.

torch keeps that layout from one operator to the next, so one step at the start is enough.
"""

from math import prod
from typing import Any

import onnx_ir as ir

from ..ir_tools.cleanup import is_result
from ..ir_tools.editing import (
    SCOPE,
    STOCK,
    Constant,
    Rewrite,
    attribute,
    is_custom,
    is_op,
    rank,
    set_input,
    subgraphs,
    traits_of,
    walk,
)
from ..ops.base import BRIDGE
from ..ops.nn.kernel_faults import has_empty_windows, loses_digits_with_channels_last
from .fusions.matching import follow_with
from .layers.recognition import is_float

_FEWEST_CONVOLUTIONS = 4
_IMAGE_NORMS = ("GroupNorm", "BatchNorm", "InstanceNorm")
_NEAR = 4
_WEIGHT_COST = 0.4
"""What laying out one weight costs, over what channels last saves on one activation."""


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
            least = {"fewest_pixels": _fewest_pixels(graph, x)}
            step = Rewrite(node).add_node("ChannelsLast", [x], least, domain=BRIDGE)
            step.meta[SCOPE] = None  # It is no part of the first layer's block.
            set_input(node, 0, step.outputs[0])
            laid_out.update(node.outputs)


def _fewest_pixels(graph: ir.Graph, images: ir.Value) -> int:
    """Estimates from how many pixels in `images` the convolutions after it gain."""
    shares = {images: 1.0}  # The pixels of each value, for one of `images`.
    weights, activations = 0, 0.0
    for node in graph:
        if given := [shares[value] for value in node.inputs if value in shares]:
            strides = attribute(node, "stride", attribute(node, "strides", 1))
            share = max(given) / (strides**2 if isinstance(strides, int) else prod(strides))
            shares |= dict.fromkeys(node.outputs, share)
            if is_op(node, "Conv2d", domain=STOCK) and isinstance(node.inputs[1], Constant):
                shape = node.inputs[1].tensor.shape
                # Any other weight has the same order in both layouts.
                weights += shape.numel() if shape[1] > 1 and shape[2:].numel() > 1 else 0
                activations += shape[0] * share
    return int(_WEIGHT_COST * weights / activations) if activations else 0


def guard_normalizations(graph: ir.Graph) -> None:
    """Restores row-major order where torch's CPU kernels for norms would go wrong without it.

    With channels last, GroupNorm loses digits where the mean is large. BatchNorm and InstanceNorm
    give wrong gradients for small images whose layout differs from that of their gradient.
    """
    norms = [n for n in walk(graph) if n.domain == STOCK and n.op_type.startswith(_IMAGE_NORMS)]
    norms = [node for node in norms if rank(node.inputs[0]) not in (2, 3)]
    if any(node.op_type == "GroupNorm" for node in norms):
        _guard_group_norms(graph)
    for node in norms:
        if node.op_type != "GroupNorm" and _is_beside_transpose(node):
            step: dict[str, Any] = {"domain": BRIDGE, "only_for_gradients": 1}
            set_input(node, 0, Rewrite(node).add("RowMajor", node.inputs[0], **step))
            follow_with(node.outputs[0], "RowMajor", **step)


def _guard_group_norms(graph: ir.Graph) -> None:
    for value in graph.inputs:
        if (rank(value) or 0) > 3 and is_float(value) and (uses := list(value.uses())):
            step = Rewrite(graph[0]).add_node("RowMajor", [value], {}, domain=BRIDGE)
            step.meta[SCOPE] = None
            step.outputs[0].type, step.outputs[0].shape = value.type, value.shape
            for user, index in uses:
                user.replace_input_with(index, step.outputs[0])
    unsure = {value for value in graph.inputs if rank(value) is None}
    for node in walk(graph):
        if is_op(node, "GroupNorm", domain=STOCK) and node.inputs[0] in unsure:
            set_input(node, 0, Rewrite(node).add("RowMajor", node.inputs[0], domain=BRIDGE))
        elif is_op(node, "Transpose", "Einsum") or subgraphs(node) or unsure & {*node.inputs}:
            unsure.update(node.outputs)


def _is_beside_transpose(norm: ir.Node) -> bool:
    """With nothing between them but a few steps that keep the layout."""
    for neighbours in (ir.Node.predecessors, ir.Node.successors):
        nodes = {norm}
        for _ in range(_NEAR):
            nodes = {other for node in nodes for other in neighbours(node)}
            if any(is_op(node, "Transpose") for node in nodes):
                return True
            nodes = set(filter(_keeps_layout, nodes))
    return False


def _keeps_layout(node: ir.Node) -> bool:
    is_activation = node.domain == STOCK and (len(node.inputs) == 1 or node.op_type == "PReLU")
    return is_activation or node.domain == BRIDGE or traits_of(node).elementwise


def _takes_any_layout(node: ir.Node) -> bool:
    if is_op(node, "Conv2d", domain=STOCK):
        kernel, dilation = attribute(node, "kernel_size"), attribute(node, "dilation")
        return not has_empty_windows(kernel, dilation, attribute(node, "padding", (0, 0)))
    return not (is_custom(node) or loses_digits_with_channels_last(node.op_type))
