"""Operators that make a tensor from a few numbers."""

import math
from typing import Any

import torch
from torch import Tensor

from .. import dtypes
from ..base import Fixed, HostFloat, HostInt, HostInts, Op, Placed, check_choice, op
from ..host import float32
from ..nn.windows import along
from ..precision import saturated
from ..rare_dtypes import ORDINARY, by_proxy
from .indexing import diagonal_numbers, wrap_negative
from .shapes import positive_axis


@op
class ConstantOfShape(Placed):
    value: Tensor | None = None

    foldable = True

    def __post_init__(self) -> None:
        value = torch.zeros(1, dtype=torch.float32) if self.value is None else self.value
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise ValueError("value must hold one number")
        self.place(dtypes.ELEMENT_TYPES[value.dtype])
        self.fill = value.item()

    def forward(self, input: HostInts) -> Tensor:
        dtype = self.made_dtype
        fill = self.fill if dtype == self.declared_dtype else saturated(self.fill, dtype)
        return torch.full(input, fill, dtype=dtype, device=self.anchor.device)


@op
class Range(Placed):
    stash_type: int = dtypes.FLOAT
    input_types: tuple[int, ...] = (dtypes.INT64,)

    foldable = True

    def __post_init__(self) -> None:
        element_type = max(self.input_types)
        if not element_type:
            raise ValueError("the type of its inputs is not known")
        self.place(element_type)
        self.stash_dtype = torch.float32
        if element_type in (dtypes.FLOAT16, dtypes.BFLOAT16):
            check_choice("stash_type", self.stash_type, *sorted(dtypes.STANDARD_FLOATS))
            self.stash_dtype = dtypes.torch_dtype(self.stash_type)

    def forward(self, start: HostFloat, limit: HostFloat, delta: HostFloat) -> Tensor:
        dtype, device = self.made_dtype, self.anchor.device
        if not dtype.is_floating_point:
            end = torch.sym_max(limit, start) if delta > 0 else torch.sym_min(limit, start)
            return torch.arange(start, end, delta, dtype=dtype, device=device)
        span = limit - start
        if self.declared_dtype == torch.float32 and start != 0:  # Rounding pins a symbolic limit.
            span = float32(span)
        count = torch.sym_max(math.ceil(span / delta), 0)
        working = torch.promote_types(dtype, self.stash_dtype)
        return (torch.arange(count, dtype=working, device=device) * delta + start).to(dtype)


@op
class EyeLike(Placed):
    dtype: int | None = None
    k: int = 0

    blocks_gradients = True

    def __post_init__(self) -> None:
        self.place(dtypes.FLOAT if self.dtype is None else self.dtype)

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim != 2:
            raise ValueError(f"the input has rank {input.ndim}, but must be a matrix")
        ones = diagonal_numbers(input) == self.k
        return ones.to(input.dtype if self.dtype is None else self.made_dtype)


@op
class OneHot(Op):
    """An index outside [-depth, depth) gives a row of the off value."""

    axis: int = -1

    def forward(self, indices: Tensor, depth: HostInt, values: Fixed) -> Any:
        if values.dtype not in ORDINARY:
            return by_proxy(self.forward, indices, depth, values, moved=(2,))
        depth, rank = math.trunc(depth), indices.ndim + 1
        axis = positive_axis(self.axis, rank)
        hot = wrap_negative(indices.long(), depth) if indices.dtype.is_signed else indices.long()
        classes = along(torch.arange(depth, device=indices.device), axis, rank)
        off, on = values.reshape(2).unbind()
        return torch.where(hot.unsqueeze(axis) == classes, on, off)
