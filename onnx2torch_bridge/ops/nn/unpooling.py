"""Operators that put what windows hold back into an image."""

from math import prod

import torch
from torch import Tensor

from ..base import HostInts, Op, op
from ..math.unsigned import from_bits, to_bits
from .windows import Window, pad_constant


@op
class MaxUnpool(Op):
    """Indices count through the whole output. Where one comes twice, the later value stays."""

    kernel_shape: tuple[int, ...]
    pads: tuple[int, ...] | None = None
    strides: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        self.window = Window(self.kernel_shape, self.strides, pads=self.pads)

    def forward(self, x: Tensor, i: Tensor, output_shape: HostInts | None = None) -> Tensor:
        if i.shape != x.shape:
            raise ValueError(f"the indices have shape {tuple(i.shape)}, not {tuple(x.shape)}")
        shape = output_shape or (
            *x.shape[:2],
            *self.window.covered_sizes(self.window.spatial_sizes(x)),
        )
        # Scattering the values themselves would leave repeats, and their gradients, to chance.
        numbers = torch.arange(1, x.numel() + 1, device=x.device)
        latest = i.new_zeros(prod(shape)).scatter_reduce(0, i.reshape(-1), numbers, "amax")
        return pad_constant(x.reshape(-1), [(1, 0)]).gather(0, latest).reshape(shape)


@op
class Col2Im(Op):
    """torch's fold, for any number of axes and uneven pads."""

    dilations: tuple[int, ...] | None = None
    pads: tuple[int, ...] | None = None
    strides: tuple[int, ...] | None = None

    def forward(self, input: Tensor, image_shape: HostInts, block_shape: HostInts) -> Tensor:
        if not isinstance(input, Tensor):
            raise TypeError("blocks are added up, which has no meaning for strings")
        window = Window(block_shape, self.strides, self.dilations, self.pads)
        batch, rows, columns = input.shape
        taps, blocks = prod(block_shape), prod(window.output_sizes(image_shape))
        if rows % taps != 0 or columns != blocks:
            raise ValueError(
                f"the input has shape {tuple(input.shape)}, not (N, C * {taps}, {blocks})"
            )
        padded_sizes = []
        places = torch.zeros((), dtype=torch.int64, device=input.device)
        for size, (begin, end), place in zip(
            image_shape, window.pads, window.grid(image_shape, input.device), strict=True
        ):
            padded_sizes.append(begin + size + end)
            places = places * padded_sizes[-1] + (place + begin)
        values = to_bits(input).reshape(batch, rows // taps, taps * blocks)
        image = values.new_zeros(batch, rows // taps, prod(padded_sizes))
        image = image.scatter_add(2, places.reshape(-1).expand_as(values), values)
        crops = [(-begin, -end) for begin, end in window.pads]
        return from_bits(pad_constant(image.unflatten(2, padded_sizes), crops), input.dtype)
