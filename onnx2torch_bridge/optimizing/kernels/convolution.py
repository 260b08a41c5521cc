"""Float convolutions: as matrix products, on oneDNN, or as Winograd's, whichever suits the size."""

from dataclasses import dataclass
from functools import partial
from math import isfinite, prod
from typing import Any

import torch
from torch import Tensor

from ...ops.nn.kernel_faults import has_empty_windows, misreads_one_column
from ..backends import onednn
from ..replay.recording import as_one_step, is_for_compiler, is_recording, may_compile, unrecorded
from . import plain_product, winograd
from .base import channels_first
from .float_layers import Layer
from .pointwise import may_overwrite

# A pair holds a limit for a size that may never come again, and one for a size that recurs.
_MOST_GATHERED = (400_000, 30_000)
"""Copying so many elements into the rows of a matrix takes as long as calling oneDNN."""
_LEAST_CONVOLVED = 4_000_000
"""From so many products on, a convolution on packed weights saves more than its call costs."""
_LEAST_WORTH_PACKING = 1 << 16
"""MKL packs a matrix on every call, which is slow once that no longer stays in the cache."""
_LEAST_RELEASED = 1 << 14
"""Fewer weights are not worth unpacking again."""
_FEW_SIZES = 4
"""A convolution that has met more rounds its width up, or oneDNN would keep code for each."""
_MOST_WIDENED = (1 << 20, 200_000_000)
"""With more input elements, or more products, the added columns cost more than that code does."""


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
        self.is_product = self.groups == 1 and not self.is_transposed
        self.is_pointwise = (
            self.is_product and prod((*self.kernel, *self.stride)) == 1 and not any(self.padding)
        )
        self._suits_onednn = self.weight.ndim <= 4 and onednn.supports(self.weight, self.weight)
        self._plain_matrix: Tensor | None = None
        self._last_packed: Tensor | None = None
        self._sizes_met: set[torch.Size] = set()
        if self._suits_onednn and self.is_product:
            self._hold(self.weight)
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

    def __getstate__(self) -> dict[str, Any]:
        if self._last_packed is None:
            return vars(self)
        matrix = self._matrix()
        plain = {"weight": self._as_weight(matrix), "_plain_matrix": matrix, "_last_packed": None}
        return vars(self) | plain

    def _hold(self, weight: Tensor) -> Tensor:
        """With channels last it is a matrix for gathered windows, and oneDNN packs it quickly."""
        lay_out = plain_product.laid_out if self.is_pointwise else Tensor.contiguous
        self._plain_matrix = matrix = lay_out(weight.movedim(1, -1).flatten(1))
        self.weight = self._as_weight(matrix)
        return matrix

    def _as_weight(self, matrix: Tensor) -> Tensor:
        return matrix.view(self.out_channels, *self.kernel, self.in_channels).movedim(-1, 1)

    def _matrix(self) -> Tensor:
        """While a size recurs only packed weights are kept, and a new size unpacks them."""
        if (matrix := self._plain_matrix) is not None:
            return matrix
        assert self._last_packed is not None
        with unrecorded():
            return self._hold(self._last_packed.to_dense().reshape(self.weight.shape))

    def _plain_weight(self) -> Tensor:
        is_matrix = self._suits_onednn and self.is_product
        return self._as_weight(self._matrix()) if is_matrix else self.weight

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if x.ndim != self.weight.ndim:
            raise ValueError(f"the input has rank {x.ndim}, and the weight {self.weight.ndim}")
        shape = self.output_shape(x)
        fits = self._suits_onednn and x.shape[1] == self.in_channels and min(shape) > 0
        if not (fits and x.dtype == self.weight.dtype and onednn.supports(x, x)):
            return self.finish(self._plain(x), residual)
        if self._is_better_as_product(x, shape, residual is not None):
            return self._as_product(x, residual)
        if self._meets_a_fault(x, shape):
            return self.finish(self._plain(x), residual)
        is_alike = residual is None or (residual.shape, residual.dtype) == (shape, x.dtype)
        is_one_signal = x.ndim == 3 and len(x) == 1 and self.is_product and self.stride == (1,)
        if is_one_signal and is_alike and not (is_recording() or onednn.multiplies_faster(x, x)):
            return self._by_taps(x, residual, shape[2])
        may_tile = self.suits_winograd and may_compile() and self.is_finite
        if may_tile and is_alike and winograd.pays(shape):
            return self._by_winograd(x, residual)
        if self._sizes_keep_changing(x, shape):
            return self._on_rounded_width(x, residual, shape[-1])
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
        weight = self._plain_weight()
        return weight if weight.ndim == 4 else weight.unsqueeze(2)

    def _by_winograd(self, x: Tensor, residual: Tensor | None) -> Tensor:
        images = [each.movedim(1, 3).contiguous() for each in (x, residual) if each is not None]
        layer = (self._plain_weight(), self.bias, self.padding, self.activation, self._transformed)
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
        return is_one_column or has_empty_windows(self.kernel, self.dilation, self.padding)

    def _is_better_as_product(self, x: Tensor, shape: tuple[int, ...], adds: bool) -> bool:
        # oneDNN's convolutions work along rows, and take twice the time on a single column.
        if not self.is_product or shape[-1] == 1:
            return self.is_product
        if self.is_pointwise:
            if not is_recording() or x.numel() * self.out_channels < _LEAST_CONVOLVED:
                return True
            if onednn.multiplies_faster(x, x):
                return not adds  # A convolution takes the residual in.
            return self.weight.numel() < _LEAST_WORTH_PACKING
        gathered = prod(shape) // self.out_channels * prod(self.weight.shape[1:])
        if is_recording():
            is_light = gathered * self.out_channels < _LEAST_CONVOLVED
            return is_light and gathered < _MOST_GATHERED[True]
        return gathered < _MOST_GATHERED[False] + self.weight.numel()  # oneDNN would copy that.

    def _as_product(self, x: Tensor, residual: Tensor | None) -> Tensor:
        rows = x.movedim(1, -1) if self.is_pointwise else self._windows(x.movedim(1, -1))
        if residual is None:
            return self.multiply(rows, self._matrix(), None).movedim(-1, 1)
        y = self.multiply(rows, self._matrix(), None, activate=False)
        return self.finish(y.movedim(-1, 1), residual)

    def _by_taps(self, x: Tensor, residual: Tensor | None, length: int) -> Tensor:
        """One signal, as a product for each tap of the kernel, which copies nothing."""
        rows = x[0].t()
        y = rows.new_empty(length, self.out_channels)
        bias = y.new_zeros(()) if self.bias is None else self.bias
        if residual is None:
            y.copy_(bias)
        else:
            torch.add(residual[0].t(), bias, out=y)
        for index, tap in enumerate(self._matrix().t().split(self.in_channels)):
            shift = index * self.dilation[0] - self.padding[0]
            start, end = max(0, -shift), min(length, len(rows) - shift)
            if start < end:
                y[start:end].addmm_(rows[start + shift : end + shift], tap)
        return self.finish(y.t()[None], None)

    def _windows(self, x: Tensor) -> Tensor:
        """Takes channels last, and puts each window's elements in their place."""
        if any(self.padding):
            margins = [pad for pad in (0, *reversed(self.padding)) for _ in range(2)]
            x = torch.constant_pad_nd(x, margins)
        for axis, (size, gap) in enumerate(zip(self.kernel, self.dilation, strict=True)):
            x = x.unfold(axis + 1, (size - 1) * gap + 1, self.stride[axis])
            x = x if gap == 1 else x[..., ::gap]
        channels = len(self.kernel) + 1
        return x.movedim(channels, -1).flatten(channels)

    def _sizes_keep_changing(self, x: Tensor, shape: tuple[int, ...]) -> bool:
        """And a wider copy of the input costs less than code for another size would."""
        if is_recording() or self.is_transposed or not onednn.shortfall(x.shape[-1], 4):
            return False
        products = prod(shape) * prod(self.weight.shape[1:])
        if x.numel() > _MOST_WIDENED[0] or products > _MOST_WIDENED[1]:
            return False
        if len(self._sizes_met) <= _FEW_SIZES:
            self._sizes_met.add(x.shape)
        return len(self._sizes_met) > _FEW_SIZES and self.is_finite

    def _on_rounded_width(self, x: Tensor, residual: Tensor | None, width: int) -> Tensor:
        """The zeros that widen the input are what its windows would read as padding."""
        extra = onednn.shortfall(x.shape[-1], 4)
        wide = torch.constant_pad_nd(x.movedim(1, -1), (0, 0, 0, extra)).movedim(-1, 1)
        y = self._fast(wide, activate=residual is None)[..., :width]
        return y if residual is None else self.finish(y, residual)

    def _plain(self, x: Tensor) -> Tensor:
        window = (self.stride, self.padding, self.dilation, self.is_transposed)
        extra = self.output_padding or (0,) * len(self.kernel)
        weight = channels_first(self._plain_weight()) if self._suits_onednn else self.weight
        return torch.convolution(channels_first(x), weight, self.bias, *window, extra, self.groups)

    def _fast(self, x: Tensor, activate: bool) -> Tensor:
        image = channels_last_of(x)
        layer = partial(onednn.convolve, *self._packed_for(image))
        growth = self.out_channels / self.in_channels / prod(self.stride)
        y = self.fused(layer, image, None, growth) if activate else layer(onednn.NO_POST_OP, image)
        return y if x.ndim == 4 else y.squeeze(2)

    def _packed_for(self, image: Tensor) -> tuple[Tensor, Tensor | None, onednn.Geometry]:
        """The best layout depends on the size, so for a new one oneDNN packs as it goes."""
        if not is_recording():
            return self._image_weight(), self.bias, self.geometry
        packed = self.packed.for_convolution(self._image_weight, self.geometry, image.shape)
        if self.is_product and self.weight.numel() >= _LEAST_RELEASED and self.is_finite:
            self._last_packed = packed
            with unrecorded():
                self._plain_matrix, self.weight = None, self.weight.to("meta")
        return packed, self.bias, self.geometry


def channels_last_of(x: Tensor) -> Tensor:
    """As an image. Axes of size 1 get their strides too, as torch reads the layout from those."""
    image = x if x.ndim == 4 else x.unsqueeze(2)
    image = image.contiguous(memory_format=torch.channels_last)
    if is_for_compiler():  # It lays tensors out itself.
        return image
    _, channels, height, width = image.shape
    strides = (height * width * channels, 1, width * channels, channels)
    return image if image.stride() == strides else image.as_strided(image.shape, strides)
