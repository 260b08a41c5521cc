"""Codes of a few bits each, packed into words with the lowest bit first."""

import torch
from torch import Tensor
from torch.nn import functional

from .. import dtypes
from ..base import HostInt, Op, check_choice, op


def split_bytes(data: Tensor, bits: int) -> Tensor:
    """Each uint8 as fields of 8, 4, 2 or 1 bits, in order along the last axis."""
    for width in (4, 2, 1):
        if width >= bits:
            # Moves the upper field into a byte of its own, which is faster than interleaving.
            wide = data.to(torch.int16, memory_format=torch.contiguous_format)
            both = (wide | (wide << (8 - width))) & (0x0101 * ((1 << width) - 1))
            data = both.reshape(-1).view(torch.uint8).reshape(*data.shape[:-1], 2 * data.shape[-1])
    return data


def _to_digits(numbers: Tensor, radix: int, count: int) -> Tensor:
    """`count` digits of each int64, in order along the last axis."""
    powers = radix ** torch.arange(count, device=numbers.device)
    return (numbers.unsqueeze(-1) // powers % radix).flatten(-2)


def _from_digits(digits: Tensor, radix: int, count: int) -> Tensor:
    """An int64 for each `count` digits along the last axis. The last may lack some."""
    groups = (digits.shape[-1] + count - 1) // count
    digits = functional.pad(digits, (0, groups * count - digits.shape[-1]))
    powers = radix ** torch.arange(count, device=digits.device)
    return (torch.unflatten(digits, -1, (groups, count)) * powers).sum(-1)


class _Codes(Op):
    axis: int = -1
    bits: int | None = None
    radix: int | None = None
    group_size: int | None = None

    def __post_init__(self) -> None:
        if self.bits is not None and self.radix is None and self.group_size is None:
            check_choice("bits", self.bits, *range(1, 9))
            self.base, self.digits = 1 << self.bits, 1
        elif self.bits is None and self.radix is not None and self.group_size is not None:
            self.base, self.digits = self.radix, self.group_size
        else:
            raise ValueError("it takes either bits, or both radix and group_size")
        if not (2 <= self.base <= 256 and 0 < self.digits < 63 and self.base**self.digits < 2**63):
            raise ValueError("radix must be 2 to 256, and radix ** group_size a positive int64")
        self.group_bits: int = (self.base**self.digits - 1).bit_length()


@op
class Pack(_Codes):
    output_type: int = dtypes.UINT8

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("output_type", self.output_type, dtypes.UINT8, dtypes.UINT32)

    def forward(self, x: Tensor) -> Tensor:
        dtype = dtypes.NATIVE[self.output_type]
        groups = _from_digits(x.movedim(self.axis, -1), self.base, self.digits)
        words = _from_digits(_to_digits(groups, 2, self.group_bits), 2, 8 * dtype.itemsize)
        return words.to(dtype).movedim(-1, self.axis)


@op
class Unpack(_Codes):
    def forward(self, x: Tensor, count: HostInt) -> Tensor:
        words = x.movedim(self.axis, -1)
        data = words.reshape(-1).contiguous().view(torch.uint8)
        data = data.reshape(*words.shape[:-1], words.shape[-1] * x.itemsize)
        if self.bits in (1, 2, 4, 8):
            codes = split_bytes(data, self.group_bits)
        else:
            groups = _from_digits(split_bytes(data, 1), 2, self.group_bits)
            codes = _to_digits(groups, self.base, self.digits).to(torch.uint8)
        return codes.narrow(-1, 0, count).movedim(-1, self.axis)
