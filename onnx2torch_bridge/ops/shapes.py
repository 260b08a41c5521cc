"""Operators that rearrange elements and compute nothing."""

from math import prod

import torch
from torch import Tensor

from .base import HostInts, Op, op


@op
class Identity(Op):
    def forward(self, input: Tensor) -> Tensor:
        return input


@op
class Flatten(Op):
    """Collapses to a matrix. Unlike torch.flatten, the axes before `axis` merge too."""

    axis: int = 1

    def forward(self, input: Tensor) -> Tensor:
        return input.reshape(prod(input.shape[: self.axis]), prod(input.shape[self.axis :]))


@op
class Reshape(Op):
    """A 0 in `shape` keeps the input's size on that axis, unless `allowzero` is set."""

    allowzero: int = 0

    def forward(self, data: Tensor, shape: HostInts) -> Tensor:
        if not self.allowzero and 0 in shape:
            shape = tuple(data.shape[i] if size == 0 else size for i, size in enumerate(shape))
        return data.reshape(shape)


@op
class Transpose(Op):
    perm: tuple[int, ...] | None = None

    def forward(self, data: Tensor) -> Tensor:
        return data.permute(tuple(reversed(range(data.ndim))) if self.perm is None else self.perm)


@op
class Unsqueeze(Op):
    def forward(self, data: Tensor, axes: HostInts) -> Tensor:
        rank = data.ndim + len(axes)
        for axis in sorted(axis + rank if axis < 0 else axis for axis in axes):
            data = data.unsqueeze(axis)
        return data


@op
class Concat(Op):
    axis: int

    def forward(self, *inputs: Tensor) -> Tensor:
        return torch.cat(inputs, self.axis)
