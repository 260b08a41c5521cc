"""MatMulNBits with constant weights, as a kernel that packs them once."""

from typing import Any

import torch

from ...ops.quantized.block_quantization import MatMulNBits
from ..backends import quantized_operators as operators
from ..graph import Region, become, is_constant, nodes_calling
from ..kernels.block_products import BlockProduct, ExactBlockProduct, RoundedBlockProduct
from ..weights import repack


def recognise_block_products(region: Region) -> None:
    for node in nodes_calling(region, MatMulNBits):
        if operators.has_block_kernels() and (kernel := _kernel(node.target, *node.args[1:])):
            become(node, kernel, node.args[0])


def pack_block_products(region: Region) -> None:
    repack(region, nodes_calling(region, BlockProduct), _packed)


def _packed(product: BlockProduct) -> RoundedBlockProduct | ExactBlockProduct:
    op = product.plain
    # As in the plain operator, float zero points keep the input from being rounded.
    has_float_zeros = is_constant(product.zero_points, torch.float32)
    is_rounded = op.accuracy_level == 4 and op.bits == 4 and not has_float_zeros
    fits = op.block_size in operators.INT4_BLOCK_SIZES and op.N % operators.INT4_ROWS == 0
    return RoundedBlockProduct(product) if is_rounded and fits else ExactBlockProduct(product)


def _kernel(
    op: MatMulNBits, data: Any, scales: Any, zeros: Any = None, g_idx: Any = None, bias: Any = None
) -> BlockProduct | None:
    if g_idx is not None or op.bits == 2 or op.K % op.block_size or op.N % 2 or not op.K * op.N:
        return None
    if not (
        _holds(data, op.N * op.K * op.bits // 8, torch.uint8)
        and _holds(scales, op.N * op.blocks, torch.float32)
        and (bias is None or (_holds(bias, op.N, torch.float32) and bias.ndim == 1))
        and (
            zeros is None
            or _holds(zeros, op.N * op.blocks, torch.float32)
            or _holds(zeros, op.N * -(-op.blocks * op.bits // 8), torch.uint8)
        )
    ):
        return None
    return BlockProduct(
        plain=op,
        data=data.reshape(op.N, -1),
        scales=scales.reshape(op.N, -1),
        zero_points=None if zeros is None else zeros.reshape(op.N, -1),
        bias=bias,
    )


def _holds(value: Any, count: int, dtype: torch.dtype) -> bool:
    return is_constant(value, dtype) and value.numel() == count
