"""onnx2torch-bridge verify"""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from .options import Device as Device
from .options import Dim, Inputs, Json, parse_dims
from .output import print_json, print_line, print_table, showing_progress
from .running import MISMATCH

_STYLES = {
    **dict.fromkeys(("MISMATCH", "FAULTY"), "bold red"),
    **dict.fromkeys(("not", "drifts"), "yellow"),
    "ok": "green",
}


def verify(
    path: Annotated[
        str,
        typer.Argument(
            metavar="PATH", help="A model, or a folder or .tar.gz with a model and its data sets."
        ),
    ],
    inputs: Inputs = None,
    dim: Dim = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Seeds made-up inputs.")] = None,
    nodes: Annotated[
        bool, typer.Option("--nodes", help="Compare every node, accumulated and in isolation.")
    ] = False,
    everything: Annotated[
        bool, typer.Option("--all", help="List every output and node, not just the worst.")
    ] = False,
    save_node: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="As --nodes, and save the first faulty node."),
    ] = None,
    rtol: Annotated[
        float | None, typer.Option(help="Error allowed relative to each value.  [default: 1e-3]")
    ] = None,
    atol: Annotated[
        float | None,
        typer.Option(help="Error allowed besides, relative to the peak.  [float32: 1e-4]"),
    ] = None,
    device: Device = "cpu",
    strict_float32: Annotated[
        bool, typer.Option("--strict-float32", help="Check without TF32, which CUDA may use.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Compare a model with its test data sets, or with onnxruntime."""
    with showing_progress() as progress:
        from ..atomic import check_target
        from ..validation import verification
        from .loading import given_inputs

        if save_node is not None:
            check_target(save_node, is_folder=True)
        report = verification.verify(
            path,
            inputs=partial(given_inputs, inputs) if inputs else None,
            dims=parse_dims(dim),
            seed=seed,
            nodes=nodes or save_node is not None,
            rtol=rtol,
            atol=atol,
            device=device,
            strict_float32=strict_float32,
            progress=progress,
        )
    lines = report.lines()
    if save_node is not None and report.nodes and report.nodes.faults:
        report.nodes.save_fault(save_node)
        lines.insert(-1, f"Saved that node, with its inputs and expected outputs, in {save_node}.")
    if as_json:
        print_json(report.to_dict())
    else:
        for headings, rows in report.tables(everything=everything):
            print_table(headings, rows, _STYLES)
            if report.nodes:
                print_line("")
        for line in lines:
            print_line(line)
    if not report.matches:
        raise typer.Exit(MISMATCH)
