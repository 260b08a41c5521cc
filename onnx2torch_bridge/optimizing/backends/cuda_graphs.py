"""Replays a recording as one CUDA graph, in place of one launch a kernel."""

import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import brief
from ...ops.tensor.index_checks import are_indices_checked
from ..replay.listing import mapped

_capturing = threading.Lock()
"""torch allows one capture at a time in a process."""


def suits(args: Sequence[Any]) -> bool:
    """Whether all tensors are on one GPU, and dense, so that a copy has the same strides."""
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    return len({each.device for each in tensors}) == 1 and all(
        each.is_cuda and each.is_contiguous() for each in tensors
    )


class _Pool:
    """The memory in which all graphs of one GPU work.

    A replay may overwrite any graph's results, so each holds the lock until it has copied them out.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.idle = torch.cuda.Event()
        self.stream = torch.cuda.Stream()  # Memory is reused only among captures on one stream.
        # torch frees a pool with its last graph, and its handle must not be used after that.
        self.graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def capture(self, function: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
        graph, sibling = torch.cuda.CUDAGraph(), next(iter(self.graphs), None)
        handle = None if sibling is None else sibling.pool()
        # torch.cuda.graph does not go back to the caller's stream if the capture fails.
        with (
            torch.cuda.stream(self.stream),
            torch.cuda.graph(graph, handle, self.stream, capture_error_mode="thread_local"),
        ):
            results = function()
        self.graphs.add(graph)
        return graph, results

    def recover(self) -> None:
        """A failed capture may leave its pool and the random generator marked as capturing."""
        self.graphs.clear()
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            self.capture(lambda: None)  # Its end clears the generator's mark.


_pools: dict[torch.device, _Pool] = {}


class _Captured(NamedTuple):
    pool: _Pool
    graph: torch.cuda.CUDAGraph
    inputs: tuple[Any, ...]
    outputs: Any


class CudaGraph:
    """Captures at its first call. If that fails, it goes on calling the function."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any]) -> None:
        self._function = function  # It holds the constants that the graph reads.
        self._device = next(arg.device for arg in args if isinstance(arg, Tensor))
        self._has_tried = False
        self._captured: _Captured | None = None

    def __call__(self, *args: Any) -> Any:
        with torch.cuda.device(self._device):
            if torch.cuda.is_current_stream_capturing() or are_indices_checked():
                return self._function(*args)
            if not self._has_tried:
                self._capture(args)
            return (
                self._function(*args) if self._captured is None else _replay(self._captured, args)
            )

    def _capture(self, args: Sequence[Any]) -> None:
        with _capturing, torch.inference_mode(False), torch.no_grad():
            if self._has_tried:  # Another thread came first.
                return
            self._has_tried = True
            if self._device not in _pools:
                _pools[self._device] = _Pool()
            pool = _pools[self._device]
            with pool.lock:
                try:
                    self._captured = _warm_up_and_capture(pool, self._function, _copies(args))
                except RuntimeError as error:
                    pool.recover()
                    message = f"Part of a model runs without a CUDA graph: {brief(error)}"
                    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _warm_up_and_capture(
    pool: _Pool, function: Callable[..., Any], inputs: tuple[Any, ...]
) -> _Captured:
    pool.idle.wait()
    pool.stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(pool.stream):
        function(*inputs)  # Libraries set themselves up on a stream's first use.
    graph, outputs = pool.capture(lambda: function(*inputs))
    return _Captured(pool, graph, inputs, outputs)


def _replay(captured: _Captured, args: Sequence[Any]) -> Any:
    pool, graph, inputs, outputs = captured
    with pool.lock:
        pool.idle.wait()
        for fixed, arg in zip(inputs, args, strict=True):
            if isinstance(arg, Tensor):
                fixed.copy_(arg)
        graph.replay()
        results = _copies(outputs)
        pool.idle.record()
    return results


def _copies(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(mapped(lambda x: x.clone() if isinstance(x, Tensor) else x, tuple(values)))
