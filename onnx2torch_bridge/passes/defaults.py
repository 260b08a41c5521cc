"""Inputs that have a default value: initializers that the graph also lists as inputs."""

import onnx_ir as ir

from ..ir_tools.editing import input_at, is_op
from ..ops.base import BRIDGE
from ..reading.value_types import ValueType, value_type
from .weights import WEIGHT_LAYERS, is_named_as_learned

_FIRST_IR_WITH_DEFAULTS = 4
_DECLARED = "declared_input"


def separate_defaults(model: ir.Model) -> None:
    """Puts a Default node behind each initializer that a caller may replace."""
    graph = model.graph
    for value in _optional(graph) if model.ir_version >= _FIRST_IR_WITH_DEFAULTS else ():
        chosen = ir.Value(name=value.name, type=value.type, shape=value.shape)
        value.replace_all_uses_with(chosen, replace_graph_outputs=True)
        node = ir.Node(BRIDGE, "Default", [value], outputs=[chosen], name="")
        node.meta[_DECLARED] = (value.name, value_type(value.type, value.shape))
        if len(graph):
            graph.insert_before(graph[0], node)
        else:
            graph.append(node)


def _optional(graph: ir.Graph) -> list[ir.Value]:
    listed = [value for value in graph.inputs if value.is_initializer()]
    taken = (input_at(node, 1) for node in graph if listed and is_op(node, *WEIGHT_LAYERS))
    weights = [value for value in taken if value is not None and value.is_initializer()]
    if 2 * sum(weight.is_graph_input() for weight in weights) <= len(weights):
        return listed
    # Some exporters list every weight, which is no invitation to replace them.
    return [
        value
        for value in listed
        if value.const_value is not None
        and value.const_value.size == 1
        and is_named_as_learned(value.name)
        and all(is_op(use.node, "Mul", "Div") for use in value.uses())
    ]


def optional_input(node: ir.Node) -> tuple[str, ValueType] | None:
    """The name and type of the input that a Default node stands for."""
    entry: tuple[str, ValueType] | None = node.meta.get(_DECLARED) if node.domain else None
    return entry
