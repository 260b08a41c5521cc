"""ONNX for the PyTorch operations that torch.onnx.export gets wrong, or lacks.

The exporter passes tensors as ir.Values that know their type and shape, and dtypes as numbers.
"""

from collections.abc import Callable, Sequence
from math import inf
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18

op: Any = opset18
_FLOAT = ir.DataType.FLOAT
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def translations() -> dict[Any, Callable[..., Any]]:
    aten = torch.ops.aten
    table: dict[Any, Callable[..., Any]] = {
        aten.amax.default: _amax,
        aten.amin.default: _amin,
        aten.hardsigmoid.default: _hard_sigmoid,
        aten.hardswish.default: _hard_swish,
        aten.linalg_matrix_norm.default: _matrix_norm,
        aten.linalg_vector_norm.default: _vector_norm,
        aten.log_softmax.int: _log_softmax,
        aten.softmax.int: _softmax,
        aten.sort.stable: _stable_sort,
        aten.squeeze.dim: _squeeze,
        aten.uniform.default: _uniform,
    }
    if hasattr(torch.ops.torchvision, "roi_pool"):  # Only once torchvision is imported.
        table[torch.ops.torchvision.roi_pool.default] = _roi_pool
    quantized = torch.ops.quantized_decomposed
    if hasattr(quantized, "quantize_per_tensor"):  # Only once torchao is imported.
        for overload in ("default", "tensor", "tensor2"):
            table[getattr(quantized.quantize_per_tensor, overload)] = _quantize
            table[getattr(quantized.dequantize_per_tensor, overload)] = _dequantize
        table[quantized.quantize_per_channel.default] = _quantize_per_channel
        table[quantized.choose_qparams.tensor] = _choose_qparams
    return table


def _number(value: float, dtype: Any) -> Any:
    """A bare Python float would pass through float32."""
    return op.Constant(value=ir.tensor(value, dtype=ir.DataType(dtype)))


