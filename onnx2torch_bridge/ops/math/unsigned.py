"""Exact arithmetic on uint16, uint32 and uint64, for which torch has few kernels.

Each is computed as the signed type of its width. Tensors of other types pass through unchanged.
"""

from collections.abc import Callable

import torch
from torch import Tensor

SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
"""The wide unsigned types, and the signed type of the same width."""


def to_bits(x: Tensor) -> Tensor:
    """The same bits, signed. Right for moving, testing equality, adding and multiplying."""
    return x.view(SIGNED[x.dtype]) if x.dtype in SIGNED else x


def from_bits(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.view(dtype) if dtype in SIGNED else x


def to_ordered(x: Tensor) -> Tensor:
    """Signed values in the same order. Right for comparing and sorting."""
    return _flip_top_bit(to_bits(x)) if x.dtype in SIGNED else x


def from_ordered(x: Tensor, dtype: torch.dtype) -> Tensor:
    return _flip_top_bit(x).view(dtype) if dtype in SIGNED else x


def on_bits(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Calls a function that moves, adds or multiplies; its result has the first input's type."""
    return from_bits(function(*map(to_bits, inputs)), inputs[0].dtype)


def in_order(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Calls a function that picks among its inputs' values by their order."""
    return from_ordered(function(*map(to_ordered, inputs)), inputs[0].dtype)


def shift_right(x: Tensor, count: Tensor) -> Tensor:
    """Fills with zeros, where the signed type would repeat the top bit."""
    bits, count = to_bits(x), to_bits(count)
    return torch.where(count == 0, bits, _halve(bits) >> (count - 1)).view(x.dtype)


def divide(a: Tensor, b: Tensor) -> Tensor:
    x, y = to_bits(a), to_bits(b)
    # Half of x fits the signed type, and twice its quotient is short by one at most.
    quotient = torch.div(_halve(x), y, rounding_mode="trunc").masked_fill(y < 0, 0) * 2
    return (quotient + (_flip_top_bit(x - quotient * y) >= _flip_top_bit(y))).view(a.dtype)


def remainder(a: Tensor, b: Tensor) -> Tensor:
    return (to_bits(a) - to_bits(divide(a, b)) * to_bits(b)).view(a.dtype)


def _flip_top_bit(bits: Tensor) -> Tensor:
    return bits ^ torch.iinfo(bits.dtype).min


def _halve(bits: Tensor) -> Tensor:
    return (bits >> 1) & torch.iinfo(bits.dtype).max
