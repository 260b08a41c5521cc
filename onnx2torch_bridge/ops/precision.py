"""Wider types for the steps of a computation that would overflow or round too early."""

import math

import torch
from torch import Tensor


def widened(x: Tensor) -> Tensor:
    """Floats of fewer than 32 bits as float32, and anything else as it is."""
    return x.float() if x.dtype.is_floating_point and x.dtype.itemsize < 4 else x


def saturated(number: float, dtype: torch.dtype) -> float:
    """A finite number stays finite: in a module cast to a narrower float, a mask's -3.4e38."""
    if not dtype.is_floating_point or not -math.inf < number < math.inf:
        return number
    largest = torch.finfo(dtype).max
    return largest if number > largest else -largest if number < -largest else number


def as_real(x: Tensor) -> Tensor:
    """Like `widened`, with integers as float64."""
    return widened(x) if x.dtype.is_floating_point else x.to(torch.float64)
