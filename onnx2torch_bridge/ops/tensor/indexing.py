"""Operators that pick elements by index."""

from typing import Any

import torch
from numpy import ndarray
from torch import Tensor

from ..base import BRIDGE, Index, Op, check_choice, op
from ..nn.windows import along
from ..rare_dtypes import ORDINARY, by_proxy
from .shapes import positive_axis


def wrap_negative(indices: Tensor, size: int) -> Tensor:
    """An index that is out of range stays so, for the kernel to refuse."""
    return indices.where(indices >= 0, indices + size)


def take(data: Tensor, axis: int, indices: Tensor) -> Any:
    """torch.index_select, for every element type."""
    if data.dtype not in ORDINARY:
        return by_proxy(take, data, axis, indices)
    return data.index_select(axis, indices)


@op(domain=BRIDGE)
class WrapNegative(Op):
    """Counts negative indices from the end, as Gather does and nn.Embedding does not."""

    size: int

    elementwise = True
    fresh = True

    def forward(self, indices: Tensor) -> Tensor:
        return wrap_negative(indices, self.size)


@op
class Gather(Op):
    axis: int = 0

    moves_elements = True

    def forward(self, data: Tensor, indices: Index) -> Any:
        if data.dtype not in ORDINARY:
            return by_proxy(self.forward, data, indices)
        if not isinstance(indices, Tensor):
            return data.select(self.axis, indices)
        shape = data.shape
        axis = positive_axis(self.axis, len(shape))
        flat = wrap_negative(indices.reshape(-1), shape[axis])
        if 0 < axis == len(shape) - 1:  # On the last axis, index_select is several times slower.
            picked = data.gather(axis, flat.long().expand(*shape[:axis], -1))
        else:
            picked = data.index_select(axis, flat)
        return picked.reshape(shape[:axis] + indices.shape + shape[axis + 1 :])


@op
class GatherElements(Op):
    axis: int = 0

    moves_elements = True

    def forward(self, data: Tensor, indices: Tensor) -> Any:
        if data.dtype not in ORDINARY:
            return by_proxy(self.forward, data, indices)
        return data.gather(self.axis, wrap_negative(indices.long(), data.shape[self.axis]))


@op
class GatherND(Op):
    batch_dims: int = 0

    moves_elements = True

    def __post_init__(self) -> None:
        if self.batch_dims < 0:
            raise ValueError(f"batch_dims is {self.batch_dims}, but must not be negative")

    def forward(self, data: Tensor, indices: Tensor) -> Any:
        if data.dtype not in ORDINARY:
            return by_proxy(self.forward, data, indices)
        if self.batch_dims >= indices.ndim:
            raise ValueError(f"batch_dims is {self.batch_dims} for indices of rank {indices.ndim}")
        if indices.ndim == 1:  # torch would read indices of rank 0 back to the host.
            return self.forward(data, indices.unsqueeze(0)).squeeze(0)
        if indices.shape[-1] + self.batch_dims == 0:
            return data.expand(indices.shape[:-1] + data.shape)
        batches = [
            along(torch.arange(data.shape[axis], device=data.device), axis, indices.ndim - 1)
            for axis in range(self.batch_dims)
        ]
        return data[(*batches, *indices.long().unbind(-1))]


@op
class Compress(Op):
    axis: int | None = None
    reads_data = True
    moves_elements = True

    def forward(self, input: Tensor, condition: Tensor) -> Any:
        (kept,) = condition.nonzero(as_tuple=True)
        if self.axis is None:
            return take(input.reshape(-1), 0, kept)
        return take(input, self.axis, kept)


@op
class NonZero(Op):
    reads_data = True
    blocks_gradients = True

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, ndarray):
            x = torch.as_tensor(x != "")
        elif x.dtype not in ORDINARY:
            x = x.bool()
        return x.nonzero().t()


@op
class ReverseSequence(Op):
    batch_axis: int = 1
    time_axis: int = 0

    moves_elements = True

    def __post_init__(self) -> None:
        check_choice("batch_axis", self.batch_axis, 0, 1)
        check_choice("time_axis", self.time_axis, 1 - self.batch_axis)

    def forward(self, input: Tensor, sequence_lens: Tensor) -> Any:
        if input.dtype not in ORDINARY:
            return by_proxy(self.forward, input, sequence_lens)
        steps = torch.arange(input.shape[self.time_axis], device=input.device)
        times = along(steps, self.time_axis, input.ndim)
        lengths = along(sequence_lens, self.batch_axis, input.ndim)
        sources = torch.where(times < lengths, lengths - 1 - times, times)
        return input.gather(self.time_axis, sources.expand(input.shape))


def diagonal_numbers(matrices: Tensor) -> Tensor:
    """For each place in a matrix, how far it lies above the main diagonal."""
    rows, columns = (torch.arange(size, device=matrices.device) for size in matrices.shape[-2:])
    return columns - rows.unsqueeze(1)


@op
class Trilu(Op):
    upper: int = 1

    def forward(self, input: Tensor, k: Index = 0) -> Any:
        if input.dtype not in ORDINARY:
            return by_proxy(self.forward, input, k)
        if not isinstance(k, Tensor):
            if abs(k) > 2**61:  # torch's kernel would overflow.
                k //= 4
            return input.triu(k) if self.upper else input.tril(k)
        diagonals, k = diagonal_numbers(input), k.reshape(())
        return input.masked_fill(diagonals < k if self.upper else diagonals > k, 0)
