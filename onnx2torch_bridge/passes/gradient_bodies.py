"""Gives each Gradient node, as a subgraph, the part of the graph that it names."""

from collections.abc import Iterator

import onnx_ir as ir

from ..errors import InvalidModelError
from ..ir_tools.editing import attribute, graphs, is_op, label, subgraphs, walk
from ..ops.base import BRIDGE
from ..ops.nn.optimizers import TRAINING

_ATTACHED = "has_gradient_body"


def attach_gradient_bodies(graph: ir.Graph) -> None:
    """Runs while values still have the file's names, and before unused nodes are dropped."""
    for each in graphs(graph):
        for node in each:
            if is_op(node, "Gradient", domain=TRAINING):
                _attach(node, each)


def has_gradient_body(node: ir.Node) -> bool:
    """True only for a node that this pass made, which a file cannot imitate."""
    return _ATTACHED in node.meta


def _attach(node: ir.Node, graph: ir.Graph) -> None:
    xs, zs = attribute(node, "xs", ()), attribute(node, "zs", ())
    if node.attributes.keys() - {"xs", "zs", "y"} or not (
        isinstance(xs, tuple | list)
        and isinstance(zs, tuple | list)
        and len(node.inputs) == len({*xs, *zs}) == len(xs) + len(zs)
        and 0 < len(node.outputs) <= len(xs)
        and None not in node.inputs
    ):
        raise InvalidModelError(
            f"In {label(node)}, xs and zs must name one value for each input, there must be no "
            "more outputs than xs, and the only other attribute is y."
        )
    named = {value.name: value for value in _values(graph)}
    *variables, result = (_named(node, named, name) for name in (*xs, *zs, attribute(node, "y")))
    body = _copy_between(variables, result, graph, node)
    node.attributes.clear()
    node.attributes["body"] = ir.AttrGraph("body", body)
    node.domain, node.meta[_ATTACHED] = BRIDGE, True


def _values(graph: ir.Graph) -> Iterator[ir.Value]:
    yield from (*graph.inputs, *graph.initializers.values())
    for node in graph:
        yield from (value for value in (*node.inputs, *node.outputs) if value is not None)


def _named(node: ir.Node, named: dict[str | None, ir.Value], name: object) -> ir.Value:
    if not isinstance(name, str) or name not in named:
        raise InvalidModelError(f"There is no value {name!r}, which {label(node)} names.")
    return named[name]


def _with_inner(node: ir.Node) -> list[ir.Node]:
    return [node, *(inner for subgraph in subgraphs(node) for inner in walk(subgraph))]


def _copy_between(
    variables: list[ir.Value], result: ir.Value, graph: ir.Graph, user: ir.Node
) -> ir.Graph:
    """What `result` needs besides `variables`, such as a weight, is read from the outer graph."""
    needed, chosen = {result} - {*variables}, []
    for node in reversed(graph):
        if not needed.isdisjoint(node.outputs):
            chosen.append(node)
            used = {value for each in _with_inner(node) for value in each.inputs if value}
            needed |= used - {*variables}
    if user in chosen:
        raise InvalidModelError(f"The y of {label(user)} depends on that node's own result.")
    copies = {value: ir.Value(name=value.name, type=value.type) for value in variables}
    nodes = [_copy(node, copies) for node in reversed(chosen)]
    end = ir.Node("", "Identity", [copies.get(result, result)], version=1)
    inputs = [copies[value] for value in variables]
    return ir.Graph(inputs, end.outputs, nodes=[*nodes, end], name="differentiated")


def _copy(node: ir.Node, copies: dict[ir.Value, ir.Value]) -> ir.Node:
    attributes = [
        ir.AttrGraph(name, given.value.clone(allow_outer_scope_values=True))
        if given.type == ir.AttributeType.GRAPH
        else given
        for name, given in node.attributes.items()
    ]
    outputs = [ir.Value(name=value.name, type=value.type) for value in node.outputs]
    copy = ir.Node(
        node.domain, node.op_type, node.inputs, attributes, outputs=outputs, name=node.name
    )
    copy.version = node.version
    copy.meta.update(node.meta)
    for each in _with_inner(copy):
        for index, value in enumerate(each.inputs):
            if value in copies:
                each.replace_input_with(index, copies[value])
    for value, output in zip(node.outputs, outputs, strict=True):
        copies.setdefault(value, output)
    return copy
