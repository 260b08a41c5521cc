"""DequantizePacked: GGUF's block formats, as the standard lays them out.

A decoder takes one block's bytes to a row, and gives float32 values that flatten to its elements.
"""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from .. import dtypes
from ..base import Fixed, Placed, check_choice, op
from ..tensor.bit_packing import split_bytes
from ..tensor.casting import float4_values
from .gguf_codebooks import IQ1S, IQ2S, IQ2XS, IQ2XXS, IQ3S, IQ3XXS, NONLINEAR, Codebook


def _read(data: Tensor, dtype: torch.dtype) -> Tensor:
    """Copies first, since a field need not be aligned."""
    return data.clone(memory_format=torch.contiguous_format).view(dtype)


def _number(blocks: Tensor, start: int, dtype: torch.dtype = torch.float16) -> Tensor:
    return _read(blocks[:, start : start + dtype.itemsize], dtype).float()


def _fields(data: Tensor, bits: int, run: int = 1) -> Tensor:
    """Takes `run` bytes at a time: the lowest field of each, then the next of each, and so on."""
    fields = torch.unflatten(split_bytes(data, bits), 1, (-1, run, 8 // bits))
    return fields.transpose(2, 3).flatten(1).int()


def _scaled(scales: Tensor, codes: Tensor) -> Tensor:
    """Each scale serves an equal share of the codes."""
    return scales.unsqueeze(2) * torch.unflatten(codes, 1, (scales.shape[1], -1))


def _five_bits(data: Tensor) -> Tensor:
    return _fields(data[:, 4:], 4, 16) + 16 * _fields(data[:, :4], 1)


def _signed(data: Tensor) -> Tensor:
    return data.view(torch.int8)


def _q2_k(b: Tensor) -> Tensor:
    scales, minima = _number(b, 80) * (b[:, :16] & 15), _number(b, 82) * (b[:, :16] >> 4)
    return _scaled(scales, _fields(b[:, 16:80], 2, 32)) - minima.unsqueeze(2)


def _q3_k(b: Tensor) -> Tensor:
    scales = _fields(b[:, 96:104], 4, 8) + 16 * _fields(b[:, 104:108], 2, 4) - 32
    codes = _fields(b[:, 32:96], 2, 32) + 4 * _fields(b[:, :32], 1, 32) - 4
    return _scaled(_number(b, 108) * scales, codes)


def _with_six_bit_scales(b: Tensor, codes: Tensor) -> Tensor:
    """Eight bytes hold four scales and four minima, and the top two bits of as many more."""
    whole = b[:, 4:12].int()
    split = _fields(b[:, 12:16], 4, 4) + 16 * (whole >> 6)
    scales, minima = torch.cat(
        [each.unflatten(1, (2, 4)) for each in (whole & 63, split)], 2
    ).unbind(1)
    return _scaled(_number(b, 0) * scales, codes) - (_number(b, 2) * minima).unsqueeze(2)


def _q5_k(b: Tensor) -> Tensor:
    return _with_six_bit_scales(b, _fields(b[:, 48:], 4, 32) + 16 * _fields(b[:, 16:48], 1, 32))


def _q6_k(b: Tensor) -> Tensor:
    codes = _fields(b[:, :128], 4, 64) + 16 * _fields(b[:, 128:192], 2, 32) - 32
    return _scaled(_number(b, 208) * _signed(b[:, 192:208]), codes)


def _iq4_xs(b: Tensor, table: Tensor) -> Tensor:
    scales = _fields(b[:, 4:8], 4) + 16 * _fields(b[:, 2:4], 2) - 32
    return _scaled(_number(b, 0) * scales, table[_fields(b[:, 8:], 4, 16)].flatten(1))


def _iq4_nl(b: Tensor, table: Tensor) -> Tensor:
    return _number(b, 0) * table[_fields(b[:, 2:], 4, 16)].flatten(1)


def _words(data: Tensor, dtype: torch.dtype) -> Tensor:
    return _read(data, dtype).long()


def _slices(words: Tensor, bits: int) -> Tensor:
    """The four lowest fields of each word."""
    shifts = bits * torch.arange(4, device=words.device)
    return ((words.unsqueeze(2) >> shifts) & ((1 << bits) - 1)).flatten(1)


def _with_signs(rows: Tensor, negative: Tensor) -> Tensor:
    return rows.flatten(1) * (1 - 2 * negative)


def _with_parity(sevens: Tensor) -> Tensor:
    """Seven bits of each number, and an eighth that makes their count even."""
    bits = split_bytes(sevens.to(torch.uint8).unsqueeze(2), 1)[..., :7].long()
    return torch.cat((bits, bits.sum(2, keepdim=True) % 2), 2).flatten(1)


def _with_control_words(scale: Tensor, rows: Tensor, words: Tensor, unit: float) -> Tensor:
    """Each word has the signs of 32 values in its low 28 bits, and their scale in the rest."""
    codes = _with_signs(rows, _with_parity(_slices(words, 7)))
    return _scaled(scale * ((words >> 28) + 0.5) * unit, codes)


def _iq3_s(b: Tensor, table: Tensor) -> Tensor:
    rows = table[b[:, 2:66] + 256 * _fields(b[:, 66:74], 1)]
    scales = _number(b, 0) * (2 * _fields(b[:, 106:], 4) + 1)
    return _scaled(scales, _with_signs(rows, _fields(b[:, 74:106], 1)))


def _iq3_xxs(b: Tensor, table: Tensor) -> Tensor:
    words = _words(b[:, 66:], torch.uint32)
    return _with_control_words(_number(b, 0), table[b[:, 2:66].long()], words, 0.5)


def _iq2_s(b: Tensor, table: Tensor) -> Tensor:
    rows = table[b[:, 2:34] + 256 * _fields(b[:, 66:74], 2)]
    scales = _number(b, 0) * (_fields(b[:, 74:], 4) + 0.5) / 4
    return _scaled(scales, _with_signs(rows, _fields(b[:, 34:66], 1)))


def _iq2_xs(b: Tensor, table: Tensor) -> Tensor:
    words = _words(b[:, 2:66], torch.uint16)
    scales = _number(b, 0) * (_fields(b[:, 66:], 4) + 0.5) / 4
    return _scaled(scales, _with_signs(table[words & 511], _with_parity(words >> 9)))


def _iq2_xxs(b: Tensor, table: Tensor) -> Tensor:
    words = _words(b[:, 2:], torch.uint32)
    rows = table[_slices(words[:, ::2], 8)]
    return _with_control_words(_number(b, 0), rows, words[:, 1::2], 0.25)


def _shifted(rows: Tensor, is_down: Tensor) -> Tensor:
    runs = torch.unflatten(rows.flatten(1), 1, (is_down.shape[1], -1))
    return (runs + (0.125 - 0.25 * is_down.unsqueeze(2))).flatten(1)


def _iq1_s(b: Tensor, table: Tensor) -> Tensor:
    words = _words(b[:, 34:], torch.uint16)
    rows = table[b[:, 2:34] + 256 * _slices(words, 3)]
    return _scaled(_number(b, 0) * (2 * ((words >> 12) & 7) + 1), _shifted(rows, words >> 15))


def _iq1_m(b: Tensor, table: Tensor) -> Tensor:
    """The block's float16 scale is strewn over the top nibbles of its last four words."""
    high, words = _fields(b[:, 32:48], 4), _words(b[:, 48:], torch.uint16)
    scale = _number((b[:, 49::4] >> 4) | (b[:, 51::4] & 0xF0), 0)
    rows = table[b[:, :32] + 256 * (high & 7)]
    return _scaled(scale * (2 * _slices(words, 3) + 1), _shifted(rows, high >> 3))


def _tq1_0(b: Tensor) -> Tensor:
    """A byte is a fraction of 256, whose base-3 digits are the codes."""
    powers = 3 ** torch.arange(5, device=b.device).unsqueeze(1)
    runs = (b[:, None, :32] * powers, b[:, None, 32:48] * powers, b[:, None, 48:52] * powers[:4])
    fractions = torch.cat([run.flatten(1) for run in runs], 1) % 256
    return _number(b, 52) * (fractions * 3 // 256 - 1)


def _twice_float4(codes: Tensor) -> Tensor:
    return 2 * float4_values(codes) + 0.0  # These formats have no negative zero.


def _mxfp4(b: Tensor) -> Tensor:
    code = b[:, :1].int()
    # The bits of 2 ** (code - 128), which is subnormal for the two lowest codes.
    half_scale = torch.where(code < 2, (code + 1) << 21, (code - 1) << 23).view(torch.float32)
    return half_scale * _twice_float4(_fields(b[:, 1:], 4, 16))


def _nvfp4(b: Tensor) -> Tensor:
    size = b[:, :4] & 127
    scales = size.view(torch.float8_e4m3fn).float().nan_to_num(480.0)
    scales = torch.where(b[:, :4] == 127, 0, scales)
    return _scaled(scales / 2, _twice_float4(_fields(b[:, 4:], 4, 8)))


class _Format(NamedTuple):
    elements: int
    size: int
    decode: Callable[..., Tensor]
    codebook: Codebook | None = None
    """If there is one, the decoder takes it as a tensor, after the blocks."""


FORMATS = {
    "q1_0": _Format(128, 18, lambda b: _number(b, 0) * (2 * _fields(b[:, 2:], 1) - 1)),
    "q2_0": _Format(64, 18, lambda b: _number(b, 0) * (_fields(b[:, 2:], 2) - 1)),
    "q4_0": _Format(32, 18, lambda b: _number(b, 0) * (_fields(b[:, 2:], 4, 16) - 8)),
    "q4_1": _Format(32, 20, lambda b: _number(b, 0) * _fields(b[:, 4:], 4, 16) + _number(b, 2)),
    "q5_0": _Format(32, 22, lambda b: _number(b, 0) * (_five_bits(b[:, 2:]) - 16)),
    "q5_1": _Format(32, 24, lambda b: _number(b, 0) * _five_bits(b[:, 4:]) + _number(b, 2)),
    "q8_0": _Format(32, 34, lambda b: _number(b, 0) * _signed(b[:, 2:])),
    "q8_1": _Format(32, 36, lambda b: _number(b, 0) * _signed(b[:, 4:])),
    "q2_k": _Format(256, 84, _q2_k),
    "q3_k": _Format(256, 110, _q3_k),
    "q4_k": _Format(256, 144, lambda b: _with_six_bit_scales(b, _fields(b[:, 16:], 4, 32))),
    "q5_k": _Format(256, 176, _q5_k),
    "q6_k": _Format(256, 210, _q6_k),
    "q8_k": _Format(256, 292, lambda b: _number(b, 0, torch.float32) * _signed(b[:, 4:260])),
    "iq4_nl": _Format(32, 18, _iq4_nl, NONLINEAR),
    "iq4_xs": _Format(256, 136, _iq4_xs, NONLINEAR),
    "iq3_s": _Format(256, 110, _iq3_s, IQ3S),
    "iq3_xxs": _Format(256, 98, _iq3_xxs, IQ3XXS),
    "iq2_s": _Format(256, 82, _iq2_s, IQ2S),
    "iq2_xs": _Format(256, 74, _iq2_xs, IQ2XS),
    "iq2_xxs": _Format(256, 66, _iq2_xxs, IQ2XXS),
    "iq1_s": _Format(256, 50, _iq1_s, IQ1S),
    "iq1_m": _Format(256, 56, _iq1_m, IQ1S),
    "tq1_0": _Format(256, 54, _tq1_0),
    "tq2_0": _Format(256, 66, lambda b: _number(b, 64) * (_fields(b[:, :64], 2, 32) - 1)),
    "mxfp4": _Format(32, 17, _mxfp4),
    "nvfp4": _Format(64, 36, _nvfp4),
}


def _table(book: Codebook) -> Tensor:
    picks = split_bytes(torch.tensor(list(bytes.fromhex(book.picks)), dtype=torch.uint8), book.bits)
    return torch.tensor(book.values, dtype=torch.int8)[picks.long()].reshape(-1, book.width)


@op
class DequantizePacked(Placed):
    format: str
    shape: tuple[int, ...]
    output_dtype: int = dtypes.FLOAT

    def __post_init__(self) -> None:
        check_choice("format", self.format, *(f"gguf:{name}" for name in FORMATS))
        check_choice("output_dtype", self.output_dtype, *dtypes.STANDARD_FLOATS)
        layout = self._layout()
        if not self.shape or min(self.shape) < 0 or self.shape[-1] % layout.elements:
            raise ValueError(f"shape is {self.shape}, but must end in blocks of {layout.elements}")
        self.place(self.output_dtype)
        self.table: Tensor
        if layout.codebook:
            self.register_buffer("table", _table(layout.codebook), persistent=False)

    def _layout(self) -> _Format:
        return FORMATS[self.format.removeprefix("gguf:")]

    def forward(self, x: Fixed) -> Tensor:
        layout = self._layout()
        blocks = x.reshape(prod(self.shape) // layout.elements, layout.size)
        values = layout.decode(blocks, self.table) if layout.codebook else layout.decode(blocks)
        return values.reshape(self.shape).to(self.made_dtype)
