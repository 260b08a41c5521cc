"""Statically quantised layers, in QDQ or QOperator form, as int8 kernels on uint8 values."""

from typing import Any

import torch
from torch import Tensor, fx

from ...ops import dtypes
from ...ops.math.linear_algebra import Gemm, MatMul
from ...ops.nn.convolution import Conv
from ...ops.quantized import quantization as q
from ...ops.quantized.qlinear import QLinearAdd
from ...ops.quantized.quantized_layers import QGemm, QLinearConv, QLinearMatMul
from ...ops.tensor.indexing import Gather
from ..backends.quantized_operators import has_exact_int8
from ..graph import Region, become, calls, insert, is_constant, nodes_calling, padded
from ..kernels.int8_layers import Int8Convolution, Int8Linear
from ..kernels.quantized_values import Dequantize, Grid, Quantize, QuantizedAdd, SwapSignedness
from .int8_weights import BYTES, int8_fields, per_output

_QUANTIZERS = (q.QuantizeLinear, q.MicrosoftQuantizeLinear, q.FakeQuantize)
_DEQUANTIZERS = (q.DequantizeLinear, q.MicrosoftDequantizeLinear)


def gather_before_dequantizing(region: Region) -> None:
    """Keeps a table quantised, by dequantising only the rows that are looked up."""
    for node in nodes_calling(region, Gather):
        table, indices = node.args
        if not calls(table, q.DequantizeLinear) or table.all_input_nodes:
            continue
        values, scale, *zero = table.args
        has_one_scale = scale.shape in ((), (1,)) and all(z is None or z.numel() == 1 for z in zero)
        if has_one_scale and not values.is_floating_point():
            become(node, table.target, insert(node, node.target, values, indices), scale, *zero)
    # The plain operator works in place. A recording cannot, on rows that it knows ahead.
    for node in nodes_calling(region, q.DequantizeLinear):
        if calls(node.args[0], Gather):
            _dequantize(node, *node.args)


def recognise_static_layers(region: Region) -> None:
    for node in list(region.nodes):
        recognise = _RECOGNISERS.get(type(node.target))
        if recognise and isinstance(node.args[0], fx.Node) and has_exact_int8():
            recognise(node, *node.args)


def _grid(scale: Any, zero: Any) -> Grid | None:
    """For int8, that of the same values held as uint8."""
    if not (is_constant(scale, torch.float32) and is_constant(zero, *BYTES)):
        return None
    if not ({scale.shape, zero.shape} <= {(), (1,)} and 1e-30 < scale.item() < 1e30):
        return None
    return Grid(scale.item(), int(zero) + 128 * (zero.dtype == torch.int8))


def _unsigned(user: Any, x: Any, zero: Any) -> Any:
    if zero.dtype == torch.uint8:
        return x
    return x.args[0] if calls(x, SwapSignedness) else insert(user, SwapSignedness(), x)


def _give(node: Any, zero: Tensor | None, kernel: Any, *args: Any) -> None:
    """Makes the node the kernel's result, in the type of this zero point."""
    if zero is not None and zero.dtype == torch.int8:
        kernel, args = SwapSignedness(), (insert(node, kernel, *args),)
    become(node, kernel, *args)


def _quantize(node: Any, x: Any, scale: Any, zero: Any = None) -> None:
    op = node.target
    is_byte = op.quantized_type in (0, dtypes.UINT8, dtypes.INT8)
    if zero is None and is_byte:
        zero = torch.zeros((), dtype=dtypes.torch_dtype(op.quantized_type or dtypes.UINT8))
    is_float = {op.precision, getattr(op, "dequantized_dtype", 0)} <= {0, dtypes.FLOAT}
    if not (is_byte and is_float and (grid := _grid(scale, zero))):
        return
    nan = op.quantize(scale * torch.nan, scale, zero)
    kernel = Quantize(grid, int(nan) + 128 * (zero.dtype == torch.int8))
    if calls(node, q.FakeQuantize):
        become(node, Dequantize(grid), insert(node, kernel, x))
    else:
        _give(node, zero, kernel, x)


def _dequantize(node: Any, x: Any, scale: Any, zero: Any = None) -> None:
    if node.target.made_dtype == torch.float32 and (grid := _grid(scale, zero)):
        become(node, Dequantize(grid), _unsigned(node, x, zero))


