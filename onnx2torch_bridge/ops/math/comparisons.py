"""Operators that make booleans from values, and Where, which chooses by them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base import Elementwise, Placed, op
from ..dtypes import BOOL
from ..precision import widened
from ..torch_calls import TorchCall, torch_call
from .unsigned import SIGNED, from_bits, to_bits, to_ordered


class Comparison(TorchCall):
    blocks_gradients = True

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        if a.dtype in SIGNED:
            a, b = to_ordered(a), to_ordered(b)
        return type(self).function(a, b)


Greater = torch_call(Comparison, "Greater", torch.gt)
GreaterOrEqual = torch_call(Comparison, "GreaterOrEqual", torch.ge)
Less = torch_call(Comparison, "Less", torch.lt)
LessOrEqual = torch_call(Comparison, "LessOrEqual", torch.le)


@op
class Equal(Placed):
    """Strings have no device, so their result goes to the module's."""

    elementwise = True
    fresh = True
    blocks_gradients = True

    def __post_init__(self) -> None:
        self.place(BOOL)

    def forward(self, a: Any, b: Any) -> Tensor:
        if isinstance(a, Tensor):
            return torch.eq(to_bits(a), to_bits(b))
        return torch.as_tensor(np.asarray(a == b), device=self.anchor.device)


@op
class IsNaN(Elementwise):
    blocks_gradients = True

    def forward(self, input: Tensor) -> Tensor:
        return (widened(input) if input.dtype.itemsize == 1 else input).isnan()


@op
class IsInf(Elementwise):
    detect_negative: int = 1
    detect_positive: int = 1

    blocks_gradients = True

    def forward(self, input: Tensor) -> Tensor:
        x = widened(input) if input.dtype.itemsize == 1 else input
        if self.detect_negative:
            return x.isinf() if self.detect_positive else x.isneginf()
        return x.isposinf() if self.detect_positive else torch.zeros_like(x, dtype=torch.bool)


@op
class Where(Elementwise):
    def forward(self, condition: Tensor, a: Any, b: Any) -> Any:
        if not isinstance(a, Tensor):
            return np.where(condition.numpy(force=True), a, b)
        if a.dtype in SIGNED:
            return from_bits(torch.where(condition, to_bits(a), to_bits(b)), a.dtype)
        return torch.where(condition, a, b)
