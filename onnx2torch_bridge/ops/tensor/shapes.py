"""Operators that rearrange elements and compute nothing."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..base import HostInts, Op, Rearranging, check_choice, op
from ..rare_dtypes import ORDINARY, by_proxy

_ALL = slice(None)
_FAR_BACK = -(2**61)
"""Before the start of any tensor. torch warns about bounds near the lowest int64."""
_LONG_STEP = 2**31 - 1


def positive_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise IndexError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def concatenate(parts: Sequence[Tensor], axis: int) -> Any:
    """torch.cat, for every element type. As in onnxruntime, an empty part need not fit."""
    if isinstance(parts[0], ndarray):
        return by_proxy(lambda *places: concatenate(places, axis), *parts, moved=range(len(parts)))
    try:
        return torch.cat(tuple(parts), axis)
    except RuntimeError:
        filled = [part for part in parts if part.numel()]
        if not 0 < len(filled) < len(parts):
            raise
    return torch.cat(filled, axis)


def stack(parts: Sequence[Tensor], axis: int) -> Any:
    """torch.stack, for every element type."""
    if isinstance(parts[0], ndarray):
        return np.stack(parts, axis)
    return torch.stack(tuple(parts), axis)


def unstack(data: Tensor, axis: int) -> Any:
    """torch.unbind, for every element type."""
    return by_proxy(torch.unbind, data, axis) if isinstance(data, ndarray) else data.unbind(axis)


def _safe_to_train(view: Tensor, source: Tensor) -> Tensor:
    """torch's BatchNorm gives wrong gradients on the CPU for a batch of one image, if what comes
    back to it is a view of a transposed sequence. So that gradient is made contiguous."""
    is_training = getattr(view, "requires_grad", False) and not torch.compiler.is_compiling()
    if is_training and view.is_cpu and view.ndim < source.ndim >= 4 and source.shape[0] == 1:
        view.register_hook(_contiguous)
    return view


def _contiguous(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.contiguous()


@op
class Identity(Rearranging):
    def forward(self, input: Tensor) -> Tensor:
        return input


@op
class Flatten(Rearranging):
    """Collapses to a matrix. Unlike torch.flatten, the axes before `axis` merge too."""

    axis: int = 1

    def forward(self, input: Tensor) -> Tensor:
        shape = input.shape
        if abs(self.axis) > len(shape):
            raise IndexError(f"axis {self.axis} is out of range for rank {len(shape)}")
        return input.reshape(prod(shape[: self.axis]), prod(shape[self.axis :]))


@op
class Reshape(Rearranging):
    """A 0 in `shape` keeps the input's size on that axis, unless `allowzero` is set."""

    allowzero: int = 0

    def forward(self, data: Tensor, shape: HostInts) -> Tensor:
        if not self.allowzero and 0 in shape:
            shape = tuple(data.shape[i] if size == 0 else size for i, size in enumerate(shape))
        return _safe_to_train(data.reshape(shape), data)


@op
class Transpose(Rearranging):
    perm: tuple[int, ...] | None = None

    def forward(self, data: Tensor) -> Any:
        if isinstance(data, ndarray):
            return by_proxy(self.forward, data)
        return data.permute(self.perm or tuple(reversed(range(data.ndim))))


@op
class Squeeze(Rearranging):
    """Unlike torch.squeeze, it refuses an axis whose size is not 1."""

    def forward(self, data: Tensor, axes: HostInts | None = None) -> Tensor:
        if axes is None:
            return data.squeeze()
        for axis in axes:
            if data.shape[axis] != 1:
                raise ValueError(f"cannot squeeze axis {axis} of shape {list(data.shape)}")
        if len(axes) > 1:  # onnxruntime lets an axis repeat.
            axes = tuple({axis % data.ndim for axis in axes})
        return _safe_to_train(data.squeeze(axes), data)


@op
class Unsqueeze(Rearranging):
    def forward(self, data: Tensor, axes: HostInts) -> Any:
        if isinstance(data, ndarray):
            return by_proxy(self.forward, data, axes)
        if len(axes) == 1:
            return data.unsqueeze(axes[0])
        places = {positive_axis(axis, data.ndim + len(axes)) for axis in axes}
        if len(places) != len(axes):
            raise ValueError(f"the axes {list(axes)} repeat")
        for axis in sorted(places):
            data = data.unsqueeze(axis)
        return data


@op
class Concat(Op):
    axis: int

    moves_elements = True
    fresh = True

    def forward(self, *inputs: Tensor) -> Any:
        return concatenate(inputs, self.axis)


