"""Rounding to each element type, once and as the standard says."""

from math import inf, nan
from typing import NamedTuple

import torch
from torch import Tensor

from .. import dtypes
from ..precision import widened, with_float64

BITS = {dtypes.UINT4: 4, dtypes.INT4: 4, dtypes.UINT2: 2, dtypes.INT2: 2}
"""The widths of the integers that are narrower than a byte."""

INTEGER_RANGES = {
    dtypes.UINT2: (0, 3),
    dtypes.INT2: (-2, 1),
    dtypes.UINT4: (0, 15),
    dtypes.INT4: (-8, 7),
    dtypes.UINT8: (0, 255),
    dtypes.INT8: (-128, 127),
    dtypes.UINT16: (0, 65535),
    dtypes.INT16: (-32768, 32767),
    dtypes.INT32: (-(2**31), 2**31 - 1),
}


class SmallFloat(NamedTuple):
    mantissa_bits: int
    smallest_normal: float
    largest: float
    overflow: float | None
    """What a value beyond `largest` becomes, unless saturated. None where it always is."""


SMALL_FLOATS = {
    dtypes.FLOAT8E4M3FN: SmallFloat(3, 2**-6, 448.0, nan),
    dtypes.FLOAT8E4M3FNUZ: SmallFloat(3, 2**-7, 240.0, nan),
    dtypes.FLOAT8E5M2: SmallFloat(2, 2**-14, 57344.0, inf),
    dtypes.FLOAT8E5M2FNUZ: SmallFloat(2, 2**-15, 57344.0, nan),
    dtypes.FLOAT6E2M3: SmallFloat(3, 1.0, 7.5, None),
    dtypes.FLOAT6E3M2: SmallFloat(2, 0.25, 28.0, None),
    dtypes.FLOAT4E2M1: SmallFloat(1, 1.0, 6.0, None),
}

NARROW = frozenset({*BITS, *SMALL_FLOATS, dtypes.FLOAT8E8M0})
"""The types that Tensor.to does not round to as ONNX does."""

BYTE_FLOATS = frozenset(dtypes.torch_dtype(kind) for kind in NARROW - BITS.keys())
_HALVES = (torch.float16, torch.bfloat16)
_WIDE_INTEGERS = (torch.int32, torch.uint32, torch.int64, torch.uint64)


def to_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Tensor.to, less the second rounding on its way through float32."""
    if dtype in _HALVES and x.dtype == torch.float64:
        x = _single(x)
    elif dtype in _HALVES and x.dtype in _WIDE_INTEGERS:
        # An integer that float32 rounds is beyond float16's range either way.
        x = x.float() if dtype == torch.float16 else _single(x)
    elif x.dtype in BYTE_FLOATS:
        x = x.float()
    return x.to(dtype)


def to_narrow(
    x: Tensor, element_type: int, saturate: bool = True, round_mode: str = "up"
) -> Tensor:
    """Converts to one of NARROW."""
    if element_type in BITS:
        if x.is_floating_point():
            # A float out of range is undefined. The standard's reference evaluator gives 0.
            x = widened(x).round()
            x = torch.where(x == x.clamp(*INTEGER_RANGES[element_type]), x, 0)
        return wrap(x, element_type)
    if element_type == dtypes.FLOAT8E8M0:
        return with_float64(_to_power_of_two, x, saturate, round_mode)
    rounded = round_to_small_float(x, SMALL_FLOATS[element_type], saturate)
    return rounded.to(dtypes.torch_dtype(element_type))


def wrap(x: Tensor, element_type: int) -> Tensor:
    """Keeps the low bits, for an integer type that is narrower than a byte."""
    low, high = INTEGER_RANGES[element_type]
    return (((x.long() - low) & (high - low)) + low).to(dtypes.CARRIERS[element_type])


def round_to_small_float(x: Tensor, kind: SmallFloat, saturate: bool) -> Tensor:
    """The nearest values of `kind`, ties to even, as float32."""
    x = _single(x).detach()
    if saturate or kind.overflow is None:
        x = x.clamp(-kind.largest, kind.largest)
    size = x.abs().clamp(kind.smallest_normal, kind.largest)
    step = (size.view(torch.int32) & 0x7F800000).view(torch.float32) * 2.0**-kind.mantissa_bits
    rounded = (x / step).round() * step
    if kind.overflow is None:
        # These have no NaN. Negative zero is what the standard's cases expect for it.
        return rounded.nan_to_num(-0.0)
    if saturate:
        return rounded
    return torch.where(rounded.abs() > kind.largest, kind.overflow, rounded).copysign(x)


def _to_power_of_two(x: Tensor, saturate: bool, round_mode: str) -> Tensor:
    x = x if x.dtype == torch.float64 else _single(x).double()
    size, smallest, largest = x.detach().abs(), 2.0**-127, 2.0**127
    carry = {"up": (1 << 52) - 1, "nearest": 1 << 51, "down": 0}[round_mode]
    exponent = (size.clamp(smallest, largest).view(torch.int64) + carry) >> 52
    is_nan = size.isnan() if saturate else ~((size >= smallest) & (size <= largest))
    code = torch.where(is_nan, 255, exponent - 1023 + 127)
    return code.to(torch.uint8).view(torch.float8_e8m0fnu)


def _single(x: Tensor) -> Tensor:
    """A float32 that rounds to 16 bits or fewer as `x` itself does."""
    if x.dtype in _WIDE_INTEGERS:
        return _shortened(x).float()
    if x.dtype != torch.float64:
        return x.float()
    odd = _round_to_odd(x.detach().view(torch.int64), 40).view(torch.float64)
    return (x - (x.detach() - odd).nan_to_num(0.0)).float()


def _shortened(x: Tensor) -> Tensor:
    """Integers rounded to odd, with at most float32's 24 bits and at least 2 more than bfloat16."""
    size, bits = x.float().abs(), x.long()
    for dropped in (14, 28, 42):
        bits = torch.where(size >= 2.0 ** (dropped + 10), _round_to_odd(bits, dropped), bits)
    return bits.view(torch.uint64) if x.dtype == torch.uint64 else bits


def _round_to_odd(bits: Tensor, dropped: int) -> Tensor:
    """Clears low bits, and sets the next if any was set, so that no false tie can arise."""
    low = (1 << dropped) - 1
    return (bits | ((bits & low) + low)) & ~low
