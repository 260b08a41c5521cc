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

# A pair holds a limit for a size that may never come again, and one for a size that recurs. Each
# call to oneDNN costs tens of microseconds, and its code for a new size some hundreds.
_LEAST_PRODUCTS = (8_000_000, 400_000)
"""With fewer, torch's plain product is done before oneDNN's faster one has made up that time."""
_MOST_GATHERED = (400_000, 30_000)
"""Copying so many elements into the rows of a matrix takes about that time."""
_LEAST_CONVOLVED = 4_000_000
"""From so many products on, a convolution on packed weights saves more than its call costs."""
_MOST_TRANSPOSED = 1 << 23
"""A larger matrix gains little, and may share its memory with an embedding table."""
_LEAST_WORTH_PACKING = 1 << 16
"""MKL packs a matrix on every call, which is slow once that no longer stays in the cache."""
_LEAST_HEAVY = 1 << 17
"""A matrix with so many weights is worth a call to oneDNN even for one row."""
_LEAST_RELEASED = 1 << 14
"""Fewer weights are not worth unpacking again."""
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
            y = F.linear(x.contiguous(), weight, self.bias)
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
        """Keeps the weights in one form. MKL's threads each read all of a heavy matrix."""
        weight = self.weight
        is_heavy = weight.numel() >= _LEAST_HEAVY and onednn.supports(weight, weight)
        is_quicker = torch.get_num_threads() > 1 or onednn.multiplies_faster(weight, weight)
        if is_heavy and is_quicker and (self.activation is None or self.is_finite):
            self._only_packed, self.weight = self.packed.for_linear(weight), weight.to("meta")
        else:
            self.weight = _for_plain_product(weight)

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
        self.is_product = self.groups == 1 and not self.is_transposed
        self.is_pointwise = (
            self.is_product and prod((*self.kernel, *self.stride)) == 1 and not any(self.padding)
        )
        self._suits_onednn = self.weight.ndim <= 4 and onednn.supports(self.weight, self.weight)
        self._plain_matrix: Tensor | None = None
        self._last_packed: Tensor | None = None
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
        lay_out = _for_plain_product if self.is_pointwise else Tensor.contiguous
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


def _for_plain_product(matrix: Tensor) -> Tensor:
    """With the outputs side by side in memory, which MKL reads up to a fifth faster."""
    is_plain = matrix.is_cpu and matrix.dtype == torch.float32 and onednn.has_level_blas()
    return matrix.t().contiguous().t() if is_plain and matrix.numel() < _MOST_TRANSPOSED else matrix


def _on_rounded_rows(
    layer: Callable[[onednn.PostOp, Tensor], Tensor], post_op: onednn.PostOp, x: Tensor
) -> Tensor:
    """Adds rows up to one of eight counts an octave, since oneDNN generates code for each."""
    rows = x.flatten(0, -2)
    extra = -len(rows) % (1 << max(len(rows).bit_length() - 4, 2))
    if not extra or len(rows) < 4:
        return layer(post_op, x)
    y = layer(post_op, F.pad(rows, (0, 0, 0, extra)))
    return y[: len(rows)].view(*x.shape[:-1], -1)


def channels_last_of(x: Tensor) -> Tensor:
    """As an image. Axes of size 1 get their strides too, as torch reads the layout from those."""
    image = x if x.ndim == 4 else x.unsqueeze(2)
    image = image.contiguous(memory_format=torch.channels_last)
    if is_for_compiler():  # It lays tensors out itself.
        return image
    _, channels, height, width = image.shape
    strides = (height * width * channels, 1, width * channels, channels)
    return image if image.stride() == strides else image.as_strided(image.shape, strides)
