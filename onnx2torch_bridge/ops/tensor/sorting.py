"""Operators that put elements in order."""

from math import inf, prod
from typing import Any

import torch
from torch import Tensor

from ..base import HostInt, Op, first, op
from ..nn.windows import along
from ..rare_dtypes import ORDINARY, by_proxy, sort_keys
from .indexing import take
from .shapes import positive_axis


@op
class TopK(Op):
    """Of equal elements the lowest index comes first, which torch.topk does not promise.

    NaN is the largest value. The result is in order even where `sorted` leaves that open.
    """

    axis: int = -1
    largest: int = 1
    sorted: int = 1

    def forward(self, x: Tensor, k: HostInt) -> tuple[Tensor, Tensor]:
        axis = positive_axis(self.axis, x.ndim)
        indices = self._best(sort_keys(x).detach(), axis, k)
        if x.dtype not in ORDINARY:
            return by_proxy(torch.gather, x, axis, indices), indices
        return x.gather(axis, indices), indices

    def _best(self, keys: Tensor, axis: int, k: int) -> Tensor:
        """Takes time linear in the axis, where a stable sort of all of it would not."""
        largest = bool(self.largest)
        if k == 1 and largest:
            return keys.argmax(axis, keepdim=True)
        values, indices = keys.topk(k, axis, largest)
        if k == 0:
            return indices
        last, size = values.narrow(axis, k - 1, 1), keys.shape[axis]
        # All that beat the last value are in, and then its equals, from the lowest index up.
        earliness = along(torch.arange(size, 0, -1, device=keys.device), axis, keys.ndim)
        bonuses = (2 * size - indices) * ~_equal(values, last)
        claims = (earliness * _equal(keys, last)).scatter_add(axis, indices, bonuses)
        chosen = claims.topk(k, axis).indices
        # A stable sort by value, which torch.onnx.export lacks: each run of equals in turn.
        order = keys.gather(axis, chosen).topk(k, axis, largest).indices
        before = torch.cat((values.narrow(axis, 0, 1), values.narrow(axis, 0, k - 1)), axis)
        runs = (~_equal(values, before)).long().cumsum(axis)
        return chosen.gather(axis, (runs * k + order).topk(k, axis, False).values % k)


def _equal(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a.isnan() & b.isnan()) if a.is_floating_point() else a == b


@op
class Unique(Op):
    """All NaNs count as one value, the largest."""

    axis: int | None = None
    sorted: int = 1
    outputs: int = 1
    reads_data = True

    def forward(self, x: Tensor) -> Any:
        if self.axis is None:
            x = x.reshape(-1)
        axis = positive_axis(self.axis or 0, x.ndim)
        groups, counts = _group(sort_keys(x).detach().movedim(axis, 0))
        places = torch.arange(groups.shape[0], device=groups.device)
        firsts = torch.full_like(counts, groups.shape[0]).scatter_reduce(0, groups, places, "amin")
        if not self.sorted:
            firsts, order = firsts.sort()
            groups, counts = order.argsort()[groups], counts[order]
        return first(self.outputs, take(x, axis, firsts), firsts, groups, counts)


def _group(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's place among the distinct rows in ascending order, and how often those occur."""
    rows = keys.reshape(keys.shape[0], prod(keys.shape[1:]))
    if rows.is_complex():
        rows = torch.view_as_real(rows).flatten(1)
    if rows.is_floating_point():  # torch would keep NaNs apart, and cannot sort rows with them.
        is_nan = rows.isnan()
        rows = rows.masked_fill(is_nan, inf).unique(return_inverse=True)[1] * 2 + is_nan
    if rows.numel() == 0:
        rows = rows.new_zeros(rows.shape[0], 1)
    axis = None if rows.shape[1] == 1 else 0
    _, groups, counts = rows.unique(return_inverse=True, return_counts=True, dim=axis)
    return groups.reshape(-1), counts
