"""Exact products of 8-bit tensors, less their zero points.

torch's integer matmul and convolution wrap in the input's type on the CPU, and do not exist on
CUDA. float64 holds every such sum exactly, so it is the rule; two faster ways serve where they
are exact too: torch's int8 kernel, and a sum of short float32 products.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import cache, reduce
from math import prod

import torch
from torch import Tensor

from ..nn.convolution import CONVOLUTIONS, row_major
from ..nn.kernel_faults import needs_row_major, sums_bytes_exactly
from ..nn.windows import Window
from ..precision import has_float64
from ..torch_internals import constant_while_compiling, has_int8_matmul, int8_matmul
from ..tracing import is_jit_tracing
from .quantization import centred, spread

_EXACT_TERMS = 2**24 // 255**2
"""How many products float32 can add up without rounding."""


@cache
def _int8_kernel_is_exact() -> bool:
    if not has_int8_matmul():
        return False
    # Another thread is out of reach of whatever traces or transforms the first call.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(sums_bytes_exactly, int8_matmul, torch.int8).result()


@constant_while_compiling
def _has_int8_kernel() -> bool:
    return _int8_kernel_is_exact()


def _suits_int8_kernel(a: Tensor, b: Tensor) -> bool:
    return a.is_cpu and not (a.is_floating_point() or b.is_floating_point()) and _has_int8_kernel()


def _suits_short_products(x: Tensor) -> bool:
    """They are quicker than float64 on the CPU, but a tracer would fix their number."""
    is_traced = torch.compiler.is_compiling() or is_jit_tracing()
    return not has_float64(x.device) or (x.is_cpu and not is_traced)


def _goes_to_onnx() -> bool:
    """torch.onnx.export translates neither the int8 kernel nor a view as another type."""
    return torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()


def by_row(parameter: Tensor) -> Tensor:
    """A scale or zero point of a product's left side, shaped to broadcast with it."""
    if parameter.ndim != 1:
        return parameter
    return parameter.reshape(()) if parameter.numel() == 1 else parameter.unsqueeze(1)


def by_column(parameter: Tensor) -> Tensor:
    return parameter.reshape(()) if parameter.shape == (1,) else parameter


def matmul(a: Tensor, a_zero: Tensor | None, b: Tensor, b_zero: Tensor | None) -> Tensor:
    """As int32, or as float64 if either side is a float8. Zero points are per row and column."""
    a_zero = None if a_zero is None else by_row(a_zero)
    b_zero = None if b_zero is None else by_column(b_zero)
    if b.ndim == 2 and _suits_int8_kernel(a, b) and not _goes_to_onnx():
        return _int8_matmul(*_signed(a, a_zero), *_signed(b, b_zero))
    is_float8 = a.is_floating_point() or b.is_floating_point()
    if _suits_short_products(a) and not is_float8:
        return _matmul_in_parts(centred(a, a_zero), b, b_zero)
    product = centred(a, a_zero, torch.float64) @ centred(b, b_zero, torch.float64)
    return product if is_float8 else product.long().int()


def _matmul_in_parts(a: Tensor, b: Tensor, b_zero: Tensor | None) -> Tensor:
    """`b` becomes float a part at a time, which keeps the copies small enough to be reused."""
    parts = zip(a.split(_EXACT_TERMS, -1), b.split(_EXACT_TERMS, max(b.ndim - 2, 0)), strict=True)
    with torch.autocast(a.device.type, enabled=False):
        products = ((left @ centred(right, b_zero)).int() for left, right in parts)
        total: Tensor = reduce(torch.add, products)
    return total


def _signed(x: Tensor, zero: Tensor | None) -> tuple[Tensor, Tensor]:
    """The same differences, from int8 values and an int32 zero point."""
    zero = x.new_zeros((), dtype=torch.int32) if zero is None else zero.int()
    return (x, zero) if x.dtype == torch.int8 else ((x ^ 128).view(torch.int8), zero - 128)


