"""onnxruntime's Attention and MultiHeadAttention.

Padding does not hide a key outright here: it adds `mask_filter_value` to the key's score.
"""

import torch
from torch import Tensor
from torch.nn import functional

from ..base import MICROSOFT, HostInt, Op, check_choice, op
from .scaled_dot_product import (
    Stage,
    appended,
    attend,
    attend_in_stages,
    key_positions,
    merge_heads,
    per_sample,
    restricted,
    split_heads,
    within_window,
)


class _Padded(Op):
    mask_filter_value: float = -10000.0
    num_heads: int
    scale: float = 0.0
    unidirectional: int = 0
    outputs: int = 1

    def __post_init__(self) -> None:
        check_choice("unidirectional", self.unidirectional, 0, 1)
        if self.num_heads < 1:
            raise ValueError(f"num_heads is {self.num_heads}, but must be positive")

    def mask(
        self, q: Tensor, k: Tensor, padding: Tensor | None, bias: Tensor | None, past: int
    ) -> Tensor | None:
        if padding is not None:
            value = max(self.mask_filter_value, torch.finfo(q.dtype).min)
            penalty = (~_unpadded(padding, k)).to(q.dtype) * value
            bias = penalty if bias is None else bias + penalty
        if not self.unidirectional:
            return bias
        # The last query sees every key, even where there are more keys than queries.
        is_last = torch.arange(q.shape[2], device=q.device).unsqueeze(1) == q.shape[2] - 1
        return restricted(bias, within_window(q, k, past) | is_last)


def _unpadded(padding: Tensor, k: Tensor) -> Tensor:
    """From flags by key or by query and key, or from each sample's end and perhaps its start."""
    if padding.ndim in (2, 3):
        return (padding > 0).unsqueeze(1) if padding.ndim == 3 else (padding > 0)[:, None, None]
    batch, positions = k.shape[0], key_positions(k)
    if padding.ndim != 1 or padding.shape[0] not in (batch, 2 * batch, 3 * batch + 2):
        raise ValueError(f"a padding mask of shape {tuple(padding.shape)} is not supported")
    before_end = positions < per_sample(padding[:batch])
    if padding.shape[0] == 2 * batch:
        return before_end & (positions >= per_sample(padding[batch:]))
    return before_end


@op(domain=MICROSOFT, name="Attention")
class MicrosoftAttention(_Padded):
    """Self-attention with its input projection. The cache stacks keys and values."""

    do_rotary: int = 0
    past_present_share_buffer: int = 0
    qkv_hidden_sizes: tuple[int, ...] | None = None
    rotary_embedding_dim: int = 0
    """Has a meaning only with do_rotary."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("do_rotary", self.do_rotary, 0)
        check_choice("past_present_share_buffer", self.past_present_share_buffer, 0)

    def forward(
        self,
        input: Tensor,
        weights: Tensor,
        bias: Tensor | None = None,
        mask_index: Tensor | None = None,
        past: Tensor | None = None,
        attention_bias: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, ...]:
        projected = functional.linear(input, weights.t(), bias)
        return self.attend_to(projected, mask_index, past, attention_bias)

    def attend_to(
        self,
        projected: Tensor,
        mask_index: Tensor | None,
        past: Tensor | None,
        attention_bias: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, ...]:
        sizes = self.qkv_hidden_sizes or (projected.shape[2] // 3,) * 3
        q, k, v = (split_heads(x, self.num_heads) for x in projected.split_with_sizes(sizes, 2))
        if past is not None:
            k, v = appended(past[0], k), appended(past[1], v)
        mask = self.mask(q, k, mask_index, attention_bias, k.shape[2] - q.shape[2])
        y = merge_heads(attend(q, k, v, mask, self.scale or None))
        return y if self.outputs == 1 else (y, torch.stack((k, v)))


@op(domain=MICROSOFT)
class MultiHeadAttention(_Padded):
    """Keys and values that already have a head axis are a cache, and get no bias.

    With `past_sequence_length`, the past is a buffer of which that many rows are filled.
    """

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        bias: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        attention_bias: Tensor | None = None,
        past_key: Tensor | None = None,
        past_value: Tensor | None = None,
        past_sequence_length: HostInt | None = None,
        cache_indirection: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, ...]:
        # The packed forms are (batch, length, heads, 3 or 2, width).
        if key is None:
            query, key, value = (x.flatten(2) for x in query.unbind(3))
        elif value is None:
            key, value = (x.flatten(2) for x in key.unbind(3))
        width = query.shape[2]
        biases = (None,) * 3 if bias is None else bias.tensor_split((width, 2 * width))
        q, k, v = (
            x if x.ndim == 4 else split_heads(x if b is None else x + b, self.num_heads)
            for x, b in zip((query, key, value), biases, strict=True)
        )
        if past_key is None or past_value is None or past_sequence_length is None:
            past = 0 if past_key is None else past_key.shape[2]
            present = k, v = appended(past_key, k), appended(past_value, v)
        else:
            past, end = past_sequence_length, past_sequence_length + k.shape[2]
            if past < 0 or end > past_key.shape[2]:
                raise ValueError(f"rows {past} to {end} lie outside a cache of {past_key.shape[2]}")
            present = (
                past_key.slice_scatter(k, 2, past, end),
                past_value.slice_scatter(v, 2, past, end),
            )
            k = appended(_from_beams(past_key[:, :, :past], cache_indirection), k)
            v = appended(_from_beams(past_value[:, :, :past], cache_indirection), v)
        mask = self.mask(q, k, key_padding_mask, attention_bias, past)
        if self.outputs > 3:
            y, stages = attend_in_stages(q, k, v, mask, scale=self.scale or None)
            scores = stages[Stage.MASKED].clamp(min=torch.finfo(y.dtype).min)
            return merge_heads(y), *present, scores
        y = merge_heads(attend(q, k, v, mask, self.scale or None))
        return y if self.outputs == 1 else (y, *present)[: self.outputs]


def _from_beams(past: Tensor, sources: Tensor | None) -> Tensor:
    """`sources` says, by sample, beam and position, which beam's cache holds that row."""
    if sources is None:
        return past
    beams = torch.unflatten(past, 0, sources.shape[:2])
    index = sources[:, :, None, : past.shape[2], None].long()
    return beams.take_along_dim(index, 1).flatten(0, 1)
