"""Pooling over regions of interest.

Each output cell reduces a bag of pixels. embedding_bag does so for all channels at once, without
making a copy of each pixel that it reads.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base import Op, check_choice, op
from .interpolation import working_dtype

_ELEMENTS = 1 << 22
"""Roughly the largest temporary, where its size depends on the regions."""


def _pixels(X: Tensor) -> Tensor:
    """One row per pixel."""
    return X.permute(0, 2, 3, 1).flatten(0, 2).to(working_dtype(X.dtype)).contiguous()


def _crossed(rows: Tensor, columns: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """From [region, cell, tap] along each axis to [region * cell * cell, tap * tap]."""
    pairs = combine(rows[:, :, None, :, None], columns[:, None, :, None, :])
    return pairs.flatten(3).flatten(0, 2)


def _bags(X: Tensor, images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return _crossed((images[:, None, None] * X.shape[2] + rows) * X.shape[3], columns, torch.add)


def _in_batches(needs: Tensor, cost: int, pool: Callable[[Tensor, int, int], Tensor]) -> Tensor:
    """Pools regions together that need about as many samples per cell, down and across.

    `pool` takes the regions' numbers and counts that suffice for all. A sample takes up `cost`.
    """
    classes = needs.clamp(min=1).log2().ceil().long()
    keys, order = (classes[:, 0] * 256 + classes[:, 1]).sort()
    parts = []
    for members in order.split(keys.unique_consecutive(return_counts=True)[1].tolist()):
        down, across = needs[members].amax(0).clamp(min=1).long().tolist()
        size = max(1, _ELEMENTS // (cost * down * across))
        parts += [pool(regions, down, across) for regions in members.split(size)]
    return torch.cat(parts)[order.argsort()]


@op
class RoiAlign(Op):
    """Mode "max" takes the largest weighted pixel, as onnxruntime and onnx.reference both do."""

    coordinate_transformation_mode: str = "half_pixel"
    mode: str = "avg"
    output_height: int = 1
    output_width: int = 1
    sampling_ratio: int = 0
    spatial_scale: float = 1.0

    def __post_init__(self) -> None:
        transform = self.coordinate_transformation_mode
        check_choice("coordinate_transformation_mode", transform, "half_pixel", "output_half_pixel")
        check_choice("mode", self.mode, "avg", "max")
        if min(self.output_height, self.output_width) < 1 or self.sampling_ratio < 0:
            raise ValueError("output sizes must be positive, and sampling_ratio not negative")
        self.reads_data = self.mode == "max" or not self.sampling_ratio  # type: ignore[misc]

    def forward(self, X: Tensor, rois: Tensor, batch_indices: Tensor) -> Tensor:
        pixels, cells = _pixels(X), (self.output_height, self.output_width)
        corners = rois.to(pixels.dtype) * self.spatial_scale
        is_shifted = self.coordinate_transformation_mode == "half_pixel"
        starts, ends = (corners - 0.5 if is_shifted else corners).flip(1).chunk(2, 1)[::-1]
        extents = ends - starts if is_shifted else (ends - starts).clamp(min=1)
        steps = torch.stack([extents[:, axis] / cells[axis] for axis in (0, 1)], 1)
        ratio = self.sampling_ratio
        counts = torch.full_like(steps, ratio) if ratio else steps.detach().ceil()

        def pool(regions: Tensor | slice, down: int, across: int) -> Tensor:
            (rows, row_weights), (columns, column_weights) = (
                self._taps(
                    starts[regions, axis, None, None],
                    steps[regions, axis, None, None],
                    counts[regions, axis, None, None],
                    cells[axis],
                    samples,
                    X.shape[2 + axis],
                )
                for axis, samples in enumerate((down, across))
            )
            bags = _bags(X, batch_indices[regions], rows, columns)
            weights = _crossed(row_weights, column_weights, torch.mul)
            if self.mode == "avg":
                pooled = F.embedding_bag(bags, pixels, mode="sum", per_sample_weights=weights)
            else:
                pooled = (F.embedding(bags, pixels) * weights[..., None]).amax(1)
            return pooled.view(rows.shape[0], *cells, X.shape[1])

        if self.reads_data and len(rois):
            cost = 4 * cells[0] * cells[1] * (max(X.shape[1], 1) if self.mode == "max" else 1)
            pooled = _in_batches(counts, cost, pool)
        else:
            pooled = pool(slice(None), ratio or 1, ratio or 1)
        return pooled.permute(0, 3, 1, 2).contiguous().to(X.dtype)

    def _taps(
        self, start: Tensor, step: Tensor, count: Tensor, cells: int, samples: int, size: int
    ) -> tuple[Tensor, Tensor]:
        """Along one axis, the two pixels round each sample, and their weights."""
        cell = torch.arange(cells, device=start.device)[:, None]
        sample = torch.arange(samples, device=start.device)
        divisor = count.clamp(min=1)
        # Spare samples repeat the last one: they leave a maximum alone, and in a mean weigh 0.
        position = start + cell * step + (sample.minimum(divisor - 1) + 0.5) * step / divisor
        share = (sample < count) / divisor if self.mode == "avg" else (count > 0).to(step.dtype)
        inside = (position >= -1) & (position <= size)
        position = torch.where(inside, position, 0).clamp(0, size - 1)
        low = position.long()
        fraction = position - low
        weights = torch.cat([share * inside * (1 - fraction), share * inside * fraction], 2)
        return torch.cat([low, (low + 1).clamp(max=size - 1)], 2), weights


@op
class MaxRoiPool(Op):
    """Cells that lie wholly outside the image are 0."""

    pooled_shape: tuple[int, ...]
    spatial_scale: float = 1.0
    reads_data = True

    def __post_init__(self) -> None:
        if len(self.pooled_shape) != 2 or min(self.pooled_shape) < 1:
            raise ValueError(f"pooled_shape is {self.pooled_shape}, but must be two positive sizes")

    def forward(self, X: Tensor, rois: Tensor) -> Tensor:
        if not len(rois):
            return X.new_empty(0, X.shape[1], *self.pooled_shape)
        pixels, images = _pixels(X), rois[:, 0].long()
        corners = rois[:, 1:].detach().to(pixels.dtype) * self.spatial_scale
        left, top, right, bottom = (corners + 0.5 * corners.sign()).trunc().unbind(1)
        tops, bottoms = _cell_bounds(top, bottom, self.pooled_shape[0], X.shape[2])
        lefts, rights = _cell_bounds(left, right, self.pooled_shape[1], X.shape[3])

        def pool(regions: Tensor, down: int, across: int) -> Tensor:
            rows = _cell_members(tops[regions], bottoms[regions], down)
            columns = _cell_members(lefts[regions], rights[regions], across)
            pooled = F.embedding_bag(_bags(X, images[regions], rows, columns), pixels, mode="max")
            return pooled.view(len(regions), *self.pooled_shape, X.shape[1])

        needs = torch.stack([(bottoms - tops).amax(1), (rights - lefts).amax(1)], 1)
        pooled = _in_batches(needs, self.pooled_shape[0] * self.pooled_shape[1], pool)
        filled = (bottoms > tops)[:, None, :, None] & (rights > lefts)[:, None, None, :]
        return torch.where(filled, pooled.permute(0, 3, 1, 2), 0).contiguous().to(X.dtype)


def _cell_bounds(first: Tensor, last: Tensor, cells: int, size: int) -> tuple[Tensor, Tensor]:
    # A tensor, since dividing by a number may multiply by its inverse and so move an edge.
    step = (last - first + 1).clamp(min=1) / torch.full_like(first, cells)
    edges = step[:, None] * torch.arange(cells + 1, device=step.device)
    starts, ends = edges[:, :-1].floor() + first[:, None], edges[:, 1:].ceil() + first[:, None]
    return starts.clamp(0, size).long(), ends.clamp(0, size).long()


def _cell_members(starts: Tensor, ends: Tensor, count: int) -> Tensor:
    """`count` positions for each cell. Smaller cells repeat their last."""
    positions = starts[..., None] + torch.arange(count, device=starts.device)
    return positions.minimum(ends[..., None] - 1).clamp(min=0)