@op
class Split(Op):
    """With `num_outputs` the last part may be smaller; with neither it nor `split`, none may."""

    axis: int = 0
    num_outputs: int | None = None
    outputs: int = 1

    moves_elements = True

    def __post_init__(self) -> None:
        check_choice("num_outputs", self.num_outputs, None, self.outputs)

    def forward(self, input: Tensor, split: HostInts | None = None) -> Any:
        if isinstance(input, ndarray):
            return by_proxy(self.forward, input, split)
        count = self.outputs
        if not split:
            size = input.shape[self.axis]
            if self.num_outputs is None:
                split = (size // count,) * count
            else:
                part = (size + count - 1) // count
                split = (*(part,) * (count - 1), size - part * (count - 1))
        elif len(split) != count:
            raise ValueError(f"split has {len(split)} sizes for {count} outputs")
        parts = input.split_with_sizes(split, self.axis)
        return parts[0] if count == 1 else parts


@op
class Slice(Op):
    """Python's slicing, but going backwards, a start before the first element still takes it."""

    moves_elements = True

    def forward(
        self,
        data: Tensor,
        starts: HostInts,
        ends: HostInts,
        axes: HostInts | None = None,
        steps: HostInts | None = None,
    ) -> Any:
        if data.dtype not in ORDINARY:
            return by_proxy(self.forward, data, starts, ends, axes, steps)
        count, rank = len(starts), data.ndim
        bounds = zip(axes or range(count), starts, ends, steps or (1,) * count, strict=True)
        for axis, start, end, step in bounds:
            axis = positive_axis(axis, rank)
            if step < 0:
                low, high = _forward_bounds(start, end, data.shape[axis])
                data = _sliced(data, axis, low, high, 1).flip(axis)
                start, end, step = 0, data.shape[axis], -step
            data = _sliced(data, axis, start, end, step)
        return data


def _sliced(data: Tensor, axis: int, start: int, end: int, step: int) -> Tensor:
    if step >= _LONG_STEP:  # torch would overflow in working out the stride.
        step = min(step, data.shape[axis] + 1)
    part = slice(0 if start < _FAR_BACK else start, 0 if end < _FAR_BACK else end, step)
    return data[(_ALL,) * axis + (part,)]


def _forward_bounds(start: int, end: int, size: int) -> tuple[Any, Any]:
    """The stretch that a backward slice walks over."""
    if start < _FAR_BACK:
        start = 0
    high = torch.sym_max(start + size, 0) if start < 0 else torch.sym_min(start, size - 1)
    low = size if end == -1 else end + 1 if end < 0 else torch.sym_min(end, size) + 1
    return low, high + 1


@op
class Expand(Op):
    """Broadcasts both ways, where Tensor.expand only grows its input."""

    moves_elements = True

    def forward(self, input: Tensor, shape: HostInts) -> Any:
        if isinstance(input, ndarray):
            return by_proxy(self.forward, input, shape)
        sizes = [1] * (input.ndim - len(shape)) + list(shape)
        for axis in range(-input.ndim, 0):
            if sizes[axis] == 1:
                sizes[axis] = -1
        return input.expand(sizes)


@op
class Tile(Op):
    moves_elements = True

    def forward(self, input: Tensor, repeats: HostInts) -> Any:
        if input.dtype not in ORDINARY:
            return by_proxy(self.forward, input, repeats)
        if len(repeats) != input.ndim:
            raise ValueError(f"there are {len(repeats)} repeats for rank {input.ndim}")
        return input.repeat(repeats)


class _Blocks(Op):
    """In DCR mode the channel varies fastest along the depth; in CRD mode, the place in a block."""

    blocksize: int
    mode: str = "DCR"

    moves_elements = True

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, "DCR", "CRD")
        if self.blocksize < 1:
            raise ValueError(f"blocksize is {self.blocksize}, but must be positive")


@op
class DepthToSpace(_Blocks):
    def forward(self, input: Tensor) -> Any:
        if input.dtype not in ORDINARY:
            return by_proxy(self.forward, input)
        block = self.blocksize
        if self.mode == "CRD":
            return torch.pixel_shuffle(input, block)
        batch, depth, height, width = input.shape
        channels = depth // (block * block)
        blocks = input.unflatten(1, (block, block, channels)).permute(0, 3, 4, 1, 5, 2)
        return blocks.reshape(batch, channels, height * block, width * block)


@op
class SpaceToDepth(_Blocks):
    def forward(self, input: Tensor) -> Any:
        if input.dtype not in ORDINARY:
            return by_proxy(self.forward, input)
        block = self.blocksize
        _, _, height, width = input.shape
        blocks = input.unflatten(3, (width // block, block)).unflatten(2, (height // block, block))
        order = (0, 3, 5, 1, 2, 4) if self.mode == "DCR" else (0, 1, 3, 5, 2, 4)
        return blocks.permute(order).flatten(1, 3)
