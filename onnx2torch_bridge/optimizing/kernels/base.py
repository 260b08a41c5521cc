"""What every kernel is, and the kernels that only copy, cast or split."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from ...ops.nn.convolution import row_major


class Kernel:
    """A callable that a rewrite puts in the graph. It must pickle.

    It may choose what to call by its inputs' shapes, types and strides, but by their values only
    inside `as_one_step`. For a shape that recurs only its torch calls are replayed.
    """

    # Traits, as on Op. Each default is the one under which a rewrite does nothing.
    elementwise: ClassVar[bool] = False
    moves_elements: ClassVar[bool] = False
    fresh: ClassVar[bool] = False
    """Whether its results share memory with no constant, and with no input that is read again."""
    reads_data: ClassVar[bool] = False
    blocks_compilation = False
    """Whether its segment gains nothing from being compiled whole. It may compile its own code."""


class Product(Kernel):
    """A product along the last axis, which can merge with others that have the same input."""

    fresh = True

    def sibling_key(self) -> Hashable:
        """Products of one class merge if these are equal."""
        raise NotImplementedError

    def merged(self, siblings: list[Self]) -> tuple[Self, list[int]]:
        """One product for all the siblings, of which this is the first, and each one's width."""
        raise NotImplementedError


def joined(siblings: list[Any], *names: str) -> dict[str, Any]:
    """These fields, which have a row for each output, end to end."""
    held = (name for name in names if getattr(siblings[0], name) is not None)
    return {name: torch.cat([getattr(each, name) for each in siblings]) for name in held}


def channels_first(x: Tensor) -> Tensor:
    """Contiguous, on axes of size 1 too, whose strides can pass for channels-last."""
    x = x.contiguous()
    return row_major(x) if x.ndim > 2 and x.stride(1) == 1 else x


@dataclass(frozen=True)
class SplitColumns(Kernel):
    widths: tuple[int, ...]
    moves_elements = True

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        return x.split_with_sizes(self.widths, -1)


@dataclass(frozen=True)
class Retype(Kernel):
    dtype: torch.dtype
    elementwise = True

    def __call__(self, x: Tensor) -> Tensor:
        return x.to(self.dtype)


@dataclass(frozen=True)
class Release(Kernel):
    """Makes a value contiguous, and safe for other code to write to."""

    must_copy: bool
    reads_data = True  # This keeps it out of segments, whose layouts a compiler may change.

    def __call__(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if self.must_copy:
                return value.clone(memory_format=torch.contiguous_format)
            return channels_first(value)
        if isinstance(value, list):
            return [self(item) for item in value]
        if type(value) is tuple:
            return tuple(map(self, value))
        return value.copy() if isinstance(value, np.ndarray | dict) else value
