"""Wider types for the steps of a computation that would overflow or round too early."""

import math

import torch
from torch import Tensor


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
