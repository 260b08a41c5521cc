"""Replaces calls of model-local functions with their bodies."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, RemoveUnusedFunctionsPass

from ..errors import InvalidModelError, UnsupportedError, brief
from ..ir_tools.editing import is_custom, subgraphs
from ..ops.registry import CUSTOM
from ..reading.structure import check_depth

LARGEST_EXPANSION = 250_000
"""Nodes that inlining may add to a model."""
DEEPEST_CALLS = 50


def inline_functions(model: ir.Model) -> None:
    """A function for which the user has registered a class stays a call."""
    if not model.functions:
        return
    sizes: dict[ir.OperatorIdentifier, int] = {}
    if _expanded_size(model, model.graph, (), sizes) - model.graph.num_nodes() > LARGEST_EXPANSION:
        raise UnsupportedError(
            f"The model's functions expand to more than {LARGEST_EXPANSION:,} nodes."
        )
    RemoveUnusedFunctionsPass()(model)  # type: ignore[no-untyped-call]
    for function in model.functions.values():
        # Each node carries its own opset, so functions need not agree with the model on it.
        for domain, opset in function.opset_imports.items():
            function.opset_imports[domain] = model.opset_imports.setdefault(domain, opset)
    try:
        InlinePass(criteria=lambda function: (function.domain, function.name) not in CUSTOM)(model)
    except (ValueError, RuntimeError, AssertionError) as error:
        raise InvalidModelError(f"A call does not fit its function: {brief(error)}") from error
    _check_nesting(model.graph, 0)


def _expanded_size(
    model: ir.Model,
    graph: ir.Graph,
    callers: tuple[ir.OperatorIdentifier, ...],
    sizes: dict[ir.OperatorIdentifier, int],
) -> int:
    """An upper bound: each node of a function may use the graphs that its caller passes."""
    total = 0
    for node in graph:
        key = node.op_identifier()
        passed = sum(_expanded_size(model, inner, callers, sizes) for inner in subgraphs(node))
        if key in model.functions and not is_custom(node):
            if key in callers:
                raise InvalidModelError(f"The function {node.op_type!r} is recursive.")
            if len(callers) >= DEEPEST_CALLS:
                raise UnsupportedError(f"Functions call each other over {DEEPEST_CALLS} deep.")
            if key not in sizes:
                body = model.functions[key].graph
                sizes[key] = 1 + _expanded_size(model, body, (*callers, key), sizes)
            total += sizes[key] * (1 + passed)
        else:
            total += 1 + passed
    return total


def _check_nesting(graph: ir.Graph, depth: int) -> None:
    check_depth(depth)
    for node in graph:
        for inner in subgraphs(node):
            _check_nesting(inner, depth + 1)
