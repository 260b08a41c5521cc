"""Constant 8-bit weights, in the form that the int8 kernels take."""

from typing import Any

import torch
from torch import Tensor

from ...ops.nn.windows import along
from ..graph import is_constant

BYTES = (torch.uint8, torch.int8)
_MOST_TERMS = 2**31 // (2 * 255 * 128)
"""The sums are int32, and are taken before the input's zero point is."""


def per_output(value: Any, outputs: int, *dtypes: torch.dtype) -> Tensor | None:
    """A constant with one element or one for each output, as a vector. Finite: kernels lose NaN."""
    fits = is_constant(value, *dtypes) and value.shape in ((), (1,), (outputs,))
    return value.expand(outputs).contiguous() if fits and value.isfinite().all() else None


def int8_fields(weight: Any, scale: Any, zero: Any, axis: int) -> dict[str, Any] | None:
    """The fields of an Int8Layer, if it can hold these weights. `axis` counts their outputs."""
    if not (is_constant(weight, *BYTES) and weight.ndim > 1 and weight.numel()):
        return None
    weight = weight.movedim(axis, 0)
    scales = per_output(scale, len(weight), torch.float32)
    zeros = per_output(weight.new_zeros(()) if zero is None else zero, len(weight), weight.dtype)
    if scales is None or zeros is None or weight[0].numel() > _MOST_TERMS:
        return None
    is_doubled = False
    if weight.dtype == torch.uint8 or zeros.any():
        weight = weight.short() - along(zeros.short(), 0, weight.ndim)
        is_doubled = bool(weight.amin() < -128 or weight.amax() > 127)
    if is_doubled:
        signs = torch.where(weight.flatten(1).amax(1) == 255, -1, 1)  # 255 has no int8 halves.
        weight, scales = weight * along(signs.short(), 0, weight.ndim), scales * signs
        weight = torch.stack((weight >> 1, weight - (weight >> 1)), 2).flatten(1, 2)
    return {
        "weight": weight.to(torch.int8).contiguous(),
        "scales": scales,
        "bias": torch.zeros_like(scales),
        "is_doubled": is_doubled,
    }
