"""The geometry of padding, pooling and convolution.

Sizes may be symbolic. So whether torch's own `padding` will do is decided from attributes alone,
and amounts that depend on a size are worked out without branching on it.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ..base import Op, check_choice

Ints = tuple[int, ...]
Margins = Sequence[tuple[int, int]]
"""What goes before and after each of a tensor's last axes. A negative amount crops."""


def as_margins(pads: Sequence[int]) -> Margins:
    """ONNX lists all the beginnings, and then all the ends."""
    half = len(pads) // 2
    return [(pads[i], pads[half + i]) for i in range(half)]


def torch_pads(margins: Margins) -> list[int]:
    """torch lists pairs, from the last axis backwards."""
    return [amount for pair in reversed(margins) for amount in pair]


def pad_constant(x: Tensor, margins: Margins, value: float = 0) -> Tensor:
    # Unlike F.pad, this does not take a large integer through a double.
    return torch.constant_pad_nd(x, torch_pads(margins), value)


def positive_part(number: int) -> int:
    """max(number, 0), which leaves a symbolic number symbolic."""
    return cast(int, torch.sym_max(number, 0))


def split(total: int, *, extra_at_end: bool) -> tuple[int, int]:
    half = total // 2
    return (half, total - half) if extra_at_end else (total - half, half)


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """Shapes a vector to broadcast along one of `rank` trailing axes."""
    return vector.reshape(-1, *(1,) * (rank - 1 - axis))


