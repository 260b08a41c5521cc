"""onnxruntime's attention for language models: rotation, a ragged cache, and a causal window."""

import torch
from torch import Tensor
from torch.nn import functional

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

    The cache grows to `total_sequence_length`, or keeps its length if it has room. With
    `sliding_window_cache` it always keeps its length, and drops its oldest rows.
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
        for name in ("kv_cache_bit_width", "qk_output"):
            check_choice(name, getattr(self, name), 0)
        check_choice("sliding_window_cache", self.sliding_window_cache, 0, 1)
        if self.outputs > 3:
            raise ValueError("the output output_qk is not supported")
        if min(self.num_heads, self.kv_num_heads) < 1 or self.num_heads % self.kv_num_heads:
            raise ValueError("num_heads must be a positive multiple of kv_num_heads")
        if self.local_window_size != -1 and not (self.causal and self.local_window_size > 0):
            raise ValueError("local_window_size must be -1, or with causal=1 positive")
        if self.sliding_window_cache and self.local_window_size == -1:
            raise ValueError("sliding_window_cache needs a local_window_size")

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
        k_scale: Fixed | None = None,
        v_scale: Fixed | None = None,
        q_norm_weight: Tensor | None = None,
        k_norm_weight: Tensor | None = None,
        query_seqlens: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, ...]:
        if k_scale is not None or v_scale is not None:
            raise ValueError("k_scale and v_scale need a quantised cache")
        q, k, v = self._heads(query, key, value)
        q = self._normalised(q, q_norm_weight, self.q_norm_epsilon)
        k = self._normalised(k, k_norm_weight, self.k_norm_epsilon)
        lengths = per_sample(seqlens_k.long()) + 1
        if query_seqlens is None:
            # A first prompt may be padded on the right, and is then longer than its sample.
            start, cached = ((lengths - x.shape[2]).clamp(min=0) for x in (q, k))
        else:
            start = cached = lengths - per_sample(query_seqlens)
        if self.do_rotary:
            if cos_cache is None or sin_cache is None:
                raise ValueError("do_rotary needs cos_cache and sin_cache")
            if position_ids is None:
                position_ids = counted_from(start, q.shape[2])
            elif query_seqlens is None and q.shape[2] == total_sequence_length:
                # A first prompt uses just the first one.
                position_ids = counted_from(position_ids.flatten()[:1], q.shape[2])
            tables = rows_at(position_ids, cos_cache, sin_cache)
            q = rotate(q, *tables, self.rotary_interleaved)
            k = rotate(k, *tables, self.rotary_interleaved) if k.shape[2] else k

        if past_key is None or past_value is None:
            if past_key is not None or past_value is not None or self.sliding_window_cache:
                raise ValueError("past_key or past_value is missing")
            present = [k, v]
        elif self.sliding_window_cache:
            if k.shape[2] < q.shape[2] and q.shape[2] > 1:  # Their keys may have been dropped.
                raise ValueError("with sliding_window_cache, each query needs a new key")
            capacity = past_key.shape[2]
            before, after = (self._evicted(count, capacity) for count in (cached, lengths))
            # From here on, positions count from the first row of the past.
            start, cached, lengths = start - before, cached - before, lengths - before
            rows = _row_numbers(capacity + k.shape[2], k)
            k, v = _cache_rows(rows, cached, (past_key, k), (past_value, v))
            kept = _row_numbers(capacity, k) + (after - before)
            present = _cache_rows(kept, lengths, (k, k[:, :, :0]), (v, v[:, :, :0]))
            if attention_bias is not None:
                columns = (rows.mT + before).clamp(max=attention_bias.shape[3] - 1)
                attention_bias = attention_bias.take_along_dim(columns, 3)
        else:
            rows = _row_numbers(torch.sym_max(total_sequence_length, past_key.shape[2]), k)
            present = k, v = _cache_rows(rows, cached, (past_key, k), (past_value, v))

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
        return merge_heads(y) if self.outputs == 1 else (merge_heads(y), *present)[: self.outputs]

    def _heads(self, query: Tensor, key: Tensor | None, value: Tensor | None) -> list[Tensor]:
        counts = (self.num_heads, self.kv_num_heads, self.kv_num_heads)
        if key is None and value is None:
            return list(split_heads(query, sum(counts)).split_with_sizes(counts, 1))
        if key is None or value is None:
            raise ValueError("key and value must come together")
        return [split_heads(x, n) for x, n in zip((query, key, value), counts, strict=True)]

    def _normalised(self, x: Tensor, weight: Tensor | None, epsilon: float | None) -> Tensor:
        if weight is None:
            return x
        return functional.rms_norm(x, weight.shape, weight, epsilon or self.qk_norm_epsilon)

    def _evicted(self, count: Tensor, capacity: int) -> Tensor:
        """How many of `count` tokens a windowed cache has dropped. It drops several at a time."""
        step = capacity - self.local_window_size + 1
        if step < 1:
            raise ValueError(
                f"the cache has {capacity} rows, but with sliding_window_cache it needs at least "
                f"{self.local_window_size}. Start from zeros of that length"
            )
        return ((count - capacity).clamp(min=0) + step - 1) // step * step


def _row_numbers(count: int | torch.SymInt, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device).unsqueeze(1)


def _cache_rows(rows: Tensor, cached: Tensor, *caches: tuple[Tensor, Tensor]) -> list[Tensor]:
    """These rows of each cache, which is a sample's `cached` old rows, the new rows, then zeros."""
    held, added = (part.shape[2] for part in caches[0])
    index = torch.where(rows < cached, rows, held + (rows - cached).clamp(max=added))
    results = []
    for past, new in caches:
        batch, heads, _, width = new.shape
        source = torch.cat((past, new, new.new_zeros(batch, heads, 1, width)), 2)
        results.append(source.gather(2, index.expand(batch, heads, -1, width)))
    return results
