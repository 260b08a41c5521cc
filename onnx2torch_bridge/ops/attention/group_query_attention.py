"""onnxruntime's attention for language models: rotation, a ragged cache, and a causal window."""

import torch
from torch import Tensor

from ..base import MICROSOFT, Fixed, HostInt, Op, check_choice, op
from .rotary import counted_from, rotate, rows_at
from .scaled_dot_product import (
    attend,
    attend_in_stages,
    key_positions,
    merge_heads,
    padded_mask,
    per_sample,
    restricted,
    split_heads,
    within_window,
)


@op(domain=MICROSOFT)
class GroupQueryAttention(Op):
    """`seqlens_k` is each sample's last position, and stays on the device.

    The cache grows to `total_sequence_length`, or keeps its length if it has room. Quantised and
    windowed caches, norms of queries and keys, and padded chunks are refused.
    """

    causal: int = 1
    do_rotary: int = 0
    k_norm_epsilon: float | None = None
    k_quant_type: str = "NONE"
    kv_cache_bit_width: int = 0
    kv_num_heads: int
    local_window_size: int = -1
    num_heads: int
    q_norm_epsilon: float | None = None
    qk_norm_epsilon: float = 1e-6
    qk_output: int = 0
    rotary_interleaved: int = 0
    scale: float = 0.0
    sliding_window_cache: int = 0
    smooth_softmax: int = -1
    softcap: float = 0.0
    v_quant_type: str = "NONE"
    outputs: int = 3

    def __post_init__(self) -> None:
        check_choice("causal", self.causal, 0, 1)
        for name in ("k_quant_type", "v_quant_type"):
            check_choice(name, getattr(self, name), "NONE")
        for name in ("kv_cache_bit_width", "qk_output", "sliding_window_cache"):
            check_choice(name, getattr(self, name), 0)
        if self.outputs > 3:
            raise ValueError("the output output_qk is not supported")
        if min(self.num_heads, self.kv_num_heads) < 1 or self.num_heads % self.kv_num_heads:
            raise ValueError("num_heads must be a positive multiple of kv_num_heads")
        if self.local_window_size != -1 and not (self.causal and self.local_window_size > 0):
            raise ValueError("local_window_size must be -1, or with causal=1 positive")

    def forward(
        self,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        past_key: Tensor | None,
        past_value: Tensor | None,
        seqlens_k: Tensor,
        total_sequence_length: HostInt,
        cos_cache: Fixed | None = None,
        sin_cache: Fixed | None = None,
        position_ids: Tensor | None = None,
        attention_bias: Tensor | None = None,
        head_sink: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, ...]:
        q, k, v = self._heads(query, key, value)
        lengths = per_sample(seqlens_k.long()) + 1
        # A first prompt may be padded on the right, and is then longer than its sample.
        start = (lengths - q.shape[2]).clamp(min=0)
        if self.do_rotary:
            if cos_cache is None or sin_cache is None:
                raise ValueError("do_rotary needs cos_cache and sin_cache")
            if position_ids is None:
                position_ids = counted_from(start, q.shape[2])
            elif q.shape[2] == total_sequence_length:  # A first prompt uses just the first one.
                position_ids = counted_from(position_ids.flatten()[:1], q.shape[2])
            tables = rows_at(position_ids, cos_cache, sin_cache)
            q = rotate(q, *tables, self.rotary_interleaved)
            k = rotate(k, *tables, self.rotary_interleaved) if k.shape[2] else k
        if past_key is not None and past_value is not None:
            k, v = _cached((past_key, k), (past_value, v), lengths, total_sequence_length)
        elif past_key is not None or past_value is not None:
            raise ValueError("past_key and past_value must come together")

        visible = key_positions(k) < lengths
        if self.causal:
            left = self.local_window_size - 1 if self.local_window_size > 0 else -1
            visible = visible & within_window(q, k, start, left)
        if attention_bias is not None:
            attention_bias = padded_mask(attention_bias, k.shape[2])[..., : k.shape[2]]
        mask, scale = restricted(attention_bias, visible), self.scale or None
        if head_sink is None and self.smooth_softmax == 1:
            head_sink = q.new_zeros(1)
        if self.softcap or head_sink is not None:
            y, _ = attend_in_stages(
                q, k, v, mask, scale=scale, softcap=self.softcap, sinks=head_sink
            )
        else:
            y = attend(q, k, v, mask, scale)
        return merge_heads(y) if self.outputs == 1 else (merge_heads(y), k, v)[: self.outputs]

    def _heads(self, query: Tensor, key: Tensor | None, value: Tensor | None) -> list[Tensor]:
        counts = (self.num_heads, self.kv_num_heads, self.kv_num_heads)
        if key is None and value is None:
            return list(split_heads(query, sum(counts)).split_with_sizes(counts, 1))
        if key is None or value is None:
            raise ValueError("key and value must come together")
        return [split_heads(x, n) for x, n in zip((query, key, value), counts, strict=True)]


def _cached(
    keys: tuple[Tensor, Tensor], values: tuple[Tensor, Tensor], lengths: Tensor, total: int
) -> list[Tensor]:
    """Each sample's rows of the past, then its new rows, then zeros."""
    held, added = keys[0].shape[2], keys[1].shape[2]
    rows = torch.arange(torch.sym_max(total, held), device=lengths.device).unsqueeze(1)
    kept = (lengths - added).clamp(min=0)
    index = torch.where(rows < kept, rows, held + (rows - kept).clamp(max=added))
    caches = []
    for past, new in (keys, values):
        batch, heads, _, width = new.shape
        source = torch.cat((past, new, new.new_zeros(batch, heads, 1, width)), 2)
        caches.append(source.gather(2, index.expand(batch, heads, -1, width)))
    return caches