def _int8_matmul(a: Tensor, a_zero: Tensor, b: Tensor, b_zero: Tensor) -> Tensor:
    """(a - p)(b - q) is ab, less p times b's column sums, less q times the row sums of a - p."""
    depth, columns = a.shape[-1], b.shape[1]
    # A row of ones brings the column sums in the same pass over b.
    rows = torch.cat((a.reshape(prod(a.shape[:-1]), depth), a.new_ones(1, depth)))
    product = int8_matmul(rows, _with_plain_strides(b))
    row_sums = a.sum(-1, keepdim=True, dtype=torch.int32) - depth * a_zero
    result = product[:-1].reshape(*a.shape[:-1], columns) - a_zero * product[-1]
    return torch.addcmul(result, row_sums, b_zero, value=-1)


def _with_plain_strides(matrix: Tensor) -> Tensor:
    """The kernel reads a matrix or its transpose by one stride, which a size of 1 leaves free."""
    if matrix.t().is_contiguous() and not matrix.is_contiguous():
        return matrix
    return matrix.contiguous().view(-1).view(matrix.shape)


def convolve(
    x: Tensor, x_zero: Tensor | None, w: Tensor, w_zero: Tensor | None, window: Window, groups: int
) -> Tensor:
    """As int32. The padding holds the input's zero point."""
    x_zero = x.new_zeros(()) if x_zero is None else x_zero.reshape(())
    has_quick_product = _suits_int8_kernel(x, w) or _suits_short_products(x)
    if (groups == 1 and has_quick_product) or not has_float64(x.device):
        padded = window.pad(x ^ x_zero) ^ x_zero if window.even_padding != (0,) * window.rank else x
        return _convolve_as_matmul(padded, x_zero, w, w_zero, window, groups)
    # Elsewhere float32 may go through Winograd's transform or an FFT, or be cast lower.
    is_direct = x.is_cpu and _has_int8_kernel() and not torch.is_autocast_enabled("cpu")
    # onnxruntime has no float64 convolution.
    is_direct = (is_direct and bool(torch.backends.mkldnn.enabled)) or _goes_to_onnx()
    dtype = torch.float32 if is_direct and prod(w.shape[1:]) <= _EXACT_TERMS else torch.float64
    weights = centred(w, None if w_zero is None else spread(w_zero, w, 0), dtype)
    padded = window.pad(centred(x, x_zero, dtype))
    y = CONVOLUTIONS[window.rank - 1](
        row_major(padded) if needs_row_major(window.strides, w.shape[1] * groups) else padded,
        weights,
        stride=window.strides,
        dilation=window.dilations,
        groups=groups,
    )
    is_whole = dtype == torch.float32 and not _goes_to_onnx()
    return y.int() if is_whole else y.round().long().int()


def _convolve_as_matmul(
    padded: Tensor, x_zero: Tensor, w: Tensor, w_zero: Tensor | None, window: Window, groups: int
) -> Tensor:
    counts = range(2, 2 + len(window.spatial_sizes(padded)))
    taps = range(counts.stop, counts.stop + window.rank)
    signed, x_zero = (padded, x_zero) if _goes_to_onnx() else _signed(padded, x_zero)
    patches = window.unfold(signed).permute(1, *taps, 0, *counts)
    columns = patches.flatten(0, window.rank).flatten(1)
    if groups == 1:
        y = matmul(w.flatten(1), w_zero, columns, x_zero)
    else:
        if w_zero is not None and w_zero.numel() > 1:
            w_zero = w_zero.reshape(groups, -1, 1)
        rows, columns = (each.unflatten(0, (groups, -1)) for each in (w.flatten(1), columns))
        y = matmul(rows, w_zero, columns, x_zero).flatten(0, 1)
    return torch.unflatten(y, 1, patches.shape[1 + window.rank :]).transpose(0, 1).contiguous()
