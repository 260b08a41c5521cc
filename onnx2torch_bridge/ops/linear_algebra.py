"""Matrix products."""

import torch
from torch import Tensor

from .base import Op, op


@op
class MatMul(Op):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.matmul(a, b)
