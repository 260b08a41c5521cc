"""The spec's formulas for windows and padding, worked one element at a time."""

from itertools import product
from math import ceil, floor, prod

import numpy as np


def _axes(sizes, kernel, attributes):
    """Per axis: size, kernel, stride, dilation, extent and the explicit pads."""
    rank = len(sizes)
    pads = attributes.get("pads", [0] * 2 * rank)
    for i in range(rank):
        stride = attributes.get("strides", [1] * rank)[i]
        dilation = attributes.get("dilations", [1] * rank)[i]
        extent = (kernel[i] - 1) * dilation + 1
        yield sizes[i], kernel[i], stride, dilation, extent, pads[i], pads[rank + i]


def _begin(total, attributes):
    return total // 2 if attributes.get("auto_pad") == "SAME_UPPER" else total - total // 2


def _is_same(attributes):
    return attributes.get("auto_pad", "").startswith("SAME")


def _windows(sizes, kernel, attributes, *, pooling=True):
    """The output's sizes, and for each window its place, real taps and taps within the padding."""
    per_axis = []
    for size, width, stride, dilation, extent, begin, end in _axes(sizes, kernel, attributes):
        if _is_same(attributes):
            count = ceil(size / stride)
            total = (count - 1) * stride + extent - size
            # Only the pools' text has a formula for the total, and lets it be negative.
            begin = _begin(total, attributes) if total >= 0 else ceil(total / 2) * pooling
            end = total - begin
        elif attributes.get("ceil_mode"):
            count = ceil((size + begin + end - extent) / stride) + 1
            count = sum(i * stride < size + begin for i in range(count))
        else:
            count = floor((size + begin + end - extent) / stride) + 1
        places = [[i * stride - begin + k * dilation for k in range(width)] for i in range(count)]
        per_axis.append(
            [
                (
                    i,
                    [(k, p) for k, p in enumerate(row) if 0 <= p < size],
                    sum(p < size + end for p in row),
                )
                for i, row in enumerate(places)
            ]
        )
    windows = []
    for window in product(*per_axis):
        place, taps, padded = zip(*window, strict=True)
        windows.append((place, [tuple(zip(*t, strict=True)) for t in product(*taps)], prod(padded)))
    return tuple(map(len, per_axis)), windows


def _with_bias(y, b):
    return y if b is None else y + b.reshape(-1, *[1] * (y.ndim - 2))


def conv(attributes, x, w, b=None):
    sizes, windows = _windows(x.shape[2:], w.shape[2:], attributes, pooling=False)
    groups = attributes.get("group", 1)
    y = np.zeros((len(x), len(w), *sizes))
    for place, taps, _ in windows:
        for tap, source in taps:
            left = x[..., *source].reshape(len(x), groups, -1)
            right = w[..., *tap].reshape(groups, -1, w.shape[1])
            y[..., *place] += np.einsum("ngc,gmc->ngm", left, right).reshape(len(x), -1)
    return [_with_bias(y, b).astype(x.dtype)]


def conv_transpose(attributes, x, w, b=None):
    rank, groups = x.ndim - 2, attributes.get("group", 1)
    sizes, per_axis = [], []
    for i, axis in enumerate(_axes(x.shape[2:], w.shape[2:], attributes)):
        size, width, stride, dilation, extent, begin, end = axis
        full = stride * (size - 1) + attributes.get("output_padding", [0] * rank)[i] + extent
        out = full - begin - end
        if "output_shape" in attributes or _is_same(attributes):
            out = attributes["output_shape"][i] if "output_shape" in attributes else size * stride
            begin = _begin(max(full - out, 0), attributes)
        sizes.append(out)
        moves = [(j, k, j * stride + k * dilation - begin) for j, k in np.ndindex(size, width)]
        per_axis.append([move for move in moves if 0 <= move[2] < out])
    y = np.zeros((len(x), w.shape[1] * groups, *sizes))
    for moves in product(*per_axis):
        source, tap, place = zip(*moves, strict=True)
        left = x[..., *source].reshape(len(x), groups, -1)
        right = w[..., *tap].reshape(groups, -1, w.shape[1])
        y[..., *place] += np.einsum("ngc,gcm->ngm", left, right).reshape(len(x), -1)
    return [_with_bias(y, b).astype(x.dtype)]


def _pool(attributes, x, reduce, dtype):
    sizes, windows = _windows(x.shape[2:], attributes["kernel_shape"], attributes)
    y = np.zeros((*x.shape[:2], *sizes), dtype)
    for place, taps, padded in windows:
        sources = [source for _, source in taps]
        y[..., *place] = reduce(np.stack([x[..., *s] for s in sources], -1), sources, padded)
    return y


def every_window_has_data(attributes, x):
    sizes, windows = _windows(x.shape[2:], attributes["kernel_shape"], attributes)
    return min(sizes) > 0 and all(taps for _, taps, _ in windows)


def max_pool(attributes, x):
    order = "F" if attributes.get("storage_order") else "C"
    images = np.arange(prod(x.shape[:2])).reshape(x.shape[:2]) * prod(x.shape[2:])

    def index(values, sources, _):
        flat = np.array([np.ravel_multi_index(s, x.shape[2:], order=order) for s in sources])
        return images + flat[values.argmax(-1)]

    maxima = _pool(attributes, x, lambda values, *_: values.max(-1), x.dtype)
    return [maxima, _pool(attributes, x, index, np.int64)]


def average_pool(attributes, x):
    def mean(values, sources, padded):
        return values.sum(-1) / (padded if attributes.get("count_include_pad") else len(sources))

    return [_pool(attributes, x, mean, x.dtype)]


def lp_pool(attributes, x):
    p = attributes.get("p", 2)
    return [_pool(attributes, x, lambda v, *_: (abs(v) ** p).sum(-1) ** (1 / p), x.dtype)]


def pad(attributes, data, pads, value=None, axes=None):
    mode = attributes.get("mode", "constant")
    options = {"constant_values": 0 if value is None else value} if mode == "constant" else {}
    axes = range(data.ndim) if axes is None else axes
    for axis, (begin, end) in zip(axes, pads.reshape(2, -1).T, strict=True):
        kept = np.moveaxis(data, axis, 0)[max(-begin, 0) : data.shape[axis] + min(end, 0)]
        widths = [(max(begin, 0), max(end, 0))] + [(0, 0)] * (data.ndim - 1)
        data = np.moveaxis(np.pad(kept, widths, mode, **options), 0, axis)
    return [data]
