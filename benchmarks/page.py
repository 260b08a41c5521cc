"""Writes the figures into the manual, between its markers."""

import os
import platform
import re
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch

from onnx2torch_bridge.errors import InputError

from .contestants import ENGINES, RIVALS
from .records import Results
from .tables import tables, target_table
from .workers import Settings

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
_COUNTS = ("standard", "coverage")
"""These hold on any machine, so they stay on the page, with their versions, until counted again."""


def environment(settings: Settings) -> dict[str, str]:
    """Figures are merged only with those of the same environment."""
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    capability = torch.backends.cpu.get_cpu_capability()
    machine = f"{named[1] if named else platform.machine()} ({capability}), {cores} cores"
    device = torch.device(settings.device).type
    if device == "cuda":
        machine = f"{torch.cuda.get_device_name(settings.device)} on {machine}"
    packages = [name for name in ("torch", "onnx", *ENGINES, *RIVALS) if find_spec(name)]
    versions = [f"Python {platform.python_version()}", *(f"{p} {version(p)}" for p in packages)]
    return {
        "machine": machine,
        "device": device,
        "threads": str(settings.threads),
        "versions": ", ".join(versions),
    }


def write_page(results: Results, page: Path = PAGE) -> None:
    text = page.read_text()
    for name, parts in _blocks(results, page).items():
        begin, end = f"<!-- {name} -->\n", f"<!-- end of {name} -->"
        before, _, rest = text.partition(begin)
        _, found, after = rest.partition(end)
        if not found:
            raise InputError(f"{page} has no place for {name!r}.")
        text = before + begin + ("\n".join(parts) or "Not measured.\n") + end + after
    page.write_text(text)


def _blocks(results: Results, page: Path) -> dict[str, list[str]]:
    from .plot import draw

    device = results.environment["device"]
    machine = "Measured on {machine}, {threads} threads; {versions}.\n"
    blocks = {
        "machine": [machine.format(**results.environment)],
        "targets": [target_table(results.records, device).markdown()],
    }
    for section, found in tables(results.records).items():
        blocks[section] = [table.markdown() for table in found]
    if device != "cpu":
        return {device: [part for parts in blocks.values() for part in parts]}
    picture = page.with_name("performance-cpu.png")
    if draw(results.records, picture):
        blocks["requests"].insert(0, f"![Speed over onnxruntime's, by model]({picture.name})\n")
    for section in _COUNTS:
        if blocks[section]:
            blocks[section].append(f"Counted with {results.environment['versions']}.\n")
        else:
            del blocks[section]
    return blocks
