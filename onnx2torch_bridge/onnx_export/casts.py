"""Casts for the operators that ONNX does not define in the type that a module was cast to."""

import onnx_ir as ir
from onnx.defs import OpSchema

from ..ir_tools.editing import Rewrite, attribute, element_type, set_input, subgraphs, walk
from ..ir_tools.schemas import schema_at
from ..ops.dtypes import FLOAT, STANDARD_FLOATS
from ..opsets.downgrade import type_text, typed_inputs, typed_outputs
from ..passes.fusions.matching import follow_with
from ..passes.inference import infer_types

_FLOAT32 = "tensor(float)"


def cast_around_float32_operators(graph: ir.Graph, opsets: dict[str, int], cast_to: int) -> None:
    """Call this once types are inferred."""
    wanted = type_text(ir.TensorType(ir.DataType(cast_to)))
    casts: dict[tuple[ir.Node, str, int], ir.Node] = {}

    def needs_cast(value: ir.Value | None, allowed: set[str]) -> bool:
        if value is None or not value.uses() or wanted in allowed or _FLOAT32 not in allowed:
            return False
        is_float = isinstance(value.type, ir.TensorType) and element_type(value) in STANDARD_FLOATS
        return is_float or allowed == {_FLOAT32}

    def add_casts(node: ir.Node, schema: OpSchema) -> None:
        for index, (value, allowed) in enumerate(typed_inputs(node, schema)):
            if (node, "input", index) not in casts and needs_cast(value, allowed):
                cast = Rewrite(node).add_node("Cast", [value], {"to": FLOAT})
                set_input(node, index, cast.outputs[0])
                casts[node, "input", index] = cast
        for index, (result, allowed) in enumerate(typed_outputs(node, schema)):
            if (node, "output", index) not in casts and needs_cast(result, allowed):
                casts[node, "output", index] = follow_with(result, "Cast", to=cast_to)

    nodes = [
        (node, schema)
        for node in walk(graph)
        if (schema := schema_at(node.domain, node.op_type, opsets[node.domain]))
        and node.op_type != "Cast"
        and not list(subgraphs(node))
    ]
    # A Cast after an operator that onnx infers nothing for shows the types that follow it.
    while True:
        count = len(casts)
        for node, schema in nodes:
            add_casts(node, schema)
        if len(casts) == count:
            break
        infer_types(graph)
    for cast in casts.values():
        (source,) = cast.inputs
        if source is not None and element_type(source) == attribute(cast, "to"):
            Rewrite(cast).replace(source)
