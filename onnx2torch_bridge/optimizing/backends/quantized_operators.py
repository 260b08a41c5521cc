"""torch's operators for 8- and 4-bit numbers. Callers ask `supports` first.

They take plain tensors, and not torch's quantized tensor types, which are deprecated.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor

from ...ops.nn.kernel_faults import sums_bytes_exactly
from ..replay.recording import unrecorded
from . import onednn, private
from .onednn import NO_POST_OP, Geometry, PostOp

POST_OPS_OF_LINEAR = ("relu", "gelu")
POST_OPS_OF_CONVOLUTION = ("relu", "hardtanh", "hardswish", "swish")

Scaling = tuple[float, int]
"""The scale and the zero point of a uint8 tensor."""
UNSCALED: Scaling = (1.0, 0)


def has_block_kernels() -> bool:
    return onednn.is_x86() and private.blocks() is not None


@cache
def has_exact_int8() -> bool:
    def multiply(x: Tensor, weight: Tensor) -> Tensor:
        ones = torch.ones(len(weight), dtype=torch.float32, device="cpu")
        layer = (private.int8().pack_linear(weight, None), ones, ones.long() * 0, None)
        return linear(x, UNSCALED, layer, None, NO_POST_OP)

    with unrecorded():
        is_there = onednn.has_kernels(torch.float32) and private.int8() is not None
        return is_there and sums_bytes_exactly(multiply, torch.uint8)


def supports(x: Tensor) -> bool:
    is_plain = type(x) is Tensor and x.is_cpu and x.numel() > 0
    return is_plain and has_exact_int8() and bool(torch.backends.mkldnn.enabled)


class PackedInt8Weights(onednn.PackedWeights):
    def for_int8_linear(self, weight: Tensor) -> Tensor:
        return self._fetch((), lambda: private.int8().pack_linear(weight, [64, weight.shape[1]]))

    def for_int8_convolution(
        self, weight: Tensor, scales: Tensor, geometry: Geometry, shape: Sequence[int]
    ) -> Tensor:
        return self._fetch(tuple(shape), lambda: pack_convolution(weight, scales, geometry, shape))


def pack_convolution(weight: Tensor, scales: Tensor, at: Geometry, shape: Sequence[int]) -> Tensor:
    return cast(
        Tensor,
        private.int8().pack_convolution(weight, scales, *UNSCALED, *_window(at), list(shape)),
    )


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
    y: Tensor = private.int8().linear(x, *scaling, *layer, *_result(result), *post_op)
    return y


def convolve(
    x: Tensor, layer: Int8Layer, geometry: Geometry, result: Scaling | None, post_op: PostOp
) -> Tensor:
    """Takes and gives channels-last images. A zero point for `x` would repack on each call."""
    rest = (*_window(geometry), *_result(result), *post_op)
    return cast(Tensor, private.int8().convolve(x, *UNSCALED, *layer, *rest))


def convolve_add_(
    other: Tensor, factor: float, x: Tensor, layer: Int8Layer, at: Geometry
) -> Tensor:
    """Rounds other * factor + layer(x) into `other`. Both are channels-last."""
    packed, scales, zeros, bias = layer
    rest: tuple[Any, ...] = (*_window(at), *UNSCALED, None, factor, 0, "sum", None, None, [], None)
    y = private.int8().convolve_add_(x, *UNSCALED, packed, scales, zeros, other, bias, *rest)
    return cast(Tensor, y)


def max_pool(
    x: Tensor, kernel: Sequence[int], strides: Sequence[int], padding: Sequence[int]
) -> Tensor:
    """Of a channels-last uint8 image."""
    return cast(Tensor, private.int8().max_pool(x, kernel, strides, padding, (1, 1), False))


INT4_BLOCK_SIZES = (32, 64, 128, 256)
INT4_ROWS = 16
"""The count of outputs must be a multiple of this."""


def pack_int4(codes: Tensor) -> Tensor:
    """From a matrix of 0 to 15, a row for each output. The layout depends on the processor.

    Rows are packed in runs of up to 64, so such parts of a matrix can be packed one at a time.
    """
    return cast(Tensor, private.blocks().pack_int4(codes.int(), 1))


def int4_linear(x: Tensor, packed: Tensor, block_size: int, table: Tensor) -> Tensor:
    """In bfloat16, with sums in float32. A weight is (code - 8) * scale + shift.

    `table` holds that pair for each block and output.
    """
    return cast(Tensor, private.blocks().int4_linear(x, packed, block_size, table))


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
    add_up = private.blocks().sum_4bit_rows if bits == 4 else private.blocks().sum_8bit_rows
    return cast(Tensor, add_up(packed, rows, starts, False, 0, False, factors))
