"""python -m benchmarks"""

import os
import sys
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onnx2torch_bridge.cli.output import print_line
from onnx2torch_bridge.cli.running import MISMATCH, make_app, run
from onnx2torch_bridge.cli.verify import Device
from onnx2torch_bridge.errors import InputError

if TYPE_CHECKING:
    from .records import Record, Results
    from .sections import Choice

app = make_app()
CORES = len(os.sched_getaffinity(0))


@app.command()
def measure(
    models: Annotated[list[str] | None, typer.Argument(help="By default all of them.")] = None,
    sections: Annotated[
        str | None,
        typer.Option(
            "--sections",
            "-s",
            help="Some of requests (the default), decoding, speed, compile, forward, training, "
            "conversion, startup, export, exported, scale, standard and coverage, separated by "
            "commas; or all.",
        ),
    ] = None,
    contestants: Annotated[
        str | None, typer.Option("--contestants", "-c", help="Separated by commas.")
    ] = None,
    sizes: Annotated[str, typer.Option(help="The speed section's inputs.")] = "small,large",
    requests: Annotated[
        int | None, typer.Option(min=1, help="How many requests or tokens, for a quick look.")
    ] = None,
    baseline: Annotated[
        Path | None, typer.Option(help="Another checkout of this project, to compare with.")
    ] = None,
    device: Device = "cpu",
    threads: Annotated[int, typer.Option(min=1, help="The same for everyone.")] = CORES,
    seconds: Annotated[float, typer.Option(min=0, help="Of timing, for each figure.")] = 0.3,
    results: Annotated[
        Path | None, typer.Option(help="A JSON file to merge the figures into, as they come.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Skip each section's models that it already has.")
    ] = False,
    write: Annotated[
        bool,
        typer.Option(
            "--write", help="Put all that it has into docs/performance.md. Measures only with -s."
        ),
    ] = False,
    prepare: Annotated[
        bool, typer.Option("--prepare", help="Only build the models and their right answers.")
    ] = False,
) -> None:
    """Time this converter beside the others, onnxruntime and OpenVINO, checking every answer.

    Exits with 1 if one of this converter's answers is wrong or fails.
    """
    from onnx2torch_bridge.conversion import usable_device

    from .contestants import EVERYONE, OURS
    from .exporting import BRIDGE, EXPORTED
    from .models import MODELS, SIZES
    from .page import environment, write_page
    from .records import Results
    from .sections import SECTIONS, Choice
    from .workers import Settings

    usable_device(device)
    if baseline and not (baseline / "onnx2torch_bridge" / "__init__.py").exists():
        raise InputError(f"{baseline} is not a checkout of this project.")
    if requests and (results or write):
        raise InputError("--requests shortens the series, so its figures are not kept or written.")
    choice = Choice(
        [MODELS[name] for name in _among(",".join(models or MODELS), MODELS)],
        _among(contestants, EVERYONE) if contestants else None,
        _among(sizes, SIZES),
        Settings(threads, device, seconds),
        baseline,
        requests,
    )
    if prepare:
        _prepare(choice)
        return
    here = environment(choice.settings)
    stored = Results.read(results) if results and results.exists() else Results(here)
    shown = []
    if sections or not write:
        if stored.environment != here:
            raise InputError(f"{results} was measured with {stored.environment}, not {here}.")
        shown = _run(_among(sections or "requests", SECTIONS), choice, stored, results, resume)
        _show(shown, here["device"])
    if write:
        if not stored.records:
            raise InputError("There are no figures to write. Give --results or --sections.")
        write_page(stored)
    faults = (r for r in shown if r.status in ("wrong", "failed") and r.section != "coverage")
    if any(fault.contestant in (*OURS, BRIDGE, EXPORTED, "") for fault in faults):
        raise typer.Exit(MISMATCH)


def _prepare(choice: "Choice") -> None:
    from .records import Outcome
    from .serving import reference_answers

    for model in choice.models:
        try:
            model.subject()
            for traffic in choice.traffic(model):
                reference_answers(model, traffic)
        except Outcome as outcome:
            print_line(f"{model.name}: {outcome.note}")


def _run(
    sections: Sequence[str], choice: "Choice", stored: "Results", file: Path | None, resume: bool
) -> list["Record"]:
    from .records import Outcome
    from .sections import SECTIONS

    jobs = [(section, *job) for section in sections for job in SECTIONS[section](choice)]
    measured = []
    for number, (section, name, job) in enumerate(jobs, 1):
        records = stored.of_job(section, name) if resume else []
        if not records:
            start = time.perf_counter()
            try:
                records = job()
            except Outcome as outcome:
                records = [outcome.record(section, name, "", "")]
            stored.replace(records)
            if file:
                stored.write(file)
            took = time.perf_counter() - start
            print(f"[{number}/{len(jobs)}] {section}, {name}: {took:.0f} s", file=sys.stderr)
        measured += records
    return measured


def _show(records: Sequence["Record"], device: str) -> None:
    from .tables import reasons, tables, target_table

    targets = target_table(records, device)
    judged = replace(targets, rows=[row for row in targets.rows if row[-1] in ("met", "missed")])
    for table in (*chain.from_iterable(tables(records).values()), judged):
        if table.rows:
            print(table.plain())
    for reason in reasons(records):
        print_line(reason)


def _among(given: str, known: Collection[str]) -> list[str]:
    chosen = list(known if given == "all" else dict.fromkeys(given.split(",")))
    for name in chosen:
        if name not in known:
            raise InputError(f"{name!r} is none of {', '.join(known)}.")
    return chosen


def main(arguments: Sequence[str] | None = None) -> int:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return run(app, "python -m benchmarks", arguments)
