"""A converted module as boxes in nested groups, with shapes: what the drawing shows."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn

from ..module.inlining import flat_graph
from ..module.origin import ORIGIN
from ..ops.host import ToHost, ToTensor

Path = tuple[str, ...]
_UNKNOWN = object()


@dataclass(eq=False)
class Box:
    path: Path
    """The groups around it, and its own name."""
    title: str
    kind: str = "operator"
    """Or "layer" if it has weights, "port" for an input or an output, or "module"."""
    shape: str = ""
    details: str = ""
    sources: list["Box"] = field(default_factory=list)


def outline(module: Any, inputs: Mapping[str, Any]) -> list[Box]:
    """`inputs` are meta tensors. An input that is not among them has no known shape."""
    signature = module.signature
    boxes = [
        Box((), name, "port", _shape(inputs.get(name)), str(kind))
        for name, kind in signature.inputs.items()
    ]
    arguments = [_Flow(inputs.get(box.title, _UNKNOWN), [box]) for box in boxes]
    with torch.no_grad():
        results = _trace(module, arguments, (), boxes)
    for name, flow in zip(signature.output_names, results, strict=True):
        kind = signature.outputs[name]
        boxes.append(
            Box((), name, "port", _shape(flow.value) or str(kind), str(kind), flow.sources)
        )
    return boxes


@dataclass(frozen=True)
class _Flow:
    value: Any
    sources: list[Box]
    """Empty for weights and for sizes, which would bury the path of the data."""


def _trace(module: Any, arguments: Sequence[_Flow], prefix: Path, boxes: list[Box]) -> list[_Flow]:
    graph = flat_graph(module)
    flows = dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
    interpreter = fx.Interpreter(module)

    def flow_of(argument: Any) -> _Flow:
        if isinstance(argument, fx.Node):
            return flows[argument]
        return _Flow(fx.map_arg(argument, lambda node: flows[node].value), [])

    for node in graph.nodes:
        if node.op == "output":
            (result,) = node.args
            return list(map(flow_of, result if isinstance(result, tuple) else [result]))
        if node.op == "placeholder":
            continue
        used = [flows[each] for each in node.all_input_nodes]
        sources = list(dict.fromkeys(box for flow in used for box in flow.sources))
        called = module.get_submodule(node.target) if node.op == "call_module" else None
        children = called.named_children() if called is not None else ()
        inner = {name: each for name, each in children if isinstance(each, fx.GraphModule)}
        path = (*prefix, *str(node.target).split("."))
        if inner:
            given = list(map(flow_of, node.args))
            value, ends = _trace_subgraphs(called, inner, given, path, boxes)
            sources = list(dict.fromkeys([*given[0].sources, *ends]))
            path = (*path, path[-1])
        elif getattr(called, "reads_data", False) or any(f.value is _UNKNOWN for f in used):
            value = _UNKNOWN
        else:
            value = _attempt(interpreter, node, flows)
        if called is not None and not isinstance(called, ToHost | ToTensor):
            box = _box(node, called, path, value, used, sources)
            # Operators that only rearrange weights or build constants are left out.
            if sources or _owns_weights(called) or getattr(called, "random", False):
                boxes.append(box)
                sources = [box]
        elif called is None and node.target is not operator.getitem:
            sources = []
        flows[node] = _Flow(value, sources)
    raise AssertionError("every graph has an output")


def _attempt(interpreter: fx.Interpreter, node: fx.Node, flows: Mapping[fx.Node, _Flow]) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: flows[each].value)
    try:
        return getattr(interpreter, node.op)(node.target, args, kwargs)
    except Exception:  # It needs values, or other sizes. The box is drawn without a shape.
        return _UNKNOWN


def _trace_subgraphs(
    owner: Any, graphs: Mapping[str, Any], given: list[_Flow], path: Path, boxes: list[Box]
) -> tuple[Any, list[Box]]:
    """Gives the owner's result if one branch shows it, and the boxes that the subgraphs end in."""
    captured = given[len(given) - getattr(owner, "captures", 0) :]
    carried = _Flow(
        _UNKNOWN, [box for flow in given[: len(given) - len(captured)] for box in flow.sources]
    )
    value, ends = _UNKNOWN, []
    for name, graph in graphs.items():
        own = len(graph.graph.find_nodes(op="placeholder")) - len(captured)
        results = _trace(graph, [*[carried] * own, *captured], (*path, name), boxes)
        ends += [box for flow in results for box in flow.sources]
        values = tuple(flow.value for flow in results)
        if not own and value is _UNKNOWN and not any(each is _UNKNOWN for each in values):
            value = values[0] if len(values) == 1 else values
    return value, ends


def _box(
    node: fx.Node, called: nn.Module, path: Path, value: Any, used: list[_Flow], sources: list[Box]
) -> Box:
    has_weights = _owns_weights(called) or any(
        isinstance(flow.value, nn.Parameter) for flow in used
    )
    details = f"{node.meta.get(ORIGIN, '')}: {called.extra_repr()}".strip(": ")
    kind = "layer" if has_weights else "operator"
    return Box(path, type(called).__name__, kind, _shape(value), details, sources)


def _owns_weights(module: nn.Module) -> bool:
    return next(module.parameters(recurse=False), None) is not None


def _shape(value: Any) -> str:
    if isinstance(value, tuple):
        return ", ".join(dict.fromkeys(filter(None, map(_shape, value))))
    if not isinstance(value, torch.Tensor):
        return ""
    return "\N{MULTIPLICATION SIGN}".join(map(str, value.shape)) or "scalar"


def folded(boxes: Sequence[Box], depth: int) -> list[Box]:
    """With one box for each module that lies `depth` groups deep."""
    groups: dict[Path | Box, list[Box]] = {}
    for box in boxes:
        groups.setdefault(box.path[: depth + 1] if len(box.path) > depth + 1 else box, []).append(
            box
        )
    shown: dict[Box, Box] = {}
    for members in groups.values():
        last = members[-1]
        box = Box(last.path[: depth + 1], last.title, last.kind, last.shape, last.details)
        if len(members) > 1:
            box.title, box.kind = f"{len(members)} operators", "module"
            box.details = ", ".join(dict.fromkeys(member.title for member in members))
        shown |= dict.fromkeys(members, box)
    for members in groups.values():
        box = shown[members[0]]
        sources = (shown[source] for member in members for source in member.sources)
        box.sources = [source for source in dict.fromkeys(sources) if source is not box]
    return [shown[members[0]] for members in groups.values()]