class Window:
    """A kernel that slides over the axes after batch and channel, with every default filled in."""

    def __init__(
        self,
        kernel: Sequence[int],
        strides: Ints | None = None,
        dilations: Ints | None = None,
        pads: Ints | None = None,
        auto_pad: str = "NOTSET",
        *,
        ceil_mode: int = 0,
        pools: bool = False,
    ) -> None:
        """With `pools`, SAME windows that need less than the input are centred in it, and a
        window may have an `overhang`."""
        self.kernel = tuple(kernel)
        self.rank = len(self.kernel)
        if not self.kernel or any(size < 1 for size in self.kernel):
            raise ValueError(f"the kernel is {self.kernel}, but must be positive sizes")
        self.strides = per_axis("strides", strides, self.rank, 1)
        self.dilations = per_axis("dilations", dilations, self.rank, 1)
        self.extents = tuple(
            (size - 1) * dilation + 1
            for size, dilation in zip(self.kernel, self.dilations, strict=True)
        )
        self.auto_pad = auto_pad or "NOTSET"
        self.is_same = auto_pad in ("SAME_UPPER", "SAME_LOWER")
        given = pads if self.auto_pad == "NOTSET" else None
        self.pads = as_margins(per_axis("pads", given, 2 * self.rank, 0))
        self.ceil_mode = bool(ceil_mode) and not self.is_same
        self.pools = pools
        self.even_padding = self._even_padding()
        """The padding as torch's kernels take it, or None if it is uneven for some input size."""

    def _even_padding(self) -> Ints | None:
        for extent, stride in zip(self.extents, self.strides, strict=True):
            pads, crops = extent > 1 and stride > 1, self.pools and stride > 2
            if self.is_same and (pads or crops):
                return None
        margins = self.margins((1,) * self.rank)
        return tuple(b for b, _ in margins) if all(b == e for b, e in margins) else None

    def spatial_sizes(self, x: Tensor) -> Ints:
        # torch would take a tensor with one axis fewer as a single sample.
        if x.ndim != self.rank + 2:
            raise ValueError(f"the input has rank {x.ndim}, but the kernel needs {self.rank + 2}")
        return tuple(x.shape[2:])

    def margins(self, sizes: Sequence[int]) -> Margins:
        """The padding that `pads` or `auto_pad` asks for."""
        if not self.is_same:
            return self.pads
        margins = []
        for size, extent, stride in zip(sizes, self.extents, self.strides, strict=True):
            total = extent - 1 - (size - 1) % stride
            begin, end = split(positive_part(total), extra_at_end=self.auto_pad == "SAME_UPPER")
            if self.pools and stride > extent + 1:
                begin -= positive_part(-total) // 2
            margins.append((begin, end))
        return margins

    def output_sizes(self, sizes: Sequence[int]) -> Ints:
        counts = []
        for size, (begin, end), extent, stride in zip(
            sizes, self.margins(sizes), self.extents, self.strides, strict=True
        ):
            last_start = size + begin + end - extent
            if self.ceil_mode:
                # One more window may overhang, if it starts before the padding at the end.
                last_start += stride - 1
                last_start -= positive_part(last_start - (size + begin - 1))
            counts.append(last_start // stride + 1)
        return tuple(counts)

    def overhang(self, sizes: Sequence[int]) -> Ints:
        """How far a lone window passes an input that is too small for it.

        onnxruntime and onnx's shape inference round the number of steps towards zero. So a pool
        keeps its first window if less than a stride is missing. `output_sizes` does not count it.
        """
        if not self.pools or self.ceil_mode or self.is_same:
            return (0,) * self.rank
        return tuple(
            min(least - size, stride - 1) if size < least else 0
            for size, least, stride in zip(sizes, self.least_sizes(), self.strides, strict=True)
        )

    def with_overhang(self, sizes: Sequence[int]) -> Ints:
        return tuple(size + extra for size, extra in zip(sizes, self.overhang(sizes), strict=True))

    def least_sizes(self) -> Ints:
        """The smallest input that has a window with no `overhang`."""
        if self.is_same:
            return (1,) * self.rank
        return tuple(
            max(size - stride + 1, 1 - begin) if self.ceil_mode else size
            for size, stride, (begin, _) in zip(
                self.covered_sizes((1,) * self.rank), self.strides, self.pads, strict=True
            )
        )

    def reach(self, sizes: Sequence[int]) -> Margins:
        """How far the windows go past the input: the padding, an overhang or `ceil_mode`."""
        margins = self.margins(sizes)
        if not self.ceil_mode:
            axes = zip(margins, self.overhang(sizes), strict=True)
            return [(begin, end + extra) for (begin, end), extra in axes]
        return [
            (begin, (count - 1) * stride + extent - size - begin)
            for size, (begin, _), count, extent, stride in zip(
                sizes, margins, self.output_sizes(sizes), self.extents, self.strides, strict=True
            )
        ]

    def pad(self, x: Tensor, value: float = 0) -> Tensor:
        """After this, the windows need no padding and no `ceil_mode`."""
        return pad_constant(x, self.reach(self.spatial_sizes(x)), value)

    def unfold(self, padded: Tensor) -> Tensor:
        """A view of every window, of shape (N, C, *output sizes, *kernel)."""
        for axis in range(self.rank):
            padded = padded.unfold(2 + axis, self.extents[axis], self.strides[axis])
            padded = padded[..., :: self.dilations[axis]]
        return padded

    def grid(self, sizes: Sequence[int], device: torch.device) -> list[Tensor]:
        """Per axis, where in the input each tap is. They broadcast to (*kernel, *output sizes)."""
        places = []
        for axis, ((begin, _), count) in enumerate(
            zip(self.margins(sizes), self.output_sizes(sizes), strict=True)
        ):
            starts = torch.arange(count, device=device) * self.strides[axis] - begin
            steps = torch.arange(self.kernel[axis], device=device) * self.dilations[axis]
            places.append(along(steps, axis, 2 * self.rank) + along(starts, axis, self.rank))
        return places

    def covered_sizes(self, counts: Sequence[int]) -> Ints:
        """The input that this many windows cover exactly, given explicit pads."""
        return tuple(
            (count - 1) * stride + extent - begin - end
            for count, stride, extent, (begin, end) in zip(
                counts, self.strides, self.extents, self.pads, strict=True
            )
        )


class TransposedWindow:
    """A window run backwards, so that its padding is cropped from the output."""

    def __init__(
        self, window: Window, output_padding: Ints | None, output_shape: Ints | None
    ) -> None:
        self.window = window
        self.output_padding = per_axis("output_padding", output_padding, window.rank, 0)
        if not self._torch_takes(self.output_padding):
            raise ValueError("output_padding must be less than the stride or the dilation")
        if output_shape and len(output_shape) == window.rank + 2:
            output_shape = output_shape[2:]  # Old exporters list batch and channels too.
        self.output_shape = output_shape and per_axis("output_shape", output_shape, window.rank, 0)

    def _torch_takes(self, output_padding: Ints) -> bool:
        axes = zip(output_padding, self.window.strides, self.window.dilations, strict=True)
        return all(0 <= extra < max(stride, dilation) for extra, stride, dilation in axes)

    def margins(self, full_sizes: Sequence[int]) -> Margins:
        """What turns the unpadded result, `output_padding` included, into the output.

        An output larger than that result grows at the end alone.
        """
        window = self.window
        if self.output_shape:
            totals = [a - b for a, b in zip(full_sizes, self.output_shape, strict=True)]
        elif window.is_same:
            axes = zip(window.extents, self.output_padding, window.strides, strict=True)
            totals = [extent + extra - stride for extent, extra, stride in axes]
        else:
            return [(-begin, -end) for begin, end in window.pads]
        upper = window.auto_pad == "SAME_UPPER"
        begins = [split(positive_part(total), extra_at_end=upper)[0] for total in totals]
        return [(-begin, begin - total) for begin, total in zip(begins, totals, strict=True)]

    def torch_padding(self) -> tuple[Ints, Ints] | None:
        """torch's `padding` and `output_padding`, where they leave nothing to crop."""
        if self.output_shape:
            return None
        margins = self.margins(())
        extras = tuple(
            extra + end - begin
            for extra, (begin, end) in zip(self.output_padding, margins, strict=True)
        )
        return (tuple(-b for b, _ in margins), extras) if self._torch_takes(extras) else None

    def may_grow(self) -> bool:
        return bool(self.output_shape) or any(end > 0 for _, end in self.margins(()))

    def crop(self, full: Tensor, bias: Tensor | None = None) -> Tensor:
        """Where the output goes past the full result, it holds the bias, which `full` includes."""
        margins = self.margins(self.window.spatial_sizes(full))
        cropped = pad_constant(full, margins)
        if bias is None or not self.may_grow():
            return cropped
        inside = pad_constant(full.new_ones(full.shape[2:], dtype=torch.bool), margins)
        return cropped.where(inside, along(bias.to(full.dtype), 0, self.window.rank + 1))


def per_axis(name: str, given: Ints | None, count: int, least: int) -> Ints:
    """An attribute with `count` entries, none below `least`, which is also their default."""
    if not given:
        return (least,) * count
    if len(given) != count or min(given) < least:
        raise ValueError(f"{name} is {given}, but must be {count} numbers of at least {least}")
    return tuple(given)


def kernel_of(weight: Tensor, kernel_shape: Ints | None) -> Ints:
    kernel = tuple(weight.shape[2:])
    if kernel_shape and kernel != tuple(kernel_shape):
        raise ValueError(f"kernel_shape is {kernel_shape}, but the weight has {kernel}")
    return kernel


def check_positive(attribute: str, value: float) -> None:
    if not value > 0:
        raise ValueError(f"{attribute} is {value}, but must be positive")


class Sliding(Op):
    """An operator whose attributes describe a window."""

    auto_pad: str = "NOTSET"
    dilations: tuple[int, ...] | None = None
    kernel_shape: tuple[int, ...] | None = None
    pads: tuple[int, ...] | None = None
    strides: tuple[int, ...] | None = None

    per_sample = True

    def __post_init__(self) -> None:
        check_choice("auto_pad", self.auto_pad or "NOTSET", *_AUTO_PADS)
        self.declared_window = self._window(self.kernel_shape) if self.kernel_shape else None

    def _window(self, kernel: Sequence[int], **options: Any) -> Window:
        if len(kernel) > 3:
            raise ValueError(f"the kernel has {len(kernel)} axes, and torch's have at most 3")
        return Window(kernel, self.strides, self.dilations, self.pads, self.auto_pad, **options)

    def window_of(self, weight: Tensor) -> Window:
        """The window of a convolution, whose `kernel_shape` may be left to its weight."""
        kernel = kernel_of(weight, self.kernel_shape)
        return self.declared_window or self._window(kernel)


_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
