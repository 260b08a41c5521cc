"""The standard's softmax attention."""

from typing import Any

import torch
from torch import Tensor, nn

from ..base import Op, check_choice, op
from ..dtypes import DOUBLE, FLOAT, STANDARD_FLOATS, torch_dtype
from ..precision import widened
from .scaled_dot_product import (
    Stage,
    appended,
    attend,
    attend_in_stages,
    key_positions,
    merge_heads,
    padded_mask,
    per_sample,
    restricted,
    scaled_scores,
    softmax_or_zeros,
    split_heads,
    weighted_values,
    within_window,
)


@op
class Attention(Op):
    """A mask that is too short hides the remaining keys. A query that sees no key gives zeros."""

    is_causal: int = 0
    kv_num_heads: int | None = None
    left_window_size: int = -1
    q_num_heads: int | None = None
    qk_matmul_output_mode: int = 0
    right_window_size: int = -1
    scale: float | None = None
    softcap: float = 0.0
    softmax_precision: int | None = None
    outputs: int = 1

    def __post_init__(self) -> None:
        check_choice("qk_matmul_output_mode", self.qk_matmul_output_mode, *map(int, Stage))
        check_choice("softmax_precision", self.softmax_precision, None, *sorted(STANDARD_FLOATS))
        if min(self.left_window_size, self.right_window_size) < -1:
            raise ValueError("left_window_size and right_window_size must be at least -1")
        self.window = (self.left_window_size, 0 if self.is_causal else self.right_window_size)
        self.precision = torch_dtype(self.softmax_precision) if self.softmax_precision else None
        self.is_plain = (
            self.outputs < 4
            and not self.softcap
            and self.softmax_precision in (None, FLOAT)
            and (self.scale is None or self.scale > 0)
        )

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        past_key: Tensor | None = None,
        past_value: Tensor | None = None,
        nonpad_kv_seqlen: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, ...]:
        is_packed = q.ndim == 3
        if is_packed:
            if not (self.q_num_heads and self.kv_num_heads):
                raise ValueError("inputs of rank 3 need q_num_heads and kv_num_heads")
            q = split_heads(q, self.q_num_heads)
            k, v = split_heads(k, self.kv_num_heads), split_heads(v, self.kv_num_heads)
        if (past_key is None) != (past_value is None):
            raise ValueError("past_key and past_value must come together")
        k, v = appended(past_key, k), appended(past_value, v)
        is_fused = self.is_plain and v.dtype == q.dtype
        has_extras = not (attn_mask is None and past_key is None and nonpad_kv_seqlen is None)
        scores: tuple[Tensor, ...] = ()
        if is_fused and self.window == (-1, 0) and not has_extras:
            y = attend(q, k, v, None, self.scale, causal=True)
        elif is_fused:
            y = attend(q, k, v, self._mask(q, k, attn_mask, past_key, nonpad_kv_seqlen), self.scale)
        else:
            mask = self._mask(q, k, attn_mask, past_key, nonpad_kv_seqlen)
            y, stages = attend_in_stages(
                q, k, v, mask, scale=self.scale, softcap=self.softcap, precision=self.precision
            )
            scores = (stages[self.qk_matmul_output_mode].to(q.dtype),)
        y = merge_heads(y) if is_packed else y
        return y if self.outputs == 1 else (y, k, v, *scores)[: self.outputs]

    def _mask(
        self, q: Tensor, k: Tensor, mask: Tensor | None, past: Tensor | None, lengths: Tensor | None
    ) -> Tensor | None:
        if mask is not None:
            # Under autocast, float32's lowest value would turn into -inf in the type of q.
            if mask.dtype != torch.bool:
                mask = mask.to(torch.promote_types(mask.dtype, q.dtype))
            mask = padded_mask(mask, k.shape[2]) if mask.ndim else mask
        offset: Tensor | int = 0 if past is None else past.shape[2]
        if lengths is not None:
            if past is not None:
                raise ValueError("nonpad_kv_seqlen cannot be used with past_key")
            mask = restricted(mask, key_positions(k) < per_sample(lengths))
            offset = per_sample(lengths) - q.shape[2]
        if self.window != (-1, -1):
            mask = restricted(mask, within_window(q, k, offset, *self.window))
        return mask


@op(domain="ai.onnx.preview")
class FlexAttention(Op):
    """The modifiers take all the scores at once, where torch's take one at a time."""

    prob_mod: nn.Module | None = None
    scale: float | None = None
    score_mod: nn.Module | None = None
    softmax_precision: int | None = None
    captures: int = 0

    def __post_init__(self) -> None:
        check_choice("softmax_precision", self.softmax_precision, None, *sorted(STANDARD_FLOATS))
        self.is_plain = (
            self.score_mod is None
            and self.prob_mod is None
            and self.softmax_precision in (None, FLOAT)
        )

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *captured: Any) -> Tensor:
        if self.is_plain:
            return attend(q, k, v, None, self.scale)
        widen = Tensor.double if self.softmax_precision == DOUBLE else widened
        scores = scaled_scores(widen(q), widen(k), self.scale)
        if self.softmax_precision:
            scores = scores.to(torch_dtype(self.softmax_precision))
        if self.score_mod is not None:
            (scores,) = self.score_mod(scores, *captured)
        weights = softmax_or_zeros(scores)
        if self.prob_mod is not None:
            (weights,) = self.prob_mod(weights, *captured)
        return weighted_values(weights, v).to(q.dtype)
