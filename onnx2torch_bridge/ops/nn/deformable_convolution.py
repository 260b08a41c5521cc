"""Convolution whose taps move by learned offsets."""

from itertools import product
from math import prod

from torch import Tensor

from ..base import Op, op
from ..precision import widened
from .windows import Ints, Window, along, check_positive, kernel_of, pad_constant


@op
class DeformConv(Op):
    dilations: tuple[int, ...] | None = None
    group: int = 1
    kernel_shape: tuple[int, ...] | None = None
    offset_group: int = 1
    pads: tuple[int, ...] | None = None
    strides: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        check_positive("group", self.group)
        check_positive("offset_group", self.offset_group)

    def forward(
        self,
        x: Tensor,
        w: Tensor,
        offset: Tensor,
        b: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        window = Window(kernel_of(w, self.kernel_shape), self.strides, self.dilations, self.pads)
        sizes = window.spatial_sizes(x)
        batch, channels = x.shape[:2]
        taps, counts = prod(window.kernel), window.output_sizes(sizes)
        _check_shape("offset", offset, (batch, self.offset_group * taps * window.rank, *counts))

        # Half precision cannot hold a place in a large image.
        offset = widened(offset)
        moves = offset.reshape(batch, self.offset_group, *window.kernel, window.rank, *counts)
        places = [
            (move + place).flatten(2).unsqueeze(2)
            for move, place in zip(
                moves.unbind(2 + window.rank), window.grid(sizes, x.device), strict=True
            )
        ]
        images = x.flatten(2).unflatten(1, (self.offset_group, channels // self.offset_group))
        samples = _interpolate(images, sizes, places)
        if mask is not None:
            _check_shape("mask", mask, (batch, self.offset_group * taps, *counts))
            samples = samples * mask.reshape(places[0].shape)

        columns = samples.to(x.dtype).reshape(batch, self.group, w.shape[1] * taps, prod(counts))
        filters = w.flatten(1).unflatten(0, (self.group, w.shape[0] // self.group))
        y: Tensor = (filters @ columns).reshape(batch, w.shape[0], *counts)
        return y if b is None else y + along(b, 0, window.rank + 1)


def _check_shape(name: str, tensor: Tensor, shape: Ints) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, not {shape}")


def _interpolate(images: Tensor, sizes: Ints, places: list[Tensor]) -> Tensor:
    """Samples flattened images linearly, at one tensor of places per axis. Outside them is zero."""
    neighbours = []
    for axis, (place, size) in enumerate(zip(places, sizes, strict=True)):
        below = place.floor()
        fraction, index, step = place - below, below.long(), prod(sizes[axis + 1 :])
        neighbours.append(
            [
                (near * step, weight, (near >= 0) & (near < size))
                for near, weight in ((index, 1 - fraction), (index + 1, fraction))
            ]
        )
    # Whatever lies outside reads one added zero, so that no infinity there can make a NaN.
    padded, outside = pad_constant(images, [(0, 1)]), images.shape[-1]
    total = places[0].new_zeros(())
    for (index, weight, inside), *others in product(*neighbours):
        for other_index, other_weight, other_inside in others:
            index, weight, inside = (
                index + other_index,
                weight * other_weight,
                inside & other_inside,
            )
        index = index.where(inside, outside).expand(*images.shape[:3], -1)
        total = total + padded.gather(3, index) * weight
    return total
