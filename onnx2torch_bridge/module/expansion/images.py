"""Pools, Flatten and Upsample as operators."""

from typing import Any

from torch import nn

from ...ops.host import float32
from .table import Operators, expands

_END = 2**63 - 1
_RANKS = {"linear": 3, "bilinear": 4, "bicubic": 4, "trilinear": 5}


def _image_rank(layer: nn.Module) -> int:
    return int(type(layer).__name__[-2])


def _per_axis(given: Any, count: int) -> tuple[Any, ...]:
    sizes = tuple(given) if isinstance(given, tuple | list) else (given,)
    return sizes * count if len(sizes) == 1 else sizes


def _window(out: Operators, layer: Any) -> dict[str, Any]:
    count = _image_rank(layer)
    out.require_rank(count + 2)
    return {
        "kernel_shape": _per_axis(layer.kernel_size, count),
        "strides": _per_axis(layer.stride or layer.kernel_size, count),
        "pads": _per_axis(layer.padding, count) * 2,
        "ceil_mode": int(layer.ceil_mode) or None,
    }


@expands(nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d)
def _max_pool(out: Operators, layer: nn.MaxPool2d, x: Any) -> Any:
    out.require(not layer.return_indices)
    dilations = _per_axis(layer.dilation, _image_rank(layer))
    given = dilations if max(dilations) > 1 else None
    return out.add("MaxPool", x, dilations=given, **_window(out, layer))


@expands(nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d)
def _average_pool(out: Operators, layer: nn.AvgPool2d, x: Any) -> Any:
    out.require(getattr(layer, "divisor_override", None) is None)
    counts_pad = int(layer.count_include_pad)
    return out.add("AveragePool", x, count_include_pad=counts_pad, **_window(out, layer))


@expands(nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d)
@expands(nn.AdaptiveMaxPool1d, nn.AdaptiveMaxPool2d, nn.AdaptiveMaxPool3d)
def _global_pool(out: Operators, layer: Any, x: Any) -> Any:
    count, is_max = _image_rank(layer), hasattr(layer, "return_indices")
    out.require(set(_per_axis(layer.output_size, count)) == {1})
    out.require(not (is_max and layer.return_indices))
    if out.rank == count + 2 and not out.source.startswith("Reduce"):
        return out.add("GlobalMaxPool" if is_max else "GlobalAveragePool", x)
    return out.add("ReduceMax" if is_max else "ReduceMean", x, tuple(range(-1, -count - 1, -1)))


@expands(nn.Flatten)
def _flatten(out: Operators, layer: nn.Flatten, x: Any) -> Any:
    if (layer.start_dim, layer.end_dim) == (1, -1):
        return out.add("Flatten", x, axis=1)
    out.require(out.has_shapes)
    shape = out.add("Shape", x)
    before = out.add("Slice", shape, (0,), (layer.start_dim,))
    after = out.add("Slice", shape, (layer.end_dim + 1 or _END,), (_END,))
    return out.add("Reshape", x, out.add("Concat", before, (-1,), after, axis=0))


@expands(nn.Upsample)
def _upsample(out: Operators, layer: nn.Upsample, x: Any) -> Any:
    out.require(layer.scale_factor is not None and layer.mode != "area")
    factors = tuple(map(float, _per_axis(layer.scale_factor, 1)))
    out.require(all(factor.is_integer() for factor in factors) and max(factors) > 1)
    if layer.mode == "nearest":  # It multiplies by the inverse, which must not be rounded down.
        out.require(all(float32(1 / factor) * factor >= 1 for factor in factors))
    rank = len(factors) + 2 if len(factors) > 1 else _RANKS.get(layer.mode, out.rank)
    if rank is None:
        out.require(out.has_shapes)
        count = out.add("Shape", out.add("Slice", out.add("Shape", x), (2,), (_END,)))
        scales = out.add("Concat", (1.0, 1.0), out.add("Expand", factors, count), axis=0)
    else:
        scales = (1.0, 1.0, *_per_axis(factors, rank - 2))
    if layer.mode.startswith("nearest"):
        attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    else:
        transform = "align_corners" if layer.align_corners else "half_pixel"
        mode = "cubic" if layer.mode == "bicubic" else "linear"
        attributes = {"coordinate_transformation_mode": transform, "mode": mode}
    return out.add("Resize", x, None, scales, **attributes)
