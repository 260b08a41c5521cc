"""The steps of a language model that sees one token, where each call to torch counts."""

from dataclasses import dataclass
from math import sqrt
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ...ops.group_query_attention import GroupQueryAttention
from ..graphs import Kernel
from ..recording import is_for_compiler
from .layers import Linear

RAGGED = -1


@dataclass(frozen=True)
class CommonLength(Kernel):
    """The length that all samples have, from their last positions, or else RAGGED."""

    reads_data = True

    def __call__(self, last_positions: Tensor) -> int:
        distinct = set(last_positions.flatten().tolist())
        return distinct.pop() + 1 if len(distinct) == 1 else RAGGED


@dataclass(eq=False)
class Turn(Kernel):
    """The rotation of a head at the last position, as factors for it and for its partners."""

    cos: Tensor
    sin: Tensor
    interleaved: bool

    def __call__(self, length: int) -> tuple[Tensor, Tensor]:
        row = min(max(length, 1), len(self.cos)) - 1  # Out of range, nothing uses the result.
        cos, sin, axis = self.cos[row], self.sin[row], int(self.interleaved)
        return torch.stack((cos, cos), axis), torch.stack((-sin, sin), axis)


@dataclass(eq=False)
class AttendToCache(Kernel):
    """GroupQueryAttention, with a short way for one token that extends a cache without gaps."""

    plain: GroupQueryAttention
    table: tuple[int, int] | None
    """The positions and the pairs that the rotation covers, if there is one."""

    def __post_init__(self) -> None:
        op = self.plain
        self._heads = (op.num_heads, op.kv_num_heads, op.kv_num_heads)
        self._scale = op.scale or None

    def __call__(self, length: int, own: Any, partner: Any, *args: Any) -> Any:
        query, key, value, past_key, past_value, _, total = args[:7]
        heads, groups, _ = self._heads
        batch, _, held, width = past_key.shape
        if not (batch and length == total == held + 1) or not self._covers(length, width):
            return self.plain.forward(*args)
        columns = (heads + 2 * groups if key is None else heads) * width
        if query.shape != (batch, 1, columns) or (own is not None and own.dtype != query.dtype):
            return self.plain.forward(*args)
        if key is not None:
            query = torch.cat((query, key, value), 2)
        if own is None:
            q, k, v = query.reshape(batch, -1, 1, width).split_with_sizes(self._heads, 1)
        else:
            pairs = query.reshape(batch, -1, *own.shape)
            swapped = pairs.flip(3 if self.plain.rotary_interleaved else 2)
            turned = torch.addcmul(pairs * own, swapped, partner).view(batch, -1, 1, width)
            q, k, _ = turned.split_with_sizes(self._heads, 1)
            v = query.reshape(batch, -1, 1, width).narrow(1, heads + groups, groups)
        k, v = torch.cat((past_key, k), 2), torch.cat((past_value, v), 2)
        # The heads that share keys attend as so many queries, in one pass over the cache.
        q = q.view(batch, groups, -1, width)
        y = F.scaled_dot_product_attention(q, k, v, scale=self._scale)
        return y.reshape(batch, 1, -1), k, v

    def _covers(self, length: int, width: int) -> bool:
        if 0 < self.plain.local_window_size < length:
            return False
        return self.table is None or (length <= self.table[0] and width == 2 * self.table[1])


@dataclass(eq=False)
class RootMeanSquareNorm(Kernel):
    """Over the last axis, in four calls where torch's own makes eight on the CPU."""

    weight: Tensor
    epsilon: float

    def __post_init__(self) -> None:
        count = len(self.weight)
        self._gain = self.weight * sqrt(count)
        self._floor = self.weight.new_tensor(sqrt(self.epsilon * count))

    def __call__(self, x: Tensor) -> Tensor:
        shape = self.weight.shape
        if x.dtype != self.weight.dtype or x.shape[-1:] != shape or is_for_compiler():
            return torch.rms_norm(x, shape, self.weight, self.epsilon)
        length = torch.hypot(torch.linalg.vector_norm(x, 2, -1, True), self._floor)
        return torch.div(x, length).mul_(self._gain)


@dataclass(eq=False)
class TokenLinear(Kernel):
    """A float32 Linear that takes a single row as a weighted sum of its weight's columns.

    That reads memory as fast as oneDNN does, and costs 10 us less a call.
    """

    layer: Linear

    def __post_init__(self) -> None:
        depth = self.layer.weight.shape[1]
        self._token = (1, 1, depth)
        self._columns: Tensor | None = None
        self._indices = torch.arange(depth, device="cpu")
        runs = min(torch.get_num_threads(), depth)
        self._starts = torch.arange(runs, device="cpu") * depth // runs

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        layer = self.layer
        if x.shape != self._token or x.dtype != torch.float32 or is_for_compiler():
            return layer(x, residual)
        if (columns := self._columns) is None:
            with torch._C.DisableTorchFunction():  # A recording is to see only the result.
                self._columns = columns = layer.weight.t().contiguous()
                layer.weight = columns.t()  # So that the weight is held once.
        runs = (self._indices, self._starts, False, 0, False, x.ravel())
        y = torch.embedding_bag(columns, *runs)[0].sum(0).view(1, 1, -1)
        if layer.bias is not None:
            y.add_(layer.bias)
        return layer.finish(y, residual)
