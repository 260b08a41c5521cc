"""Matches a call's arguments to a model's inputs, and checks them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import InputError
from ..ops import dtypes
from ..reading.value_types import MapType, OptionalType, SequenceType, TensorType, ValueType
from .input_checks import Widen, checked, checked_list, checked_strings, mismatch, widened_input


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
    return widened_input(value, dtypes.torch_dtype(element_type))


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

    def widen_to_dtype(value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return widen(value, dtypes.ELEMENT_TYPES[dtype])

    values = []
    for index, expected in enumerate(inputs):
        value, kind = given.get(index), expected.type
        if isinstance(value, torch.fx.Proxy) or (value is None and expected.has_default):
            values.append(value)
            continue
        if index not in given and not isinstance(expected.type, OptionalType):
            raise InputError(f"Input {expected.name!r}, {expected.type}, is missing.")
        values.append(_checked(value, expected.name, kind, widen_to_dtype))
    return values


def _position(inputs: Sequence[Input], name: str) -> int:
    for names in ([each.name for each in inputs], [each.parameter for each in inputs]):
        if name in names:
            return names.index(name)
    raise InputError(f"There is no input {name!r}; the model takes {_listed(inputs)}.")


def _listed(inputs: Sequence[Input]) -> str:
    return ", ".join(f"{each.name!r} ({each.type})" for each in inputs) or "none"


def _checked(value: Any, name: str, expected: ValueType | None, widen: Widen | None = None) -> Any:
    if isinstance(expected, TensorType):
        if expected.element_type == dtypes.STRING:
            return checked_strings(value, name, expected.shape)
        dtype = dtypes.torch_dtype(expected.element_type) if expected.element_type else None
        is_float = expected.element_type in dtypes.STANDARD_FLOATS
        return checked(value, name, dtype, expected.shape, widen if is_float else None)
    if isinstance(expected, OptionalType):
        return None if value is None else _checked(value, name, expected.element)
    if isinstance(expected, SequenceType):
        return checked_list(value, name, _checked, expected.element)
    if isinstance(expected, MapType) and not isinstance(value, Mapping):
        raise mismatch(value, name, str(expected))
    return value
