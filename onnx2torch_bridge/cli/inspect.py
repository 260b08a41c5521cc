"""onnx2torch-bridge inspect"""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .options import Dim, Json, Model, parse_dims
from .output import print_facts, print_json, print_line, showing_progress

if TYPE_CHECKING:
    from ..inspection import Inspection

_MOST_LISTED = 12
_LONGEST_SIZE = 40


def inspect(
    model: Model,
    svg: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the graph, grouped by module.")
    ] = None,
    depth: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=0, help="Draw modules below N levels as boxes.  [default: what fits]"
        ),
    ] = None,
    dim: Dim = None,
    as_json: Json = False,
) -> None:
    """Show what a model takes, gives and uses."""
    dims = parse_dims(dim)
    with showing_progress() as progress:
        from .. import inspection

        progress("Reading")
        found = inspection.inspect(model)
        if svg is not None:
            from .drawing import draw

            progress("Drawing")
            draw(model, svg, depth, dims)
    if as_json:
        print_json(_data(found))
        return
    print_facts(_facts(found))
    if svg is not None:
        print_line(f"Wrote {svg}.")


def _data(found: "Inspection") -> dict[str, Any]:
    info = found.info
    return {
        "inputs": {name: _type(kind) for name, kind in found.signature.inputs.items()},
        "outputs": {name: _type(kind) for name, kind in found.signature.outputs.items()},
        "opsets": {domain or "ai.onnx": version for domain, version in info.opsets.items()},
        "ir_version": info.ir_version,
        "producer": f"{info.producer_name} {info.producer_version}".strip(),
        "metadata": info.metadata,
        "parameters": found.parameters,
        "operators": found.operators,
        "unsupported": [vars(operator) for operator in found.unsupported],
        "syncs": found.syncs,
    }


def _type(kind: Any) -> dict[str, Any]:
    tensor = {"dtype": kind.dtype, "shape": kind.shape} if hasattr(kind, "dtype") else {}
    return {"type": str(kind), **tensor}


def _facts(found: "Inspection") -> list[tuple[str, str]]:
    data = _data(found)
    # A wrapped line keeps each operator beside its count.
    counts = ", ".join(f"{name}\0{count}" for name, count in found.operators.items())
    unknown = "unknown while operators are unsupported"
    sections = {
        "Inputs": _some([_line(*each) for each in found.signature.inputs.items()]),
        "Outputs": _some([_line(*each) for each in found.signature.outputs.items()]),
        "Opsets": [", ".join(f"{domain} {number}" for domain, number in data["opsets"].items())],
        "Producer": [data["producer"] or "not given"],
        "Parameters": [unknown if found.parameters is None else f"{found.parameters:,}"],
        "Nodes": [f"{sum(found.operators.values()):,}"],
        "Operators": [line.replace("\0", " ") for line in textwrap.wrap(counts, 66)],
        "Unsupported": list(map(str, found.unsupported)),
        "Device syncs": [unknown] if found.syncs is None else _some(found.syncs),
    }
    return [
        ("" if index else label, line)
        for label, lines in sections.items()
        for index, line in enumerate(lines or ["none"])
    ]


def _line(name: str, kind: Any) -> str:
    """Exporters name some sizes by the whole formula that gives them."""
    text = str(kind)
    for size in sorted(map(str, getattr(kind, "shape", None) or ()), key=len, reverse=True):
        if len(size) > _LONGEST_SIZE:
            text = text.replace(size, f"{size[: _LONGEST_SIZE - 3]}...")
    return f"{name}: {text}"


def _some(lines: list[str]) -> list[str]:
    if len(lines) <= _MOST_LISTED + 1:
        return lines
    return [*lines[:_MOST_LISTED], f"and {len(lines) - _MOST_LISTED} more, which --json lists"]
