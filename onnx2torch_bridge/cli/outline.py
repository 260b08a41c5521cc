"""A converted module as boxes in nested groups, with shapes: what the drawing shows."""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn

from ..module.origin import ORIGIN
from ..module.output_shapes import ShapeInterpreter
from ..ops.host import ToHost, ToTensor

Path = tuple[str, ...]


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


def outline(module: Any, shapes: Mapping[str, Sequence[int]]) -> list[Box]:
    """An input that is not in `shapes` has no known shape."""
    signature = module.signature
    run = ShapeInterpreter(module, is_strict=False)
    run.run_on(signature.inputs, shapes)
    types = signature.inputs | signature.optional_inputs
    boxes = [
        Box((), name, "port", _shape(run.env[node]), str(kind))
        for (name, kind), node in zip(
            types.items(), run.graph.find_nodes(op="placeholder"), strict=True
        )
    ]
    results = _trace(run, [[box] for box in boxes], (), boxes)
    for name, (value, sources) in zip(signature.output_names, results, strict=True):
        kind = str(signature.outputs[name])
        boxes.append(Box((), name, "port", _shape(value) or kind, kind, sources))
    return boxes


def _trace(
    run: ShapeInterpreter, arguments: Sequence[list[Box]], prefix: Path, boxes: list[Box]
) -> list[tuple[Any, list[Box]]]:
    """Gives each result, and the boxes that it comes from.

    Weights and sizes come from no box, since they would bury the path of the data.
    """
    origins = dict(zip(run.graph.find_nodes(op="placeholder"), arguments, strict=True))
    for node in run.graph.nodes:
        if node.op in ("placeholder", "output"):
            continue
        sources = _joined(origins[each] for each in node.all_input_nodes)
        if node.op != "call_module":
            origins[node] = sources if node.target is operator.getitem else []
            continue
        called = run.module.get_submodule(node.target)
        path = (*prefix, *node.target.split("."))
        if any(isinstance(child, fx.GraphModule) for child in called.children()):
            given = [origins[arg] if isinstance(arg, fx.Node) else [] for arg in node.args]
            sources = _joined([given[0], *_trace_subgraphs(run, called, given, path, boxes)])
            path = (*path, path[-1])
        # Operators that only rearrange weights or build constants are left out.
        is_shown = sources or _owns_weights(called) or getattr(called, "random", False)
        if is_shown and not isinstance(called, ToHost | ToTensor):
            boxes.append(_box(run, node, path, sources))
            sources = [boxes[-1]]
        origins[node] = sources
    (result,) = run.graph.output_node().args
    results: Any = result if isinstance(result, tuple) else (result,)
    return [(run.env.get(each), origins.get(each, [])) for each in results]


def _joined(groups: Iterable[list[Box]]) -> list[Box]:
    return list(dict.fromkeys(box for group in groups for box in group))


def _trace_subgraphs(
    run: ShapeInterpreter, owner: nn.Module, given: list[list[Box]], path: Path, boxes: list[Box]
) -> Iterator[list[Box]]:
    """Gives the boxes that the subgraphs end in."""
    own = len(given) - getattr(owner, "captures", 0)
    carried, captured = _joined(given[:own]), given[own:]
    for name, graph in owner.named_children():
        if isinstance(graph, fx.GraphModule):
            inner = run.inner.get(graph) or ShapeInterpreter(graph)
            count = len(inner.graph.find_nodes(op="placeholder")) - len(captured)
            for _, sources in _trace(inner, [*[carried] * count, *captured], (*path, name), boxes):
                yield sources


def _box(run: ShapeInterpreter, node: fx.Node, path: Path, sources: list[Box]) -> Box:
    called = run.module.get_submodule(str(node.target))
    fetched = (run.fetch_attr(str(n.target)) for n in node.all_input_nodes if n.op == "get_attr")
    has_weights = _owns_weights(called) or any(isinstance(each, nn.Parameter) for each in fetched)
    details = f"{node.meta.get(ORIGIN, '')}: {called.extra_repr()}".strip(": ")
    kind = "layer" if has_weights else "operator"
    return Box(path, type(called).__name__, kind, _shape(run.env.get(node)), details, sources)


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
