"""Pooling, over windows or over whole images."""

from collections.abc import Callable
from math import inf, prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..base import Op, check_choice, op
from ..precision import widened
from .windows import Ints, Sliding, check_positive

_MAX_POOLS: tuple[Callable[..., Any], ...] = (F.max_pool1d, F.max_pool2d, F.max_pool3d)
_AVERAGE_POOLS = (F.avg_pool1d, F.avg_pool2d)


class Pool(Sliding):
    kernel_shape: tuple[int, ...]
    ceil_mode: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("ceil_mode", self.ceil_mode, 0, 1)
        self.window = self._window(self.kernel_shape, ceil_mode=self.ceil_mode, pools=True)
        self.least_sizes = self.window.least_sizes()
        self.kernel_axes = tuple(range(-self.window.rank, 0))
        # torch pools with even padding of up to half the kernel.
        padding = self.window.even_padding
        fits = padding and all(2 * p <= k for p, k in zip(padding, self.kernel_shape, strict=True))
        self.torch_padding = padding if fits else None

    def _is_small(self, sizes: Ints) -> bool:
        """Whether the input is too small for torch's kernels."""
        return any(size < least for size, least in zip(sizes, self.least_sizes, strict=True))

    def _empty_result(self, x: Tensor) -> Tensor | None:
        """The result if the input is too small for any window."""
        sizes = self.window.spatial_sizes(x)
        if not self._is_small(sizes):
            return None
        counts = self.window.output_sizes(self.window.with_overhang(sizes))
        if min(counts) < 0:
            raise ValueError(f"the image is {sizes}, and the kernel spans {self.window.extents}")
        return None if min(counts) else x.flatten()[:0].reshape(*x.shape[:2], *counts)


@op
class MaxPool(Pool):
    """Indices count through the whole input, batch and channels included.

    A window that holds only padding gives the lowest value, and the index -1.
    """

    storage_order: int = 0
    outputs: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("storage_order", self.storage_order, 0, 1)

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        window = self.window
        if (empty := self._empty_result(x)) is not None:
            return empty if self.outputs == 1 else (empty, empty.long())
        # CUDA pools no integers. Bytes are exact as floats, and all of them beat -inf.
        source = x if x.is_floating_point() else x.float()
        indexed = self.outputs > 1
        padding = None if indexed or self._is_small(x.shape[2:]) else self.torch_padding
        if padding is None:
            source = window.pad(source, -inf)
        y = _MAX_POOLS[window.rank - 1](
            source,
            window.kernel,
            window.strides,
            padding or 0,
            window.dilations,
            ceil_mode=window.ceil_mode and padding is not None,
            return_indices=indexed,
        )
        if not indexed:
            return _as_type_of(y, x)
        return _as_type_of(y[0], x), self._indices(y[1], source.shape[2:], x.shape[2:])

    def _indices(self, found: Tensor, padded_sizes: Ints, sizes: Ints) -> Tensor:
        """Turns places in one padded image into places in the whole input."""
        window = self.window
        batch, channels = found.shape[:2]
        images = torch.arange(batch * channels, device=found.device)
        indices = images.reshape(batch, channels, *(1,) * window.rank) * prod(sizes)
        has_data = torch.ones_like(found, dtype=torch.bool)
        for axis, (begin, _) in enumerate(window.margins(sizes)):
            place = found // prod(padded_sizes[axis + 1 :]) % padded_sizes[axis] - begin
            has_data = has_data & (place + window.extents[axis] > 0)
            # A window of nothing but -inf reports its first tap. Move on to its first real one.
            place = place.where(place >= 0, place % window.dilations[axis])
            has_data = has_data & (place < sizes[axis])
            step = prod(sizes[:axis] if self.storage_order else sizes[axis + 1 :])
            indices = indices + place * step
        return indices.where(has_data, -1)


def _as_type_of(maxima: Tensor, x: Tensor) -> Tensor:
    if x.is_floating_point():
        return maxima
    return maxima.clamp(min=torch.iinfo(x.dtype).min).to(x.dtype)


@op
class AveragePool(Pool):
    """`count_include_pad` counts the padding, but never what a window overhangs past it."""

    count_include_pad: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("count_include_pad", self.count_include_pad, 0, 1)
        # avg_pool3d takes no half precision on the CPU, and no input smaller than its kernel.
        self.has_kernel = self.window.rank < 3 and self.window.extents == self.window.kernel

    def forward(self, x: Tensor) -> Tensor:
        window = self.window
        if (empty := self._empty_result(x)) is not None:
            return empty
        if self.has_kernel and self.torch_padding is not None and not self._is_small(x.shape[2:]):
            return _AVERAGE_POOLS[window.rank - 1](
                x,
                window.kernel,
                window.strides,
                self.torch_padding,
                window.ceil_mode,
                bool(self.count_include_pad),
            )
        padded = window.pad(widened(x))
        if self.has_kernel:
            pool = _AVERAGE_POOLS[window.rank - 1]
            sums = pool(padded, window.kernel, window.strides) * prod(window.kernel)
        else:
            sums = window.unfold(padded).sum(self.kernel_axes)
        return (sums / self._counts(x.shape[2:], x.device)).to(x.dtype)

    def _counts(self, sizes: Ints, device: torch.device) -> Tensor:
        """How many elements each window averages."""
        window = self.window
        covered = window.with_overhang(sizes)
        counts = torch.ones((), dtype=torch.int64, device=device)
        for size, (begin, end), taps in zip(
            sizes, window.margins(sizes), window.grid(covered, device), strict=True
        ):
            low, high = (-begin, size + end) if self.count_include_pad else (0, size)
            counts = counts * ((taps >= low) & (taps < high)).sum(0)
        return counts.reshape(window.output_sizes(covered)).clamp(min=1)


@op
class LpPool(Pool):
    """Unlike torch's lp_pool, this takes absolute values."""

    p: float = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("p", self.p)

    def forward(self, x: Tensor) -> Tensor:
        if (empty := self._empty_result(x)) is not None:
            return empty
        windows = self.window.unfold(self.window.pad(x))
        norms: Tensor = torch.linalg.vector_norm(windows, self.p, self.kernel_axes)
        return norms


def _image_axes(x: Tensor) -> Ints:
    # To torch, no axes means all of them.
    if x.ndim < 3:
        raise ValueError(f"the input has rank {x.ndim}, but needs an axis after the channels")
    return tuple(range(2, x.ndim))


@op
class GlobalAveragePool(Op):
    per_sample = fresh = True

    def forward(self, x: Tensor) -> Tensor:
        return x.mean(_image_axes(x), keepdim=True)


@op
class GlobalMaxPool(Op):
    def forward(self, x: Tensor) -> Tensor:
        return x.amax(_image_axes(x), keepdim=True)


@op
class GlobalLpPool(Op):
    p: float = 2

    def __post_init__(self) -> None:
        check_positive("p", self.p)

    def forward(self, x: Tensor) -> Tensor:
        norms: Tensor = torch.linalg.vector_norm(x, self.p, _image_axes(x), keepdim=True)
        return norms
