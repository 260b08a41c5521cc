"""Sizes live on the host as Python numbers: their arithmetic, and the crossings to tensors.

Every function here also takes the symbolic numbers of torch.compile and torch.export.
"""

import math
import struct
from typing import Any

import torch
from torch import Tensor

from .base import BRIDGE, Op, Placed, check_choice, op
from .precision import saturated


@op(domain=BRIDGE)
class ToHost(Op):
    """Reads a tensor back as a number (rank 0), a flat tuple (rank 1) or whichever it is (None)."""

    rank: int | None = None
    default: tuple[int, ...] | None = None
    """What an optional input holds unless it is `given`. Tracers need to see the numbers."""
    reads_data = True

    def __post_init__(self) -> None:
        check_choice("rank", self.rank, 0, 1, None)

    def forward(self, input: Tensor, given: Tensor | None = None) -> Any:
        is_number = self.rank == 0 or (self.rank is None and input.ndim == 0)
        if self.default is not None and given is None:
            return self.default[0] if is_number else self.default
        return input.item() if is_number else tuple(input.reshape(-1).tolist())


@op(domain=BRIDGE)
class ToTensor(Placed):
    """Makes a tensor of a number or of nested tuples. Fills, unlike copies, never block."""

    element_type: int

    fresh = True

    def __post_init__(self) -> None:
        self.place(self.element_type)

    def forward(self, value: Any) -> Tensor:
        if not isinstance(value, tuple):
            dtype = self.made_dtype
            number = value if dtype == self.declared_dtype else saturated(value, dtype)
            return torch.full((), number, dtype=dtype, device=self.anchor.device)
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


def float32(number: Any) -> Any:
    """Rounds as float32 does: floor(10 * 0.7f) is 7 there, but 6 in Python's doubles."""
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_or_false

        magnitude: Any = abs(number)
        if isinstance(number, int | torch.SymInt) and guard_or_false(magnitude <= 2**24):
            return torch.sym_float(number)
        if torch.compiler.is_dynamo_compiling():
            # This stays symbolic. torch.export has no logarithm, and pins the number instead.
            real: Any = torch.sym_float(number)
            size = torch.sym_max(abs(real), 2.0**-126)
            unit = 2.0 ** torch.sym_float(math.floor(math.log2(size)) - 23)
            return torch.sym_float(round(number / unit)) * unit
    return struct.unpack("f", struct.pack("f", number))[0]


def whole_div(a: Any, b: Any) -> Any:
    """A quotient of whole numbers that has the floor and ceiling of float32's.

    Below 2**24, rounding never takes such a quotient to the next whole number.
    """
    return a / b if abs(a) < 2**24 else float32(a / b)


def negated(condition: bool) -> bool:
    """torch.compile refuses torch.sym_not on a plain bool, and `not` would pin a symbolic one."""
    return condition == False  # noqa: E712


def select(condition: bool, a: Any, b: Any) -> Any:
    return a if condition else b
