"""Conversions between element types."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import dtypes
from ..base import Op, Placed, check_choice, op
from ..ml.tables import Strings
from .number_formats import BITS, NARROW, to_dtype, to_narrow, wrap

_ROUND_MODES = ("up", "down", "nearest")


@op
class Cast(Placed):
    """A cast to a standard float type follows the module's `half()` and `double()`."""

    to_: int
    saturate: int = 1
    round_mode: str = "up"

    elementwise = True

    def __post_init__(self) -> None:
        check_choice("round_mode", self.round_mode, *_ROUND_MODES)
        self.place(dtypes.INT64 if self.to_ == dtypes.STRING else self.to_)

    def forward(self, input: Tensor | Strings) -> Any:
        if self.to_ == dtypes.STRING:
            return _to_strings(input)
        dtype = self.made_dtype
        if isinstance(input, np.ndarray):
            return self.forward(_parse(input, dtype)).to(self.anchor.device)
        if self.to_ in NARROW:
            return to_narrow(input, self.to_, bool(self.saturate), self.round_mode)
        return to_dtype(input, dtype)


@op
class CastLike(Op):
    saturate: int = 1
    round_mode: str = "up"
    input_types: tuple[int, ...] = (0, 0)

    foldable = True

    def __post_init__(self) -> None:
        check_choice("round_mode", self.round_mode, *_ROUND_MODES)

    def forward(self, input: Tensor | Strings, target_type: Tensor | Strings) -> Any:
        if isinstance(target_type, np.ndarray):
            return _to_strings(input)
        if isinstance(input, np.ndarray):
            return self.forward(_parse(input, target_type.dtype), target_type).to(
                target_type.device
            )
        to = self.input_types[1] or dtypes.ELEMENT_TYPES[target_type.dtype]
        if to in NARROW:
            return to_narrow(input, to, bool(self.saturate), self.round_mode)
        return to_dtype(input, target_type.dtype)


@op
class BitCast(Op):
    """Reads each element's bits as another type of the same width."""

    to_: int
    input_types: tuple[int, ...] = (0,)

    def __post_init__(self) -> None:
        source = self.input_types[0]
        if source and _width(source) != _width(self.to_):
            raise ValueError(f"the input has {_width(source)} bits, and `to` {_width(self.to_)}")

    def forward(self, input: Tensor) -> Tensor:
        source = self.input_types[0]
        if source == dtypes.FLOAT4E2M1:
            input = _float4_codes(input.float())
        elif source and source not in dtypes.CARRIERS:
            input = input.to(dtypes.NATIVE[source])  # The module's floats may have been cast.
        if self.to_ == dtypes.FLOAT4E2M1:
            return float4_values(input).to(dtypes.CARRIERS[self.to_])
        if self.to_ in BITS:
            return wrap(input, self.to_)
        dtype = dtypes.torch_dtype(self.to_)
        if dtype.itemsize != input.itemsize:
            raise ValueError(f"{input.dtype} and {dtype} differ in width")
        return input.view(dtype)


def _width(element_type: int) -> int:
    narrow = {**BITS, dtypes.FLOAT4E2M1: 4, dtypes.FLOAT6E2M3: 6, dtypes.FLOAT6E3M2: 6}
    return narrow.get(element_type) or 8 * dtypes.torch_dtype(element_type).itemsize


def float4_values(codes: Tensor) -> Tensor:
    """What four bits mean as a float4e2m1: a sign, and 0, 0.5, 1, 1.5, 2, 3, 4 or 6."""
    index = codes & 7
    size = torch.where(index < 4, index * 0.5, torch.where(index < 7, index - 2.0, 6.0))
    return torch.where(codes & 8 != 0, -size, size)


def _float4_codes(values: Tensor) -> Tensor:
    size = values.abs()
    return torch.minimum(size * 2, size + 2).clamp(max=7).long() + 8 * values.signbit()


def _to_strings(data: Tensor | Strings) -> Strings:
    """Floats get eight significant digits, as in onnxruntime."""
    if isinstance(data, np.ndarray):
        return data
    items = data.reshape(-1).tolist()
    if data.is_floating_point():
        special = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
        texts = [special.get(text := f"{item:.8g}", text) for item in items]
    else:
        texts = [str(int(item)) for item in items]
    return np.array(texts, dtype=object).reshape(data.shape)


def _parse(texts: Strings, dtype: torch.dtype) -> Tensor:
    """Numbers in a type wide enough to be cast on to `dtype`."""
    if dtype.is_floating_point or dtype == torch.bool:
        return torch.from_numpy(texts.astype(np.float64))
    numbers = [_whole_number(text) % 2**64 for text in texts.ravel().tolist()]
    return torch.from_numpy(np.array(numbers, np.uint64).view(np.int64).reshape(texts.shape))


def _whole_number(text: str) -> int:
    try:
        return int(text)  # Exact beyond 2**53.
    except ValueError:
        return int(float(text))
