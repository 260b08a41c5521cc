"""From a file to the first answer, in a new process: the time, and the peak of memory."""

import time
from collections.abc import Sequence
from statistics import median

import torch

from .contestants import Subject, bind, check_available, load
from .judging import Question
from .models import Model
from .records import MB, MS, Outcome, Record, noting
from .workers import Settings, alone, memory, start_peak

REPEATS = 3
ENOUGH_MS = 200
"""A contestant is not started again once its starts have taken this long."""


def first_answers(model: Model, contestants: Sequence[str], settings: Settings) -> list[Record]:
    label = next(iter(model.inputs))
    subject, question = model.subject(), model.question(label)
    samples: dict[str, list[dict[str, float]]] = {name: [] for name in contestants}
    outcomes: dict[str, Outcome] = {}
    for name in list(contestants) * REPEATS:
        if name in outcomes or sum(sample[MS] for sample in samples[name]) > ENOUGH_MS:
            continue
        with noting(outcomes, name):
            check_available(name, subject, settings.device)
            samples[name].append(alone(settings, _start, name, subject, question, settings.device))
    place = ("startup", model.name, label)
    return [
        outcomes[name].record(*place, name, unit)
        if name in outcomes
        else Record(*place, name, median(sample[unit] for sample in samples[name]), unit=unit)
        for unit in (MS, MB)
        for name in contestants
    ]


def _start(contestant: str, subject: Subject, question: Question, device: str) -> dict[str, float]:
    torch.zeros(1, device=device)  # Opening the device is no part of a conversion.
    resident, start = start_peak(), time.perf_counter()
    call = bind(load(contestant, subject, device), question.feeds, device)
    with torch.inference_mode():
        answer = call()
    figures = {MS: 1e3 * (time.perf_counter() - start), MB: memory("VmHWM") - resident}
    question.check(contestant, answer)
    return figures