def _cast(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else op.Cast(x, to=dtype)


def _asked_type(x: Any, dtype: int | None) -> Any:
    return x.dtype if dtype in (None, -1) else ir.DataType(dtype)


def _axes(x: Any, dim: Sequence[int] | None) -> Any:
    """None for all of them. PyTorch also lets a scalar have an axis 0."""
    return op.Constant(value_ints=list(dim)) if dim and len(x.shape) else None


def _amax(self: Any, dim: Sequence[int] | None = None, keepdim: bool = False) -> Any:
    return op.ReduceMax(self, _axes(self, dim), keepdims=keepdim)


def _amin(self: Any, dim: Sequence[int] | None = None, keepdim: bool = False) -> Any:
    return op.ReduceMin(self, _axes(self, dim), keepdims=keepdim)


def _hard_sigmoid(self: Any) -> Any:
    if self.dtype != ir.DataType.DOUBLE:  # An attribute holds a sixth only as a float32.
        return op.HardSigmoid(self, alpha=1 / 6, beta=0.5)
    zero, three, six = (_number(value, self.dtype) for value in (0.0, 3.0, 6.0))
    return op.Div(op.Clip(op.Add(self, three), zero, six), six)


def _hard_swish(self: Any) -> Any:
    is_double = self.dtype == ir.DataType.DOUBLE
    return op.Mul(self, _hard_sigmoid(self)) if is_double else op.HardSwish(self)


def _vector_norm(
    self: Any,
    ord: float = 2.0,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: int = -1,
) -> Any:
    """torch's loses `keepdim` without `dim`, fails on scalars, and overflows in float16."""
    result_type = _asked_type(self, dtype)
    wide = ir.DataType.FLOAT if result_type in _HALVES else result_type
    x = _cast(self, wide)
    axes = _axes(self, dim)
    if ord in (1, 2):
        norm = (op.ReduceL1 if ord == 1 else op.ReduceL2)(x, axes, keepdims=keepdim)
    elif ord in (inf, -inf):
        norm = (op.ReduceMax if ord > 0 else op.ReduceMin)(op.Abs(x), axes, keepdims=keepdim)
    elif ord == 0:
        is_counted = op.Not(op.Equal(x, _number(0.0, wide)))
        norm = op.ReduceSum(op.Cast(is_counted, to=wide), axes, keepdims=keepdim)
    else:
        total = op.ReduceSum(op.Pow(op.Abs(x), _number(ord, wide)), axes, keepdims=keepdim)
        norm = op.Pow(total, _number(1 / ord, wide))
    return norm if wide == result_type else op.Cast(norm, to=result_type)


def _matrix_norm(
    self: Any, ord: float, dim: Sequence[int] = (-2, -1), keepdim: bool = False, dtype: int = -1
) -> Any:
    """torch's turns float16 into float32."""
    if abs(ord) not in (1, inf):
        raise NotImplementedError(f"ONNX has no singular values for a matrix norm of order {ord}")
    sums = _vector_norm(self, 1, [dim[0] if abs(ord) == 1 else dim[1]], True, dtype)
    extreme = op.ReduceMax if ord > 0 else op.ReduceMin
    return extreme(sums, op.Constant(value_ints=list(dim)), keepdims=keepdim)


def _normalised(operator: Any, self: Any, dim: int, dtype: int | None) -> Any:
    """`dtype` applies to the input, where torch's exporter casts the result."""
    x = _cast(self, _asked_type(self, dtype))
    if len(self.shape):
        return operator(x, axis=dim)
    return op.Squeeze(operator(op.Unsqueeze(x, op.Constant(value_ints=[0])), axis=0))


def _softmax(self: Any, dim: int, dtype: int = -1) -> Any:
    return _normalised(op.Softmax, self, dim, dtype)


def _log_softmax(self: Any, dim: int, dtype: int = -1) -> Any:
    return _normalised(op.LogSoftmax, self, dim, dtype)


def _stable_sort(self: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """TopK puts equal values in the order of their indices."""
    if not len(self.shape):
        return op.Identity(self), _number(0, ir.DataType.INT64)
    axis = dim % len(self.shape)
    length = op.Shape(self, start=axis, end=axis + 1)
    return op.TopK(self, length, axis=axis, largest=descending, sorted=True)


def _squeeze(self: Any, dim: int) -> Any:
    """PyTorch keeps an axis that is longer than 1, where ONNX's Squeeze fails."""
    if len(self.shape) and self.shape[dim] == 1:
        return op.Squeeze(self, op.Constant(value_ints=[dim]))
    return op.Identity(self)


def _uniform(self: Any, low: float = 0.0, high: float = 1.0, generator: None = None) -> Any:
    if self.dtype not in _HALVES:
        return op.RandomUniformLike(self, low=float(low), high=float(high))
    drawn = op.RandomUniformLike(self, dtype=ir.DataType.FLOAT, low=float(low), high=float(high))
    return op.Cast(drawn, to=self.dtype)


def _roi_pool(input: Any, rois: Any, spatial_scale: float, height: int, width: int) -> Any:
    """The second result, which only the backward pass reads, is left out."""
    is_half = input.dtype in _HALVES
    wide = [op.Cast(each, to=ir.DataType.FLOAT) if is_half else each for each in (input, rois)]
    pooled = op.MaxRoiPool(*wide, pooled_shape=[height, width], spatial_scale=spatial_scale)
    return [op.Cast(pooled, to=input.dtype) if is_half else pooled]


def _scalar(given: Any, dtype: Any) -> Any:
    if not isinstance(given, ir.Value):
        return _number(given, dtype)
    return op.Squeeze(_cast(given, dtype))


def _quantize_within(
    input: Any, scale: Any, zero_point: Any, limits: tuple[Any, Any], dtype: int, **axis: int
) -> Any:
    """QuantizeLinear knows only its type's limits. Narrower ones go in front of it, since runtimes
    look for a DequantizeLinear right after it."""
    kind, x = ir.DataType(dtype), _cast(input, _FLOAT)
    if limits != (kind.min, kind.max):
        steps, offsets = scale, op.Cast(zero_point, to=_FLOAT)
        if axis:
            shape = op.Constant(value_ints=[-1] + [1] * (~axis["axis"] % len(input.shape)))
            steps, offsets = op.Reshape(steps, shape), op.Reshape(offsets, shape)
        low, high = (op.Mul(op.Sub(_scalar(each, _FLOAT), offsets), steps) for each in limits)
        x = op.Min(op.Max(x, low), high) if axis else op.Clip(x, low, high)
    return op.QuantizeLinear(x, scale, zero_point, **axis)


def _quantize(
    input: Any, scale: Any, zero_point: Any, quant_min: Any, quant_max: Any, dtype: int
) -> Any:
    """torch's ignores the limits, and takes a zero point only as a Python number."""
    scale, zero_point = _scalar(scale, _FLOAT), _scalar(zero_point, dtype)
    return _quantize_within(input, scale, zero_point, (quant_min, quant_max), dtype)


def _quantize_per_channel(
    input: Any, scales: Any, zero_points: Any, axis: int, quant_min: int, quant_max: int, dtype: int
) -> Any:
    scales, zero_points = _cast(scales, _FLOAT), _cast(zero_points, dtype)
    return _quantize_within(input, scales, zero_points, (quant_min, quant_max), dtype, axis=axis)


def _dequantize(
    input: Any,
    scale: Any,
    zero_point: Any,
    quant_min: Any,
    quant_max: Any,
    dtype: int,
    out_dtype: int | None = -1,
) -> Any:
    values = op.DequantizeLinear(input, _scalar(scale, _FLOAT), _scalar(zero_point, dtype))
    return values if out_dtype in (None, -1) else op.Cast(values, to=out_dtype)


def _choose_qparams(input: Any, quant_min: int, quant_max: int, eps: float, dtype: int) -> Any:
    """The scale and zero point that cover a tensor's values, and zero."""
    x, zero = _cast(input, _FLOAT), _number(0.0, _FLOAT)
    low = op.Min(op.ReduceMin(x, keepdims=False), zero)
    high = op.Max(op.ReduceMax(x, keepdims=False), zero)
    least, most = _number(quant_min, _FLOAT), _number(quant_max, _FLOAT)
    scale = op.Max(op.Div(op.Sub(high, low), op.Sub(most, least)), _number(eps, _FLOAT))
    zero_point = op.Clip(op.Sub(least, op.Round(op.Div(low, scale))), least, most)
    one = op.Constant(value_ints=[1])
    scale, zero_point = op.Reshape(scale, one), op.Reshape(zero_point, one)
    return op.Cast(scale, to=ir.DataType.DOUBLE), op.Cast(zero_point, to=ir.DataType.INT64)
