"""Activations as operators."""

from functools import cache, partial
from typing import Any

import torch
from torch import nn

from .table import Operators, expands

_PLAIN = {nn.ReLU: "Relu", nn.Sigmoid: "Sigmoid", nn.Tanh: "Tanh"}


@expands(*_PLAIN)
def _plain(out: Operators, layer: nn.Module, x: Any) -> Any:
    return out.add(_PLAIN[type(layer)], x)


@expands(nn.ReLU6)
def _relu6(out: Operators, layer: nn.ReLU6, x: Any) -> Any:
    return out.add("Clip", x, float(layer.min_val), float(layer.max_val))


@expands(nn.LeakyReLU)
def _leaky_relu(out: Operators, layer: nn.LeakyReLU, x: Any) -> Any:
    return out.add("LeakyRelu", x, alpha=float(layer.negative_slope))


@expands(nn.ELU)
def _elu(out: Operators, layer: nn.ELU, x: Any) -> Any:
    return out.add("Elu", x, alpha=float(layer.alpha))


@expands(nn.GELU)
def _gelu(out: Operators, layer: nn.GELU, x: Any) -> Any:
    return out.add("Gelu", x, approximate=layer.approximate)


@expands(nn.SiLU)
def _silu(out: Operators, layer: nn.SiLU, x: Any) -> Any:
    if out.source == "Swish":
        return out.add("Swish", x)
    return out.add("Mul", x, out.add("Sigmoid", x))


@expands(nn.Hardsigmoid)
def _hard_sigmoid(out: Operators, layer: nn.Module, x: Any) -> Any:
    return out.add("HardSigmoid", x, alpha=1 / 6)


@expands(nn.Hardswish)
def _hard_swish(out: Operators, layer: nn.Hardswish, x: Any) -> Any:
    if out.source == "Mul":
        return out.add("Mul", x, _hard_sigmoid(out, layer, x))
    return out.add("HardSwish", x)


@expands(nn.Mish)
def _mish(out: Operators, layer: nn.Mish, x: Any) -> Any:
    if out.source == "Mul":
        return out.add("Mul", x, out.add("Tanh", out.add("Softplus", x)))
    return out.add("Mish", x)


@expands(nn.Softmax, nn.LogSoftmax)
def _softmax(out: Operators, layer: nn.Softmax, x: Any) -> Any:
    out.require(layer.dim is not None)
    return out.add(type(layer).__name__, x, axis=layer.dim)


@expands(nn.PReLU)
def _prelu(out: Operators, layer: nn.PReLU, x: Any) -> Any:
    if layer.weight.numel() == 1:
        return out.add("PRelu", x, out.weight(layer.weight, made_by=_by_channel(out.rank and 2)))
    if out.rank is not None:
        return out.add("PRelu", x, out.weight(layer.weight, made_by=_by_channel(out.rank)))
    out.require(out.has_shapes)
    slope = out.weight(layer.weight, made_by=_by_channel(3))
    rows = out.add("PRelu", out.add("Reshape", x, (0, 0, -1)), slope)
    return out.add("Reshape", rows, out.add("Shape", x))


@cache
def _by_channel(rank: int | None) -> Any:
    """Shapes a slope for an input of this rank."""
    return partial(torch.reshape, shape=(-1, *(1,) * (rank - 2)) if rank else ())
