"""FBGEMM's product of float32 rows with float16 weights, which it widens and sums in float32."""

from typing import Any, cast

import torch
from torch import Tensor

from . import onednn, private


def has_half_product() -> bool:
    """Packing goes by the engine that torch is set to."""
    is_chosen = torch.backends.quantized.engine in ("x86", "fbgemm")
    return is_chosen and onednn.is_x86() and private.half() is not None


def pack_half(weight: Tensor) -> Any:
    """From float32 numbers that float16 can hold, with a row for each output."""
    return private.half().pack_linear(weight, None)


def half_linear(packed: Any, x: Tensor) -> Tensor:
    """`x` has two axes or more. A recording cannot see this call."""
    operators = private.half()
    return cast(Tensor, operators.call(operators.linear, x, packed))
