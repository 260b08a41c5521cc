"""Writes the figures into the manual, between its markers."""

import os
import platform
import re
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch

from onnx2torch_bridge.errors import InputError

from .contestants import RIVALS, RUNTIME
from .records import Results
from .tables import tables
from .workers import Settings

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


def environment(settings: Settings) -> dict[str, str]:
    """Figures are merged only with those of the same environment."""
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    capability = torch.backends.cpu.get_cpu_capability()
    machine = f"{named[1] if named else platform.machine()} ({capability}), {cores} cores"
    device = torch.device(settings.device).type
    if device == "cuda":
        machine = f"{torch.cuda.get_device_name(settings.device)} on {machine}"
    packages = [name for name in ("torch", "onnx", RUNTIME, *RIVALS) if find_spec(name)]
    versions = [f"Python {platform.python_version()}", *(f"{p} {version(p)}" for p in packages)]
    return {
        "machine": machine,
        "device": device,
        "threads": str(settings.threads),
        "versions": ", ".join(versions),
    }


def write_page(results: Results, page: Path = PAGE) -> None:
    from .plot import draw

    device = results.environment["device"]
    begin, end = f"<!-- {device} figures -->\n", f"<!-- end of {device} figures -->"
    before, _, rest = page.read_text().partition(begin)
    _, found, after = rest.partition(end)
    if not found:
        raise InputError(f"{page} has no place for {device} figures.")
    parts = [
        "Measured on {machine}, {threads} threads; {versions}.\n".format(**results.environment)
    ]
    picture = page.with_name(f"performance-{device}.png")
    if draw(results.records, picture):
        parts.append(f"![Speed over onnxruntime's, for each model]({picture.name})\n")
    parts += [table.markdown() for table in tables(results.records, device)]
    page.write_text(before + begin + "\n".join(parts) + end + after)