def _layer(
    node: Any, grid: Grid, weights: tuple[Any, ...], axis: int, bias: Any, result: Grid | None
) -> Int8Linear | Int8Convolution | None:
    """`weights` are quantised values, scales and zero points. An int32 bias has the sums' scale."""
    is_convolution = calls(node, Conv, QLinearConv)
    if getattr(weights[0], "ndim", 0) not in ((3, 4) if is_convolution else (2,)):
        return None
    if (fields := int8_fields(weights[0], weights[1], weights[2], axis)) is None:
        return None
    weight, scales = fields["weight"], fields["scales"].double() * grid.scale
    shift = -grid.zero * weight.flatten(1).sum(1) * scales
    if bias is not None:
        if (vector := per_output(bias, len(weight), torch.int32, torch.float32)) is None:
            return None
        shift += vector if vector.is_floating_point() else vector.double() * weights[1] * grid.scale
    fields.update(scales=scales.float(), bias=shift.float(), result=result)
    if not is_convolution:
        return Int8Linear(**fields)
    try:
        window = node.target.window_of(weights[0])
    except ValueError:
        return None
    if len(weight) % node.target.group or any(min(pair) < 0 for pair in window.pads):
        return None
    return Int8Convolution(**fields, window=window, groups=node.target.group, zero=grid.zero)


def _output_axis(node: Any) -> int | None:
    """Of the weights. None for a product that is more than x @ w + bias."""
    if calls(node, Gemm, QGemm):
        op = node.target
        is_plain = op.alpha == getattr(op, "beta", 1) == 1 and not op.transA
        return (0 if op.transB else 1) if is_plain else None
    return 0 if calls(node, Conv, QLinearConv) else 1


def _between_dequantizers(node: Any, x: Any, weight: Any, bias: Any = None) -> None:
    axis = _output_axis(node)
    if axis is None or not calls(x, Dequantize):
        return
    if (weights := _quantized_constant(weight)) is None:
        return
    values, scale, _ = weights
    is_per_output = weight.target.axis in (axis, axis - values.ndim) or scale.numel() == 1
    if weight.target.block_size or not is_per_output:
        return
    if _quantized_constant(bias):
        bias = bias.target.forward(*bias.args)
    if layer := _layer(node, x.target.grid, weights, axis, bias, None):
        become(node, layer, x.args[0])


def _quantized_constant(value: Any) -> tuple[Any, ...] | None:
    """The quantised values, scales and zero points that a constant float32 is made from."""
    if not calls(value, q.FakeQuantize, *_DEQUANTIZERS) or value.all_input_nodes:
        return None
    op, (data, scale, zero) = value.target, padded(value.args, 3)
    if getattr(op, "dequantize", op).made_dtype != torch.float32:
        return None
    if calls(value, q.FakeQuantize):
        data = op.quantize(data, scale, zero)
    return data, scale, zero


def _qoperator(node: Any, x: Any, scale: Any, zero: Any, *rest: Any) -> None:
    weights, rest = rest[:3], padded(rest[3:], 3)
    y_scale, y_zero, bias = (*rest[1:], rest[0]) if calls(node, QGemm) else rest
    axis, grid, result = _output_axis(node), _grid(scale, zero), _grid(y_scale, y_zero)
    if axis is None or not grid or not (result or (y_scale is None and y_zero is None)):
        return
    if layer := _layer(node, grid, weights, axis, bias, result):
        _give(node, y_zero, layer, _unsigned(node, x, zero))


def _add(node: Any, *args: Any) -> None:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = padded(args, 8)
    first, second, result = _grid(a_scale, a_zero), _grid(b_scale, b_zero), _grid(scale, zero)
    if first and second and result:
        sides = (_unsigned(node, a, a_zero), _unsigned(node, b, b_zero))
        _give(node, zero, QuantizedAdd(first, second, result), *sides)


_RECOGNISERS: dict[type, Any] = {
    **dict.fromkeys(_QUANTIZERS, _quantize),
    **dict.fromkeys(_DEQUANTIZERS, _dequantize),
    **dict.fromkeys((Conv, Gemm, MatMul), _between_dequantizers),
    **dict.fromkeys((QLinearConv, QLinearMatMul, QGemm), _qoperator),
    QLinearAdd: _add,
}
