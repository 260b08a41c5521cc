"""A chain of steps that takes a large batch a few images at a time."""

from math import ceil
from typing import Any

import torch
from torch import Tensor

from ..replay.listing import Listing
from .base import Kernel

_PART_BYTES = 6 << 20
"""The most that one intermediate result should take."""


class InParts(Kernel):
    fresh = True

    def __init__(self, listing: Listing, growth: float) -> None:
        self.listing = listing
        self.growth = growth
        """The largest intermediate result, as a multiple of the input."""
        self._function = listing.function()
        layers = (step.function for step in listing.steps)
        self.blocks_compilation = any(getattr(each, "blocks_compilation", False) for each in layers)

    def __reduce__(self) -> Any:
        return type(self), (self.listing, self.growth)

    def __call__(self, x: Tensor) -> Any:
        count = min(ceil(x.nbytes * self.growth / _PART_BYTES), len(x)) if x.ndim == 4 else 1
        if count < 3 or not x.is_cpu:
            return self._function(x)
        results = [self._function(part) for part in x.chunk(count)]
        return tuple(torch.cat(parts) for parts in zip(*results, strict=True))
