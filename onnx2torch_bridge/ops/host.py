"""Sizes live on the host as Python numbers: their arithmetic, and the crossings to tensors.

Every function here also takes the symbolic numbers of torch.compile and torch.export.
"""

import struct
from typing import Any

import torch
from torch import Tensor

from .base import BRIDGE, Op, Placed, check_choice, op


@op(domain=BRIDGE)
class ToHost(Op):
    """Reads a tensor back as a number (rank 0), a flat tuple (rank 1) or whichever it is (None)."""

    rank: int | None = None
    reads_data = True

    def __post_init__(self) -> None:
        check_choice("rank", self.rank, 0, 1, None)

    def forward(self, input: Tensor) -> Any:
        if self.rank == 0 or (self.rank is None and input.ndim == 0):
            return input.item()
        return tuple(input.reshape(-1).tolist())


@op(domain=BRIDGE)
class ToTensor(Placed):
    """Makes a tensor of a number or of nested tuples. Fills, unlike copies, never block."""

    element_type: int

    def __post_init__(self) -> None:
        self.place(self.element_type)

    def forward(self, value: Any) -> Tensor:
        if not isinstance(value, tuple):
            return torch.full((), value, dtype=self.made_dtype, device=self.anchor.device)
        if not value:
            return torch.empty(0, dtype=self.made_dtype, device=self.anchor.device)
        return torch.stack([self.forward(item) for item in value])


def truncating_div(a: Any, b: Any) -> Any:
    """ONNX's integer division rounds toward zero, where Python's rounds down."""
    return (a - truncating_mod(a, b)) // b


def truncating_mod(a: Any, b: Any) -> Any:
    """The remainder with the sign of `a`."""
    size = abs(b)
    return torch.sym_max(a, 0) % size - torch.sym_max(-a, 0) % size


def float32(number: float) -> float:
    """Rounds as float32 does: floor(10 * 0.7f) is 7 there, but 6 in Python's doubles."""
    rounded: float = struct.unpack("f", struct.pack("f", number))[0]
    return rounded


def select(condition: bool, a: Any, b: Any) -> Any:
    return a if condition else b
