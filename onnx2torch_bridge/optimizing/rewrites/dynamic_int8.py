"""Layers whose input is quantised at run time.

A product becomes one int8 kernel where that is exact. Convolutions and other products run in
float32 on the rounded input, which differs from integer sums only in the last bit.
"""

import operator
from dataclasses import replace as changed
from typing import Any

import torch
from torch import Tensor, fx

from ...ops.dtypes import FLOAT
from ...ops.math.elementwise import Add, Mul
from ...ops.nn.convolution import Conv
from ...ops.nn.windows import along
from ...ops.quantized.quantization import DynamicQuantizeLinear
from ...ops.quantized.quantized_layers import (
    ConvInteger,
    DynamicQuantizeMatMul,
    MatMulInteger,
    MatMulIntegerToFloat,
)
from ...ops.tensor.casting import Cast
from ..backends import fbgemm
from ..backends.quantized_operators import has_exact_int8
from ..graph import (
    Region,
    become,
    calls,
    insert,
    is_constant,
    nodes_calling,
    only_user,
    other_operand,
    padded,
    replace,
)
from ..kernels.dynamic_rounding import RoundDynamically
from ..kernels.float_layers import Linear
from ..kernels.int8_layers import DynamicLinear, Int8Convolution, Int8Linear, SmallDynamicLinear
from ..kernels.pointwise import Activation
from ..value_types import TYPE, type_of
from .affine import may_shift
from .int8_weights import BYTES, int8_fields, per_output


def fuse_dynamic_products(region: Region) -> None:
    for node in nodes_calling(region, Mul, MatMulIntegerToFloat, DynamicQuantizeMatMul):
        if calls(node, Mul):
            _from_scaled_product(node, *node.args)
        elif calls(node, DynamicQuantizeMatMul):
            _become_linear(node, *padded(node.args, 5))
        else:
            values, weight, scale, scales, zero, zeros, bias = padded(node.args, 7)
            _become_linear(node, _quantized(values, scale, zero), weight, scales, zeros, bias)


def fuse_int8_epilogues(region: Region) -> None:
    for node in nodes_calling(
        region, DynamicLinear, SmallDynamicLinear, Int8Linear, Int8Convolution
    ):
        while _take_epilogue(node):
            pass


def _from_scaled_product(node: Any, cast: Any, factor: Any) -> None:
    """Cast(MatMulInteger(...) or ConvInteger(...)) * (the input's scale * the weight's)."""
    if not calls(cast, Cast):
        cast, factor = factor, cast
    if not (calls(cast, Cast) and cast.target.to_ == FLOAT and calls(factor, Mul)):
        return
    if not calls(product := cast.args[0], MatMulInteger, ConvInteger):
        return
    values, weight, zero, zeros = padded(product.args, 4)
    scale, scales = factor.args if isinstance(factor.args[0], fx.Node) else factor.args[::-1]
    x = _quantized(values, scale, zero)
    if calls(product, MatMulInteger):
        _become_linear(node, x, weight, scales, zeros, None)
    elif x is not None and is_constant(scales, torch.float32):
        filters = _centred(weight, zeros, 0)
        if filters is not None and _every_window_meets_input(product.target, filters):
            sums = insert(node, Conv(**product.target.keywords()), _rounded(node, x), filters)
            sums.meta[TYPE] = type_of(cast)
            become(node, node.target, sums, scales)


def _every_window_meets_input(op: ConvInteger, weight: Tensor) -> bool:
    """A NaN reaches every result through the scale, and must do so through the input here."""
    try:
        window = op.window_of(weight)
    except ValueError:
        return False
    axes = zip(window.kernel, window.dilations, window.pads, strict=True)
    return all(max(pads) <= max(size - 1, (size - 1) // 2 * gap) for size, gap, pads in axes)


def _rounded(user: Any, x: Any) -> fx.Node:
    for other in x.users if isinstance(x, fx.Node) else ():
        if calls(other, RoundDynamically):
            return other
    rounded = insert(user, RoundDynamically(), x)
    rounded.meta[TYPE] = type_of(x)._replace(dtype=torch.float32)
    return rounded


def _centred(weight: Any, zeros: Any, axis: int) -> Tensor | None:
    """As float32, with the axis that counts the outputs first."""
    if not (is_constant(weight, *BYTES) and weight.ndim > 1):
        return None
    rows = weight.movedim(axis, 0)
    zeros = per_output(rows.new_zeros(()) if zeros is None else zeros, len(rows), rows.dtype)
    return None if zeros is None else (rows.float() - along(zeros, 0, rows.ndim)).contiguous()


def _quantized(*parts: Any) -> Any:
    """What these are the quantised values, the scale and the zero point of."""
    if not all(isinstance(part, fx.Node) and part.target is operator.getitem for part in parts):
        return None
    source = parts[0].args[0]
    is_whole = all(part.args == (source, index) for index, part in enumerate(parts))
    return source.args[0] if is_whole and calls(source, DynamicQuantizeLinear) else None


def _become_linear(node: Any, x: Any, weight: Any, scales: Any, zeros: Any, bias: Any) -> None:
    if x is None or getattr(weight, "ndim", 0) != 2:
        return
    outputs = weight.shape[1]
    if bias is not None and (bias := per_output(bias, outputs, torch.float32)) is None:
        return
    if (fields := int8_fields(weight, scales, zeros, 1)) and (cls := _int8_kernel(fields)):
        become(node, cls(**(fields if bias is None else {**fields, "bias": bias})), x)
        return
    matrix, scales = _centred(weight, zeros, 1), per_output(scales, outputs, torch.float32)
    if matrix is not None and scales is not None:
        become(node, Linear(weight=matrix * scales[:, None], bias=bias), _rounded(node, x))


def _int8_kernel(fields: dict[str, Any]) -> type[DynamicLinear] | None:
    if has_exact_int8():
        return DynamicLinear
    peak = fields["weight"].short().abs().max()
    is_small = peak <= fbgemm.LARGEST_SMALL_INT8 and not fields["is_doubled"]
    return SmallDynamicLinear if is_small and fbgemm.has_int8_product() else None


def _take_epilogue(node: Any) -> bool:
    layer, user = node.target, only_user(node)
    if layer.activation is not None or getattr(layer, "result", None) is not None:
        return False
    if calls(user, Activation) and user.target.name in layer.POST_OPS:
        node.target = changed(layer, activation=user.target)
    elif calls(user, Add) and not calls(node, Int8Convolution):
        bias = other_operand(user, node)
        if not (is_constant(bias, torch.float32) and bias.shape == layer.bias.shape):
            return False
        gain = (layer.weight.float().norm(dim=1) * layer.scales).abs().max().item()
        if not (bias.isfinite().all() and may_shift(layer.bias, bias, gain)):
            return False
        node.target = changed(layer, bias=layer.bias + bias)
    else:
        return False
    replace(user, node)
    return True
