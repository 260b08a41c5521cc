"""Moves tensors between ONNX, numpy and torch."""

from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from torch.utils.dlpack import from_dlpack

from ..ops import dtypes

Data = torch.Tensor | NDArray[np.object_]
"""A tensor as operators see it. Strings are numpy arrays of str."""

_BITS = {1: torch.uint8, 2: torch.int16}


def view_tensor(tensor: ir.TensorProtocol) -> Data:
    """The tensor's values, in borrowed memory that must not be written to or kept."""
    return from_numpy(tensor.numpy())


def stays_mapped(tensor: ir.TensorProtocol) -> bool:
    """Whether a module may keep, and write to, what `view_tensor` gives."""
    return False


def from_numpy(array: NDArray[Any]) -> Data:
    """Shares the array's memory where torch has the same type."""
    if array.dtype.kind in "OSU":
        texts = [item.decode() if isinstance(item, bytes) else str(item) for item in array.flat]
        return np.array(texts, dtype=object).reshape(array.shape)
    if not array.dtype.isnative or any(stride < 0 for stride in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if array.dtype.isbuiltin != 2:  # 2 marks the types that ml_dtypes adds to numpy.
        return from_dlpack(array)
    element_type = ir.DataType.from_numpy(array.dtype)
    if element_type in dtypes.CARRIERS:
        return torch.from_numpy(array.astype(np.float32)).to(dtypes.CARRIERS[element_type])
    return from_dlpack(array.view(f"i{array.itemsize}")).view(dtypes.NATIVE[element_type])


def to_numpy(data: Data, element_type: int | None = None) -> NDArray[Any]:
    """`element_type` is needed only to tell a type narrower than a byte from its carrier."""
    if not isinstance(data, torch.Tensor):
        return data
    tensor = data.detach().cpu()
    if element_type in dtypes.CARRIERS:
        return tensor.float().numpy().astype(ir.DataType(element_type).numpy())
    dtype = ir.DataType(dtypes.ELEMENT_TYPES[tensor.dtype]).numpy()
    if dtype.isbuiltin == 2:
        return tensor.view(_BITS[dtype.itemsize]).numpy().view(dtype)
    return tensor.numpy(force=True)
