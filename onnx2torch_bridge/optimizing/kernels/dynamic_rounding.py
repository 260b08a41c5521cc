"""DynamicQuantizeLinear's rounding, in few passes over the input."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from ...ops.quantized.quantization import quantize_dynamically
from ..replay.recording import as_one_step
from .base import Kernel
from .quantized_values import ROUNDER, Grid


def measured_grid(x: Tensor) -> tuple[Grid, bool] | None:
    """Also whether the peak may round past the last value. None for NaN and for extreme ranges.

    Python works out the scale and the zero point in the time of one call to torch.
    """
    # aminmax copies what is not contiguous, such as an image with its channels last.
    least, most = torch.aminmax(x if x.is_contiguous() or x.ndim < 3 else x.movedim(1, -1))
    low, high = min(least.item(), 0.0), max(most.item(), 0.0)
    scale = (high - low) / 255
    if not 1e-30 < scale < 1e30:
        return None
    zero = round(-low / scale)
    return Grid(scale, zero), abs(zero + low / scale) > 0.499


def rounded_steps(x: Tensor, grid: Grid, must_clamp: bool, out: Tensor | None) -> Tensor:
    """ROUNDER plus the quantised values. Adding the zero point first changes only ties."""
    steps = torch.add(_shift(grid.zero), x, alpha=1 / grid.scale, out=out)
    return steps.clamp_(ROUNDER, ROUNDER + 255) if must_clamp else steps


@cache
def _shift(zero: int) -> Tensor:
    return torch.tensor(ROUNDER + zero, dtype=torch.float32, device="cpu")


@dataclass(frozen=True)
class RoundDynamically(Kernel):
    """The float32 numbers that the quantised values stand for."""

    fresh = True

    def __call__(self, x: Tensor) -> Tensor:
        return as_one_step(_rounded, x)


def _rounded(x: Tensor) -> Tensor:
    y = torch.empty_like(x, dtype=torch.float32)  # A recording relies on one layout either way.
    if x.dtype == torch.float32 and x.numel() and (measured := measured_grid(x)):
        grid = measured[0]
        return rounded_steps(x, *measured, y).sub_(_shift(grid.zero)).mul_(grid.scale)
    quantized, scale, zero = quantize_dynamically(x)
    return y.copy_((quantized.float() - zero) * scale)
