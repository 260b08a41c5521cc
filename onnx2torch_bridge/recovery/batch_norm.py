"""Gives values to a BatchNorm that the exporter folded into the layer before it.

Any statistics give the same function, with the right weight and bias. But in `train()` the layer
normalises with the batch's statistics, and the function is the same only if these are like the
stored ones. So they are measured.
"""

import torch
from torch import Tensor

FEWEST_SAMPLES = 16
"""For each channel. Fewer say too little about its variance."""


def can_measure(x: Tensor) -> bool:
    return x.numel() >= FEWEST_SAMPLES * x.shape[1]


def unfolded(
    x: Tensor, scale: Tensor | None, shift: Tensor | None, epsilon: float, *, is_affine: bool
) -> list[Tensor]:
    """The weight, bias, mean and variance with which a BatchNorm gives `x * scale + shift`."""
    ones = torch.ones(x.shape[1], dtype=torch.float64)
    scale = ones if scale is None else scale.double()
    shift = ones * 0 if shift is None else shift.double()
    if not is_affine:
        return [ones, ones * 0, -shift / scale, scale**-2 - epsilon]
    variance, mean = ones, ones * 0
    if can_measure(x):
        channels = x.transpose(0, 1).flatten(1).cpu().double()
        variance, mean = torch.var_mean(channels, 1, correction=0)
    return [scale * (variance + epsilon).sqrt(), shift + scale * mean, mean, variance]
