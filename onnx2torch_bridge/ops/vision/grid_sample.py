"""Sampling at the points of a grid, and making such grids."""

from itertools import product
from math import prod
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..base import HostInts, Op, check_choice, op
from ..math.unsigned import from_bits, to_bits
from ..precision import with_float64
from .interpolation import cubic_weight, narrowed, working_dtype

_TORCH_MODES = {"linear": "bilinear", "nearest": "nearest", "cubic": "bicubic"}


@op
class GridSample(Op):
    """Takes any rank and element type, where F.grid_sample takes floats in 2-D and 3-D."""

    align_corners: int = 0
    mode: str = "linear"
    padding_mode: str = "zeros"

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, *_TORCH_MODES)
        check_choice("padding_mode", self.padding_mode, "zeros", "border", "reflection")

    def forward(self, X: Tensor, grid: Tensor) -> Tensor:
        if grid.ndim != X.ndim or grid.shape[-1] != X.ndim - 2:
            raise ValueError(f"a grid of shape {list(grid.shape)} does not fit rank {X.ndim}")
        if isinstance(X, np.ndarray):
            return self._pick_strings(X, grid)
        if X.is_floating_point() and (X.ndim == 4 or (X.ndim == 5 and self.mode != "cubic")):
            dtype = working_dtype(torch.promote_types(X.dtype, grid.dtype))
            mode, corners = _TORCH_MODES[self.mode], bool(self.align_corners)
            sampled = F.grid_sample(X.to(dtype), grid.to(dtype), mode, self.padding_mode, corners)
            return sampled.to(X.dtype)
        if self.mode == "nearest" or working_dtype(X.dtype) != torch.float64:
            return self._sample(X, grid)
        return with_float64(self._sample, X, grid)

    def _pick_strings(self, X: Any, grid: Tensor) -> Any:
        if self.mode != "nearest":
            raise ValueError("strings can only be sampled with mode 'nearest'")
        numbers = self._sample(torch.arange(1, X.size + 1).view(X.shape), grid.cpu())
        return np.insert(X.reshape(-1), 0, "")[numbers.numpy()]

    def _sample(self, X: Tensor, grid: Tensor) -> Tensor:
        picks = self.mode == "nearest"
        source = (to_bits(X) if picks else X.to(working_dtype(X.dtype))).flatten(2)
        precision = working_dtype(grid.dtype) if picks else source.real.dtype
        points = grid.to(precision).flatten(1, -2)[:, None].unbind(3)[::-1]
        taps = [self._taps(x, size) for x, size in zip(points, X.shape[2:], strict=True)]
        total: Any = 0
        for corner in product(*taps):
            index: Any = 0
            for (position, _), size in zip(corner, X.shape[2:], strict=True):
                index = index * size + position
            values = source.gather(2, index.expand(-1, X.shape[1], -1))
            weight: Any = prod([weight for _, weight in corner])
            if picks:  # There is just one corner.
                total = torch.where(weight == 0, values.new_zeros(()), values)
            else:
                total = total + values * weight
        sampled = from_bits(total, X.dtype) if picks else narrowed(total, X.dtype)
        return torch.unflatten(sampled, 2, grid.shape[1:-1])

    def _taps(self, x: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
        """Along one axis, the elements that each point draws on, and their weights."""
        x = (x + 1) / 2 * (size - 1) if self.align_corners else ((x + 1) * size - 1) / 2
        if self.mode == "nearest":
            taps = [(self._folded(x, size).round(), torch.ones_like(x))]
        elif self.mode == "linear":
            low = x.floor()
            taps = [(low, 1 - (x - low)), (low + 1, x - low)]
        else:
            around = [x.floor() + offset for offset in range(-1, 3)]
            taps = [(each, cubic_weight((each - x).abs(), -0.75)) for each in around]
        placed = [(self._folded(position, size), weight) for position, weight in taps]
        return [
            (position.long().clamp(0, size - 1), weight * ((position >= 0) & (position < size)))
            for position, weight in placed
        ]

    def _folded(self, x: Tensor, size: int) -> Tensor:
        if self.padding_mode == "zeros":
            return x
        if self.padding_mode == "reflection" and size > 1:
            edge, span = (0.0, size - 1) if self.align_corners else (-0.5, size)
            x = edge + span - ((x - edge).remainder(2 * span) - span).abs()
        return x.clamp(0, size - 1)


@op
class AffineGrid(Op):
    """Along an axis of length 1, aligned corners put the point at -1, where torch puts it at 0."""

    align_corners: int = 0

    def forward(self, theta: Tensor, size: HostInts) -> Tensor:
        rank = len(size) - 2
        if theta.shape[1:] != (rank, rank + 1):
            raise ValueError(f"theta of shape {list(theta.shape)} does not fit size {list(size)}")
        matrices = theta.to(working_dtype(theta.dtype))
        *columns, grid = matrices.reshape(theta.shape[0], *[1] * rank, rank, rank + 1).unbind(-1)
        for axis, length in enumerate(size[2:]):
            x = torch.arange(length, dtype=matrices.dtype, device=theta.device)
            gaps: Any = torch.sym_max(length - 1, 1)
            x = 2 * x / gaps if self.align_corners else (2 * x + 1) / length
            grid = grid + (x - 1).view(length, *[1] * (rank - axis)) * columns[rank - 1 - axis]
        return grid.to(theta.dtype)
