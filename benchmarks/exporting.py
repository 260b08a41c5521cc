"""Going back to ONNX: how long it takes, and how fast the file then runs."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import onnx2torch_bridge as bridge
from onnx2torch_bridge.validation.sessions import open_session

from .contestants import CONVERT, RUNTIME, Subject, tensors
from .judging import Question
from .models import Model
from .records import Outcome, Record
from .speed import prepare_inference, race
from .workers import Settings, alone

BRIDGE, DYNAMO, TRACER = "bridge.export", "torch.onnx.export", "dynamo=False"
ORIGINAL, EXPORTED = "original", "exported"


def export_times(model: Model, settings: Settings) -> list[Record]:
    label = next(iter(model.inputs))
    subject, question = model.subject(), model.question(label)
    records = []
    for name in (BRIDGE, DYNAMO, TRACER):
        place = ("export", model.name, label, name)
        with tempfile.TemporaryDirectory() as scratch:
            target = Path(scratch, "model.onnx")
            try:
                records.append(
                    Record(*place, alone(settings, _time, name, subject, question, target))
                )
            except Outcome as outcome:
                records.append(outcome.record(*place))
    return records


def file_speeds(model: Model, settings: Settings) -> list[Record]:
    subject = model.subject()
    questions = {label: model.question(label) for label in model.inputs}
    with tempfile.TemporaryDirectory() as scratch:
        target = Path(scratch, "model.onnx")
        alone(settings, _round_trip, subject.file, target)
        entrants = {ORIGINAL: (RUNTIME, subject), EXPORTED: (RUNTIME, Subject(target))}
        return race(
            "exported", model.name, entrants, questions, prepare_inference, settings.closely()
        )


def _round_trip(file: Path, target: Path) -> None:
    bridge.export(bridge.convert(file), target)


def _time(exporter: str, subject: Subject, question: Question, target: Path) -> float:
    """The quicker of two exports, since the first also imports the exporter."""
    export: Callable[[], object]
    if exporter == BRIDGE:
        export = partial(bridge.export, bridge.convert(subject.file), target)
    else:
        assert subject.network
        export = partial(
            torch.onnx.export,
            *(subject.network().eval(), tensors(question.feeds), target),
            input_names=list(question.feeds),
            dynamo=exporter == DYNAMO,
        )
    times = []
    for _ in range(2):
        start = time.perf_counter()
        export()
        times.append(time.perf_counter() - start)
    question.check(CONVERT, open_session(target).run(None, question.feeds))
    return 1e3 * min(times)
