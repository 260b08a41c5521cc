"""python -m model_zoo"""

import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from onnx2torch_bridge.cli.output import print_line, print_table
from onnx2torch_bridge.cli.running import BAD_INPUT, MISMATCH, make_app, run
from onnx2torch_bridge.cli.verify import Device
from onnx2torch_bridge.errors import printable

from .downloads import Store, default_cache

app = make_app()


@app.command()
def check(
    models: Annotated[
        list[str] | None,
        typer.Argument(help="Names, tags, folders or archives.  [default: small pretrained light]"),
    ] = None,
    mirror: Annotated[
        Path | None,
        typer.Option(
            exists=True, file_okay=False, help="A copy of the zoo to read in place of the hub."
        ),
    ] = None,
    cache: Annotated[
        Path | None, typer.Option(help="Where downloads and built files are kept.")
    ] = None,
    device: Device = "cpu",
    list_only: Annotated[bool, typer.Option("--list", help="Show names and tags.")] = False,
) -> None:
    """Convert real models, and compare their answers with known ones.

    Exits with 1 if a model fails, and with 2 if one that was asked for could not be run.
    """
    from onnx2torch_bridge.validation.verification import usable_device

    from .results import HEADINGS, not_run_line, run_case
    from .suite import DEFAULT, all_cases, select

    if list_only:
        listed = select(models) if models else all_cases()
        print_table(("Model", "Tags"), [(c.name, " ".join(sorted(c.tags))) for c in listed], {})
        return
    usable_device(device)
    cases = select(models or DEFAULT)
    store = Store(cache or default_cache(), mirror)
    print(f"Checking {len(cases)} model(s). Downloads are kept for later runs.", file=sys.stderr)
    results = []
    for number, case in enumerate(cases, 1):
        result = run_case(case, store, device)
        if result.status != "not run":
            done = f"[{number}/{len(cases)}] {printable(case.name)}: {result.status}"
            print(done, file=sys.stderr)
        results.append(result)
    if rows := [result.row() for result in results if result.status != "not run"]:
        print_table(HEADINGS, rows, {"passed": "green", "FAILED": "bold red"})
    if line := not_run_line(results):
        print_line(line)
    counts = Counter(result.status for result in results)
    print_line(
        f"{counts['passed']} passed, {counts['FAILED']} failed, {counts['not run']} not run."
    )
    if counts["FAILED"]:
        raise typer.Exit(MISMATCH)
    if not counts["passed"] or (models and counts["not run"]):
        raise typer.Exit(BAD_INPUT)


def main(arguments: Sequence[str] | None = None) -> int:
    return run(app, "python -m model_zoo", arguments)
