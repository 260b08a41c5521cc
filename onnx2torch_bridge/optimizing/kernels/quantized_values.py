"""Steps on activations that are held as uint8, with one scale and one zero point."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...ops.nn.pooling import MaxPool
from ..backends import quantized_operators as operators
from ..backends.onednn import Geometry
from ..replay.cache import BoundedCache
from ..replay.recording import unrecorded
from ..replay.segment import SHAPES
from .base import Kernel
from .convolution import channels_last_of

ROUNDER = 1.5 * 2**23
"""Adding it rounds a small float32, and leaves the whole number in the lowest bits."""
_LEAST_FOR_ONEDNN = 40_000
"""Elements. Below it, the call costs more than a few passes over floats."""


def lowest_bytes(rounded: Tensor) -> Tensor:
    """Several times faster than rounding, and then casting the floats."""
    return rounded.view(torch.int32).to(torch.uint8)


class Grid(NamedTuple):
    """A quantised value q stands for (q - zero) * scale."""

    scale: float
    zero: int

    def quantize(self, x: Tensor) -> Tensor:
        return self.rounded(x.float() / self.scale)

    def rounded(self, steps: Tensor) -> Tensor:
        """Writes over `steps`, which are values divided by the scale."""
        quantized = lowest_bytes(steps.clamp_(-self.zero, 255 - self.zero).add_(ROUNDER))
        return quantized.add_(self.zero) if self.zero else quantized

    def dequantize(self, quantized: Tensor) -> Tensor:
        return (quantized.float() - self.zero if self.zero else quantized.float()) * self.scale


class Pointwise(Kernel):
    elementwise = fresh = True


@dataclass(frozen=True)
class Quantize(Pointwise):
    grid: Grid
    nan: int = 0
    """What the plain operator makes of NaN, which has no quantised value."""

    def __call__(self, x: Tensor) -> Tensor:
        steps = x.float() / self.grid.scale
        return self.grid.rounded(steps.nan_to_num_(self.nan - self.grid.zero))


@dataclass(frozen=True)
class Dequantize(Pointwise):
    grid: Grid

    def __call__(self, x: Tensor) -> Tensor:
        return self.grid.dequantize(x)


@dataclass(frozen=True)
class SwapSignedness(Pointwise):
    """int8 as uint8 that is 128 greater, or the reverse."""

    def __call__(self, x: Tensor) -> Tensor:
        if x.dtype == torch.uint8:
            return (x ^ 128).view(torch.int8)
        return x.view(torch.uint8) ^ 128


@dataclass(frozen=True)
class QuantizedClamp(Pointwise):
    low: int
    high: int

    def __call__(self, x: Tensor) -> Tensor:
        return x.clamp(self.low, self.high)


@dataclass(frozen=True)
class Requantize(Pointwise):
    source: Grid
    result: Grid

    def __call__(self, x: Tensor) -> Tensor:
        ratio = self.source.scale / self.result.scale
        steps = x.float().sub_(self.source.zero) if self.source.zero else x.float()
        return self.result.rounded(steps.mul_(ratio))


@dataclass(eq=False)
class QuantizedAdd(Pointwise):
    """torch's own operator for this, onednn::qadd, misreads values over 127 on AVX-512."""

    first: Grid
    second: Grid
    result: Grid

    def __post_init__(self) -> None:
        self._ratios = [grid.scale / self.result.scale for grid in (self.first, self.second)]
        self._shift = -self.first.zero * self._ratios[0] - self.second.zero * self._ratios[1]
        self._identities: BoundedCache[operators.Int8Layer] = BoundedCache(SHAPES)

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        is_image = a.shape == b.shape and a.ndim == 4 and a.stride(1) == 1
        if is_image and a.numel() >= _LEAST_FOR_ONEDNN and operators.supports(a):
            return self._by_convolution(channels_last_of(a), channels_last_of(b))
        steps = a.float().mul_(self._ratios[0]).add_(self._shift)
        return self.result.rounded(torch.add(steps, b.float(), alpha=self._ratios[1]))

    def _by_convolution(self, a: Tensor, b: Tensor) -> Tensor:
        """A kernel of one weight for each channel, so that no floats reach memory."""
        channels = a.shape[1]
        geometry = Geometry((0, 0), (1, 1), (1, 1), channels)

        def identity() -> operators.Int8Layer:
            ones = torch.ones(channels, dtype=torch.float32, device="cpu")
            weight, scales = ones.to(torch.int8).view(-1, 1, 1, 1), ones * self._ratios[0]
            packed = operators.pack_convolution(weight, scales, geometry, a.shape)
            return packed, scales, ones.long() * 0, ones * (self._shift + self.result.zero)

        with unrecorded():
            layer = self._identities.fetch(a.shape, identity)
        return operators.convolve_add_(b.clone(), self._ratios[1], a, layer, geometry)


@dataclass(frozen=True)
class QuantizedMaxPool(Kernel):
    """For a pool over two axes with padding that torch takes, and no dilation or `ceil_mode`."""

    plain: MaxPool
    fresh = True

    def __call__(self, x: Tensor) -> Tensor:
        pool, window = self.plain, self.plain.window
        padding = pool.torch_padding or ()
        sizes = zip(x.shape[2:], padding, window.kernel, strict=False)
        fits = x.ndim == 4 and all(size + 2 * pad >= kernel for size, pad, kernel in sizes)
        if not (fits and x.dtype == torch.uint8 and operators.supports(x)):
            return pool.forward(x)  # type: ignore[return-value]
        return operators.max_pool(channels_last_of(x), window.kernel, window.strides, padding)
