"""Folds BatchNorm, and scales and shifts by constants, into the layer before or after them."""

from dataclasses import replace as changed
from math import isfinite
from typing import Any

import torch
from torch import Tensor, fx, nn

from ...ops.math.elementwise import Add, Div, Mul, Sub
from ..graph import Region, become, calls, nodes_calling, only_user, other_operand, replace
from ..kernels.convolution import Convolution
from ..kernels.float_layers import Linear
from ..kernels.pointwise import Activation
from ..value_types import is_scalar_for, type_of

Affine = tuple[Tensor, Tensor]
"""A scale and a shift in float64, with one element or one for each channel."""

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_ARITHMETIC = (Add, Sub, Mul, Div)
_WIDEST_SCALE = 2.0**24
"""Weights that were scaled further might have left the range in which they keep their digits."""
_LARGEST_SHIFT = 1024
"""As a multiple of the rest of the layer's result."""


def fold_affine_steps(region: Region) -> None:
    for node in nodes_calling(region, Convolution, Linear):
        # In half precision the folded weights would round, and might overflow.
        if node.target.weight.dtype in (torch.float32, torch.float64):
            while _fold_following(node):
                pass
            while _fold_preceding(node):
                pass


def may_shift(bias: Tensor, shift: Tensor, gain: float) -> bool:
    """Whether adding `shift` to a layer's bias gives what adding it to the result does.

    A shift that dwarfs the result rounds it, which (x + 12582912) - 12582912 does on purpose.
    `gain` is about the size of the result without its bias.
    """
    size = shift.abs().max()
    cancels = (bias + shift).abs().max() * _LARGEST_SHIFT < size
    return bool(size <= _LARGEST_SHIFT * max(gain, bias.abs().max().item()) and not cancels)


def _fold_following(node: Any) -> bool:
    layer, user = node.target, only_user(node)
    weight = layer.weight
    is_transposed = getattr(layer, "is_transposed", False)
    channels = layer.out_channels if is_transposed else len(weight)
    if (found := _affine(user, node, node, channels)) is None:
        return False
    scale, shift = found
    if scale.abs().max() > _WIDEST_SCALE:
        return False
    if is_transposed:
        by_group = scale.expand(channels).reshape(layer.groups, -1)
        factors = by_group.repeat_interleave(len(weight) // layer.groups, 0)
    else:
        factors = scale[:, None]
    bias = scale.new_zeros(channels) if layer.bias is None else layer.bias * scale
    if not _set_weights(node, _scaled(weight, factors), bias, shift):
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
    if found is None or not is_scalar_for(other_operand(source, x), x):
        return False
    scale, shift = found
    # Padding is not shifted, and a shift that cancels inside the layer costs digits.
    if shift.any() and (any(layer.padding) or shift.abs() > 16 or not _is_rounded_sum(x)):
        return False
    bias = scale.new_zeros(layer.out_channels) if layer.bias is None else layer.bias
    shift = layer.weight.flatten(1).sum(1, dtype=torch.float64) * shift
    weight = _scaled(layer.weight, scale[:, None])
    if scale.abs() < 1 / _WIDEST_SCALE or not _set_weights(node, weight, bias, shift):
        return False
    become(node, node.target, x)
    return True


def _is_rounded_sum(value: Any) -> bool:
    """If so, it has already lost the digits that a model's input may still have."""
    while calls(value, Activation, *_ARITHMETIC) and len(value.all_input_nodes) == 1:
        (value,) = value.all_input_nodes
    return calls(value, Convolution)


def _scaled(weight: Tensor, factors: Tensor) -> Tensor:
    """`factors` lies along the first two axes."""
    if bool((factors == 1).all()):
        return weight
    return weight * factors.to(weight.dtype).reshape(*factors.shape, *(1,) * (weight.ndim - 2))


def _set_weights(node: Any, weight: Tensor, bias: Tensor, shift: Tensor) -> bool:
    gain = torch.linalg.vector_norm(weight).item() / len(bias) ** 0.5
    total = (bias + shift).to(weight.dtype)
    if not (isfinite(gain) and total.isfinite().all() and may_shift(bias, shift, gain)):
        return False
    node.target = changed(node.target, weight=weight, bias=total if total.any() else None)
    return True


def _affine(step: Any, x: fx.Node, layer: Any, channels: int) -> Affine | None:
    """What `step` does to `x`, if that is a scale and a shift along the channels of `layer`."""
    weight = layer.target.weight
    # Other devices may lack float64, or data.
    if not (weight.is_cpu or weight.is_cuda) or not weight.numel():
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
    rank = weight.ndim if is_convolution else type_of(layer).rank or 1
    if constant.ndim > rank or constant.numel() != (channels if is_by_channel else 1):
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
