"""Linear layers and convolutions, with the addition and the activation that follow them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import isfinite, prod
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from ...ops.nn.kernel_faults import has_empty_windows, misreads_one_column
from ..backends import onednn
from ..replay.recording import as_one_step, is_for_compiler, is_recording, may_compile, unrecorded
from . import winograd
from .base import Kernel, Product, channels_first, joined
from .pointwise import Activation, may_overwrite, spreads_over

_LEAST_PRODUCTS = 200_000
"""A call to oneDNN costs 10 us, in which torch's plain kernel does about this many."""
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

    def multiply(self, x: Tensor, weight: Tensor, residual: Tensor | None) -> Tensor:
        """As a product along the last axis. `weight` is this layer's, as a matrix."""
        is_small = x.numel() * weight.shape[0] < _LEAST_PRODUCTS
        fits = x.ndim > 1 and x.shape[-1] == weight.shape[1]
        if is_small or not fits or not onednn.supports(x, weight):
            return self.finish(F.linear(x, weight, self.bias), residual)
        layer = partial(onednn.linear, self.packed.for_linear(weight), self.bias)
        return self.fused(layer, x.contiguous(), residual, weight.shape[0] / weight.shape[1])


@dataclass(eq=False, kw_only=True)
class Linear(Layer, Product):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.multiply(x, self.weight, residual)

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


