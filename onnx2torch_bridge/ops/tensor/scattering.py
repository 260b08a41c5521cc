"""Operators that write elements by index, into a copy."""

from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base import Op, check_choice, op
from ..math.unsigned import SIGNED, from_ordered, to_ordered
from ..nn.windows import along
from ..precision import with_float64
from ..rare_dtypes import ORDINARY, by_proxy
from .indexing import wrap_negative
from .shapes import positive_axis

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}
_ON_BOOLS = {"add": "max", "mul": "min", "max": "max", "min": "min"}
_ON_STRINGS: dict[str, np.ufunc] = {"add": np.add, "max": np.maximum, "min": np.minimum}


def _scatter(data: Any, axis: int, indices: Tensor, updates: Any, reduction: str = "none") -> Any:
    """torch.scatter and its reductions, for every element type. No index is negative."""
    if data.dtype not in ORDINARY:
        if reduction != "none" and isinstance(data, np.ndarray):
            return _reduce_strings(data, axis, indices, updates, reduction)
        if reduction in ("max", "min", "mean") and data.dtype in SIGNED:
            keys = _scatter(to_ordered(data), axis, indices, to_ordered(updates), reduction)
            return from_ordered(keys, data.dtype)
        return by_proxy(_scatter, data, axis, indices, updates, reduction, moved=(0, 3))
    if reduction == "none":
        return data.scatter(axis, indices, updates)
    if data.dtype == torch.bool:
        if reduction not in _ON_BOOLS:
            raise TypeError(f"booleans have no reduction {reduction!r}")
        return _scatter(data.byte(), axis, indices, updates.byte(), _ON_BOOLS[reduction]).bool()
    if reduction == "add":
        return data.scatter_add(axis, indices, updates)
    if reduction == "mean":
        return with_float64(_mean, data, axis, indices, updates)
    return data.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction])


def _mean(data: Tensor, axis: int, indices: Tensor, updates: Tensor) -> Tensor:
    if data.is_complex():
        raise TypeError("complex numbers have no reduction 'mean'")
    ones = torch.ones_like(data, dtype=torch.int64)
    counts = ones.scatter_add(axis, indices, torch.ones_like(indices))
    shares = counts.gather(axis, indices)
    if data.dtype == torch.float64:  # There is no wider type, so divide before a sum can overflow.
        return (data / counts).scatter_add(axis, indices, updates / shares)
    if data.is_floating_point():
        return (data.double().scatter_add(axis, indices, updates.double()) / counts).to(data.dtype)
    # Quotients and remainders are summed apart, which is exact where the plain sum would wrap.
    wholes = (data.long() // counts).scatter_add(axis, indices, updates.long() // shares)
    rests = (data.long() % counts).scatter_add(axis, indices, updates.long() % shares)
    return (wholes + rests // counts).to(data.dtype)


def _reduce_strings(data: Any, axis: int, indices: Tensor, updates: Any, reduction: str) -> Any:
    if reduction not in _ON_STRINGS:
        raise TypeError(f"strings have no reduction {reduction!r}")
    places = torch.arange(data.size).reshape(data.shape).gather(axis, indices.cpu())
    result = data.flatten()
    _ON_STRINGS[reduction].at(result, places.numpy(), updates)
    return result.reshape(data.shape)


def _check_updates(updates: Tensor, expected: tuple[int, ...]) -> None:
    if updates.shape != expected:
        raise ValueError(f"updates have shape {list(updates.shape)}, not {list(expected)}")


class _Reducing(Op):
    reduction: str = "none"

    def __post_init__(self) -> None:
        check_choice("reduction", self.reduction, "none", *_REDUCTIONS, "mean")


@op
class ScatterElements(_Reducing):
    axis: int = 0

    def forward(self, data: Tensor, indices: Tensor, updates: Tensor) -> Any:
        _check_updates(updates, indices.shape)
        indices = wrap_negative(indices.long(), data.shape[self.axis])
        return _scatter(data, self.axis, indices, updates, self.reduction)


@op
class ScatterND(_Reducing):
    def forward(self, data: Tensor, indices: Tensor, updates: Tensor) -> Any:
        depth, count = indices.shape[-1], prod(indices.shape[:-1])
        outer, inner = data.shape[:depth], data.shape[depth:]
        _check_updates(updates, (*indices.shape[:-1], *inner))
        coordinates = indices.long().reshape(count, depth).unbind(1)
        if self.reduction == "none" and depth and data.dtype in ORDINARY:
            return data.index_put(coordinates, updates.reshape(count, *inner))
        # Looking the rows up, unlike computing them, checks each coordinate's range.
        rows = torch.arange(prod(outer), device=indices.device).reshape(outer)[coordinates]
        width = prod(inner)
        return _scatter(
            data.reshape(prod(outer), width),
            0,
            rows.unsqueeze(-1).expand(count, width),
            updates.reshape(count, width),
            self.reduction,
        ).reshape(data.shape)


@op
class TensorScatter(Op):
    """Writes new steps into a key or value cache, each sample from its own position."""

    axis: int = -2
    mode: str = "linear"

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, "linear", "circular")

    def forward(
        self, past_cache: Tensor, update: Tensor, write_indices: Tensor | None = None
    ) -> Any:
        if past_cache.dtype not in ORDINARY:
            return by_proxy(self.forward, past_cache, update, write_indices, moved=(0, 1))
        shape, rank = past_cache.shape, past_cache.ndim
        axis = positive_axis(self.axis, rank)
        if axis == 0:
            raise ValueError("axis is the batch axis")
        length = update.shape[axis]
        _check_updates(update, (*shape[:axis], length, *shape[axis + 1 :]))
        places = along(torch.arange(length, device=update.device), axis, rank)
        if write_indices is not None:
            places = places + along(write_indices, 0, rank)
            if self.mode == "circular":
                places = places % shape[axis]
        return past_cache.scatter(axis, places.expand(update.shape), update)
