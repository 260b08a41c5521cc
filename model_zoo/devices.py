"""python -m model_zoo.devices

Checks and timings have processes of their own, with time limits, so that a hang or a ruined CUDA
context costs only its own figures.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from time import monotonic
from typing import Annotated

import torch
import typer

from onnx2torch_bridge.cli.running import MISMATCH, make_app, run
from onnx2torch_bridge.conversion import usable_device

from .device_timings import HEADINGS, LIGHT, WRONG
from .markdown import table_lines
from .subjects import real_models

_ROOT = Path(__file__).parents[1]
_PAGE, _SHARED = _ROOT / "docs/devices.md", _ROOT.parent / "shared"
_TITLE = "## Figures\n"
_SECONDS, _SECONDS_FOR_TIMINGS = 560, 240
_MOST_WORKERS = 6
"""Each takes GPU memory of its own."""
_CHECKS = {
    "tests/devices": "Indices, recurrent layers, exact arithmetic and CUDA graphs",
    "tests/models/test_abilities.py": "Real models and architectures",
    "tests/conformance/test_on_gpu.py": "The standard's node cases",
}
_OUTCOME = re.compile(r"\b(PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS)\b")
_COLUMNS = {
    "Passed": ("PASSED", "XPASS"),
    "Failed": ("FAILED", "ERROR"),
    "Skipped or known to fail": ("SKIPPED", "XFAIL"),
}

app = make_app()


@app.command()
def measure(
    device: Annotated[str, typer.Option(help="cuda, mps or cpu.")] = "cuda",
    output: Annotated[Path, typer.Option(help="Where to write the page.")] = _PAGE,
) -> None:
    """Run every GPU check and timing within ten minutes, and write the figures of docs/devices.md.

    Exits with 1 if a check fails or time runs out.
    """
    start, target = monotonic(), usable_device(device)
    timings, is_timed = _python(
        ["-m", "model_zoo.device_timings", device, str(_SHARED)], _SECONDS_FOR_TIMINGS
    )
    rows = [line for line in timings if line.startswith("| ")]
    log, has_passed = _python(_pytest(target), _SECONDS - (monotonic() - start))
    print(*(line for line in log if "::" not in line or _OUTCOME.match(line)), sep="\n")
    figures = [
        f"Measured on {_describe(target)} with torch {torch.__version__}, without TF32.",
        "",
        *table_lines(("Checks", *_COLUMNS), tallies(log)),
        "",
        *(() if has_passed else ("**The checks failed, or ran out of time.**", "")),
        "Each time is the median of a call, in milliseconds. `runtime` takes and gives arrays.",
        "",
        *table_lines(HEADINGS, []),
        *rows,
    ]
    if missing := len(real_models(_SHARED)) + len(LIGHT) - len(rows):
        figures += ["", f"**{missing} more could not be timed.**"]
    text = "\n".join(figures) + "\n"
    output.write_text(f"{_PAGE.read_text().partition(_TITLE)[0]}{_TITLE}\n{text}")
    print(f"{text}\nWrote {output} after {monotonic() - start:.0f} seconds.")
    if not (has_passed and is_timed) or WRONG in text:
        raise typer.Exit(MISMATCH)


def _pytest(device: torch.device) -> list[str]:
    workers = min((os.cpu_count() or 1) // 2, _MOST_WORKERS)
    return [
        *("-m", "pytest", *_CHECKS, f"--device={device.type}", "--verbose", "--tb=line"),
        *("--no-header", "--color=no", "-k", "on_gpu and not minilm"),  # minilm is a download.
        *(("-n", str(workers)) if workers > 1 else ()),
    ]


def _python(arguments: list[str], seconds: float) -> tuple[list[str], bool]:
    """What it printed before it ended or was stopped, and whether it succeeded."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        command = [sys.executable, "-u", *arguments]
        try:
            status = subprocess.run(command, cwd=_ROOT, stdout=log, timeout=seconds).returncode
        except subprocess.TimeoutExpired:
            print(f"{arguments[1]} was stopped after {seconds:.0f} seconds.", file=sys.stderr)
            status = MISMATCH
        log.seek(0)
        return log.read().splitlines(), status == 0


def tallies(log: list[str]) -> list[list[str]]:
    """From pytest's line for each test, which a run that was stopped has too."""
    results = [line for line in log if "::" in line and not _OUTCOME.match(line)]
    rows = []
    for path, title in _CHECKS.items():
        found = (_OUTCOME.search(line) for line in results if path in line)
        counts = Counter(each[1] for each in found if each)
        rows.append([title, *(str(sum(counts[o] for o in kinds)) for kinds in _COLUMNS.values())])
    return rows


def _describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"one {torch.cuda.get_device_name(device)}"
    return f"the device `{device.type}` of a machine with {os.cpu_count()} cores"


if __name__ == "__main__":
    sys.exit(run(app, "python -m model_zoo.devices", None))
