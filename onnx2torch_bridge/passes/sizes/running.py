"""Runs single nodes of a graph that is not lowered yet."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from ...errors import RUN_FAILURES, blame_node
from ...ir_tools.cleanup import is_result
from ...ir_tools.editing import (
    Constant,
    attribute,
    convention_of,
    is_custom,
    is_op,
    label,
    subgraphs,
    walk,
)
from ...ir_tools.wrappers import build_wrapper, given_inputs, in_slot, wants_host

Lookup = Callable[[ir.Value], Any]

_LARGEST_KEPT = 1 << 12
"""Elements. Of a larger float tensor only the shape matters, so it becomes a meta tensor."""


def operands(node: ir.Node) -> list[ir.Value]:
    """Its inputs, and the outer values that its subgraphs read."""
    used = list(node.inputs)
    for graph in subgraphs(node):
        inner = list(walk(graph))
        own = {graph, *(nested for each in inner for nested in subgraphs(each))}
        used += [
            value for each in inner for value in each.inputs if value and value.graph not in own
        ]
    return list(dict.fromkeys(value for value in used if value is not None))


def run_node(node: ir.Node, lookup: Lookup, body: nn.Module | None = None) -> list[Any]:
    """`body` stands in for the node's subgraph."""
    arguments: list[Any] = [
        None if value is None else lookup(value) for value in given_inputs(node)
    ]
    if is_result(node):
        return arguments
    if is_op(node, "Shape", "Size"):
        sizes = arguments[0].shape[attribute(node, "start") : attribute(node, "end")]
        shape = torch.tensor(sizes, dtype=torch.int64)
        return [shape if node.op_type == "Shape" else shape.prod()]
    branches = {
        name: body or _Interpreted(given.value, lookup)
        for name, given in node.attributes.items()
        if given.type == ir.AttributeType.GRAPH
    }
    wrapper, takes = _built(node, branches), convention_of(node)
    assert takes is not None
    arguments += [None] * (takes.required_inputs - len(arguments))
    for index, given in enumerate(arguments):
        if isinstance(given, Tensor) and wants_host(takes.slot(index), given.ndim):
            items = with_data(given).reshape(-1).tolist()
            arguments[index] = in_slot(items, given.ndim, takes.slot(index))
    result = _forward(wrapper.eval(), arguments, tries_meta=not (branches or is_custom(node)))
    return [_as_tensor(each) for each in (result if len(node.outputs) > 1 else [result])]


def _built(node: ir.Node, branches: dict[str, nn.Module]) -> nn.Module:
    if not is_custom(node):
        return build_wrapper(node, branches)
    with torch.random.fork_rng(devices=[]):  # It may draw parameters, and is built for each run.
        torch.default_generator.manual_seed(0)
        return build_wrapper(node, branches)


def _forward(wrapper: nn.Module, arguments: Sequence[Any], *, tries_meta: bool) -> Any:
    if tries_meta and any(isinstance(each, Tensor) and each.is_meta for each in arguments):
        # Not every operator runs without data. A real fault comes up again below.
        with suppress(Exception):
            return wrapper.forward(
                *(a.to("meta") if isinstance(a, Tensor) else a for a in arguments)
            )
    return wrapper.forward(*map(with_data, arguments))


def run_graph(
    graph: ir.Graph,
    arguments: Sequence[Any],
    outer: Lookup | None = None,
    *,
    shapes_only: bool = False,
) -> tuple[Any, ...]:
    known = dict(zip(graph.inputs, map(_as_tensor, arguments), strict=True))

    def lookup(value: ir.Value) -> Any:
        if isinstance(value, Constant):
            return value.data
        return known[value] if value in known or outer is None else outer(value)

    for node in graph:
        try:
            results = run_node(node, lookup)
        except RUN_FAILURES as error:
            blame_node(error, label(node))
            raise
        known.update(
            zip(node.outputs, map(shrunk, results) if shapes_only else results, strict=False)
        )
    return tuple(map(lookup, graph.outputs))


class _Interpreted(nn.Module):
    def __init__(self, graph: ir.Graph, outer: Lookup) -> None:
        super().__init__()
        self.graph, self.outer = graph, outer

    def forward(self, *arguments: Any) -> tuple[Any, ...]:
        return tuple(map(with_data, run_graph(self.graph, arguments, self.outer)))


def first_step(node: ir.Node, lookup: Lookup) -> list[Any] | None:
    """What a Loop or the like gives to its body first; None if it takes no step."""
    recorder = _Recorder()
    with suppress(*RUN_FAILURES):
        run_node(node, lookup, recorder)
    return recorder.arguments


class _Recorder(nn.Module):
    arguments: list[Any] | None = None

    def forward(self, *arguments: Any) -> None:
        self.arguments = list(map(_as_tensor, arguments))
        raise RuntimeError("one step is enough")


def _as_tensor(result: Any) -> Any:
    return torch.tensor(result) if isinstance(result, int | float) else result


def shrunk(result: Any) -> Any:
    is_large = isinstance(result, Tensor) and result.numel() > _LARGEST_KEPT
    return result.to("meta") if is_large and result.is_floating_point() else result


def with_data(given: Any) -> Any:
    """Makes up values for a meta tensor. Zero is the one integer that is valid as any index."""
    if isinstance(given, list):
        return list(map(with_data, given))
    if not (isinstance(given, Tensor) and given.is_meta):
        return given
    if not given.is_floating_point():
        return torch.zeros(given.shape, dtype=given.dtype)
    return torch.rand(given.shape, generator=torch.Generator().manual_seed(0)).to(given.dtype)
