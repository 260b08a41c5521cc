"""From a file to the first answer, in a new process: the time, and the peak of memory."""

import time
from collections.abc import Sequence
from statistics import median

import torch

from .contestants import Subject, bind, check_available, load
from .judging import Question
from .records import Outcome, Record, noting
from .workers import Settings, alone, memory, start_peak

REPEATS = 3
SLOW_MS = 1500
"""A start that takes this long is not repeated."""
TIME, MEMORY = "ms", "MB"


def first_answers(
    model: str,
    subject: Subject,
    question: Question,
    contestants: Sequence[str],
    settings: Settings,
) -> list[Record]:
    samples: dict[str, list[dict[str, float]]] = {name: [] for name in contestants}
    outcomes: dict[str, Outcome] = {}
    for name in list(contestants) * REPEATS:
        if name in outcomes or any(sample[TIME] > SLOW_MS for sample in samples[name]):
            continue
        with noting(outcomes, name):
            check_available(name, subject, settings.device)
            samples[name].append(alone(settings, _start, name, subject, question, settings.device))
    return [
        outcomes[name].record("startup", model, measure, name)
        if name in outcomes
        else Record("startup", model, measure, name, median(s[measure] for s in samples[name]))
        for measure in (TIME, MEMORY)
        for name in contestants
    ]


def _start(contestant: str, subject: Subject, question: Question, device: str) -> dict[str, float]:
    torch.zeros(1, device=device)  # Opening the device is no part of a conversion.
    resident, start = start_peak(), time.perf_counter()
    call = bind(load(contestant, subject, device), question.feeds, device)
    with torch.inference_mode():
        answer = call()
    figures = {TIME: 1e3 * (time.perf_counter() - start), MEMORY: memory("VmHWM") - resident}
    question.check(contestant, answer)
    return figures
