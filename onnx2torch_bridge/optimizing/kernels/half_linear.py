"""A float32 linear layer whose weights fit in 16 bits, so that there is half as much to read."""

from dataclasses import dataclass
from functools import partial
from math import frexp
from typing import Any

import torch
from torch import Tensor

from ..backends import fbgemm
from ..replay.recording import as_one_step, is_recording
from .float_layers import Layer

_TOP_EXPONENT = 15
"""float16 ends just short of 2 to the next."""
_LARGEST_EXPONENT = 24
"""The input is divided by the scale, and must not lose digits to underflow."""
_CHECKED_AT_ONCE = 1 << 17


def lossless_scale(weight: Tensor) -> float | None:
    """A power of two that makes every weight a float16 number, if there is one."""
    if weight[0].view(torch.int32).bitwise_and(0x1FFF).any():  # As a rule, one row tells.
        return None
    parts = weight.split(max(_CHECKED_AT_ONCE // weight.shape[1], 1))
    peak = max(weight.amax().item(), -weight.amin().item())
    exponent = min(max(_TOP_EXPONENT - frexp(peak)[1], 0), _LARGEST_EXPONENT)
    for scale in (1.0, 2.0**exponent):
        scaled = (part * scale for part in parts)
        if peak < torch.inf and all(torch.equal(each.half().float(), each) for each in scaled):
            return scale
    return None


@dataclass(eq=False, kw_only=True)
class HalfLinear(Layer):
    """`weight` has no rows. `halves` is the weights times `scale`, packed."""

    halves: Any
    scale: float

    def __post_init__(self) -> None:
        self._inverse = None if self.scale == 1 else self.weight.new_tensor(1 / self.scale)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = self._product(x) if x.ndim > 1 else self._product(x.unsqueeze(0)).squeeze(0)
        return self.finish(y if self.bias is None else y.add_(self.bias), residual)

    def _product(self, x: Tensor) -> Tensor:
        x = x if self._inverse is None else x * self._inverse
        if is_recording():
            return as_one_step(partial(fbgemm.half_linear, self.halves), x)
        return fbgemm.half_linear(self.halves, x)


def in_halves(layer: Layer, scale: float) -> HalfLinear:
    return HalfLinear(
        weight=layer.weight.new_empty(0, layer.weight.shape[1]),
        halves=fbgemm.pack_half((layer.weight * scale).contiguous()),
        scale=scale,
        bias=layer.bias,
        activation=layer.activation,
    )
