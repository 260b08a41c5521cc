"""Calls a module with numpy values, in the types that its signature declares."""

from collections.abc import Callable, Mapping
from itertools import takewhile
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray

from ..errors import InputError
from ..ops import dtypes
from .signature import Signature
from .tensors import from_numpy, to_numpy
from .value_types import MapType, OptionalType, SequenceType, TensorType, ValueType


def run_on_arrays(
    module: Callable[..., Any], signature: Signature, inputs: Any, device: torch.device
) -> list[Any]:
    """`inputs` is one array, a list in the graph's order, or a dict by name."""
    named = torch_inputs(signature, inputs, device)
    # By position as far as possible: no module takes a keyword named "self".
    ordered = [named.pop(name) for name in takewhile(named.__contains__, signature.inputs)]
    with torch.no_grad():
        results = module(*ordered, **named)
    return numpy_outputs(signature, results)


def torch_inputs(signature: Signature, inputs: Any, device: torch.device) -> dict[str, Any]:
    if not isinstance(inputs, Mapping):
        values = inputs if isinstance(inputs, list | tuple) else [inputs]
        if len(values) > len(signature.inputs):
            raise InputError(f"Got {len(values)} inputs, but the model is {signature}.")
        inputs = dict(zip(signature.inputs, values, strict=False))
    types = signature.inputs | signature.optional_inputs
    return {name: _to_torch(name, value, types.get(name), device) for name, value in inputs.items()}


def numpy_outputs(signature: Signature, results: Any) -> list[Any]:
    names = signature.output_names
    values = results if len(names) != 1 else [results]
    return [_to_numpy(v, signature.outputs[name]) for name, v in zip(names, values, strict=True)]


def _to_torch(name: str, value: Any, kind: ValueType | None, device: torch.device) -> Any:
    if value is None or kind is None or isinstance(kind, MapType):
        return value
    if isinstance(kind, OptionalType):
        return _to_torch(name, value, kind.element, device)
    if isinstance(kind, SequenceType):
        return [_to_torch(name, item, kind.element, device) for item in value]
    if kind.element_type == dtypes.STRING:
        return value
    data = from_numpy(_cast(name, np.asarray(value), kind))
    return data.to(device) if isinstance(data, torch.Tensor) else data


def _cast(name: str, array: NDArray[Any], kind: TensorType) -> NDArray[Any]:
    """Casts if that loses nothing, or no more than a float's last digits."""
    if not kind.element_type or array.dtype == (dtype := ir.DataType(kind.element_type).numpy()):
        return array
    if array.dtype.kind not in "OSUcMm":
        with np.errstate(all="ignore"):
            cast = array.astype(dtype)
            if "float" in dtype.name and "float" in array.dtype.name:
                is_kept = np.array_equal(np.isfinite(cast), np.isfinite(array))
            else:
                same_sign = np.array_equal(cast.astype(float) < 0, array.astype(float) < 0)
                is_kept = same_sign and np.array_equal(cast.astype(array.dtype), array)
        if is_kept:
            return cast
    raise InputError(
        f"Input {name!r} must be {kind}, but got {array.dtype}{list(array.shape)}, "
        "and casting it would change its values."
    )


def _to_numpy(value: Any, kind: ValueType | None) -> Any:
    if isinstance(kind, OptionalType):
        kind = kind.element
    if isinstance(value, list):
        element = kind.element if isinstance(kind, SequenceType) else None
        return [_to_numpy(item, element) for item in value]
    if isinstance(value, dict):
        return {k: v.item() if isinstance(v, torch.Tensor) else v for k, v in value.items()}
    if not isinstance(value, torch.Tensor):
        return value
    # A result may be one of the caller's inputs.
    is_shared = value._is_view() or not value.untyped_storage().resizable()
    array = to_numpy(value, kind.element_type if isinstance(kind, TensorType) else None)
    return array.copy() if is_shared else array
