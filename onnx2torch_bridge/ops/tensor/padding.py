"""Padding and cropping, at any rank and of any element type."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ..base import HostInts, Op, check_choice, op
from ..math.elementwise import Scalar
from ..nn.windows import Margins, as_margins, pad_constant, positive_part, split, torch_pads
from ..precision import saturated
from ..rare_dtypes import ORDINARY, by_proxy

_TORCH_MODES = {"reflect": "reflect", "edge": "replicate"}


@op
class Pad(Op):
    """Negative pads crop first. What is left is then mirrored or repeated as often as it takes."""

    mode: str = "constant"

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, "constant", "reflect", "edge", "wrap")

    def forward(
        self,
        data: Tensor,
        pads: HostInts,
        constant_value: Scalar | None = None,
        axes: HostInts | None = None,
    ) -> Tensor:
        padded_axes = range(data.ndim) if axes is None else axes
        if len(pads) != 2 * len(padded_axes):
            raise ValueError(f"there are {len(pads)} pads for {len(padded_axes)} axes")
        margins = _on_all_axes(as_margins(pads), padded_axes, data.ndim)
        if data.dtype in ORDINARY:
            return self._pad(data, margins, constant_value)
        if isinstance(constant_value, int | float):
            constant_value = data.new_full((), constant_value)
        moved = (0,) if constant_value is None else (0, 2)
        padded: Tensor = by_proxy(self._pad, data, margins, constant_value, moved=moved)
        return padded

    def _pad(self, data: Tensor, margins: Margins, value: Tensor | float | None) -> Tensor:
        if self.mode == "constant":
            return _fill(data, margins, value)
        return _extend(*_crop(data, margins), self.mode)


@op
class CenterCropPad(Op):
    axes: tuple[int, ...] | None = None

    def forward(self, input_data: Tensor, shape: HostInts) -> Tensor:
        axes = range(input_data.ndim) if self.axes is None else self.axes
        if len(shape) != len(axes):
            raise ValueError(f"there are {len(shape)} sizes for {len(axes)} axes")
        changes = []
        for axis, target in zip(axes, shape, strict=True):
            growth = target - input_data.shape[axis]
            added, _ = split(positive_part(growth), extra_at_end=True)
            removed, _ = split(positive_part(-growth), extra_at_end=True)
            changes.append((added - removed, growth - added + removed))
        margins = _on_all_axes(changes, axes, input_data.ndim)
        if input_data.dtype in ORDINARY:
            return pad_constant(input_data, margins)
        centred: Tensor = by_proxy(pad_constant, input_data, margins)
        return centred


def _on_all_axes(margins: Margins, axes: Sequence[int], rank: int) -> Margins:
    if any(not -rank <= axis < rank for axis in axes) or len({a % rank for a in axes}) < len(axes):
        raise ValueError(f"axes is {tuple(axes)}, but must be distinct axes of rank {rank}")
    everywhere = [(0, 0)] * rank
    for axis, pair in zip(axes, margins, strict=True):
        everywhere[axis] = pair
    return everywhere


def _fill(data: Tensor, margins: Margins, value: Tensor | float | None) -> Tensor:
    if isinstance(value, Tensor) and value.numel() > 0:
        inside = _fill(torch.ones_like(data, dtype=torch.bool), margins, None)
        return _fill(data, margins, None).where(inside, value.reshape(()).to(data.dtype))
    number = 0 if value is None or isinstance(value, Tensor) else saturated(value, data.dtype)
    axes = list(zip(data.shape, margins, strict=True))
    if any(size + min(begin, 0) + min(end, 0) < 0 for size, (begin, end) in axes):
        # One side crops into what the other adds.
        return data.new_full([size + begin + end for size, (begin, end) in axes], number)
    return pad_constant(data, margins, number)


def _crop(data: Tensor, margins: Margins) -> tuple[Tensor, Margins]:
    """Applies the negative amounts, and gives back the rest."""
    for axis, (begin, end) in enumerate(margins):
        if begin < 0 or end < 0:
            kept = data.shape[axis] + min(begin, 0) + min(end, 0)
            data = data.narrow(axis, max(-begin, 0), kept)
    return data, [(max(begin, 0), max(end, 0)) for begin, end in margins]


def _extend(data: Tensor, margins: Margins, mode: str) -> Tensor:
    if _torch_extends(data, margins, mode):
        return F.pad(data, torch_pads(margins[2:]), _TORCH_MODES[mode])
    for axis, (begin, end) in enumerate(margins):
        if begin != 0 or end != 0:
            size = data.shape[axis]
            if size == 0:
                raise ValueError(f"axis {axis} is empty, so {mode!r} has nothing to pad it with")
            places = torch.arange(-begin, size + end, device=data.device)
            data = data.index_select(axis, _source(places, size, mode))
    return data


def _torch_extends(data: Tensor, margins: Margins, mode: str) -> bool:
    """torch's kernels take batches of images, and mirror them only once."""
    if mode not in _TORCH_MODES or not data.is_floating_point() or not 3 <= data.ndim <= 5:
        return False
    if any(amount != 0 for pair in margins[:2] for amount in pair) or data.numel() == 0:
        return False
    axes = zip(data.shape[2:], margins[2:], strict=True)
    return mode == "edge" or all(begin < size and end < size for size, (begin, end) in axes)


def _source(places: Tensor, size: int, mode: str) -> Tensor:
    """Which element each place, inside the axis or outside it, takes."""
    if mode == "edge":
        return places.clamp(0, size - 1)
    # Tensors as divisors, since torch.onnx.export takes no symbolic number there.
    if mode == "wrap":
        return places % places.new_full((), size)
    last = size - 1
    period = places.new_full((), 1 + positive_part(2 * last - 1))
    return last - (places % period - last).abs()