@dataclass(eq=False, kw_only=True)
class Convolution(Layer):
    """Over any number of axes. On oneDNN, results have their channels last in memory."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    output_padding: tuple[int, ...] | None = None
    """None unless it is transposed."""

    def __post_init__(self) -> None:
        self.is_transposed = self.output_padding is not None
        rows, columns, *self.kernel = self.weight.shape
        sides = (
            (rows, columns * self.groups) if self.is_transposed else (columns * self.groups, rows)
        )
        self.in_channels, self.out_channels = sides
        self.is_pointwise = (
            prod((*self.kernel, *self.stride, self.groups)) == 1
            and not any(self.padding)
            and not self.is_transposed
        )
        is_dense = prod((*self.stride, *self.dilation, self.groups)) == 1
        self.suits_winograd = is_dense and not self.is_transposed and winograd.suits(self.weight)
        # Compiled as a whole, networks of heavy 1-D convolutions run slower than they do eagerly.
        is_heavy_signal = self.weight.ndim == 3 and self.weight.numel() >= 2**17
        self.blocks_compilation = self.suits_winograd or is_heavy_signal
        self._transformed = onednn.PackedWeights()
        # oneDNN takes a signal as an image of one row.
        lead = (1,) * (2 - len(self.kernel))
        none = (0,) * len(lead)
        self.geometry = onednn.Geometry(
            none + self.padding,
            lead + self.stride,
            lead + self.dilation,
            self.groups,
            self.output_padding and none + self.output_padding,
        )

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if x.ndim != self.weight.ndim:
            raise ValueError(f"the input has rank {x.ndim}, and the weight {self.weight.ndim}")
        shape = self.output_shape(x)
        fits = x.ndim <= 4 and x.shape[1] == self.in_channels and min(shape) > 0
        if not fits or self._meets_a_fault(x, shape) or not onednn.supports(x, self.weight):
            return self.finish(self._plain(x), residual)
        is_alike = residual is None or (residual.shape, residual.dtype) == (shape, x.dtype)
        if self._is_tiny(shape):
            return self.finish(self._by_gathering(x), residual)
        if x.ndim == 3 and not self.is_pointwise and not is_recording():
            y = self._fast(_lengthened(x), activate=residual is None)[..., : shape[2]]
            return y if residual is None else self.finish(y, residual)
        may_tile = self.suits_winograd and may_compile() and self.is_finite
        if may_tile and is_alike and winograd.pays(shape):
            return self._by_winograd(x, residual)
        if residual is None:
            return self._fast(x, activate=True)
        # The compiler fuses additions itself, and cannot trace the fused operator. With groups,
        # that operator does not always work.
        if not is_alike or is_for_compiler() or self.groups > 1 or self.is_transposed:
            return self.finish(self._fast(x, activate=False), residual)
        image, in_place = channels_last_of(x), self.owns_residual and may_overwrite(residual)
        y = onednn.convolve_add(
            *self._packed_for(image), image, channels_last_of(residual), in_place
        )
        return self.finish(y if x.ndim == 4 else y.squeeze(2), None)

    def output_shape(self, x: Tensor) -> tuple[int, ...]:
        sizes = []
        for axis, size in enumerate(x.shape[2:]):
            reach = (self.kernel[axis] - 1) * self.dilation[axis] - 2 * self.padding[axis]
            if self.output_padding is None:
                sizes.append((size - reach - 1) // self.stride[axis] + 1)
            else:
                sizes.append((size - 1) * self.stride[axis] + reach + self.output_padding[axis] + 1)
        return x.shape[0], self.out_channels, *sizes

    def _image_weight(self) -> Tensor:
        return self.weight if self.weight.ndim == 4 else self.weight.unsqueeze(2)

    def _by_winograd(self, x: Tensor, residual: Tensor | None) -> Tensor:
        images = [each.movedim(1, 3).contiguous() for each in (x, residual) if each is not None]
        layer = (self.weight, self.bias, self.padding, self.activation, self._transformed)
        with unrecorded():
            kernel = winograd.Winograd(images[0].shape, *layer)
        return as_one_step(partial(self._tiled_if_finite, kernel), *images).movedim(3, 1)

    def _tiled_if_finite(self, kernel: winograd.Winograd, *images: Tensor) -> Tensor:
        """The transforms would spread a NaN over its tile, and make one of an infinity."""
        if isfinite(images[0].sum()):
            return kernel(*images)
        return self(*(each.movedim(3, 1) for each in images)).movedim(1, 3).contiguous()

    def _meets_a_fault(self, x: Tensor, shape: tuple[int, ...]) -> bool:
        is_one_column = 1 in (x.shape[-1], shape[-1]) and misreads_one_column(self.stride)
        is_faulty = is_one_column or has_empty_windows(self.kernel, self.dilation, self.padding)
        return is_faulty and not self._is_tiny(shape)

    def _is_tiny(self, shape: tuple[int, ...]) -> bool:
        products = prod(shape) * prod(self.weight.shape[1:])
        is_dense = prod((*self.dilation, self.groups)) == 1 and not self.is_transposed
        return (
            is_dense
            and products < 2 * _LEAST_PRODUCTS
            and len(self.kernel) == 1
            and not self.is_pointwise
        )

    def _by_gathering(self, x: Tensor) -> Tensor:
        """A signal's windows as the rows of a matrix."""
        padded = torch.constant_pad_nd(x, self.padding * 2) if any(self.padding) else x
        windows = padded.unfold(2, *self.kernel, *self.stride).transpose(1, 2).flatten(2)
        return F.linear(windows, self.weight.flatten(1), self.bias).transpose(1, 2)

    def _plain(self, x: Tensor) -> Tensor:
        window = (self.stride, self.padding, self.dilation, self.is_transposed)
        extra = self.output_padding or (0,) * len(self.kernel)
        return torch.convolution(
            channels_first(x), self.weight, self.bias, *window, extra, self.groups
        )

    def _fast(self, x: Tensor, activate: bool) -> Tensor:
        if self.is_pointwise and activate:
            return self.multiply(x.movedim(1, -1), self.weight.flatten(1), None).movedim(-1, 1)
        image = channels_last_of(x)
        layer = partial(onednn.convolve, *self._packed_for(image))
        growth = self.out_channels / self.in_channels / prod(self.stride)
        y = self.fused(layer, image, None, growth) if activate else layer(onednn.NO_POST_OP, image)
        return y if x.ndim == 4 else y.squeeze(2)

    def _packed_for(self, image: Tensor) -> tuple[Tensor, Tensor | None, onednn.Geometry]:
        packed = self.packed.for_convolution(
            self._image_weight, self.geometry, image.shape, is_recording()
        )
        return packed, self.bias, self.geometry


def _lengthened(x: Tensor) -> Tensor:
    """Zeros up to one of four lengths an octave. oneDNN generates code for each length it sees."""
    length = x.shape[2]
    extra = -length % (1 << max(length.bit_length() - 3, 3))
    return F.pad(x.mT, (0, 0, 0, extra)).mT if extra else x


def channels_last_of(x: Tensor) -> Tensor:
    """As an image. Axes of size 1 get their strides too, as torch reads the layout from those."""
    image = x if x.ndim == 4 else x.unsqueeze(2)
    image = image.contiguous(memory_format=torch.channels_last)
    if is_for_compiler():  # It lays tensors out itself.
        return image
    _, channels, height, width = image.shape
    strides = (height * width * channels, 1, width * channels, channels)
    return image if image.stride() == strides else image.as_strided(image.shape, strides)
