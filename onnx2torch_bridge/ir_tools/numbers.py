"""Python numbers as constants of a given type."""

from typing import Any

import torch

from ..ops import dtypes
from ..ops.precision import saturated
from .editing import Constant


def constant_of(value: Any, element_type: int) -> Constant:
    """`value` is a number, or nested sequences of them."""
    dtype = dtypes.torch_dtype(element_type)
    exact = torch.float64 if dtype.is_floating_point else dtype
    if dtype.is_floating_point and dtype.itemsize == 2 and isinstance(value, float):
        value = saturated(value, dtype)
    return Constant(torch.tensor(value, dtype=exact).to(dtype), element_type)
