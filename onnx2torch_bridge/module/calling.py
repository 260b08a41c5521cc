"""Matches a call's arguments to a model's inputs, and checks them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..errors import InputError
from ..ops import dtypes
from ..reading.signature import fits
from ..reading.tensors import from_numpy
from ..reading.value_types import MapType, OptionalType, SequenceType, TensorType, ValueType

_INDEX_TYPES = (torch.int32, torch.int64)


@dataclass(frozen=True)
class Input:
    name: str
    parameter: str
    """Its name in `forward`, which is a Python identifier."""
    type: ValueType | None
    """None for an input that the user added to the graph."""
    has_default: bool = False

    def dynamic_shape(self) -> dict[int, Any] | None:
        """Named Dims would refuse the limits that a model sets itself, such as a longest text."""
        if not isinstance(self.type, TensorType) or self.type.element_type == dtypes.STRING:
            return None
        sizes = enumerate(self.type.shape or ())
        return {axis: torch.export.Dim.AUTO for axis, size in sizes if not isinstance(size, int)}


def widened_to(value: torch.Tensor, element_type: int) -> torch.Tensor:
    dtype = dtypes.torch_dtype(element_type)
    return value.to(dtype) if value.itemsize < dtype.itemsize else value


def bind_arguments(
    inputs: Sequence[Input],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    widen: Callable[[torch.Tensor, int], torch.Tensor] = widened_to,
) -> list[Any]:
    if len(args) > len(inputs):
        raise InputError(f"Got {len(args)} inputs, but the model takes {_listed(inputs)}.")
    given = dict(enumerate(args))
    for name, value in kwargs.items():
        index = _position(inputs, name)
        if index in given:
            raise InputError(f"Input {inputs[index].name!r} was given twice.")
        given[index] = value
    values = []
    for index, expected in enumerate(inputs):
        value, kind = given.get(index), expected.type
        if isinstance(value, torch.fx.Proxy) or (value is None and expected.has_default):
            values.append(value)
            continue
        if index not in given and not isinstance(expected.type, OptionalType):
            raise InputError(f"Input {expected.name!r}, {expected.type}, is missing.")
        value = _checked(expected.name, kind, value)
        if isinstance(kind, TensorType) and kind.element_type in dtypes.STANDARD_FLOATS:
            value = value if value.itemsize == 8 else widen(value, kind.element_type)
        values.append(value)
    return values


def _position(inputs: Sequence[Input], name: str) -> int:
    for names in ([each.name for each in inputs], [each.parameter for each in inputs]):
        if name in names:
            return names.index(name)
    raise InputError(f"There is no input {name!r}; the model takes {_listed(inputs)}.")


def _listed(inputs: Sequence[Input]) -> str:
    return ", ".join(f"{each.name!r} ({each.type})" for each in inputs) or "none"


def _checked(name: str, expected: ValueType | None, value: Any) -> Any:
    if isinstance(expected, TensorType):
        return _checked_tensor(name, expected, value)
    if isinstance(expected, OptionalType):
        return None if value is None else _checked(name, expected.element, value)
    if isinstance(expected, SequenceType):
        if not isinstance(value, list | tuple):
            raise _mismatch(name, expected, value)
        return [_checked(name, expected.element, item) for item in value]
    if isinstance(expected, MapType) and not isinstance(value, Mapping):
        raise _mismatch(name, expected, value)
    return value


def _checked_tensor(name: str, expected: TensorType, value: Any) -> Any:
    if expected.element_type == dtypes.STRING:
        texts = np.asarray(value, dtype=object) if not isinstance(value, torch.Tensor) else None
        if texts is None or not all(isinstance(text, str | bytes) for text in texts.flat):
            raise _mismatch(name, expected, value)
        value = from_numpy(texts)
    elif expected.element_type:
        if not isinstance(value, torch.Tensor):
            raise _mismatch(name, expected, value)
        dtype = dtypes.torch_dtype(expected.element_type)
        if value.dtype != dtype:
            if not is_same_kind(value.dtype, dtype):
                raise _mismatch(name, expected, value)
            if not dtype.is_floating_point and dtype.itemsize > value.dtype.itemsize:
                value = value.to(dtype)  # Arithmetic in the narrower type could wrap.
    if expected.shape is not None and not fits(expected.shape, value.shape):
        raise _mismatch(name, expected, value)
    return value


def is_same_kind(given: torch.dtype, declared: torch.dtype) -> bool:
    """Floats of any width pass, since the module may have been cast; integers if none is lost."""
    if given.is_floating_point or declared.is_floating_point:
        return given.is_floating_point == declared.is_floating_point and declared.itemsize > 1
    if given.is_complex or declared.is_complex or torch.bool in (given, declared):
        return given.is_complex and declared.is_complex
    if given in _INDEX_TYPES and declared in _INDEX_TYPES:
        return True
    return given.itemsize < declared.itemsize and (declared.is_signed or not given.is_signed)


def _mismatch(name: str, expected: ValueType, value: Any) -> InputError:
    if isinstance(value, torch.Tensor):
        got = f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    elif isinstance(value, np.ndarray):
        got = f"a numpy array of {value.dtype}{list(value.shape)} (see torch.from_numpy)"
    else:
        got = f"a {type(value).__name__}"
    hint = ""
    if isinstance(expected, TensorType) and isinstance(value, torch.Tensor) and expected.shape:
        any_batch = (None, *expected.shape[1:])
        if fits(any_batch, value.shape) and not fits(expected.shape, value.shape):
            hint = " To take any batch size, convert with dynamic_batch=True."
    return InputError(f"Input {name!r} must be {expected}, but got {got}.{hint}")
