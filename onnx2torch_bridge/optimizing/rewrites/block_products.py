"""MatMulNBits with constant weights, as a kernel that packs them once."""

from dataclasses import replace as changed
from typing import Any

import torch
from torch import Tensor, fx

from ...ops.quantized.block_quantization import MatMulNBits
from ..backends import quantized_operators as operators
from ..graph import become, nodes_calling
from ..kernels.block_products import BlockProduct, ExactBlockProduct, RoundedBlockProduct
from ..options import Options
from .int8_weights import is_constant
from .merging import merge_siblings


def pack_block_products(graph: fx.Graph, options: Options) -> None:
    for node in nodes_calling(graph, MatMulNBits):
        if operators.is_x86() and (kernel := _kernel(node.target, *node.args[1:])):
            become(node, kernel, node.args[0])
    for cls in (RoundedBlockProduct, ExactBlockProduct):
        merge_siblings(graph, cls, _kind, _merged)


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
    # As in the plain operator, float zero points keep the input from being rounded.
    is_rounded = op.accuracy_level == 4 and (zeros is None or zeros.dtype == torch.uint8)
    fits = op.block_size in operators.INT4_BLOCK_SIZES and op.N % operators.INT4_ROW_MULTIPLE == 0
    cls = RoundedBlockProduct if is_rounded and fits and op.bits == 4 else ExactBlockProduct
    return cls(
        plain=op,
        data=data.reshape(op.N, -1),
        scales=scales.reshape(op.N, -1),
        zero_points=None if zeros is None else zeros.reshape(op.N, -1),
        bias=bias,
    )


def _holds(value: Any, count: int, dtype: torch.dtype) -> bool:
    return is_constant(value, dtype) and value.numel() == count


def _kind(layer: BlockProduct) -> Any:
    op, zero_type = layer.plain, getattr(layer.zero_points, "dtype", None)
    return op.K, op.bits, op.block_size, op.accuracy_level, zero_type, layer.bias is None


def _merged(layers: list[BlockProduct]) -> tuple[BlockProduct, list[int]]:
    first, widths = layers[0], [layer.plain.N for layer in layers]
    joined: dict[str, Any] = {
        name: torch.cat([getattr(layer, name) for layer in layers])
        for name in ("data", "scales", "zero_points", "bias")
        if isinstance(getattr(first, name), Tensor)
    }
    plain = MatMulNBits(**{**first.plain.keywords(), "N": sum(widths)})
    return changed(first, plain=plain, **joined), widths
