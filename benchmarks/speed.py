"""Times calls and training steps. The contestants take turns, so a disturbance meets them all."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from statistics import median
from typing import Any

import torch

from .contestants import (
    BASELINE_OPTIMIZE,
    BFLOAT16,
    COMPILED,
    OURS,
    Subject,
    bind,
    check_available,
    listed,
    load,
    wait_for,
)
from .judging import Question
from .records import Outcome, Record, noting
from .workers import Settings, Worker, fall_idle

ROUNDS = 5
FEWEST_CALLS = 3
DISTURBED = "unsteady: the median is over 1.5 times the quickest call"

Prepare = Callable[[str, Subject, Question, str], str]
"""In a worker: checks the contestant's answer, sets the call to time, and returns a note."""


@dataclass
class _Held:
    """What a worker keeps between requests."""

    loaded: Any = None
    call: Callable[[], Any] = tuple
    infers: bool = True


_held = _Held()


def race(
    section: str,
    model: str,
    entrants: Mapping[str, tuple[str, Subject]],
    questions: Mapping[str, Question],
    prepare: Prepare,
    settings: Settings,
) -> list[Record]:
    """The median milliseconds a call. Each entrant is a contestant and its file, by a heading."""
    records = []
    with ExitStack() as stack:
        workers = {name: stack.enter_context(Worker(settings)) for name in entrants}
        for label, question in questions.items():
            outcomes: dict[str, Outcome] = {}
            notes = {}
            for group in _groups(list(entrants)):
                waiting = {}
                for name in group:
                    with noting(outcomes, name):
                        check_available(*entrants[name], settings.device)
                        arguments = (*entrants[name], question, settings.device)
                        waiting[name] = workers[name].begin(prepare, *arguments)
                for name, result in waiting.items():
                    with noting(outcomes, name):
                        notes[name] = result()
            times: dict[str, list[float]] = {name: [] for name in notes}
            for name in _turns(list(notes)):
                is_done = len(times[name]) >= FEWEST_CALLS and sum(times[name]) > settings.seconds
                if name not in outcomes and not is_done:
                    with noting(outcomes, name):
                        times[name] += workers[name].call(_take_turn, settings.seconds / ROUNDS)
            for name in entrants:
                place = (section, model, label, name)
                if name in outcomes:
                    records.append(outcomes[name].record(*place))
                else:
                    typical = median(times[name])
                    note = DISTURBED if typical > 1.5 * min(times[name]) else notes[name]
                    records.append(Record(*place, 1e3 * typical, note=note))
    return records


def _groups(names: Sequence[str]) -> list[list[str]]:
    """Those that get ready at once: only the compilers, which take most of a run's time."""
    compilers = [name for name in names if name in (COMPILED, BFLOAT16)]
    return [compilers, *([name] for name in names if name not in compilers)]


def _turns(names: Sequence[str]) -> list[str]:
    """Each round starts with another contestant."""
    return [names[(first + k) % len(names)] for first in range(ROUNDS) for k in range(len(names))]


def prepare_inference(contestant: str, subject: Subject, question: Question, device: str) -> str:
    start = time.perf_counter()
    if _held.loaded is None:
        _held.loaded = load(contestant, subject, device)
    _held.call = bind(_held.loaded, question.feeds, device)
    with torch.inference_mode():
        # Our later calls take another path than the first.
        for _ in range(3 if contestant in (*OURS, BASELINE_OPTIMIZE) else 1):
            question.check(contestant, _held.call())
    fall_idle()
    return f"ready in {time.perf_counter() - start:.1f} s"


def prepare_conversion(contestant: str, subject: Subject, question: Question, device: str) -> str:
    _held.call, _held.infers = partial(load, contestant, subject, device), False
    with torch.no_grad():
        question.check(contestant, bind(_held.call(), question.feeds, device)())
    fall_idle()
    return ""


def prepare_training(contestant: str, subject: Subject, question: Question, device: str) -> str:
    """In eval mode, which is what the file computes, so that all do the same arithmetic."""
    module = load(contestant, subject, device)
    if contestant == "onnx2fx":  # It keeps weights as buffers until asked.
        module = import_module(contestant).make_trainable(module)
    forward = bind(module, question.feeds, device)
    question.check(contestant, forward())
    optimiser = torch.optim.SGD(module.parameters(), lr=1e-6)

    def step() -> None:
        optimiser.zero_grad()
        listed(forward())[0].square().mean().backward()
        optimiser.step()
        wait_for(device)

    step()
    step()
    trained = [weight for weight in module.parameters() if weight.grad is not None]
    if not all(weight.isfinite().all() for weight in trained):
        raise Outcome("wrong", "the weights are no longer finite")
    share = sum(weight.nbytes for weight in trained) / subject.file.stat().st_size
    if share < 0.9:
        raise Outcome("wrong", f"only {share:.0%} of the weights train")
    _held.call, _held.infers = step, False
    fall_idle()
    return ""


def _take_turn(seconds: float) -> list[float]:
    call = _held.call
    times: list[float] = []
    with torch.inference_mode(_held.infers):
        now = time.perf_counter()
        end = now + seconds
        while not times or now < end:
            call()
            before, now = now, time.perf_counter()
            times.append(now - before)
    fall_idle()
    # The first call wakes the threads and refills the caches. It counts only if it is the only one.
    return times[1:] or times
