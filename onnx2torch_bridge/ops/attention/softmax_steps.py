"""What follows an Attention that was fused from a Softmax, where the two treat NaN differently."""

import torch
from torch import Tensor

from ..base import BRIDGE, Op, op


@op(domain=BRIDGE)
class NanIfAllMasked(Op):
    """A bare Softmax gives NaN for a query whose mask is all -inf, where Attention gave zeros."""

    def forward(self, y: Tensor, mask: Tensor) -> Tensor:
        if mask.numel() == 0:
            return y
        # Dividing those zeros by zero makes their gradients NaN as well.
        return y / (mask.detach().amax(-1, keepdim=True) > -torch.inf)


@op(domain=BRIDGE)
class ZeroIfNan(Op):
    """torch's exporter turns weights that are NaN into zeros, before they meet the values `v`."""

    def forward(self, y: Tensor, v: Tensor) -> Tensor:
        # Zeros times the values: NaN in each column that is not finite.
        return torch.where(y.isnan(), v.detach().mean(-2, keepdim=True) * 0, y)
