"""onnx2torch-bridge verify"""

from typing import Annotated

import typer

from .output import print_json, print_line, print_table
from .running import MISMATCH

Device = Annotated[str, typer.Option(metavar="NAME", help="Where to run, such as cpu or cuda.")]


def verify(
    path: Annotated[
        str,
        typer.Argument(
            metavar="PATH", help="A folder or .tar.gz with a model and its test data sets."
        ),
    ],
    rtol: Annotated[
        float | None, typer.Option(help="Error allowed relative to each value.  [default: 1e-3]")
    ] = None,
    atol: Annotated[
        float | None,
        typer.Option(help="Error allowed besides, relative to the peak.  [default: 1e-4]"),
    ] = None,
    device: Device = "cpu",
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Check a model against its test data sets."""
    from ..validation import verification

    given = {name: value for name, value in (("rtol", rtol), ("atol", atol)) if value is not None}
    report = verification.verify(path, device=device, **given)
    if as_json:
        print_json(report.to_dict())
    else:
        styles = {"ok": "green", "MISMATCH": "bold red", "not": "yellow"}
        print_table(report.HEADINGS, report.rows(), styles)
        print_line(report.summary())
    if not report.matches:
        raise typer.Exit(MISMATCH)
