"""Replays a recording as one CUDA graph, in place of one launch a kernel."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..replay.listing import mapped


def suits(args: Sequence[Any]) -> bool:
    """Whether all tensors are on one GPU, and dense, so that a copy has the same strides."""
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    return (
        len({each.device for each in tensors}) == 1
        and all(each.is_cuda and each.is_contiguous() for each in tensors)
        and not torch.cuda.is_current_stream_capturing()
    )


class CudaGraph:
    """A graph works in fixed memory, so calls take turns, and copy their data in and out."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any]) -> None:
        self._function = function  # It holds the constants that the graph reads.
        self._device = next(arg.device for arg in args if isinstance(arg, Tensor))
        self._lock = threading.Lock()
        with torch.cuda.device(self._device), torch.inference_mode(False), torch.no_grad():
            self._inputs = _copies(args)
            self._graph, self._idle = torch.cuda.CUDAGraph(), torch.cuda.Event()
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                function(*self._inputs)  # Libraries set themselves up on a stream's first use.
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._outputs = function(*self._inputs)

    def __call__(self, *args: Any) -> Any:
        with self._lock, torch.cuda.device(self._device):
            if torch.cuda.is_current_stream_capturing():
                return self._function(*args)
            self._idle.wait()
            for fixed, arg in zip(self._inputs, args, strict=True):
                if isinstance(arg, Tensor):
                    fixed.copy_(arg)
            self._graph.replay()
            results = _copies(self._outputs)
            self._idle.record()
        return results


def _copies(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(mapped(lambda x: x.clone() if isinstance(x, Tensor) else x, tuple(values)))
