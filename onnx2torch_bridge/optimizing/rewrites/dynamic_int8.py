"""Products whose input is quantised at run time, each as one kernel."""

import operator
from dataclasses import replace as changed
from typing import Any

import torch
from torch import fx

from ...ops.dtypes import FLOAT
from ...ops.math.elementwise import Add, Mul
from ...ops.quantized.quantization import DynamicQuantizeLinear
from ...ops.quantized.quantized_layers import (
    DynamicQuantizeMatMul,
    MatMulInteger,
    MatMulIntegerToFloat,
)
from ...ops.tensor.casting import Cast
from ..graph import (
    Region,
    become,
    calls,
    is_constant,
    nodes_calling,
    only_user,
    other_operand,
    padded,
    replace,
)
from ..kernels.int8_layers import DynamicLinear, Int8Convolution, Int8Linear
from ..kernels.pointwise import Activation
from .affine import may_shift
from .int8_weights import int8_fields, per_output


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
    for node in nodes_calling(region, DynamicLinear, Int8Linear, Int8Convolution):
        while _take_epilogue(node):
            pass


def _from_scaled_product(node: Any, cast: Any, factor: Any) -> None:
    """Cast(MatMulInteger(...)) * (the input's scale * the weight's)."""
    if not calls(cast, Cast):
        cast, factor = factor, cast
    if not (calls(cast, Cast) and cast.target.to_ == FLOAT and calls(factor, Mul)):
        return
    if calls(product := cast.args[0], MatMulInteger):
        values, weight, zero, zeros = padded(product.args, 4)
        scale, scales = factor.args if isinstance(factor.args[0], fx.Node) else factor.args[::-1]
        _become_linear(node, _quantized(values, scale, zero), weight, scales, zeros, None)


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
    if (fields := int8_fields(weight, scales, zeros, 1)) is None:
        return
    if bias is not None:
        fields["bias"] = per_output(bias, weight.shape[1], torch.float32)
    if fields["bias"] is not None:
        become(node, DynamicLinear(**fields), x)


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
