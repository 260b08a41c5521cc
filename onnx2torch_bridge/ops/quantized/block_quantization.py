"""onnxruntime's operators for weights of a few bits, with a scale for each block.

The weights stay packed. Each call decodes what it needs, and keeps none of it.
"""

import torch
from torch import Tensor
from torch.nn import functional

from .. import dtypes
from ..base import MICROSOFT, Fixed, Op, check_choice, op
from ..precision import widened
from ..tensor.bit_packing import split_bytes
from ..tensor.indexing import take
from .quantization import dequantize, spread

_DECODED_AT_ONCE = 1 << 20
"""Weights. A slice of this size stays in the processor's cache, and bounds the memory used."""


@op(domain=MICROSOFT)
class MatMulNBits(Op):
    """`accuracy_level` permits a coarser input, which is used where onnxruntime's CPU kernel does.

    That is level 4, which rounds each block of the input to int8. Set it to 0 for full accuracy.
    """

    K: int
    N: int
    bits: int = 4
    block_size: int
    accuracy_level: int = 0
    weight_prepacked: int = 0

    fresh = True

    def __post_init__(self) -> None:
        check_choice("bits", self.bits, 2, 4, 8)
        check_choice("accuracy_level", self.accuracy_level, *range(5))
        check_choice("weight_prepacked", self.weight_prepacked, 0)
        check_block_size(self.block_size)
        self.blocks = (self.K + self.block_size - 1) // self.block_size
        self.suits_int8 = self.block_size <= 256 if self.bits > 2 else 32 <= self.block_size <= 128

    def forward(
        self,
        a: Tensor,
        b: Fixed,
        scales: Fixed,
        zero_points: Fixed | None = None,
        g_idx: Fixed | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        if b.numel() == 0:  # The projection is left out.
            y = a.new_zeros(*a.shape[:-1], self.N)
            return y if bias is None else y + bias
        has_float_zeros = zero_points is not None and zero_points.is_floating_point()
        if self.accuracy_level == 4 and self.suits_int8 and g_idx is None and not has_float_zeros:
            a = rounded_to_int8(a, self.block_size)
        b = b.reshape(self.N, self.blocks, self.block_size * self.bits // 8)
        scales = widened(scales).reshape(self.N, self.blocks, 1)
        zeros = self._zeros(zero_points, scales)
        rows = max(_DECODED_AT_ONCE // self.K, 1) if a.is_cpu else self.N
        parts = [
            functional.linear(a, self._decode(*part, g_idx).to(a.dtype))
            for part in zip(b.split(rows), scales.split(rows), zeros.split(rows), strict=True)
        ]
        y = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        return y if bias is None else y + bias

    def _zeros(self, zero_points: Tensor | None, scales: Tensor) -> Tensor:
        if zero_points is None:
            return torch.full_like(scales, 1 << (self.bits - 1))
        if not zero_points.is_floating_point():
            zero_points = split_bytes(zero_points.reshape(self.N, -1), self.bits)[:, : self.blocks]
        return zero_points.to(scales.dtype).reshape(scales.shape)

    def _decode(self, b: Tensor, scales: Tensor, zeros: Tensor, g_idx: Tensor | None) -> Tensor:
        codes = split_bytes(b, self.bits)
        if g_idx is not None:
            codes, groups = codes.flatten(1)[:, : self.K, None], g_idx[: self.K]
            scales, zeros = scales.index_select(1, groups), zeros.index_select(1, groups)
        return dequantize(codes, scales, zeros).flatten(1)[:, : self.K]


@op(domain=MICROSOFT)
class GatherBlockQuantized(Op):
    """Gathers, then dequantizes just what it took. An index out of range gives zeros."""

    bits: int = 4
    block_size: int = 128
    gather_axis: int = 0
    quantize_axis: int = 1
    input_types: tuple[int, ...] = (0,)

    fresh = True

    def __post_init__(self) -> None:
        check_choice("bits", self.bits, 2, 4, 8)
        if self.block_size:
            check_block_size(self.block_size)

    def forward(
        self, data: Fixed, indices: Tensor, scales: Fixed, zero_points: Fixed | None = None
    ) -> Tensor:
        axis, block_axis = (range(data.ndim)[a] for a in (self.gather_axis, self.quantize_axis))
        is_bytes = (self.input_types[0] or dtypes.ELEMENT_TYPES[data.dtype]) == dtypes.UINT8
        if is_bytes and self.bits < 8 and axis in (block_axis, data.ndim - 1):
            raise ValueError("packed data cannot be gathered along the axis of its blocks or bytes")
        size, flat = data.shape[axis], indices.reshape(-1)
        is_valid = (flat >= -size) & (flat < size)
        taken = flat.remainder(size)
        codes = take(data, axis, taken)
        if is_bytes:
            codes = split_bytes(codes, self.bits)
        block_size = self.block_size or data.shape[block_axis]
        if axis == block_axis:
            taken = taken // block_size
        scale = widened(scales if scales.shape[axis] == 1 else take(scales, axis, taken))
        if zero_points is None:
            zeros = torch.full_like(scale, 1 << (self.bits - 1) if is_bytes else 0)
        else:
            zeros = take(zero_points, axis, taken)
            if is_bytes:
                zeros = split_bytes(zeros, self.bits)[..., : scales.shape[-1]]
        if axis != block_axis:
            scale, zeros = (spread(each, codes, block_axis, block_size) for each in (scale, zeros))
        y = torch.where(spread(is_valid, codes, axis), dequantize(codes, scale, zeros), 0)
        return y.to(scales.dtype).reshape(y.shape[:axis] + indices.shape + y.shape[axis + 1 :])


def rounded_to_int8(a: Tensor, block_size: int) -> Tensor:
    """Each block of the last axis, on a grid of its own. The gradient passes straight through."""
    width = a.shape[-1]
    padded = functional.pad(widened(a.detach()), (0, -width % block_size))
    blocks = torch.unflatten(padded, -1, (padded.shape[-1] // block_size, block_size))
    peak = blocks.abs().amax(-1, keepdim=True)
    quantised = (blocks * (torch.full_like(peak, 127) / peak)).nan_to_num(0, 0, 0).round()
    rounded = (quantised * (peak / 127)).flatten(-2)[..., :width]
    return rounded.to(a.dtype) + (a - a.detach())


def check_block_size(block_size: int) -> None:
    if block_size < 16 or block_size & (block_size - 1):
        raise ValueError(f"block_size is {block_size}, but must be a power of 2, from 16")
