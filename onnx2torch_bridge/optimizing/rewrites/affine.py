"""Folds BatchNorm, and scales and shifts by constants, into the layer before or after them."""

from dataclasses import replace as changed
from typing import Any

import torch
from torch import Tensor, fx, nn

from ...ops.math.elementwise import Add, Div, Mul, Sub
from ..graph import become, calls, nodes_calling, only_user, other_operand, replace
from ..kernels.float_layers import Convolution, Linear
from ..options import Options
from .activations import least_rank

Affine = tuple[Tensor, Tensor]
"""A scale and a shift in float64, with one element or one for each channel."""

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_ARITHMETIC = (Add, Sub, Mul, Div)


def fold_affine_steps(graph: fx.Graph, options: Options) -> None:
    for node in nodes_calling(graph, Convolution, Linear):
        # In half precision the folded weights would round, and might overflow.
        if node.target.weight.dtype in (torch.float32, torch.float64):
            while _fold_following(node):
                pass
            while _fold_preceding(node):
                pass


def _fold_following(node: Any) -> bool:
    layer, user = node.target, only_user(node)
    weight = layer.weight
    is_transposed = getattr(layer, "is_transposed", False)
    channels = layer.out_channels if is_transposed else len(weight)
    if (found := _affine(user, node, node, channels)) is None:
        return False
    scale, shift = found
    if is_transposed:
        by_group = scale.expand(channels).reshape(layer.groups, -1)
        factors = by_group.repeat_interleave(len(weight) // layer.groups, 0)
    else:
        factors = scale[:, None]
    bias = shift.expand(channels) if layer.bias is None else layer.bias * scale + shift
    if not _set_weights(node, _scaled(weight, factors), bias):
        return False
    replace(user, node)
    return True


def _fold_preceding(node: Any) -> bool:
    layer, source = node.target, node.args[0]
    if not calls(node, Convolution) or layer.is_transposed or not calls(source, *_ARITHMETIC):
        return False
    x = next((arg for arg in source.args if isinstance(arg, fx.Node)), None)
    if x is None or only_user(source) is not node:
        return False
    found = _affine(source, x, node, layer.in_channels)
    # The constant must not be what gives the input its rank or its channels.
    if found is None or other_operand(source, x).numel() > 1:
        return False
    if other_operand(source, x).ndim > least_rank(x):
        return False
    scale, shift = found
    weight, bias = layer.weight, layer.bias
    if shift.any():
        # Padding is not shifted. A large shift would cancel, and cost digits.
        if any(layer.padding) or shift.abs().max() > 16:
            return False
        gain = weight.flatten(1).sum(1, dtype=torch.float64) * shift
        bias = gain if bias is None else gain + bias
    if not _set_weights(node, _scaled(weight, scale[:, None]), bias):
        return False
    become(node, node.target, x)
    return True


def _scaled(weight: Tensor, factors: Tensor) -> Tensor:
    """`factors` lies along the first two axes."""
    if bool((factors == 1).all()):
        return weight
    return weight * factors.to(weight.dtype).reshape(*factors.shape, *(1,) * (weight.ndim - 2))


def _set_weights(node: Any, weight: Tensor, bias: Tensor | None) -> bool:
    bias = None if bias is None else bias.to(weight.dtype).contiguous()
    if not all(each is None or each.sum().isfinite() for each in (weight, bias)):
        return False
    node.target = changed(node.target, weight=weight, bias=bias)
    return True


def _affine(step: Any, x: fx.Node, layer: Any, channels: int) -> Affine | None:
    """What `step` does to `x`, if that is a scale and a shift along the channels of `layer`."""
    weight = layer.target.weight
    if not (weight.is_cpu or weight.is_cuda):  # Other devices may lack float64, or data.
        return None
    is_convolution = calls(layer, Convolution)
    if calls(step, *_BATCH_NORMS):
        fits = is_convolution and step.target.num_features == channels
        return _of_batch_norm(step.target) if fits else None
    if not calls(step, *_ARITHMETIC):
        return None
    constant = other_operand(step, x)
    if not isinstance(constant, Tensor) or constant.dtype != weight.dtype:
        return None
    trailing = weight.ndim - 2 if is_convolution else 0
    is_by_channel = constant.ndim > trailing and constant.shape[-1 - trailing] == channels
    if constant.ndim > least_rank(layer) or constant.numel() != (channels if is_by_channel else 1):
        return None
    values = constant.double().flatten()
    one, zero, is_first = values.new_ones(1), values.new_zeros(1), step.args[0] is x
    if calls(step, Add):
        return one, values
    if calls(step, Sub):
        return (one, -values) if is_first else (-one, values)
    if calls(step, Mul):
        return values, zero
    return (1 / values, zero) if is_first else None


def _of_batch_norm(norm: Any) -> Affine | None:
    if norm.running_mean is None:
        return None
    scale = (norm.running_var.double() + norm.eps).rsqrt()
    scale = scale if norm.weight is None else scale * norm.weight
    shift = -norm.running_mean * scale
    return scale, shift if norm.bias is None else shift + norm.bias
