"""Moves tensors between ONNX, numpy and torch."""

from math import prod
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from torch.utils.dlpack import from_dlpack

from ..errors import InvalidModelError
from ..ops import dtypes
from .storage import StoredTensor, is_a

Data = torch.Tensor | NDArray[np.object_]
"""A tensor as operators see it. Strings are numpy arrays of str."""

_BITS = {1: torch.uint8, 2: torch.int16}


def view_tensor(tensor: ir.TensorProtocol) -> Data:
    """The tensor's values, in borrowed memory that must not be written to or kept."""
    try:
        return from_numpy(read_array(tensor))
    except UnicodeDecodeError as error:
        raise InvalidModelError(f"The strings of {tensor.name!r} are not UTF-8.") from error


def read_array(tensor: ir.TensorProtocol) -> NDArray[Any]:
    shape = checked_shape(tensor)
    try:
        if is_a(tensor, ir.StringTensor):
            return np.array(list(tensor.string_data()), dtype=object).reshape(shape)
        # onnx-ir would make up zeros.
        if is_a(tensor, ir.TensorProtoTensor) and 0 not in shape and _is_blank(tensor.raw):
            raise ValueError("it has no data")
        array: NDArray[Any] = tensor.numpy()
    except (ValueError, TypeError, AssertionError) as error:
        raise InvalidModelError(
            f"The data of tensor {tensor.name!r} does not fit its shape {list(shape)} and its "
            f"type {tensor.dtype.name}: {error}."
        ) from error
    return array


def checked_shape(tensor: ir.TensorProtocol) -> tuple[int, ...]:
    """Checks what can be checked without reading the values."""
    try:
        shape = tuple(tensor.shape.numpy())
        if tensor.dtype == ir.DataType.UNDEFINED:
            raise ValueError("it has no element type")
        if min(shape, default=0) < 0 or prod(max(size, 1) for size in shape) >= 1 << 59:
            raise ValueError(f"its shape is {list(shape)}")
    except ValueError as error:
        raise InvalidModelError(f"The tensor {tensor.name!r} is malformed: {error}.") from error
    return shape


def _is_blank(proto: onnx.TensorProto) -> bool:
    if proto.HasField("raw_data"):
        return False
    fields = (proto.float_data, proto.int32_data, proto.int64_data, proto.double_data)
    return not (any(fields) or proto.uint64_data)


def stays_mapped(tensor: ir.TensorProtocol) -> bool:
    """Whether a module may keep, and write to, what `view_tensor` gives."""
    return is_a(tensor, StoredTensor) and tensor.stays_mapped


def from_numpy(array: NDArray[Any]) -> Data:
    """Shares the array's memory where torch has the same type."""
    if array.dtype.kind in "OSU":
        texts = [item.decode() if isinstance(item, bytes) else str(item) for item in array.flat]
        return np.array(texts, dtype=object).reshape(array.shape)
    if not array.dtype.isnative or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if not _is_from_ml_dtypes(array.dtype):
        return from_dlpack(array)
    element_type = ir.DataType.from_numpy(array.dtype)
    if element_type in dtypes.CARRIERS:
        return torch.from_numpy(array.astype(np.float32)).to(dtypes.CARRIERS[element_type])
    return from_dlpack(array.view(f"i{array.itemsize}")).view(dtypes.NATIVE[element_type])


def _is_from_ml_dtypes(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__module__ != "numpy"


def to_numpy(data: Data, element_type: int | None = None) -> NDArray[Any]:
    """`element_type` is needed only to tell a type narrower than a byte from its carrier."""
    if not isinstance(data, torch.Tensor):
        return data
    tensor = data.detach().cpu()
    if element_type in dtypes.CARRIERS:
        return tensor.float().numpy().astype(ir.DataType(element_type).numpy())
    dtype = ir.DataType(dtypes.ELEMENT_TYPES[tensor.dtype]).numpy()
    if _is_from_ml_dtypes(dtype):
        return tensor.view(_BITS[dtype.itemsize]).numpy().view(dtype)
    return tensor.numpy(force=True)
