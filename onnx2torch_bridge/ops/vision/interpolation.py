"""What Resize and GridSample share: the cubic filter, and the types to blend in."""

import torch
from torch import Tensor


def cubic_weight(distance: Tensor, a: float) -> Tensor:
    """Keys' cubic convolution kernel, at distances that are not negative."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return torch.where(distance <= 1, near, torch.where(distance < 2, far, 0))


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which to blend values of `dtype`."""
    if dtype.is_floating_point or dtype.is_complex:
        return torch.promote_types(dtype, torch.float32)
    return torch.float64


def narrowed(blend: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts a blend back. Integers saturate, and are truncated."""
    if dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
        return blend.to(dtype)
    limits = torch.iinfo(dtype)
    # Weights sum to 1 only roughly, and a flat 200 must not come out as 199.
    nearest = blend.round()
    blend = torch.where((blend - nearest).abs() <= 1e-9 + 1e-14 * blend.abs(), nearest, blend)
    # The largest 64-bit integers have no float64, and would round up out of range.
    highest = limits.max - (limits.max >> 53)
    return blend.clamp(float(limits.min), float(highest)).to(dtype)
