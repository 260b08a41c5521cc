"""Float layers with the addition and the activation that follow them, and Linear among them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import isfinite
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from ..backends import onednn
from ..replay.recording import as_one_step, is_for_compiler, is_recording, unrecorded
from . import plain_product
from .base import Kernel, Product, joined
from .pointwise import Activation, may_overwrite, spreads_over

# A pair holds a limit for a size that may never come again, and one for a size that recurs. Each
# call to oneDNN costs tens of microseconds, and its code for a new size some hundreds.
_LEAST_PRODUCTS = (8_000_000, 400_000)
"""With fewer, torch's plain product is done before oneDNN's faster one has made up that time."""
_GROWTH_WORTH_A_CHECK = 2
"""From here on, it is quicker to look for NaN in the input than to pass over the result."""


@dataclass(eq=False, kw_only=True)
class Layer(Kernel):
    """activation(layer(x) + residual), where the residual is optional and may broadcast."""

    weight: Tensor
    bias: Tensor | None
    activation: Activation | None = None
    owns_residual: bool = False
    """Whether nothing else reads the residual afterwards."""
    packed: onednn.PackedWeights = field(init=False, default_factory=onednn.PackedWeights)
    fresh = True

    @cached_property
    def is_finite(self) -> bool:
        with unrecorded():
            return all(
                each is None or isfinite(each.sum(dtype=torch.float64))
                for each in (self.weight, self.bias)
            )

    def fused(
        self,
        layer: Callable[[onednn.PostOp, Tensor], Tensor],
        x: Tensor,
        residual: Tensor | None,
        growth: float,
    ) -> Tensor:
        """Runs the activation inside `layer`, unless a NaN would be lost there.

        `growth` is the size of the result as a multiple of the input's.
        """
        if self.activation and residual is None:
            if onednn.keeps_nan(self.activation.post_op, x.dtype):
                return layer(self.activation.post_op, x)
            if growth >= _GROWTH_WORTH_A_CHECK and self.is_finite and not is_for_compiler():
                return as_one_step(partial(self._fused_if_finite, layer, self.activation), x)
        return self.finish(layer(onednn.NO_POST_OP, x), residual)

    @staticmethod
    def _fused_if_finite(layer: Callable[..., Tensor], activation: Activation, x: Tensor) -> Tensor:
        if isfinite(x.sum()):
            return layer(activation.post_op, x)
        return activation.apply(layer(onednn.NO_POST_OP, x), in_place=True)

    def finish(self, y: Tensor, residual: Tensor | None) -> Tensor:
        """The steps that no kernel has taken on. `y` is the layer's own result."""
        if residual is not None:
            fits = (
                residual.dtype == y.dtype
                and spreads_over(residual.shape, y.shape)
                and may_overwrite(y)
            )
            y = y.add_(residual) if fits else y + residual
        return self.activation.apply(y, in_place=True) if self.activation else y

    def multiply(
        self, x: Tensor, weight: Tensor, residual: Tensor | None, activate: bool = True
    ) -> Tensor:
        """As a product along the last axis. `weight` is this layer's, as a matrix."""
        is_large = x.numel() * len(weight) >= _LEAST_PRODUCTS[is_recording()]
        fits = x.ndim > 1 and x.shape[-1] == weight.shape[1]
        if not (is_large and fits and onednn.multiplies_faster(x, weight)):
            y = plain_product.product(x, weight, self.bias)
            return self.finish(y, residual) if activate else y
        layer = self.on_onednn(self.packed.for_linear(weight))
        if not activate:
            return layer(onednn.NO_POST_OP, x.contiguous())
        return self.fused(layer, x.contiguous(), residual, weight.shape[0] / weight.shape[1])

    def on_onednn(self, packed: Tensor) -> Callable[[onednn.PostOp, Tensor], Tensor]:
        layer = partial(onednn.linear, packed, self.bias)
        return layer if is_recording() else partial(_on_rounded_rows, layer)


@dataclass(eq=False, kw_only=True)
class Linear(Layer, Product):
    _only_packed: Tensor | None = field(init=False, default=None)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self._only_packed is None:
            return self.multiply(x, self.weight, residual)
        outputs, inputs = self.weight.shape
        fits = x.ndim > 1 and x.shape[-1] == inputs and x.dtype == self.weight.dtype
        if not (fits and onednn.supports(x, x)):
            with unrecorded():
                weight = self._only_packed.to_dense()
            return self.finish(F.linear(x, weight, self.bias), residual)
        layer = self.on_onednn(self._only_packed)
        return self.fused(layer, x.contiguous(), residual, outputs / inputs)

    def __getstate__(self) -> tuple[dict[str, Any], bool]:
        if self._only_packed is None:
            return vars(self), False
        return vars(self) | {"weight": self._only_packed.to_dense(), "_only_packed": None}, True

    def __setstate__(self, state: tuple[dict[str, Any], bool]) -> None:
        vars(self).update(state[0])
        if state[1]:
            self.lay_out()

    def lay_out(self) -> None:
        """Keeps the weights in one form. A heavy matrix is worth oneDNN's call even for one row."""
        weight = self.weight
        is_heavy = weight.numel() >= plain_product.LEAST_HEAVY
        is_quicker = is_heavy and onednn.multiplies_faster(weight, weight)
        if is_quicker and (self.activation is None or self.is_finite):
            self._only_packed, self.weight = self.packed.for_linear(weight), weight.to("meta")
        else:
            self.weight = plain_product.laid_out(weight)

    def sibling_key(self) -> Any:
        return self.weight.dtype, self.weight.shape[1], self.activation

    def merged(self, siblings: list[Self]) -> tuple[Self, list[int]]:
        widths = [len(each.weight) for each in siblings]
        if any(each.bias is not None for each in siblings):
            siblings = [
                replace(each, bias=each.weight.new_zeros(width)) if each.bias is None else each
                for each, width in zip(siblings, widths, strict=True)
            ]
        return replace(self, **joined(siblings, "weight", "bias")), widths


def _on_rounded_rows(
    layer: Callable[[onednn.PostOp, Tensor], Tensor], post_op: onednn.PostOp, x: Tensor
) -> Tensor:
    rows = x.flatten(0, -2)
    extra = onednn.shortfall(len(rows), 8)
    if not extra or len(rows) < 4:
        return layer(post_op, x)
    y = layer(post_op, F.pad(rows, (0, 0, 0, extra)))
    return y[: len(rows)].view(*x.shape[:-1], -1)
