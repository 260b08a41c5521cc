"""onnx2torch-bridge export"""

from pathlib import Path
from typing import Annotated

import typer

from .options import DynamicAxes, Json, parse_dynamic_axes
from .output import print_json, print_line, showing_progress


def export(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="IN", exists=True, dir_okay=False, help="A saved module, or a .pt2 program."
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="MODEL.onnx", help="The file to write.")
    ],
    examples: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[INPUT]...", help="Example inputs in .npy files, for a module to be traced."
        ),
    ] = None,
    opset: Annotated[
        int | None, typer.Option(metavar="N", help="By default a converted model's own.")
    ] = None,
    dynamic_axes: DynamicAxes = None,
    check: Annotated[
        bool, typer.Option("--check", help="Write it only if onnxruntime gives the same results.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Write a saved module or a .pt2 program as ONNX.

    Both formats run code when they are opened. Give only files that you trust.
    """
    axes = parse_dynamic_axes(dynamic_axes)
    with showing_progress() as progress:
        from ..atomic import check_target
        from .loading import keep_off
        from .torch_files import export_file

        check_target(output)
        keep_off(output, [source, *(examples or ())])
        progress("Exporting")
        export_file(source, output, examples or [], opset, axes, check)
    if as_json:
        print_json({"path": str(output), "checked": check})
    else:
        print_line(f"Wrote {output}." + " onnxruntime gives the same results." * check)
