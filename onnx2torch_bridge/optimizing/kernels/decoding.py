"""The steps of a language model that sees one token, where each call to torch counts."""

from dataclasses import dataclass
from math import sqrt
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ...ops.attention.group_query_attention import GroupQueryAttention
from ...ops.attention.scaled_dot_product import nan_for_infinity
from ...ops.nn.kernel_faults import attention_drops_nan
from ..replay.recording import is_for_compiler
from .base import Kernel


@dataclass(frozen=True)
class FullLength(Kernel):
    """`total` if every sample is that long, and else 0."""

    reads_data = True

    def __call__(self, last_positions: Tensor, total: int) -> int:
        is_at_hand = type(last_positions) is Tensor and last_positions.is_cpu
        return total if is_at_hand and set(last_positions.ravel().tolist()) == {total - 1} else 0


@dataclass(eq=False)
class Turn(Kernel):
    """The rotation at the last position, as factors for each element and for its partner."""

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
    fresh = True
    blocks_compilation = True

    def __post_init__(self) -> None:
        op = self.plain
        self._heads = (op.num_heads, op.kv_num_heads)
        self._scale = op.scale or None
        self._partners = 3 if op.rotary_interleaved else 2

    def __call__(self, length: int, own: Any, partner: Any, *args: Any) -> Any:
        query, key, value, past_key, past_value = args[:5]
        heads, groups = self._heads
        batch, _, held, width = past_key.shape
        columns = (heads + 2 * groups if key is None else heads) * width
        if not (
            length == held + 1
            and self._covers(length, width)
            and query.shape == (batch, 1, columns)
            and (key is None or key.shape == value.shape == (batch, 1, groups * width))
            and query.dtype == (torch.float32 if own is None else own.dtype)
        ):
            return self.plain.forward(*args)
        if key is None:
            turned, value = query.split_with_sizes((columns - groups * width, groups * width), 2)
        else:
            turned = torch.cat((query, key), 2)
        if own is not None:
            pairs = turned.reshape(batch, -1, *own.shape)
            turned = torch.addcmul(pairs * own, pairs.flip(self._partners), partner)
        q, k = turned.reshape(batch, -1, 1, width).split_with_sizes(self._heads, 1)
        v = value.reshape(batch, groups, 1, width)
        k, v = torch.cat((past_key, k), 2), torch.cat((past_value, v), 2)
        # The heads that share keys attend as so many queries, in one pass over the cache.
        q = nan_for_infinity(q.view(batch, groups, -1, width))
        mask = q.new_zeros(1, 1) if attention_drops_nan(length) else None
        y = F.scaled_dot_product_attention(q, k, v, mask, scale=self._scale)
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
    fresh = True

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
