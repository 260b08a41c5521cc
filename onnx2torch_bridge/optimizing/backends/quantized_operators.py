"""All uses of torch's private operators for 8- and 4-bit numbers. Callers ask `supports` first.

They take plain tensors. torch's quantized tensor types, which are deprecated, are not used.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor

from ..replay.recording import unrecorded
from . import onednn
from .onednn import NO_POST_OP, Geometry, PostOp

_ops: Any = torch.ops.onednn
_aten: Any = torch.ops.aten
_quantized: Any = torch.ops.quantized

POST_OPS_OF_LINEAR = ("relu", "gelu")
POST_OPS_OF_CONVOLUTION = ("relu", "hardtanh", "hardswish", "swish")

Scaling = tuple[float, int]
"""The scale and the zero point of a uint8 tensor."""
UNSCALED: Scaling = (1.0, 0)


def is_x86() -> bool:
    return torch.backends.cpu.get_cpu_capability().startswith("AVX")


@cache
def has_exact_int8() -> bool:
    """Without VNNI, oneDNN adds pairs of products in 16 bits, where they saturate silently."""
    if not (is_x86() and torch.backends.mkldnn.is_available()):
        return False
    with unrecorded():
        x = torch.full((32, 32), 255, dtype=torch.uint8, device="cpu")
        weight = torch.full_like(x, 127, dtype=torch.int8)
        ones = torch.ones(32, dtype=torch.float32, device="cpu")
        layer = (_ops.qlinear_prepack(weight, None), ones, ones.long() * 0, None)
        return bool((linear(x, UNSCALED, layer, None, NO_POST_OP) == 32 * 255 * 127).all())


def supports(x: Tensor) -> bool:
    is_plain = type(x) is Tensor and x.is_cpu and x.numel() > 0
    return is_plain and has_exact_int8() and bool(torch.backends.mkldnn.enabled)


class PackedLevels(onednn.PackedWeights):
    def for_int8_linear(self, weight: Tensor) -> Tensor:
        return self._fetch((), lambda: _ops.qlinear_prepack(weight, [64, weight.shape[1]]))

    def for_int8_convolution(
        self, weight: Tensor, scales: Tensor, geometry: Geometry, shape: Sequence[int]
    ) -> Tensor:
        return self._fetch(tuple(shape), lambda: pack_convolution(weight, scales, geometry, shape))


def pack_convolution(weight: Tensor, scales: Tensor, at: Geometry, shape: Sequence[int]) -> Tensor:
    return cast(Tensor, _ops.qconv_prepack(weight, scales, *UNSCALED, *_window(at), list(shape)))


Int8Layer = tuple[Tensor, Tensor, Tensor, Tensor | None]
"""Packed weights, their scales, their zero points (which must be 0), and a float bias."""


def _window(geometry: Geometry) -> tuple[Any, ...]:
    return geometry.stride, geometry.padding, geometry.dilation, geometry.groups


def _result(scaling: Scaling | None) -> tuple[Any, ...]:
    return (*UNSCALED, torch.float32) if scaling is None else (*scaling, None)


def linear(
    x: Tensor, scaling: Scaling, layer: Int8Layer, result: Scaling | None, post_op: PostOp
) -> Tensor:
    """`x` is contiguous uint8. So is the result, or float32 if it has no scaling."""
    y: Tensor = _ops.qlinear_pointwise.default(x, *scaling, *layer, *_result(result), *post_op)
    return y


def convolve(
    x: Tensor, layer: Int8Layer, geometry: Geometry, result: Scaling | None, post_op: PostOp
) -> Tensor:
    """Takes and gives channels-last images. A zero point for `x` would repack on each call."""
    rest = (*_window(geometry), *_result(result), *post_op)
    return cast(Tensor, _ops.qconv_pointwise.default(x, *UNSCALED, *layer, *rest))


def convolve_add_(
    other: Tensor, factor: float, x: Tensor, layer: Int8Layer, at: Geometry
) -> Tensor:
    """Writes the levels of other * factor + layer(x) over `other`. Both are channels-last."""
    packed, scales, zeros, bias = layer
    rest: tuple[Any, ...] = (*_window(at), *UNSCALED, None, factor, 0, "sum", None, None, [], None)
    y = _ops.qconv2d_pointwise.binary(x, *UNSCALED, packed, scales, zeros, other, bias, *rest)
    return cast(Tensor, y)


def max_pool(
    x: Tensor, kernel: Sequence[int], strides: Sequence[int], padding: Sequence[int]
) -> Tensor:
    """Of a channels-last uint8 image."""
    return cast(Tensor, _quantized.max_pool2d.default(x, kernel, strides, padding, (1, 1), False))


INT4_BLOCK_SIZES = (32, 64, 128, 256)
INT4_ROW_MULTIPLE = 16


def pack_int4(codes: Tensor) -> Tensor:
    """From a matrix of 0 to 15, a row for each output. The layout depends on the processor."""
    return cast(Tensor, _aten._convert_weight_to_int4pack_for_cpu(codes.int(), 1))


def int4_linear(x: Tensor, packed: Tensor, block_size: int, table: Tensor) -> Tensor:
    """In bfloat16, with sums in float32. A weight is (code - 8) * scale + shift.

    `table` holds that pair for each block and output.
    """
    return torch._weight_int4pack_mm_for_cpu(x, packed, block_size, table)


def pack_rows(codes: Tensor, bits: int, zero: int) -> Tensor:
    """A uint8 matrix of even width and 4 or 8 bits, for `sum_rows` to read as `codes - zero`."""
    if bits == 4:
        codes = codes[:, ::2] | (codes[:, 1::2] << 4)
    scaling = codes.new_tensor((1, -zero), dtype=torch.float16 if bits == 4 else torch.float32)
    return torch.cat((codes, scaling.view(torch.uint8).expand(len(codes), -1)), 1)


def sum_rows(
    packed: Tensor, bits: int, rows: Tensor, starts: Tensor, factors: Tensor | None
) -> Tensor:
    """In float32, a sum of rows times their factors for each run of `rows`."""
    if bits == 4:
        add_up = _quantized.embedding_bag_4bit_rowwise_offsets.default
    else:
        add_up = _quantized.embedding_bag_byte_rowwise_offsets.default
    return cast(Tensor, add_up(packed, rows, starts, False, 0, False, factors))
