"""Operators that pick elements by index."""

from torch import Tensor

from .base import BRIDGE, Index, Op, op


@op(domain=BRIDGE)
class WrapNegative(Op):
    """Counts negative indices from the end, as Gather does and nn.Embedding does not."""

    size: int

    def forward(self, indices: Tensor) -> Tensor:
        return indices.where(indices >= 0, indices + self.size)


@op
class Gather(Op):
    axis: int = 0

    def forward(self, data: Tensor, indices: Index) -> Tensor:
        if not isinstance(indices, Tensor):
            return data.select(self.axis, indices)
        axis = self.axis % data.ndim
        flat = indices.reshape(-1)
        picked = data.index_select(axis, flat.where(flat >= 0, flat + data.shape[axis]))
        return picked.reshape(data.shape[:axis] + indices.shape + data.shape[axis + 1 :])
