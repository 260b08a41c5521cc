"""A new process answers a series of requests whose sizes keep changing, as a service would."""

import pickle
import tempfile
import time
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from statistics import fmean, median
from typing import IO, Any

import torch

from model_zoo.downloads import default_cache
from model_zoo.oracle import Feeds
from onnx2torch_bridge.atomic import drafting

from .contestants import Subject, arrays, bind_native, check_available, listed, load, native
from .inputs import Traffic
from .judging import Question, open_reference
from .models import Model, recorded_inputs
from .records import MB, MS, Outcome, Record
from .workers import Settings, alone, memory, start_peak


def serve(
    section: str,
    model: Model,
    subject: Subject,
    traffic: Traffic,
    contestants: Sequence[str],
    settings: Settings,
) -> list[Record]:
    expected = reference_answers(model, traffic)
    records = []
    for name in contestants:
        place = (section, model.name, traffic.label, name)
        try:
            check_available(name, subject, settings.device)
            arguments = (name, model, subject, traffic, expected, settings.device)
            figures = alone(settings, _serve, *arguments)
        except Outcome as outcome:
            records += [outcome.record(*place, unit) for unit in (MS, MB)]
        else:
            records += [Record(*place, value, unit=unit) for unit, value in figures.items()]
    return records


def reference_answers(model: Model, traffic: Traffic) -> Path:
    """A file of pickles in the cache. Its name changes with the model's file and the requests."""
    file = model.subject().file
    recorded = recorded_inputs(file)
    checksum = zlib.crc32(file.read_bytes())
    for feeds in islice(traffic.requests(recorded), traffic.count):
        for array in feeds.values():
            checksum = zlib.crc32(array.tobytes(), checksum)
    answers = default_cache() / "answers" / f"{model.name}-{checksum:08x}.pickle"
    if not answers.exists():
        answers.parent.mkdir(parents=True, exist_ok=True)
        with drafting(answers) as draft, draft.open("wb") as stream:
            for _, outputs in _answers(open_reference(file), model, traffic, recorded, "cpu"):
                pickle.dump(outputs, stream)
    return answers


def _answers(
    loaded: Any, model: Model, traffic: Traffic, recorded: Feeds, device: str
) -> Iterator[tuple[float, list[Any]]]:
    """The seconds that each call took, and its outputs.

    A decoder gives its logits and then its caches, which are its last inputs too. They go back in
    as they came out, and are checked through the logits that follow.
    """
    caches = [name for name in recorded if name.startswith("past_key_values")]
    state: Feeds = dict.fromkeys(recorded)
    for feeds in islice(traffic.requests(recorded), traffic.count):
        state.update(native(loaded, feeds, device))
        call = bind_native(loaded, state, device)
        start = time.perf_counter()
        result = call()
        seconds = time.perf_counter() - start
        outputs = listed(result)
        if model.decodes:
            state.update(zip(caches, outputs[1:], strict=True))
            outputs = [outputs[0][:, -1]]
        yield seconds, arrays(outputs)


def _serve(
    contestant: str, model: Model, subject: Subject, traffic: Traffic, expected: Path, device: str
) -> dict[str, float]:
    recorded = recorded_inputs(subject.file)
    times, resident = [], []
    # Answers wait on disk: holding or checking them now would disturb the memory and the caches.
    with tempfile.TemporaryFile(dir=expected.parent) as given:
        before = start_peak()
        loaded = load(contestant, subject, device)
        with torch.inference_mode():
            for seconds, outputs in _answers(loaded, model, traffic, recorded, device):
                times.append(1e3 * seconds)
                resident.append(memory("VmRSS"))
                pickle.dump(outputs, given, protocol=5)
        peak = memory("VmHWM") - before
        given.seek(0)
        with expected.open("rb") as right:
            _check(contestant, given, right, traffic.count, model.least_cosine)
    if model.decodes:
        return {MS: median(times), MB: peak}
    return {MS: fmean(times), MB: max(resident) - resident[0]}


def _check(
    contestant: str, given: IO[bytes], right: IO[bytes], count: int, least_cosine: float | None
) -> None:
    """The mean must reach the cosine. Among hundreds, even onnxruntime has single answers that do
    not, so one may be three times as far off."""
    least_of_one = least_cosine and 1 - 3 * (1 - least_cosine)
    cosines = []
    for number in range(1, count + 1):
        question = Question({}, pickle.load(right), least_of_one)
        try:
            cosines.append(question.check(contestant, pickle.load(given)))
        except Outcome as outcome:
            raise Outcome("wrong", f"request {number}: {outcome.note}") from None
    if least_cosine and fmean(cosines) < least_cosine:
        raise Outcome("wrong", f"mean cosine {fmean(cosines):.7g}")
