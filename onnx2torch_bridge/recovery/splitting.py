"""Splits torch's operators into steps that each apply one weight.

Two programs then look alike, though one calls `linear` and the other `matmul` and `add`. Each
function takes its aten operator's arguments, and returns NotImplemented if there is no split.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _affine(y: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = y if weight is None else y * weight
    return (scaled if bias is None else scaled + bias).to(y.dtype)


def _per_channel(y: Tensor, weight: Tensor | None, bias: Tensor | None, axes: int) -> Tensor:
    shape = (-1, *(1,) * axes)
    return _affine(y, *(None if each is None else each.reshape(shape) for each in (weight, bias)))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return _affine(x @ weight.t(), None, bias)


def _add_product(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    product = a @ b if alpha == 1 else (a @ b) * alpha
    return torch.add(product, bias, alpha=beta) if beta else product


def _add(a: Tensor, b: Tensor, *, alpha: float = 1) -> Any:
    return NotImplemented if alpha == 1 else a + b * alpha


def _addcmul(bias: Tensor, a: Tensor, b: Tensor, *, value: float = 1) -> Any:
    return torch.add(bias, a * b, alpha=value)


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Any:
    if bias is None:
        return NotImplemented
    return _per_channel(aten.convolution(x, weight, None, *rest[:6]), None, bias, weight.ndim - 2)


def _layer_norm(x: Tensor, shape: Any, weight: Any = None, bias: Any = None, *rest: Any) -> Any:
    if weight is None and bias is None:
        return NotImplemented
    return _affine(aten.layer_norm(x, shape, None, None, *rest), weight, bias)


def _rms_norm(x: Tensor, shape: Any, weight: Any = None, *rest: Any) -> Any:
    if weight is None:
        return NotImplemented
    return _affine(aten.rms_norm(x, shape, None, *rest), weight, None)


def _group_norm(x: Tensor, groups: int, weight: Any = None, bias: Any = None, *rest: Any) -> Any:
    if weight is None and bias is None:
        return NotImplemented
    return _per_channel(aten.group_norm(x, groups, None, None, *rest), weight, bias, x.ndim - 2)


def _norm_with_statistics(plain: Any) -> Callable[..., Any]:
    def split(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
        measures_input = rest[0]
        if not measures_input or all(each is None for each in (weight, bias, mean)):
            return NotImplemented
        return _per_channel(plain(x, None, None, None, None, *rest), weight, bias, x.ndim - 2)

    return split


def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Any = None, *rest: Any, **options: Any
) -> Any:
    if mask is not None and mask.dtype == torch.bool:
        mask = query.new_zeros(mask.shape).where(mask, -torch.inf)
    return aten._scaled_dot_product_attention_math(query, key, value, mask, *rest, **options)[0]


SPLITS: dict[Any, Callable[..., Any]] = {
    aten.linear.default: _linear,
    aten.addmm.default: _add_product,
    aten.baddbmm.default: _add_product,
    aten.add.Tensor: _add,
    aten.addcmul.default: _addcmul,
    aten.convolution.default: _convolution,
    aten._convolution.default: lambda x, weight, bias, *rest: aten.convolution(
        x, weight, bias, *rest[:6]
    ),
    aten.layer_norm.default: _layer_norm,
    aten.rms_norm.default: _rms_norm,
    aten.group_norm.default: _group_norm,
    aten.batch_norm.default: _norm_with_statistics(aten.batch_norm),
    aten.instance_norm.default: _norm_with_statistics(aten.instance_norm),
    aten.scaled_dot_product_attention.default: _attention,
}
