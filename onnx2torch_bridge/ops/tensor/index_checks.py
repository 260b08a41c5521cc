"""Checks indices before a GPU's kernel does, whose assertion would end all use of the GPU."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ALONG_AN_AXIS = (
    *("gather", "index_select", "index_add", "index_copy"),
    *("scatter", "scatter_add", "scatter_reduce"),
)
_PARAMETERS = {
    **dict.fromkeys(_ALONG_AN_AXIS, ("input", "dim", "index")),
    **dict.fromkeys(("embedding", "embedding_bag"), ("index", "input")),
    "take_along_dim": ("input", "indices", "dim"),
    **dict.fromkeys(("__getitem__", "__setitem__", "index_put"), ("input", "indices")),
}
"""The first parameters of the functions that take indices, by name."""

_is_checking = ContextVar("is_checking", default=False)


@contextmanager
def checking_indices() -> Iterator[None]:
    """Makes an index that is out of range raise on a GPU as it does on the CPU, in this thread.

    The host then waits for the device at each step that takes indices.
    """
    token = _is_checking.set(True)
    try:
        with _Checking():
            yield
    finally:
        _is_checking.reset(token)


def are_indices_checked() -> bool:
    return _is_checking.get()


def check_indices(indices: Tensor, size: int, *, from_the_end: bool) -> None:
    if indices.numel():
        for index in torch.stack(torch.aminmax(indices)).tolist():
            if not (-size if from_the_end else 0) <= index < size:
                raise IndexError(f"index {index} is out of range for an axis of size {size}")


class _Checking(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for indices, size, from_the_end in _lookups(func, args, kwargs or {}):
            if isinstance(indices, Tensor) and not indices.is_cpu:
                check_indices(indices, size, from_the_end=from_the_end)
        return func(*args, **(kwargs or {}))


def _lookups(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Iterator[tuple[Any, int, bool]]:
    """Each set of indices, with the size of its axis and whether they may be negative."""
    name = getattr(function, "__name__", "")
    name = name if name.startswith("_") else name.removesuffix("_")
    if name not in _PARAMETERS:
        return
    given = {**kwargs, **dict(zip(_PARAMETERS[name], args, strict=False))}
    if "input" not in given or given.keys().isdisjoint(("index", "indices")):
        return  # Another function of the same name.
    data = given["input"]
    if name.startswith("embedding"):
        # torch's functions take the table first, and those of torch.nn.functional second.
        indices, table = sorted((data, given["index"]), key=Tensor.is_floating_point)
        yield indices, len(table), False
    elif name in _ALONG_AN_AXIS:
        yield given["index"], data.shape[given["dim"]] if data.ndim else 1, False
    elif name == "take_along_dim":
        size = data.numel() if given.get("dim") is None else data.shape[given["dim"]]
        yield given["indices"], size, True
    else:
        yield from _subscripts(data, given["indices"])


def _subscripts(data: Tensor, key: Any) -> Iterator[tuple[Any, int, bool]]:
    parts = [part for part in (key if isinstance(key, tuple) else (key,)) if part is not None]
    masks = [isinstance(p, Tensor) and p.dtype in (torch.bool, torch.uint8) for p in parts]
    widths = [part.ndim if is_mask else 1 for part, is_mask in zip(parts, masks, strict=True)]
    axis = 0
    for part, is_mask, width in zip(parts, masks, widths, strict=True):
        if isinstance(part, Tensor) and not is_mask and axis < data.ndim:
            yield part, data.shape[axis], True
        axis += data.ndim - sum(widths) + 1 if part is Ellipsis else width
