"""A module's tensors as ONNX initializers, fetched one at a time as they are written."""

import numpy as np
import onnx_ir as ir

from ..ir_tools.editing import Constant
from ..ops import dtypes
from ..reading.tensors import to_numpy


def as_initializer(constant: Constant, name: str) -> ir.Value:
    data, kind = constant.data, ir.DataType(constant.element_type)
    shape = ir.Shape(data.shape)
    tensor: ir.TensorProtocol
    if isinstance(data, np.ndarray):
        tensor = ir.StringTensor([str(text).encode() for text in data.flat], shape=shape, name=name)
    else:

        def fetch() -> ir.TensorProtocol:
            return ir.Tensor(to_numpy(data.detach().contiguous(), kind), kind)

        tensor = ir.LazyTensor(fetch, kind, shape, name=name)
    return ir.Value(name=name, type=ir.TensorType(kind), shape=shape, const_value=tensor)


def is_streamed(tensor: ir.TensorProtocol) -> bool:
    """Whether it is large enough to be written straight from the module's memory."""
    return int(tensor.dtype) != dtypes.STRING and tensor.nbytes >= 1024


def memory_of(tensor: ir.TensorProtocol) -> bytes | memoryview:
    if tensor.dtype.bitwidth < 8:
        return tensor.tobytes()
    return np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8).data
