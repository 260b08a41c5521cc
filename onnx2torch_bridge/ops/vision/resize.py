"""Resize: torch's kernels where they compute the same function, else one axis at a time."""

from math import ceil, floor
from operator import index
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..base import HostFloats, HostInts, Op, check_choice, op
from ..host import float32
from ..math.unsigned import from_bits, to_bits
from ..nn.windows import along
from ..precision import with_float64
from .interpolation import cubic_weight, narrowed, working_dtype

_CENTRED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_CROP = "tf_crop_and_resize"
_SHIFTED = "tf_half_pixel_for_nn"  # Opsets 11 and 12 only.
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil")
_LINEAR_KERNELS = {3: "linear", 4: "bilinear", 5: "trilinear"}


class _Axis(NamedTuple):
    dim: int
    old: int
    new: int
    scale: float | None
    """None where it is new / old."""
    start: float = 0.0
    end: float = 1.0


def _surely(condition: bool) -> bool:
    """For choosing a shortcut: false where the answer would constrain a symbolic size."""
    return isinstance(condition, bool) and condition


def _float32_floor(size: int, scale: float) -> int:
    """floor(size * scale) with the product in float32, where 10 * 0.7 reaches 7.

    It is done in fixed point, so that a symbolic size is held only to a range.
    """
    product, power = size * round(scale * 2**40), 1
    while power < 2**24 and power <= product // 2**40:
        power *= 2
    # Below `power`, float32 rounds up from as far as power / 2**25.
    return (product + power * 2**15) // 2**40


