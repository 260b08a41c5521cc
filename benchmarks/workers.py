"""A process for each contestant, so that none shares a heap, a thread pool or a crash."""

import gc
import multiprocessing
import os
import pkgutil
import re
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self, TypeVar

import torch

import onnx2torch_bridge as bridge
from onnx2torch_bridge.errors import brief

from .contestants import OPENVINO, RIVALS
from .records import Outcome

T = TypeVar("T")

_OUR_MODULES = [
    module.name
    for module in pkgutil.walk_packages(bridge.__path__, "onnx2torch_bridge.")
    if not module.name.endswith("__main__")
]
_CONTEXT = multiprocessing.get_context("forkserver")
# Imported once, and not on anyone's clock. Those that are not installed are passed over.
_CONTEXT.set_forkserver_preload(["benchmarks.sections", *RIVALS, OPENVINO, *_OUR_MODULES])


@dataclass(frozen=True)
class Settings:
    threads: int = 1
    device: str = "cpu"
    seconds: float = 0.3
    """For which each contestant is timed on each input."""
    patience: float = 600
    """Seconds after which a contestant that has not answered has failed."""

    def closely(self) -> Self:
        """For telling a difference of a few percent."""
        return replace(self, seconds=5 * self.seconds)


class Worker:
    """Calls module-level functions in a new process. What they raise arrives as an Outcome."""

    def __init__(self, settings: Settings) -> None:
        self._patience = settings.patience
        self._pipe, far_end = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=_serve, args=(far_end, settings.threads))
        self._process.start()
        far_end.close()

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        return self.begin(function, *arguments)()

    def begin(self, function: Callable[..., T], *arguments: Any) -> Callable[[], T]:
        """Returns a function that waits for the result."""
        try:
            self._pipe.send((function, arguments))
        except OSError:
            self.close()
            raise Outcome("failed", "its process had ended") from None
        return self._result

    def _result(self) -> Any:
        if not self._pipe.poll(self._patience):
            self.close()
            raise Outcome("failed", f"no answer in {self._patience:.0f} s")
        try:
            result = self._pipe.recv()
        except (EOFError, OSError):
            self.close()
            raise Outcome("failed", f"crashed with code {self._process.exitcode}") from None
        if isinstance(result, Outcome):
            raise result
        return result

    def is_alive(self) -> bool:
        return not self._pipe.closed

    def close(self) -> None:
        self._pipe.close()
        self._process.kill()
        self._process.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def alone(settings: Settings, function: Callable[..., T], *arguments: Any) -> T:
    with Worker(settings) as worker:
        return worker.call(function, *arguments)


def _serve(pipe: Connection, threads: int) -> None:
    warnings.simplefilter("ignore")
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2):  # Exporters and compilers print progress, and whole graphs on failure.
        os.dup2(nowhere, stream)
    torch.set_num_threads(threads)
    gc.collect()  # Takes the fork's copy-on-write faults now, before any clock starts.
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send(function(*arguments))
        except Outcome as outcome:
            pipe.send(outcome)
        except Exception as error:  # One contestant's failure is a result.
            pipe.send(Outcome("failed", f"{type(error).__name__}: {brief(error)}"))


def fall_idle() -> None:
    """Waits until this process's thread pools stop spinning, which would slow the next turn."""
    pause = 0.005
    for _ in range(200):
        before = time.process_time()
        time.sleep(pause)
        if time.process_time() - before < pause / 10:
            return


def memory(field: str) -> float:
    """One of Linux's figures for this process, in MB."""
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e6


def start_peak() -> float:
    """Forgets the peak so far. Returns the resident size, to subtract from memory("VmHWM")."""
    Path("/proc/self/clear_refs").write_text("5")
    return memory("VmRSS")
