"""python -m benchmarks"""

import os
import sys
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated

import typer

from onnx2torch_bridge.cli.output import print_line
from onnx2torch_bridge.cli.running import MISMATCH, make_app, run
from onnx2torch_bridge.cli.verify import Device
from onnx2torch_bridge.errors import InputError

app = make_app()
CORES = len(os.sched_getaffinity(0))


@app.command()
def measure(
    models: Annotated[
        list[str] | None, typer.Argument(help="By default all but the held-out ones.")
    ] = None,
    sections: Annotated[
        str,
        typer.Option(
            "--sections",
            "-s",
            help="Some of speed,startup,training,export,exported,scale,standard,coverage; or all.",
        ),
    ] = "speed",
    contestants: Annotated[
        str | None, typer.Option("--contestants", "-c", help="Separated by commas.")
    ] = None,
    sizes: Annotated[str, typer.Option(help="The speed section's inputs.")] = "small,large",
    held_out: Annotated[bool, typer.Option("--held-out", help="Add the held-out models.")] = False,
    device: Device = "cpu",
    threads: Annotated[int, typer.Option(min=1, help="The same for everyone.")] = CORES,
    seconds: Annotated[float, typer.Option(min=0, help="Of timing, for each figure.")] = 0.6,
    results: Annotated[
        Path | None, typer.Option(help="A JSON file to merge the figures into, as they come.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Skip each section's models that it already has.")
    ] = False,
    docs: Annotated[
        bool, typer.Option("--docs", help="Write all that it has into docs/performance.md.")
    ] = False,
) -> None:
    """Time this converter beside the others and onnxruntime, after checking every answer.

    Exits with 1 if one of this converter's answers is wrong or fails.
    """
    from onnx2torch_bridge.conversion import usable_device

    from .contestants import BY_HAND, EVERYONE, OURS
    from .exporting import BRIDGE, EXPORTED
    from .models import MODELS, SIZES
    from .page import environment, write_page
    from .records import Outcome, Results
    from .sections import SECTIONS, Choice
    from .tables import reasons, tables
    from .workers import Settings

    on_cpu = usable_device(device).type == "cpu"
    names = models or [name for name, model in MODELS.items() if held_out or not model.held_out]
    usual = [name for name in EVERYONE if name != BY_HAND or not on_cpu]
    choice = Choice(
        [MODELS[name] for name in _among(",".join(names), MODELS)],
        _among(contestants, EVERYONE) if contestants else usual,
        _among(sizes, SIZES),
        Settings(threads, device, seconds),
    )
    jobs = [(s, *job) for s in _among(sections, SECTIONS) for job in SECTIONS[s](choice)]
    stored = Results(environment(choice.settings))
    if results and results.exists():
        here, stored = stored.environment, Results.read(results)
        if stored.environment != here:
            raise InputError(f"{results} was measured with {stored.environment}, not {here}.")
    shown = []
    for number, (section, name, job) in enumerate(jobs, 1):
        records = stored.of_job(section, name) if resume else []
        if not records:
            start = time.perf_counter()
            try:
                records = job()
            except Outcome as outcome:
                records = [outcome.record(section, name, "", "")]
            stored.replace(records)
            if results:
                stored.write(results)
            took = time.perf_counter() - start
            print(f"[{number}/{len(jobs)}] {section}, {name}: {took:.0f} s", file=sys.stderr)
        shown += records
    for table in tables(shown, stored.environment["device"]):
        print(table.plain())
    for reason in reasons(shown):
        print_line(reason)
    if docs:
        write_page(stored)
    faults = (r for r in shown if r.status in ("wrong", "failed") and r.section != "coverage")
    if any(fault.contestant in (*OURS, BRIDGE, EXPORTED, "") for fault in faults):
        raise typer.Exit(MISMATCH)


def _among(given: str, known: Collection[str]) -> list[str]:
    chosen = list(known if given == "all" else dict.fromkeys(given.split(",")))
    for name in chosen:
        if name not in known:
            raise InputError(f"{name!r} is none of {', '.join(known)}.")
    return chosen


def main(arguments: Sequence[str] | None = None) -> int:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return run(app, "python -m benchmarks", arguments)
