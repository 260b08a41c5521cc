"""A quantised weight that can train."""

from typing import ClassVar

import torch
from torch import Tensor

from ..base import BRIDGE, Fixed, op
from ..precision import widened
from .quantization import DequantizeLinear, spread, to_quantized


@op(domain=BRIDGE)
class QuantizedWeight(DequantizeLinear):
    """Rounds a float weight to `element_type`, and gives what DequantizeLinear makes of that.

    The gradient passes straight through, even where the weight saturates, so that it can return.
    `domain` is that of the DequantizeLinear.
    """

    ATTRIBUTES: ClassVar[tuple[str, ...]] = ("axis", "block_size", "output_dtype")

    element_type: int
    domain: str = ""

    def levels(self, x: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
        scale = spread(widened(scale), x, self.axis, self.block_size)
        steps = torch.where(scale == 0, 0, widened(x.detach()) / scale)
        if zero_point is not None:
            zero_point = spread(zero_point.float(), x, self.axis, self.block_size)
        return to_quantized(steps, zero_point, self.element_type)

    def forward(self, x: Tensor, x_scale: Fixed, x_zero_point: Fixed | None = None) -> Tensor:
        y = super().forward(self.levels(x, x_scale, x_zero_point), x_scale, x_zero_point)
        return y - (x.detach() - x).to(y.dtype)
