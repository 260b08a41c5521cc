"""Casts for the operators that ONNX does not define in the type that a module was cast to."""

import onnx_ir as ir

from ..ir_tools.editing import (
    Rewrite,
    attribute,
    element_type,
    input_at,
    is_op,
    set_input,
    subgraphs,
    walk,
)
from ..ir_tools.schemas import schema_at
from ..ops.base import MICROSOFT, ML
from ..ops.dtypes import FLOAT, STANDARD_FLOATS
from ..opsets.downgrade import type_text, typed_inputs, typed_outputs
from ..passes.fusions.matching import follow_with
from ..passes.inference import infer_types
from .emitter import Tensors

Slots = list[tuple[ir.Value | None, set[str]]]
"""A node's inputs or outputs, each with the types that it may have."""

_FLOAT32 = "tensor(float)"


def cast_around_float32_operators(
    graph: ir.Graph, opsets: dict[str, int], tensors: Tensors
) -> None:
    """Call this once types are inferred."""
    cast_to = tensors.cast_to or tensors.narrowed_to
    wanted = type_text(ir.TensorType(ir.DataType(cast_to)))
    casts: dict[tuple[ir.Node, str, int], ir.Node] = {}

    def needs_cast(value: ir.Value, allowed: set[str]) -> bool:
        if not value.uses() or wanted in allowed or _FLOAT32 not in allowed:
            return False
        if tensors.narrowed_to:
            return element_type(value) == cast_to
        is_float = isinstance(value.type, ir.TensorType) and element_type(value) in STANDARD_FLOATS
        return is_float or allowed == {_FLOAT32}

    def add_casts(node: ir.Node) -> None:
        inputs, outputs = _slots(node, opsets[node.domain])
        for index, (value, allowed) in enumerate(inputs):
            if (node, "input", index) not in casts and value and needs_cast(value, allowed):
                cast = Rewrite(node).add_node("Cast", [value], {"to": FLOAT})
                set_input(node, index, cast.outputs[0])
                casts[node, "input", index] = cast
                for result, types in outputs:
                    # For some operators onnx infers nothing, not even the type of their input.
                    if result and result.type is None and types == allowed:
                        result.type = ir.TensorType(ir.DataType.FLOAT)
        for index, (value, allowed) in enumerate(outputs):
            if (node, "output", index) not in casts and value and needs_cast(value, allowed):
                casts[node, "output", index] = follow_with(value, "Cast", to=cast_to)

    nodes = [node for node in walk(graph) if node.op_type != "Cast" and not list(subgraphs(node))]
    # A Cast after an operator that onnx infers nothing for shows the types that follow it.
    while True:
        count = len(casts)
        for node in nodes:
            add_casts(node)
        if len(casts) == count:
            break
        infer_types(graph)
    for cast in casts.values():
        (source,) = cast.inputs
        if source is not None and element_type(source) == attribute(cast, "to"):
            Rewrite(cast).replace(source)


def _slots(node: ir.Node, opset: int) -> tuple[Slots, Slots]:
    splits = attribute(node, "nodes_splits") if is_op(node, "TreeEnsemble", domain=ML) else None
    if splits is not None and splits.dtype == FLOAT:  # Its input must have their type.
        return [(node.inputs[0], {_FLOAT32})], [(node.outputs[0], {_FLOAT32})]
    if schema := schema_at(node.domain, node.op_type, opset):
        return list(typed_inputs(node, schema)), list(typed_outputs(node, schema))
    # onnx has no schemas for onnxruntime's operators. Of those, the 8-bit ones need float32.
    if node.domain != MICROSOFT or not node.op_type.startswith(("QLinear", "QGemm", "DynamicQ")):
        return [], []
    lacks_output_scale = node.op_type == "QGemm" and input_at(node, 7) is None
    gives_floats = lacks_output_scale or node.op_type.startswith("DynamicQ")
    inputs: Slots = [(value, {_FLOAT32, "tensor(uint8)"}) for value in node.inputs]
    return inputs, [(value, {_FLOAT32}) for value in node.outputs if gives_floats]
