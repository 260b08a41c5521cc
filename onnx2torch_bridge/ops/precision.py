"""Wider types for the steps of a computation that would overflow or round too early."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

WITHOUT_FLOAT64 = ("mps",)
"""The types of device that refuse to hold a float64 tensor."""


def widened(x: Tensor) -> Tensor:
    """Floats of fewer than 32 bits as float32, and anything else as it is."""
    return x.float() if x.dtype.is_floating_point and x.dtype.itemsize < 4 else x


def saturated(number: float, dtype: torch.dtype) -> float:
    """In a module cast to a narrower float, a mask stays finite and an epsilon above zero."""
    if not dtype.is_floating_point or not -math.inf < number < math.inf:
        return number
    limits = torch.finfo(dtype)
    largest, least = limits.max, limits.tiny * limits.eps
    if dtype.itemsize == 2 and 0 < abs(number) < least:
        return math.copysign(least, number)
    return largest if number > largest else -largest if number < -largest else number


def as_real(x: Tensor) -> Tensor:
    """Like `widened`, with integers as float64."""
    return widened(x) if x.dtype.is_floating_point else x.to(torch.float64)


def has_float64(device: torch.device) -> bool:
    return device.type not in WITHOUT_FLOAT64


def with_float64(function: Callable[..., Tensor], x: Tensor, *others: Any) -> Tensor:
    """Calls a function whose steps need float64: on the CPU, if the device of `x` has none."""
    if has_float64(x.device):
        return function(x, *others)
    moved = [each.cpu() if isinstance(each, Tensor) else each for each in (x, *others)]
    return function(*moved).to(x.device)


def on_reals(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """A function of floats, given each input `as_real`. The result has the first one's type."""

    def compute(*values: Tensor) -> Tensor:
        return function(*[as_real(value) for value in values]).to(values[0].dtype)

    are_floats = all(each.is_floating_point() for each in inputs)
    return compute(*inputs) if are_floats else with_float64(compute, *inputs)
