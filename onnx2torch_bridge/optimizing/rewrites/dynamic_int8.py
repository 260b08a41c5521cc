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
from ..graph import STRETCH, become, calls, nodes_calling, only_user, other_operand, replace
from ..kernels.int8_layers import DynamicLinear, Int8Convolution, Int8Linear
from ..kernels.pointwise import Activation
from ..options import Options
from .int8_weights import int8_fields, is_constant, padded, per_output
from .merging import merge_siblings


def fuse_dynamic_products(graph: fx.Graph, options: Options) -> None:
    for node in nodes_calling(graph, Mul, MatMulIntegerToFloat, DynamicQuantizeMatMul):
        if calls(node, Mul):
            _from_scaled_product(node, *node.args)
        elif calls(node, DynamicQuantizeMatMul):
            _become_linear(node, *padded(node.args, 5))
        else:
            levels, weight, scale, scales, zero, zeros, bias = padded(node.args, 7)
            _become_linear(node, _quantized(node, levels, scale, zero), weight, scales, zeros, bias)
    for node in nodes_calling(graph, DynamicLinear, Int8Linear, Int8Convolution):
        while _take_epilogue(node):
            pass
    merge_siblings(graph, DynamicLinear, _kind, _merged)
    for node in nodes_calling(graph, DynamicLinear):
        if calls(source := node.args[0], DynamicLinear) and only_user(source) is node:
            node.target = changed(node.target, owns_input=True)


def _from_scaled_product(node: Any, cast: Any, factor: Any) -> None:
    """Cast(MatMulInteger(...)) * (the input's scale * the weight's)."""
    if not calls(cast, Cast):
        cast, factor = factor, cast
    if not (calls(cast, Cast) and cast.target.to_ == FLOAT and calls(factor, Mul)):
        return
    if calls(product := cast.args[0], MatMulInteger):
        levels, weight, zero, zeros = padded(product.args, 4)
        scale, scales = factor.args if isinstance(factor.args[0], fx.Node) else factor.args[::-1]
        _become_linear(node, _quantized(node, levels, scale, zero), weight, scales, zeros, None)


def _quantized(user: Any, *parts: Any) -> Any:
    """What these are the levels, the scale and the zero point of, if it cannot have changed."""
    if not all(isinstance(part, fx.Node) and part.target is operator.getitem for part in parts):
        return None
    source = parts[0].args[0]
    is_whole = all(part.args == (source, index) for index, part in enumerate(parts))
    if is_whole and calls(source, DynamicQuantizeLinear):
        return source.args[0] if source.meta[STRETCH] == user.meta[STRETCH] else None
    return None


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
        node.target = changed(layer, bias=layer.bias + bias)
    else:
        return False
    replace(user, node)
    return True


def _kind(layer: DynamicLinear) -> Any:
    return layer.weight.shape[1], layer.is_doubled, layer.activation


def _merged(layers: list[DynamicLinear]) -> tuple[DynamicLinear, list[int]]:
    joined: dict[str, Any] = {
        name: torch.cat([getattr(layer, name) for layer in layers])
        for name in ("weight", "scales", "bias")
    }
    return changed(layers[0], **joined), [len(layer.weight) for layer in layers]
