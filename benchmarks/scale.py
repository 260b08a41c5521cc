"""Huge weights, huge graphs and long loops."""

import pickle
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from threading import Event, Thread

import torch
from onnx.reference import ReferenceEvaluator

import onnx2torch_bridge as bridge
from model_zoo.downloads import default_cache

from . import graphs
from .contestants import CONVERT, bind
from .judging import Question
from .records import Record
from .workers import Settings, Worker, alone, memory

Figures = dict[str, float]

CONVERT_S, INSPECT_S, RUN_S = "convert, s", "inspect, s", "run, s"
PICKLE_S, EXPORT_S = "pickle and unpickle, s", "export, s"
HELD_MB, EXPORT_MB = "memory after a forward pass, MB", "peak memory during export, MB"
PEAK_MB, PEAK_SHARE = "peak memory, MB", "peak memory over the weights' size"
TIME_GROWTH, MEMORY_GROWTH = "time, 20,000 over 2,000", "peak memory, 20,000 over 2,000"

LIMITS = {
    ("3 GiB of external data", CONVERT_S): 1,
    ("3 GiB of external data", HELD_MB): 200,
    ("512 MiB in one file", PEAK_SHARE): 1.3,
    ("converting nodes", TIME_GROWTH): 14,
    ("converting nodes", MEMORY_GROWTH): 14,
    ("a Loop's trips", TIME_GROWTH): 14,
    ("a Loop's trips", MEMORY_GROWTH): 14,
}


def measure(trial: str, settings: Settings) -> list[Record]:
    default_cache().mkdir(parents=True, exist_ok=True)
    # Not in /tmp, which may be memory.
    with tempfile.TemporaryDirectory(dir=default_cache()) as scratch:
        figures = TRIALS[trial](Path(scratch, "model.onnx"), settings)
    return [Record("scale", trial, name, CONVERT, value) for name, value in figures.items()]


def _external(file: Path, settings: Settings) -> Figures:
    question = alone(settings, graphs.matmuls, file, 12, 8192, True)
    return alone(settings, _map_and_export, file, question)


def _map_and_export(file: Path, question: Question) -> Figures:
    figures: Figures = {}
    before = memory("RssAnon")
    with _timed(figures, INSPECT_S):
        bridge.inspect(file)
    with _timed(figures, CONVERT_S):
        module = bridge.convert(file)
    _ask(module, question)
    figures[HELD_MB] = memory("RssAnon") - before
    exported = file.with_name("exported.onnx")
    with _watched(figures, EXPORT_MB), _timed(figures, EXPORT_S):
        bridge.export(module, exported)
    _ask(bridge.convert(exported), question)
    return figures


def _single_file(file: Path, settings: Settings) -> Figures:
    question = alone(settings, graphs.matmuls, file, 8, 4096, False)
    figures = alone(settings, _convert, file, question)
    return {CONVERT_S: figures[CONVERT_S], PEAK_SHARE: 1e6 * figures[PEAK_MB] / file.stat().st_size}


def _convert(file: Path, question: Question) -> Figures:
    figures: Figures = {}
    with _watched(figures, PEAK_MB), _timed(figures, CONVERT_S):
        module = bridge.convert(file)
    _ask(module, question)
    return figures


def _run(file: Path, question: Question) -> Figures:
    figures: Figures = {}
    call = bind(bridge.convert(file), question.feeds)
    with torch.inference_mode(), _watched(figures, PEAK_MB), _timed(figures, RUN_S):
        answer = call()
    question.check(CONVERT, answer)
    return figures


def _growth(
    build: Callable[[Path, int], Question],
    work: Callable[[Path, Question], Figures],
    seconds: str,
    file: Path,
    settings: Settings,
) -> Figures:
    def at(count: int) -> Figures:
        with Worker(settings) as worker:
            worker.call(work, file, build(file, 10))  # First-use costs would flatter the ratio.
            return worker.call(work, file, build(file, count))

    few, many = at(2_000), at(20_000)
    return {
        f"2,000: {seconds}": few[seconds],
        TIME_GROWTH: many[seconds] / few[seconds],
        f"2,000: {PEAK_MB}": few[PEAK_MB],
        MEMORY_GROWTH: many[PEAK_MB] / few[PEAK_MB],
    }


def _very_many_nodes(file: Path, settings: Settings) -> Figures:
    return alone(settings, _round_trip, file, alone(settings, graphs.chain, file, 200_000))


def _round_trip(file: Path, question: Question) -> Figures:
    figures: Figures = {}
    with _timed(figures, CONVERT_S):
        module = bridge.convert(file)
    with _timed(figures, RUN_S):
        _ask(module, question)
    with _timed(figures, PICKLE_S):
        copy = pickle.loads(pickle.dumps(module))
    _ask(copy, question)
    with _timed(figures, EXPORT_S):
        bridge.export(module, file)
    # onnxruntime takes minutes to open a graph of this size.
    question.check(CONVERT, ReferenceEvaluator(str(file)).run(None, question.feeds))
    return figures


def _ask(module: torch.nn.Module, question: Question) -> None:
    with torch.inference_mode():
        question.check(CONVERT, bind(module, question.feeds)())


@contextmanager
def _timed(figures: Figures, name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    figures[name] = time.perf_counter() - start


@contextmanager
def _watched(figures: Figures, name: str) -> Iterator[None]:
    """The rise of anonymous memory at its peak. The kernel's own peak counts mapped files too."""
    samples, done = [memory("RssAnon")], Event()

    def watch() -> None:
        while not done.wait(0.005):
            samples.append(memory("RssAnon"))

    watcher = Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
    figures[name] = max(*samples, memory("RssAnon")) - samples[0]


TRIALS: dict[str, Callable[[Path, Settings], Figures]] = {
    "3 GiB of external data": _external,
    "512 MiB in one file": _single_file,
    "converting nodes": partial(_growth, graphs.chain, _convert, CONVERT_S),
    "200,000 nodes": _very_many_nodes,
    "a Loop's trips": partial(_growth, graphs.loop, _run, RUN_S),
}
