"""Checks that a model's graphs are well formed, and sorts their nodes."""

from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir

from ..errors import InvalidModelError, UnsupportedError, node_label

DEEPEST_NESTING = 30
"""Levels of subgraphs. Protobuf itself parses no more than 32."""


def check_depth(depth: int) -> None:
    if depth > DEEPEST_NESTING:
        raise UnsupportedError(f"Subgraphs are nested more than {DEEPEST_NESTING} levels deep.")


def subgraphs(node: ir.Node) -> Sequence[ir.Graph]:
    # Every pass asks this of every node, and the mapping's own methods are slow.
    attributes = node.attributes.data
    if not attributes:
        return ()
    return [given.value for given in attributes.values() if type(given.value) is ir.Graph]


def check_structure(model: ir.Model) -> None:
    """Also gives each node, as its `version`, the opset that holds for it."""
    if not model.graph.outputs:
        raise UnsupportedError("The model has no outputs.")
    for value in (*model.graph.inputs, *model.graph.outputs):
        if not isinstance(value.name, str) or not value.name:
            raise InvalidModelError(f"An input or output has the invalid name {value.name!r}.")
    for name, count in Counter(value.name for value in model.graph.inputs).items():
        if count > 1:
            raise InvalidModelError(f"The model has {count} inputs named {name!r}.")
    # Files from before opsets existed import none, and mean the first.
    if not model.opset_imports and model.ir_version < 3:
        model.opset_imports[""] = 1
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        if "ai.onnx" in graph.opset_imports:
            graph.opset_imports.setdefault("", graph.opset_imports.pop("ai.onnx"))
        opsets = {**model.opset_imports, **graph.opset_imports}
        if _first_unready(graph, set(), opsets, 0) is not None:
            _sort(graph)
            if fault := _first_unready(graph, set(), opsets, 0):
                raise InvalidModelError(fault)


def _sort(graph: ir.Graph) -> None:
    try:
        graph.sort()
    except ValueError as error:
        raise InvalidModelError("The graph has a cycle: a node needs its own output.") from error


def _first_unready(
    graph: ir.Graph, ready: set[ir.Value], opsets: dict[str, int], depth: int
) -> str | None:
    """Describes the first value that is used before anything defines it."""
    check_depth(depth)
    ready.update(graph.inputs, graph.initializers.values())
    for node in graph:
        _check_text(node)
        node.version = opsets.get(node.domain)
        for value in node.inputs:
            if value is not None and value not in ready:
                user = node_label(node.name or "", node.op_type, _first_output(node))
                if value.producer() is None:
                    return f"The value {value.name!r}, which {user} reads, is not defined."
                return f"The graph has a cycle through {user}."
        for subgraph in subgraphs(node):
            if fault := _first_unready(subgraph, ready, opsets, depth + 1):
                return fault
        ready.update(node.outputs)
    undefined = next((value for value in graph.outputs if value not in ready), None)
    return None if undefined is None else f"The output {undefined.name!r} is not defined."


def _first_output(node: ir.Node) -> str:
    return (node.outputs[0].name or "") if node.outputs else ""


def _check_text(node: ir.Node) -> None:
    """Protobuf hands over bytes where a string is not UTF-8."""
    for text in (node.op_type, node.domain, *node.attributes):
        if not isinstance(text, str):
            raise InvalidModelError(f"The operator or attribute name {text!r} is not UTF-8.")
    if isinstance(node.name, bytes):
        node.name = node.name.decode(errors="replace")