def _scaled(dim: int, old: int, scale: float) -> _Axis:
    if not scale > 0:
        raise ValueError(f"scales must be positive, but one is {scale}")
    eighths = scale * 8
    if eighths != int(eighths):
        return _Axis(dim, old, _float32_floor(old, scale), scale)
    # float32 holds these products exactly, and integer arithmetic keeps sizes symbolic.
    if scale == int(scale):
        return _Axis(dim, old, old * int(scale), None)
    product = old * int(eighths)
    return _Axis(dim, old, product // 8, None if _surely(product % 8 == 0) else scale)


@op
class Resize(Op):
    """Sizes and source positions are worked out in float32, as onnxruntime does.

    The standard does not say how blends of integers round. Plain linear ones are truncated, as in
    onnxruntime, and the rest go to the nearest integer.
    """

    antialias: int = 0
    axes: tuple[int, ...] | None = None
    coordinate_transformation_mode: str = "half_pixel"
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    extrapolation_value: float = 0.0
    keep_aspect_ratio_policy: str = "stretch"
    mode: str = "nearest"
    nearest_mode: str = "round_prefer_floor"

    def __post_init__(self) -> None:
        transform, policy = self.coordinate_transformation_mode, self.keep_aspect_ratio_policy
        transforms = (*_CENTRED, "align_corners", "asymmetric", _CROP, _SHIFTED)
        check_choice("coordinate_transformation_mode", transform, *transforms)
        check_choice("keep_aspect_ratio_policy", policy, "stretch", "not_larger", "not_smaller")
        check_choice("mode", self.mode, "nearest", "linear", "cubic")
        if self.mode == "nearest":
            check_choice("nearest_mode", self.nearest_mode, *_ROUNDINGS, "floor", "ceil")
        self._kernels = self._equivalent_kernels()

    def _equivalent_kernels(self) -> dict[int, str]:
        """F.interpolate's mode, by the input's rank."""
        transform = self.coordinate_transformation_mode
        if self.mode == "nearest":
            # At whole scales these all repeat each element. Plain "nearest" does not: it takes
            # 41 * (1 / 41) for less than 1.
            rounds_centres = transform in _CENTRED and self.nearest_mode in _ROUNDINGS
            floors = transform in ("asymmetric", _SHIFTED) and self.nearest_mode == "floor"
            return dict.fromkeys((3, 4, 5), "nearest-exact") if rounds_centres or floors else {}
        if self.antialias:
            if transform not in _CENTRED or not self.exclude_outside:
                return {}
            if self.mode == "linear":
                return {4: "bilinear"}
            return {4: "bicubic"} if self.cubic_coeff_a == -0.5 else {}
        if transform not in (*_CENTRED, "align_corners"):
            return {}
        if self.mode == "linear":
            return _LINEAR_KERNELS
        return {4: "bicubic"} if self.cubic_coeff_a == -0.75 and not self.exclude_outside else {}

    def forward(
        self,
        X: Tensor,
        roi: HostFloats | None = None,
        scales: HostFloats | None = None,
        sizes: HostInts | None = None,
    ) -> Tensor:
        axes = [axis for axis in self._plan(X.shape, roi, scales, sizes) if self._changes(axis)]
        if not axes:
            return X
        shape = list(X.shape)
        for axis in axes:
            shape[axis.dim] = axis.new
        if isinstance(X, np.ndarray):
            return self._pick_strings(X, axes)
        if 0 in shape:
            return X.new_empty(shape)
        if self._suits_kernel(X, axes):
            corners = self.coordinate_transformation_mode == "align_corners"
            resized: Tensor = F.interpolate(
                X,
                shape[2:],
                mode=self._kernels[X.ndim],
                align_corners=None if self.mode == "nearest" else corners,
                antialias=bool(self.antialias) and self.mode != "nearest",
            )
            return resized
        only_picks = self.mode == "nearest" and self.coordinate_transformation_mode != _CROP
        if only_picks or working_dtype(X.dtype) != torch.float64:
            return self._resample(X, axes)
        return with_float64(self._resample, X, axes)

    def _plan(
        self,
        shape: tuple[int, ...],
        roi: HostFloats | None,
        scales: HostFloats | None,
        sizes: HostInts | None,
    ) -> list[_Axis]:
        rank = len(shape)
        dims = range(rank) if self.axes is None else [range(rank)[axis] for axis in self.axes]
        if sorted((len(scales or ()), len(sizes or ()))) != [0, len(dims)]:
            raise ValueError(f"either scales or sizes must be given, with {len(dims)} elements")
        if not sizes:
            axes = [_scaled(d, shape[d], s) for d, s in zip(dims, scales or (), strict=True)]
        elif self.keep_aspect_ratio_policy == "stretch":
            axes = [_Axis(d, shape[d], new, None) for d, new in zip(dims, sizes, strict=True)]
        else:
            # The float32 steps need plain numbers, so `index` pins symbolic sizes.
            olds = {d: index(shape[d]) for d in dims}
            ratios = [index(new) / olds[d] for d, new in zip(dims, sizes, strict=True)]
            fits_inside = self.keep_aspect_ratio_policy == "not_larger"
            scale = float32(min(ratios) if fits_inside else max(ratios))
            axes = [_Axis(d, olds[d], floor(float32(olds[d] * scale) + 0.5), scale) for d in dims]
        if self.coordinate_transformation_mode != _CROP or not roi:
            return axes
        if len(roi) != 2 * len(axes):
            raise ValueError(f"roi has {len(roi)} elements, but must have {2 * len(axes)}")
        return [
            _Axis(axis.dim, axis.old, axis.new, axis.scale, roi[i], roi[len(axes) + i])
            for i, axis in enumerate(axes)
        ]

    def _changes(self, axis: _Axis) -> bool:
        if axis.scale not in (None, 1.0) or axis.start != 0 or axis.end != 1:
            return True
        # Resampling at scale 1 is only wasted work, except under _SHIFTED.
        if axis.dim < 2 or self.coordinate_transformation_mode == _SHIFTED:
            return axis.new != axis.old
        return not _surely(axis.new == axis.old)

    def _suits_kernel(self, X: Tensor, axes: list[_Axis]) -> bool:
        if X.ndim not in self._kernels or not X.is_floating_point():
            return False
        if any(axis.dim < 2 for axis in axes):
            return False
        if self.mode == "nearest":
            return all(a.scale is None and _surely(a.new % a.old == 0) for a in axes)
        if self.coordinate_transformation_mode == "align_corners":
            return True
        if self.antialias and X.element_size() < 4:
            return False
        # torch has no rule for a length of 1, and its antialiasing goes wrong on one.
        needs_two = self.antialias or self.coordinate_transformation_mode == "pytorch_half_pixel"
        if self.antialias and X.shape[-1] == 1:
            return False
        return all(a.scale is None and not (needs_two and a.new == 1) for a in axes)

    def _resample(self, X: Tensor, axes: list[_Axis]) -> Tensor:
        picks = self.mode == "nearest"
        if X.dtype == torch.bool and not picks:
            raise ValueError("booleans can only be resized with mode 'nearest'")
        y = to_bits(X) if picks else X.to(working_dtype(X.dtype))
        precision = torch.float32 if picks else y.real.dtype
        outside = None
        for axis in reversed(axes):
            scale, positions = self._positions(axis, precision, X.device)
            if picks:
                y = y.index_select(axis.dim, self._nearest(axis, positions))
            else:
                y = self._blend(y, axis, scale, positions)
            if self.coordinate_transformation_mode == _CROP:
                beyond = along((positions < 0) | (positions > axis.old - 1), axis.dim, X.ndim)
                outside = beyond if outside is None else outside | beyond
        if picks:
            y = from_bits(y, X.dtype)
        else:
            is_integer = not (X.is_floating_point() or X.is_complex())
            rounds = is_integer and (self.antialias or self.mode == "cubic")
            y = narrowed(y.round() if rounds else y, X.dtype)
        if outside is None:
            return y
        dtype = working_dtype(X.dtype)
        value = torch.full((), self.extrapolation_value, dtype=dtype, device=X.device)
        filler = to_bits(narrowed(value, X.dtype))
        return from_bits(torch.where(outside, filler, to_bits(y)), X.dtype)

    def _pick_strings(self, X: Any, axes: list[_Axis]) -> Any:
        if self.mode != "nearest" or self.coordinate_transformation_mode == _CROP:
            raise ValueError("strings can only be resized with mode 'nearest', without cropping")
        return X.reshape(-1)[self._resample(torch.arange(X.size).view(X.shape), axes).numpy()]

    def _positions(
        self, axis: _Axis, dtype: torch.dtype, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        """The scale, and where in the input each output element lies."""

        # Dividing by a Python number may multiply by its inverse, which breaks ties differently.
        def number(value: float) -> Tensor:
            return torch.full((), value, dtype=dtype, device=device)

        x = torch.arange(axis.new, dtype=dtype, device=device)
        old, new = number(axis.old), number(axis.new)
        scale = new / old if axis.scale is None else number(axis.scale)
        transform = self.coordinate_transformation_mode
        if transform == "asymmetric":
            return scale, x / scale
        if transform == "align_corners":
            return scale, x * (old - 1) / (new - 1).clamp(min=1)
        if transform == _CROP:
            start, end = number(axis.start), number(axis.end)
            spread = start * (old - 1) + x * (end - start) * (old - 1) / (new - 1).clamp(min=1)
            return scale, torch.where(new > 1, spread, 0.5 * (start + end) * (old - 1))
        centres = (x + 0.5) / scale
        if transform == _SHIFTED:
            return scale, centres
        if transform == "pytorch_half_pixel":
            return scale, torch.where(new > 1, centres - 0.5, 0)
        if transform == "half_pixel_symmetric":
            centres = old / 2 * (1 - new / (scale * old)) + centres
        return scale, centres - 0.5

    def _nearest(self, axis: _Axis, positions: Tensor) -> Tensor:
        whole = positions.ceil() if self.nearest_mode == "ceil" else positions.floor()
        if self.nearest_mode in _ROUNDINGS:
            # As in onnxruntime, a half that float32 misses by a hair is still a tie.
            slack = 1e-6 if self.nearest_mode == "round_prefer_floor" else -1e-6
            whole = whole + (positions - whole - 0.5 > slack)
        return whole.long().clamp(0, axis.old - 1)

    def _blend(self, x: Tensor, axis: _Axis, scale: Tensor, positions: Tensor) -> Tensor:
        reach = 1 if self.mode == "linear" else 2
        if self.antialias:
            reach = max(reach, ceil(reach / (axis.scale or axis.new / axis.old)))
        offsets = torch.arange(1 - reach, 1 + reach, device=x.device)
        sources = positions.floor().long() + offsets[:, None]
        distance = (sources - positions).abs()
        if self.antialias:
            distance = distance * scale.clamp(max=1)
        if self.mode == "linear":
            weights = (1 - distance).clamp(min=0)
        else:
            weights = cubic_weight(distance, self.cubic_coeff_a)
        inside = sources.clamp(0, axis.old - 1)
        # With two taps, to drop the outer one is to repeat the edge.
        excludes = self.exclude_outside and reach > 1
        if excludes:
            weights = weights * (inside == sources)
        if excludes or self.antialias:
            total = weights.sum(0)
            weights = weights / torch.where(total == 0, 1, total)
        y = x.index_select(axis.dim, inside[0]) * along(weights[0], axis.dim, x.ndim)
        for tap in range(1, 2 * reach):
            y = y.addcmul(
                x.index_select(axis.dim, inside[tap]), along(weights[tap], axis.dim, x.ndim)
            )
        return y
