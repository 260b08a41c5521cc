"""onnxruntime's normalisations, which have a sum in front or a gate or activation behind."""

import torch
from torch import Tensor
from torch.nn import functional

from ..base import MICROSOFT, Op, check_choice, op
from ..precision import widened
from .normalization import SimplifiedLayerNormalization, group_norm, inverse_rms, moments
from .windows import check_positive


@op(domain=MICROSOFT, name="SimplifiedLayerNormalization")
class MicrosoftSimplifiedLayerNormalization(SimplifiedLayerNormalization):
    pass


class _Skip(Op):
    """The outputs are the result, the mean, the inverse deviation, and the sum."""

    epsilon: float = 1e-12
    outputs: int = 1


def _sum(input: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    return input + skip if bias is None else input + bias + skip


@op(domain=MICROSOFT)
class SkipLayerNormalization(_Skip):
    def forward(
        self,
        input: Tensor,
        skip: Tensor,
        gamma: Tensor,
        beta: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, ...]:
        total = _sum(input, skip, bias)
        y = functional.layer_norm(total, total.shape[-1:], gamma, beta, self.epsilon)
        if self.outputs == 1:
            return y
        mean, var = moments(widened(total), (-1,))
        return (y, mean.float(), torch.rsqrt(var + self.epsilon).float(), total)[: self.outputs]


@op(domain=MICROSOFT)
class SkipSimplifiedLayerNormalization(_Skip):
    """No mean is subtracted, so that output is zero."""

    def forward(
        self, input: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None
    ) -> Tensor | tuple[Tensor, ...]:
        total = _sum(input, skip, bias)
        y = functional.rms_norm(total, total.shape[-1:], gamma, self.epsilon)
        if self.outputs == 1:
            return y
        inverse = inverse_rms(total, (-1,), self.epsilon).float()
        return (y, torch.zeros_like(inverse), inverse, total)[: self.outputs]


@op(domain=MICROSOFT)
class EmbedLayerNormalization(Op):
    """BERT's embeddings. The outputs are the result, each sample's token count, and the sum."""

    epsilon: float = 1e-12
    mask_index_type: int = 1
    outputs: int = 2

    def __post_init__(self) -> None:
        check_choice("mask_index_type", self.mask_index_type, 0, 1)

    def forward(
        self,
        input_ids: Tensor,
        segment_ids: Tensor | None,
        word_embedding: Tensor,
        position_embedding: Tensor,
        segment_embedding: Tensor | None,
        gamma: Tensor,
        beta: Tensor,
        mask: Tensor | None = None,
        position_ids: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, ...]:
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)
        total = functional.embedding(input_ids, word_embedding)
        total = total + functional.embedding(position_ids, position_embedding)
        if segment_ids is not None and segment_embedding is not None:
            total = total + functional.embedding(segment_ids, segment_embedding)
        elif segment_ids is not None or segment_embedding is not None:
            raise ValueError("segment_ids and segment_embedding must come together")
        y = functional.layer_norm(total, total.shape[-1:], gamma, beta, self.epsilon)
        if self.outputs == 1:
            return y
        is_token = torch.zeros_like(input_ids) if mask is None else mask == 1
        return (y, is_token.sum(1, dtype=torch.int32), total)[: self.outputs]


@op(domain=MICROSOFT)
class GatedRMSNorm(Op):
    """Each run of as many elements as `scale` has is normalised alone, so heads need no reshape."""

    activation: str = "silu"
    epsilon: float = 1e-5

    fresh = True

    def __post_init__(self) -> None:
        check_choice("activation", self.activation, "silu", "swish", "sigmoid")

    def forward(self, x: Tensor, scale: Tensor, gate: Tensor) -> Tensor:
        heads = torch.unflatten(widened(x), -1, (x.shape[-1] // scale.shape[0], scale.shape[0]))
        y = functional.rms_norm(heads, scale.shape, widened(scale), self.epsilon).flatten(-2)
        activate = torch.sigmoid if self.activation == "sigmoid" else functional.silu
        return (y * activate(widened(gate))).to(x.dtype)


class _GroupNorm(Op):
    activation: int
    """1 adds a SiLU."""
    channels_last: int = 1
    epsilon: float = 1e-5
    groups: int

    fresh = True

    def __post_init__(self) -> None:
        check_choice("activation", self.activation, 0, 1)
        check_choice("channels_last", self.channels_last, 0, 1)
        check_positive("groups", self.groups)

    def normalise(self, x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
        # Half-precision models keep gamma and beta in float32.
        axis, wide = -1 if self.channels_last else 1, widened(x)
        y = group_norm(
            wide.movedim(axis, 1), self.groups, gamma.to(wide), beta.to(wide), self.epsilon
        )
        return (functional.silu(y) if self.activation else y).movedim(1, axis).to(x.dtype)


@op(domain=MICROSOFT)
class GroupNorm(_GroupNorm):
    def forward(self, x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
        return self.normalise(x, gamma, beta)


@op(domain=MICROSOFT)
class SkipGroupNorm(_GroupNorm):
    """The outputs are the result and the sum. A `skip` of rank 2 applies to every pixel."""

    outputs: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("channels_last", self.channels_last, 1)

    def forward(
        self, x: Tensor, gamma: Tensor, beta: Tensor, skip: Tensor, bias: Tensor | None = None
    ) -> Tensor | tuple[Tensor, ...]:
        total = _sum(x, skip[:, None, None] if skip.ndim == 2 else skip, bias)
        y = self.normalise(total, gamma, beta)
        return y if self.outputs == 1 else (y, total)
