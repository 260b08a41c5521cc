"""The steps that all attention operators share. Tensors are (batch, heads, length, width)."""

from enum import IntEnum

import torch
from torch import Tensor
from torch.nn import functional

from ..nn.kernel_faults import attention_drops_nan
from ..tracing import is_in_onnx_export, is_jit_tracing

_ALIGNMENT = 8
"""CUDA's fused kernels take only widths that are multiples of this."""
_EFFICIENT_KERNEL_SHARES_HEADS = torch.__version__ >= "2.14" and torch.version.hip is None
"""Otherwise shared heads with a mask, or in float32, get the kernel that stores every score."""
_SMALL_OFFSET = 2.0**6
"""Up to this offset, rounding moves a row's gradients by four millionths at most."""


class Stage(IntEnum):
    """How far the scores have come, numbered as Attention's qk_matmul_output_mode."""

    SCALED = 0
    CAPPED = 1
    MASKED = 2
    WEIGHTS = 3


def split_heads(x: Tensor, heads: int) -> Tensor:
    return torch.unflatten(x, 2, (heads, x.shape[2] // heads)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    """Shares each head among a run of neighbours. A single head is left to broadcast."""
    return x.repeat_interleave(heads // x.shape[1], 1) if 1 < x.shape[1] < heads else x


def appended(past: Tensor | None, new: Tensor) -> Tensor:
    return new if past is None else torch.cat((past, new), 2)


def per_sample(counts: Tensor) -> Tensor:
    return counts.reshape(-1, 1, 1, 1)


def key_positions(k: Tensor) -> Tensor:
    return torch.arange(k.shape[2], device=k.device)


def within_window(
    q: Tensor, k: Tensor, offset: Tensor | int, left: int = -1, right: int = 0
) -> Tensor:
    """Which keys each query sees, if the first query is at `offset`. -1 leaves a side open."""
    queries = torch.arange(q.shape[2], device=q.device).unsqueeze(1) + offset
    ahead = key_positions(k) - queries
    if left < 0:
        return ahead <= right
    return ahead >= -left if right < 0 else (ahead >= -left) & (ahead <= right)


def restricted(mask: Tensor | None, allowed: Tensor) -> Tensor:
    """A mask, boolean or additive, that also hides what is not `allowed`."""
    if mask is None:
        return allowed
    return mask & allowed if mask.dtype == torch.bool else torch.where(allowed, mask, -torch.inf)


def padded_mask(mask: Tensor, keys: int) -> Tensor:
    """Hides the keys that lie past the end of a short mask."""
    if mask.shape[-1] >= keys:
        return mask
    hidden = False if mask.dtype == torch.bool else -torch.inf
    return functional.pad(mask, (0, keys - mask.shape[-1]), value=hidden)


def scaled_scores(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    scale = q.shape[3] ** -0.5 if scale is None else scale
    # Half of the scale on each side keeps half-precision products from overflowing.
    root = abs(scale) ** 0.5
    scores: Tensor = (q * (root if scale >= 0 else -root)) @ repeat_heads(k * root, q.shape[1]).mT
    return scores


def softmax_or_zeros(scores: Tensor) -> Tensor:
    """A row with every key hidden gets no weight, and no NaN in its gradient."""
    is_empty = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)


def weighted_values(weights: Tensor, v: Tensor) -> Tensor:
    dtype = torch.promote_types(weights.dtype, v.dtype)
    return weights.to(dtype) @ repeat_heads(v.to(dtype), weights.shape[1])


def attend_in_stages(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    *,
    scale: float | None,
    softcap: float = 0.0,
    precision: torch.dtype | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The result, and the scores at each Stage. `sinks` are scores, by head, of no value."""
    masked = capped = scaled = scaled_scores(q, k, scale)
    if softcap:
        masked = capped = torch.tanh(scaled / softcap) * softcap
    if mask is not None:
        masked = restricted(capped, mask) if mask.dtype == torch.bool else capped + mask
    scores = masked.to(precision or masked.dtype)
    if sinks is None:
        weights = softmax_or_zeros(scores).to(q.dtype)
    else:
        column = sinks.reshape(-1, 1, 1).expand(*scores.shape[:3], 1)
        weights = torch.cat((column, scores), 3).softmax(3)[..., 1:].to(q.dtype)
    return weighted_values(weights, v).to(q.dtype), (scaled, capped, masked, weights)


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, causal: bool = False
) -> Tensor:
    """Plain attention on torch's fused kernels. Batches and heads broadcast, as in MatMul."""
    if q.dtype == torch.float16 and q.is_cpu:
        # The CPU's float16 kernel rounds the weights too, which puts results off by two steps.
        mask = mask if mask is None or mask.dtype == torch.bool else mask.float()
        return attend(q.float(), k.float(), v.float(), mask, scale, causal).half()
    if mask is not None:
        mask = mask if mask.ndim == 4 else mask[(None,) * (4 - mask.ndim)]
        if any(mask.shape[axis] > q.shape[axis] for axis in range(3)):
            q = q.expand(*torch.broadcast_shapes(q.shape[:3], mask.shape[:3]), -1)
    if mask is None or mask.dtype == torch.bool:
        return _kernel(q, k, v, mask, scale, causal)
    if mask.numel() == 0:
        return _kernel(q, k, v, None, scale)
    dtype = _kernel_dtype(q)
    is_training = _may_need_gradients(q, k, v, mask)
    if q.is_cpu and mask.dtype == dtype and not is_training:
        return _kernel(q, k, v, mask, scale)
    mask, offset = _split_off_offsets(mask, dtype)
    if not is_training:
        return _kernel(q, k, v, (mask + offset).to(q.dtype), scale)
    # The backward kernels find the weights again from each row's logsumexp, which a large offset
    # rounds away. So the offset goes in as one more term of q @ k.T, where it rounds the scores
    # as adding the mask would, and the mask takes it out again before the softmax.
    scale = q.shape[3] ** -0.5 if scale is None else scale
    column = functional.pad(offset.to(q.dtype), (_ALIGNMENT - 1, 0)).expand(*q.shape[:3], -1)
    q = torch.cat((q * scale, column), 3)
    k = functional.pad(k, (0, _ALIGNMENT), value=1)
    v = functional.pad(v, (0, _ALIGNMENT))  # The kernels want one width for all three.
    return _kernel(q, k, v, (mask - offset).to(q.dtype), 1.0)[..., :-_ALIGNMENT]


def _may_need_gradients(*inputs: Tensor) -> bool:
    # torch.jit.trace wants the same graph with gradients and without.
    is_recorded = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    return (is_recorded or is_jit_tracing()) and not is_in_onnx_export()


def _kernel_dtype(q: Tensor) -> torch.dtype:
    device = "cpu" if q.is_meta else q.device.type
    is_cast = torch.is_autocast_enabled(device) and q.dtype != torch.float64
    return torch.get_autocast_dtype(device) if is_cast else q.dtype


def _split_off_offsets(mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The mask less each row's largest entry where that is far from 0, as in a row of padding,
    and those offsets.

    They are brought well within `dtype`, since CUDA's kernels multiply the scores by log2(e), and
    take a row that overflows there for one without keys.
    """
    peak = mask.detach().amax(-1, keepdim=True)
    offset = peak.where((peak.abs() > _SMALL_OFFSET) & peak.isfinite(), 0)
    is_float16 = torch.float16 in (dtype, mask.dtype)
    largest = 2.0**14 if is_float16 else 2.0**100
    return mask - offset, offset.clamp(-largest, largest).to(dtype).to(mask.dtype)


def _kernel(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, causal: bool = False
) -> Tensor:
    if not is_in_onnx_export():
        # A trace must not depend on the length, and a causal one must not build a large mask.
        is_traced = torch.compiler.is_compiling() or is_jit_tracing()
        may_drop_nan = not causal if is_traced else attention_drops_nan(k.shape[2])
        if mask is None and q.is_cpu and may_drop_nan:
            mask, causal = within_window(q, k, 0) if causal else q.new_zeros(1, 1), False
        q, k = nan_for_infinity(q), k if is_traced or k.shape[2] > 1 else nan_for_infinity(k)
    if k.shape[1] == v.shape[1] and k.shape[1] < q.shape[1]:
        needs_efficient_kernel = q.is_cuda and (mask is not None or q.itemsize > 2)
        if _EFFICIENT_KERNEL_SHARES_HEADS or not needs_efficient_kernel:
            return functional.scaled_dot_product_attention(
                q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=True
            )
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale)


def nan_for_infinity(x: Tensor) -> Tensor:
    """For queries, and for a lone key. Softmax makes NaN of their scores, but the kernels take
    scores that are all -inf for a query without keys, and give zeros."""
    return x.add(x, alpha=0)
