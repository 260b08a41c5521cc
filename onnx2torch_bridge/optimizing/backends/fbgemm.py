"""FBGEMM's products of float32 rows with narrow weights. A recording cannot see their calls."""

import warnings
from typing import Any, cast

import torch
from torch import Tensor

from . import onednn, private

LARGEST_SMALL_INT8 = 64
"""Without VNNI, pairs of products are added in 16 bits, which hold 2 * 255 * 64."""


def _is_chosen() -> bool:
    """Packing goes by the engine that torch is set to."""
    return onednn.is_x86() and torch.backends.quantized.engine in ("x86", "fbgemm")


def has_half_product() -> bool:
    return _is_chosen() and private.half() is not None


def has_int8_product() -> bool:
    return _is_chosen() and private.small_int8() is not None


def pack_half(weight: Tensor) -> Any:
    """From float32 numbers that float16 can hold, with a row for each output."""
    return private.half().pack_linear(weight, None)


def half_linear(packed: Any, x: Tensor) -> Tensor:
    """Widens the weights, and sums in float32. `x` has two axes or more."""
    operators = private.half()
    return cast(Tensor, operators.call(operators.linear, x, packed))


def pack_int8(weight: Tensor, scales: Tensor, bias: Tensor) -> Any:
    """Each has a row for each output."""
    operators, zeros = private.small_int8(), torch.zeros_like(scales, dtype=torch.int64)
    with warnings.catch_warnings():
        # Once torch drops these tensors, has_int8_product is false, and float32 takes over.
        warnings.filterwarnings("ignore", ".*quantized tensor creation.*deprecated")
        quantized = operators.quantized_tensor(weight, scales.double(), zeros, 0)
        return operators.pack_linear(quantized, bias)


def int8_linear(packed: Any, x: Tensor, scale: float, zero: int) -> Tensor:
    """Quantises `x` to uint8 as it goes. It has two axes or more, and no NaN."""
    operators = private.small_int8()
    return cast(Tensor, operators.call(operators.linear, x, scale, zero, packed))
