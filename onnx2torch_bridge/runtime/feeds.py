"""Turns what a program feeds into what the module takes. As in onnxruntime, types must match."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from ..ops import dtypes
from ..reading.tensors import from_numpy
from ..reading.value_types import MapType, OptionalType, SequenceType, TensorType, ValueType
from .devices import CPU
from .element_types import NUMPY_DTYPES, element_type_of, tensor_type_text, type_text
from .errors import Fail, InvalidArgument, StatusError
from .lookups import Lookup
from .values import OrtValue

Reader = Callable[[Any], Any]


def reader_for(
    name: str, kind: ValueType, device: torch.device, lookups: Sequence[Lookup]
) -> Reader:
    general = partial(_read, name, kind, device, lookups=lookups)
    if not isinstance(kind, TensorType) or kind.element_type not in NUMPY_DTYPES or device != CPU:
        return general
    dtype = NUMPY_DTYPES[kind.element_type]

    def read(value: Any) -> Any:
        if type(value) is np.ndarray and value.dtype == dtype and value.flags.carray:
            try:
                return torch.from_numpy(value)
            except ValueError:  # An axis of size 1 may have any stride, and torch takes few.
                pass
        return general(value)

    return read


def holds_tensors(feed: Mapping[str, Any]) -> bool:
    for value in feed.values():
        if type(value) is not np.ndarray:
            first = value[0] if isinstance(value, list) and value else value
            if isinstance(value, Tensor) or (isinstance(first, Tensor) and first.ndim):
                return True
    return False


def _read(
    name: str, kind: ValueType, device: torch.device, value: Any, lookups: Sequence[Lookup] = ()
) -> Any:
    if isinstance(value, OrtValue):
        if isinstance(kind, TensorType) and value.is_tensor() and value.has_value():
            _check_element_type(name, kind, value.element_type())
        value = value._data
    if isinstance(kind, OptionalType):
        return None if value is None else _read(name, kind.element, device, value)
    if value is None:
        raise Fail.saying(f"Input {name!r} is None, and is not optional.")
    if isinstance(kind, SequenceType):
        if not isinstance(value, list):
            raise _mismatch(name, kind, value)
        return [_read(name, kind.element, device, item) for item in value]
    if isinstance(kind, MapType):
        if not isinstance(value, Mapping):
            raise _mismatch(name, kind, value)
        return dict(value)
    data = _read_tensor(name, kind, value)
    if not isinstance(data, Tensor):
        return data
    for lookup in lookups if data.is_cpu else ():
        lookup.check(data)
    return data.to(device)


def _read_tensor(name: str, kind: TensorType, value: Any) -> Any:
    if isinstance(value, Tensor):
        if value.dtype != dtypes.CARRIERS.get(kind.element_type):
            _check_element_type(name, kind, dtypes.ELEMENT_TYPES.get(value.dtype, 0))
        return value.detach()
    if isinstance(value, list):
        try:
            value = np.array(value, ir.DataType(kind.element_type).numpy())
        except (ValueError, TypeError, OverflowError) as error:
            raise RuntimeError(f"The list for {name!r} is no {type_text(kind)}: {error}") from error
    if not isinstance(value, np.ndarray):
        raise RuntimeError(
            f"Input {name!r} must be an array, a list, a tensor or an OrtValue, not {type(value)}."
        )
    try:
        _check_element_type(name, kind, element_type_of(value.dtype))
    except TypeError as error:
        raise RuntimeError(f"Input {name!r} has a type that ONNX lacks: {value.dtype}.") from error
    return from_numpy(np.array(value, order="C"))


def _check_element_type(name: str, kind: TensorType, given: int) -> None:
    if kind.element_type not in (0, given):
        # Programs pick the expected type out of this sentence, so it has onnxruntime's form.
        raise InvalidArgument.saying(
            f"Unexpected input data type. Actual: ({tensor_type_text(given)}) , "
            f"expected: ({type_text(kind)}) for input {name!r}"
        )


def _mismatch(name: str, kind: ValueType, value: Any) -> StatusError:
    return InvalidArgument.saying(f"Input {name!r} must be a {type_text(kind)}, not {type(value)}.")
