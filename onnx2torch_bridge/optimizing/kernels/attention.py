"""Attention as two products and a softmax, where that beats torch's fused kernel on the CPU."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from ...ops.attention.standard_attention import Attention
from ..backends import onednn
from ..replay.recording import is_for_compiler
from .base import Kernel
from .pointwise import spreads_over

_MOST_SCORES = {torch.float32: 1 << 18, torch.bfloat16: 1 << 23}
"""For one sample. The fused kernel keeps more in the cache, but gains nothing from bfloat16."""
_FEWEST_MASKED_SCORES = 1 << 15
_MOST_SAMPLES = 16


@dataclass(frozen=True)
class StagedAttention(Kernel):
    """Stands for an Attention with no window, no cache and one output."""

    plain: Attention
    dtype: torch.dtype | None = None
    """The type of the result, if it is narrowed."""
    fresh = True

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        if self._pays(q, k, v, mask):
            dtype = self.dtype or q.dtype
            return self._staged(q.to(dtype), k.to(dtype), v.to(dtype), mask)
        if self.dtype is None:
            return cast(Tensor, self.plain.forward(q, k, v, mask))
        common = q.dtype if q.dtype == k.dtype == v.dtype and mask is None else torch.float32
        y = cast(Tensor, self.plain.forward(q.to(common), k.to(common), v.to(common), mask))
        return y.to(self.dtype)

    def _pays(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
        if not (q.is_cpu and q.ndim == k.ndim == v.ndim == 4 and 0 < len(q) <= _MOST_SAMPLES):
            return False
        is_alike = q.shape[:2] == k.shape[:2] and k.shape[:3] == v.shape[:3]
        dtype = self.dtype or (q.dtype if q.dtype == v.dtype == torch.float32 else None)
        shape = (*q.shape[:3], k.shape[2])
        scores = shape[1] * shape[2] * shape[3]
        if not (is_alike and dtype and onednn.has_kernels(dtype)):
            return False
        if dtype == torch.float32 and onednn.has_level_blas():
            return False  # With AVX2 the fused kernel is the quicker at every size.
        if mask is not None:
            fits = mask.ndim and mask.shape[-1] == shape[3] and spreads_over(mask.shape, shape)
            is_worth_it = scores >= _FEWEST_MASKED_SCORES or is_for_compiler()
            if not (fits and is_worth_it and mask.dtype == torch.float32):
                return False
        return 0 < scores <= _MOST_SCORES.get(dtype, 0) and q.shape[3] > 0

    def _staged(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        scale = self.plain.scale or q.shape[3] ** -0.5
        is_blind = None
        if mask is None:
            bias = q.new_zeros(())
        else:
            # A query that sees no key gives zeros, where a softmax would give NaN.
            is_blind = mask.amax(-1, keepdim=True) == -torch.inf
            lowest = torch.finfo(q.dtype).min
            bias = mask.clamp(min=lowest).to(q.dtype)
            bias = bias.masked_fill((mask == -torch.inf) & ~is_blind, -torch.inf)
        biases = bias.expand(*q.shape[:3], k.shape[2])
        samples = []
        for b, queries, keys, values in zip(biases, q, k.mT, v, strict=True):
            scores = torch.baddbmm(b, queries, keys, beta=int(mask is not None), alpha=scale)
            samples.append(torch.bmm(scores.softmax(-1), values).transpose(0, 1))
        # Heads next to each other in memory, as the layer that follows reads them.
        y = torch.stack(samples).transpose(1, 2)
        return y if is_blind is None else y * ~is_blind  # NaN stays NaN.
