"""Small passes that take noise out of a graph."""

import onnx_ir as ir

from ..ops.base import BRIDGE
from .editing import Rewrite, graphs, is_custom, is_op, remove, walk
from .schemas import OPTIONAL, newest_schema

RESULT = "Result"


def pin_outputs(graph: ir.Graph) -> None:
    """Ends each output in a Result node, so that passes can treat all other values alike."""
    for each in graphs(graph):
        for index, value in enumerate(each.outputs):
            pinned = ir.Value(name=value.name, type=value.type, shape=value.shape)
            each.outputs[index] = pinned
            each.append(ir.Node(BRIDGE, RESULT, [value], outputs=[pinned], name=""))


def is_result(node: ir.Node) -> bool:
    return node.op_type == RESULT and node.outputs[0].is_graph_output()


def remove_identities(graph: ir.Graph) -> None:
    for node in walk(graph):
        if is_op(node, "Identity") and node.inputs[0] is not None:
            Rewrite(node).replace(node.inputs[0])


def remove_unused_nodes(graph: ir.Graph) -> None:
    for node in walk(graph, backwards=True):
        if not any(value.uses() or value.is_graph_output() for value in node.outputs):
            remove(node)


def remove_unused_outputs(graph: ir.Graph) -> None:
    """Drops trailing optional outputs that nothing reads, such as MaxPool's indices."""
    for node in walk(graph):
        count = len(node.outputs)
        if count > 1 and not is_custom(node):
            schema = newest_schema(node.domain, node.op_type)
            while count > 1 and not node.outputs[count - 1].uses():
                if schema is None:
                    is_optional = not node.outputs[count - 1].name
                else:
                    formal = schema.outputs[min(count, len(schema.outputs)) - 1]
                    is_optional = formal.option == OPTIONAL
                if not is_optional:
                    break
                count -= 1
            node.resize_outputs(count)
