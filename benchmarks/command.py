"""python -m benchmarks"""

import os
import sys
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated

import typer

from onnx2torch_bridge.cli.running import make_app, run
from onnx2torch_bridge.cli.verify import Device
from onnx2torch_bridge.errors import InputError

app = make_app()


@app.command()
def measure(
    models: Annotated[
        list[str] | None, typer.Argument(help="By default all but the held-out ones.")
    ] = None,
    sections: Annotated[
        str, typer.Option("--sections", "-s", help="Some of these, or 'all'.")
    ] = "speed",
    contestants: Annotated[
        str | None, typer.Option("--contestants", "-c", help="Separated by commas.")
    ] = None,
    sizes: Annotated[str, typer.Option(help="The inputs for the speed section.")] = "small,large",
    held_out: Annotated[bool, typer.Option("--held-out", help="Add the held-out models.")] = False,
    device: Device = "cpu",
    threads: Annotated[int, typer.Option(min=1, help="For everyone.")] = len(
        os.sched_getaffinity(0)
    ),
    seconds: Annotated[float, typer.Option(min=0, help="Of timing for each figure.")] = 0.6,
    results: Annotated[Path, typer.Option(help="Figures are merged into this file.")] = Path(
        "build/benchmarks.json"
    ),
) -> None:
    """Time this converter beside the others and onnxruntime, after checking every answer."""
    from .contestants import BY_HAND, EVERYONE
    from .models import MODELS, SIZES
    from .records import Outcome, Results, rows
    from .sections import SECTIONS, Choice
    from .workers import Settings

    names = models or [name for name, model in MODELS.items() if held_out or not model.held_out]
    usual = [name for name in EVERYONE if name != BY_HAND or device != "cpu"]
    choice = Choice(
        [MODELS[name] for name in _among(",".join(names), MODELS)],
        _among(contestants, EVERYONE) if contestants else usual,
        _among(sizes, SIZES),
        Settings(threads, device, seconds),
    )
    stored = Results.read(results) if results.exists() else Results({})
    for section in _among(sections, SECTIONS):
        for name, job in SECTIONS[section](choice):
            start = time.perf_counter()
            try:
                records = job()
            except Outcome as outcome:
                records = [outcome.record(section, name, "", "")]
            stored.replace(records)
            stored.write(results)
            print(f"{section} {name}: {time.perf_counter() - start:.0f} s", file=sys.stderr)
            for (_, label), row in rows(records, section).items():
                for r in row.values():
                    figure = r.status if r.value is None else f"{r.value:.4g}"
                    print(f"{name:16}{label:20}{r.contestant:14}{figure:>9}  {r.note}", flush=True)


def _among(given: str, known: Collection[str]) -> list[str]:
    chosen = list(known) if given == "all" else given.split(",")
    for name in chosen:
        if name not in known:
            raise InputError(f"{name!r} is none of {', '.join(known)}.")
    return chosen


def main(arguments: Sequence[str] | None = None) -> int:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return run(app, "python -m benchmarks", arguments)
