"""python -m model_zoo.device_timings DEVICE SHARED: prints a table row for each model."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import torch

import onnx2torch_bridge as bridge
from onnx2torch_bridge import runtime
from onnx2torch_bridge.errors import brief
from onnx2torch_bridge.validation.tf32 import full_float32

from .markdown import table_row
from .subjects import Subject, real_models

HEADINGS = ("Model", "`convert`", "`optimize`", "`runtime`")
WRONG = "**failed**"
LIGHT = ("resnet50",)
_WARM_UP_CALLS = 3
"""The second records the shapes, and the third captures a CUDA graph."""
_SECONDS, _FEWEST_CALLS = 0.3, 3

Call = Callable[[], Any]


def _converted(subject: Subject, device: torch.device, *, optimized: bool = False) -> Call:
    module: Any = bridge.convert(subject.source, device=device)
    module = bridge.optimize(module) if optimized else module
    inputs = [each.to(device) for each in subject.given]
    return lambda: module(*inputs)


def _optimized(subject: Subject, device: torch.device) -> Call:
    return _converted(subject, device, optimized=True)


def _session(subject: Subject, device: torch.device) -> Call:
    runtime.install(device=str(device))
    try:
        session = runtime.InferenceSession(subject.source)
    finally:
        runtime.uninstall()
    names = subject.module.signature.inputs
    feed = {name: each.numpy() for name, each in zip(names, subject.given, strict=True)}

    def call() -> Any:
        results = tuple(map(torch.from_numpy, session.run(None, feed)))
        return results[0] if len(results) == 1 else results

    return call


def _milliseconds(call: Call, device: torch.device) -> float:
    times: list[float] = []
    while len(times) < _WARM_UP_CALLS + _FEWEST_CALLS or sum(times[_WARM_UP_CALLS:]) < _SECONDS:
        start = perf_counter()
        call()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        times.append(perf_counter() - start)
    return 1000 * median(times[_WARM_UP_CALLS:])


def timed_row(name: str, subject: Subject, device: torch.device) -> str:
    """A time stands only if the call after the last one gives the CPU's answers."""
    cells = [name]
    for make in (_converted, _optimized, _session):
        try:
            with torch.no_grad(), full_float32():
                call = make(subject, device)
                milliseconds = _milliseconds(call, device)
                subject.check(lambda *_, call=call: call(), subject.given)
            cells.append(f"{milliseconds:.3g}" if milliseconds < 100 else f"{milliseconds:.0f}")
        except Exception as error:  # Any failure is a finding for the table.
            print(f"{name}, {HEADINGS[len(cells)]}: {brief(error)}", file=sys.stderr)
            cells.append(WRONG)
    return table_row(cells)


def _subjects(shared: Path) -> Iterator[tuple[str, Subject]]:
    for folder in real_models(shared):
        yield folder.name, Subject.of(folder)
    with tempfile.TemporaryDirectory() as scratch:
        for name in LIGHT:
            yield name, Subject.of_light(name, Path(scratch))


if __name__ == "__main__":
    for model, each_subject in _subjects(Path(sys.argv[2])):
        print(timed_row(model, each_subject, torch.device(sys.argv[1])), flush=True)
