"""Copies each result that could be a view of a weight, since its caller may write to it."""

import onnx_ir as ir

from ..ir_tools.cleanup import is_result
from ..ir_tools.editing import (
    STOCK,
    Constant,
    Rewrite,
    convention_of,
    is_op,
    moved_inputs,
    rank,
    set_input,
    subgraphs,
    traits_of,
    walk,
)
from ..ops.base import BRIDGE, Slot

_LAYERS_THAT_GIVE_VIEWS = ("Dropout", "Flatten")


def copy_shared_results(graph: ir.Graph) -> None:
    shared: set[ir.Value] = set()
    for node in walk(graph):
        is_shared = any(isinstance(v, Constant) or v in shared for v in _aliased_inputs(node))
        if is_shared and is_result(node) and node.graph is graph:
            set_input(node, 0, Rewrite(node).add("Copy", node.inputs[0], domain=BRIDGE))
        elif is_shared:
            shared.update(node.outputs)


def _aliased_inputs(node: ir.Node) -> list[ir.Value | None]:
    """The values that the node's results may share memory with."""
    if node.domain == STOCK:
        return [node.inputs[0]] if node.op_type in _LAYERS_THAT_GIVE_VIEWS else []
    traits, takes = traits_of(node), convention_of(node)
    if traits.fresh or is_op(node, "Shape", "Size"):
        return []
    if is_op(node, "Gather") and rank(node.inputs[1]):  # Only a scalar index gives a view.
        return []
    if traits.moves_elements:
        return list(moved_inputs(node))
    inputs = (v for i, v in enumerate(node.inputs) if not takes or takes.slot(i) is Slot.TENSOR)
    return [*inputs, *(value for inner in subgraphs(node) for value in inner.outputs)]
