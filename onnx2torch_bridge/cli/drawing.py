"""Draws a model as SVG, with Graphviz."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..atomic import check_target, drafting
from ..conversion import converting
from ..errors import InputError, UnsupportedError, brief, printable
from ..lowering.builder import lower
from ..passes.pipeline import expose, prepare
from ..passes.samples import Dims, guessed_shapes
from ..reading.sources import read_model
from .loading import files_of, keep_off
from .outline import Box, folded, outline

_BOXES_THAT_FIT = 300
_LONGEST_LABEL, _LONGEST_TOOLTIP = 48, 400
_FILLS = {"port": "#ffe9b8", "layer": "#cfe3fb", "operator": "#ffffff", "module": "#d9f0dc"}
_GROUP_FILLS = ("#f5f6f8", "#e9ecf1")
_FONT = {"fontname": "Helvetica,Arial,sans-serif", "fontsize": "11"}


def draw(source: str, path: Path, depth: int | None, dims: Dims) -> None:
    try:
        import graphviz
    except ModuleNotFoundError as error:
        raise UnsupportedError("--svg needs the graphviz package: pip install graphviz.") from error
    check_target(path)
    with converting():
        model = read_model(source)
        keep_off(path, files_of(source))
        signature = prepare(model, expose(model), read_weights=False)
        module = lower(model, signature, torch.device("meta"))
    boxes = _outline_with_shapes(module, dims)
    graph = graphviz.Digraph(
        "model",
        graph_attr={**_FONT, "ranksep": "0.25", "nodesep": "0.25", "labeljust": "l"},
        node_attr={**_FONT, "shape": "box", "style": "rounded,filled", "color": "#667085"},
        edge_attr={"color": "#667085", "arrowsize": "0.6"},
    )
    _fill(graph, _fitting(boxes) if depth is None else folded(boxes, depth))
    try:
        drawing = graph.pipe(format="svg", quiet=True)
    except graphviz.ExecutableNotFound as error:
        raise UnsupportedError("--svg needs Graphviz's program `dot` on the PATH.") from error
    except graphviz.CalledProcessError as error:
        raise UnsupportedError(f"Graphviz failed; try a lower --depth: {brief(error)}") from error
    with drafting(path) as draft:
        draft.write_bytes(drawing)


def _outline_with_shapes(module: Any, dims: Dims) -> list[Box]:
    try:
        shapes = next(guessed_shapes(module.signature, dims))
    except InputError:
        if dims:
            raise
        shapes = {}
    return outline(module, shapes)


def _fitting(boxes: list[Box]) -> list[Box]:
    for depth in reversed(range(1, max(len(box.path) for box in boxes))):
        if len(shown := folded(boxes, depth)) <= _BOXES_THAT_FIT:
            return shown
    return folded(boxes, 0)


def _fill(graph: Any, boxes: Sequence[Box]) -> None:
    if len(boxes) > _BOXES_THAT_FIT:  # Placing curves and untangling them would take minutes.
        graph.attr(splines="line", nslimit="2", nslimit1="2", mclimit="0.1")
    ids = {box: f"n{index}" for index, box in enumerate(boxes)}
    _add_group(graph, boxes, ids, start=0, level=0)
    graph.edges((ids[source], ids[box]) for box in boxes for source in box.sources)


def _add_group(
    graph: Any, boxes: Sequence[Box], ids: dict[Box, str], start: int, level: int
) -> None:
    """`start` counts the parts of the boxes' paths that the groups around them already show."""
    groups: dict[str | Box, list[Box]] = {}
    for box in boxes:
        groups.setdefault(box.path[start] if len(box.path) > start + 1 else box, []).append(box)
    for members in groups.values():
        first = members[0]
        if len(members) == 1:
            _add_box(graph, first, ids[first], ".".join(first.path[start:]))
            continue
        end = start + 1  # A group that holds nothing but another joins it, as in "encoder.layer".
        while all(len(m.path) > end + 1 and m.path[end] == first.path[end] for m in members):
            end += 1
        with graph.subgraph(name=f"cluster_{level}_{ids[first]}") as group:
            group.attr(
                label=_label(".".join(first.path[start:end])),
                tooltip=_tooltip(".".join(first.path[:end])),
                style="rounded,filled",
                color="#c3c9d4",
                fillcolor=_GROUP_FILLS[level % 2],
            )
            _add_group(group, members, ids, end, level + 1)


def _add_box(graph: Any, box: Box, identity: str, name: str) -> None:
    # A name such as "relu_3" says no more than the type does.
    stem, kind = re.sub(r"_\d+$|_", "", name).lower(), re.sub(r"\dd$", "", box.title.lower())
    is_plain = stem == kind or (box.kind == "operator" and "." not in stem and stem.endswith(kind))
    title = box.title if is_plain or not name else f"{name}: {box.title}"
    graph.node(
        identity,
        _label(title, box.shape),
        tooltip=_tooltip(f"{'.'.join(box.path)} {box.details}".strip()),
        fillcolor=_FILLS[box.kind],
        height="0.3",
    )


def _label(*lines: str) -> str:
    from graphviz import nohtml

    label: str = nohtml(r"\n".join(_text(line, _LONGEST_LABEL) for line in lines if line))
    return label


def _text(text: str, longest: int) -> str:
    """Graphviz reads backslashes and entities, even inside quotes."""
    shown = printable(text if len(text) <= longest else f"{text[:longest]}...")
    return shown.replace("\\", "\\\\").replace("&", "&amp;")


def _tooltip(text: str) -> str:
    # Graphviz expands a tooltip twice over, so it gets no character that could mean something.
    return "".join(" " if c in '\\&<>"' else c for c in printable(text[:_LONGEST_TOOLTIP]))
