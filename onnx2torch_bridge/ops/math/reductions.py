"""Reductions over axes, and running totals along one."""

from collections.abc import Callable
from math import inf, prod
from typing import ClassVar, cast

import torch
from torch import Tensor

from ..base import BRIDGE, HostInt, HostInts, Op, op
from ..precision import on_reals, widened
from .unsigned import SIGNED, from_bits, from_ordered, to_bits, to_ordered

Axes = tuple[int, ...]


class Reduction(Op):
    """No axes means all of them. With `noop_with_empty_axes`, each element is reduced alone."""

    keepdims: int = 1
    noop_with_empty_axes: int = 0

    foldable = True

    def forward(self, data: Tensor, axes: HostInts | None = None) -> Tensor:
        if axes:
            return self.reduce(data, axes, bool(self.keepdims))
        if self.noop_with_empty_axes or data.ndim == 0:
            return self.reduce(data.unsqueeze(0), (0,), False)
        return self.reduce(data, tuple(range(data.ndim)), bool(self.keepdims))

    def reduce(self, data: Tensor, axes: Axes, keep: bool) -> Tensor:
        raise NotImplementedError


def _sum(data: Tensor, axes: Axes, keep: bool) -> Tensor:
    if data.is_floating_point():
        return data.sum(axes, keep)
    return to_bits(data).sum(axes, keep).to(data.dtype)


@op
class ReduceSum(Reduction):
    def reduce(self, data: Tensor, axes: Axes, keep: bool) -> Tensor:
        return _sum(data, axes, keep)


@op(domain=BRIDGE)
class ScaledSum(Reduction):
    """ReduceSum, then Mul by a constant, with no overflow in between once the module is half."""

    scale: float

    def reduce(self, data: Tensor, axes: Axes, keep: bool) -> Tensor:
        return (widened(data).sum(axes, keep) * self.scale).to(data.dtype)


@op
class ReduceMean(Reduction):
    """Rounds integers toward zero."""

    def reduce(self, data: Tensor, axes: Axes, keep: bool) -> Tensor:
        if data.is_floating_point():
            return data.mean(axes, keep)
        count = cast(int, torch.sym_max(prod([data.shape[axis] for axis in axes]), 1))
        # Long division of the two halves' sums, since the whole sum may not fit in 64 bits.
        x, mask, is_signed = data.long(), (1 << 32) - 1, data.dtype.is_signed
        upper = (x >> 32 if is_signed else (x >> 32) & mask).sum(axes, keep)
        lower = (x & mask).sum(axes, keep) + ((upper % count) << 32)
        mean = ((upper // count) << 32) + lower // count
        if is_signed:
            mean = mean + ((mean < 0) & (lower % count != 0))
        return mean.to(data.dtype)


@op
class ReduceProd(Reduction):
    def reduce(self, data: Tensor, axes: Axes, keep: bool) -> Tensor:
        result = to_bits(widened(data))
        for axis in axes:
            result = result.prod(axis, keepdim=True)
        return (result if keep else result.squeeze(axes)).to(data.dtype)


@op
class ReduceL1(Reduction):
    def reduce(self, data: Tensor, axes: Axes, keep: bool) -> Tensor:
        return _sum(data if data.dtype in SIGNED else data.abs(), axes, keep)


@op
class ReduceL2(Reduction):
    def reduce(self, data: Tensor, axes: Axes, keep: bool) -> Tensor:
        return on_reals(lambda x: torch.linalg.vector_norm(x, 2, axes, keep), data)


@op
class ReduceSumSquare(Reduction):
    def reduce(self, data: Tensor, axes: Axes, keep: bool) -> Tensor:
        x = to_bits(widened(data))
        return (x * x).sum(axes, keep).to(data.dtype)


@op
class ReduceLogSum(Reduction):
    def reduce(self, data: Tensor, axes: Axes, keep: bool) -> Tensor:
        return on_reals(lambda x: x.sum(axes, keep).log(), data)


@op
class ReduceLogSumExp(Reduction):
    def reduce(self, data: Tensor, axes: Axes, keep: bool) -> Tensor:
        return on_reals(lambda x: x.logsumexp(axes, keep), data)


class _ReduceExtreme(Reduction):
    """Over no elements, the result is the value that every other would beat."""

    largest: ClassVar[bool]

    def reduce(self, data: Tensor, axes: Axes, keep: bool) -> Tensor:
        x = to_ordered(data)
        if x.numel() == 0:
            lowest, highest = _limits(x.dtype)
            shaped = x.sum(axes, keep)
            result = torch.full_like(shaped, lowest if self.largest else highest, dtype=x.dtype)
        else:
            result = x.amax(axes, keep) if self.largest else x.amin(axes, keep)
        return from_ordered(result, data.dtype)


def _limits(dtype: torch.dtype) -> tuple[float, float]:
    if dtype == torch.bool:
        return False, True
    if dtype.is_floating_point:
        return -inf, inf
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


@op
class ReduceMax(_ReduceExtreme):
    largest = True


@op
class ReduceMin(_ReduceExtreme):
    largest = False


class _ArgExtreme(Op):
    find: ClassVar[Callable[..., Tensor]]

    axis: int = 0
    keepdims: int = 1
    select_last_index: int = 0

    blocks_gradients = True

    def forward(self, data: Tensor) -> Tensor:
        find, x, keep = type(self).find, to_ordered(data), bool(self.keepdims)
        if self.select_last_index:
            return x.shape[self.axis] - 1 - find(x.flip(self.axis), self.axis, keep)
        return find(x, self.axis, keep)


@op
class ArgMax(_ArgExtreme):
    find = staticmethod(torch.argmax)


@op
class ArgMin(_ArgExtreme):
    find = staticmethod(torch.argmin)


class _Cumulative(Op):
    accumulate: ClassVar[Callable[..., Tensor]]
    identity: ClassVar[int]

    exclusive: int = 0
    reverse: int = 0

    def forward(self, input: Tensor, axis: HostInt) -> Tensor:
        x = to_bits(widened(input))
        if self.reverse:
            x = x.flip(axis)
        if self.exclusive:
            edge = list(x.shape)
            edge[axis] = 1
            x = torch.cat([x.new_full(edge, self.identity), x], axis).narrow(axis, 0, x.shape[axis])
        x = type(self).accumulate(x, axis, dtype=x.dtype)
        return from_bits(x.flip(axis) if self.reverse else x, input.dtype).to(input.dtype)


@op
class CumSum(_Cumulative):
    accumulate = staticmethod(torch.cumsum)
    identity = 0


@op
class CumProd(_Cumulative):
    accumulate = staticmethod(torch.cumprod)
    identity = 1


@op
class LogCumSumExp(Op):
    axis: int = 0

    def forward(self, input: Tensor) -> Tensor:
        return widened(input).logcumsumexp(self.axis).to(input.dtype)
