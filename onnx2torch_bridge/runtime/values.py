"""OrtValue: a value that stays on its device, around a torch tensor."""

import ctypes
from collections.abc import Sequence
from math import prod
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils import dlpack

from ..ops import dtypes
from ..reading.tensors import from_numpy, to_numpy
from ..reading.value_types import SequenceType, TensorType, ValueType
from .devices import CPU, OrtDevice, OrtMemoryInfo, torch_device
from .element_types import element_type_of, type_text, without_optional
from .errors import unsupported


class OrtValue:
    """Stands for both of onnxruntime's classes of this name, the outer one and capi's."""

    _data: Any
    """As the converted module takes it: a tensor, an array of strings, a list, a dict or None."""
    _type: ValueType

    def __init__(self, ortvalue: "OrtValue", numpy_obj: Any = None, session: Any = None) -> None:
        if not isinstance(ortvalue, OrtValue):
            raise ValueError("Make an OrtValue with one of its ortvalue_from_ methods.")
        self._data, self._type = ortvalue._data, ortvalue._type

    @classmethod
    def _of(cls, data: Any, declared: ValueType | None = None) -> Self:
        value = object.__new__(cls)
        value._data = data
        value._type = without_optional(declared or TensorType(0))
        if value._type == TensorType(0) and isinstance(data, Tensor):
            value._type = TensorType(dtypes.ELEMENT_TYPES[data.dtype])
        return value

    @classmethod
    def ortvalue_from_numpy(
        cls,
        numpy_obj: NDArray[Any],
        /,
        device_type: str | OrtDevice = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> Self:
        """On the CPU it shares a contiguous array's memory."""
        if not isinstance(numpy_obj, np.ndarray) or numpy_obj.dtype.kind in "OSU":
            raise RuntimeError("An OrtValue can be made only from a numpy array of numbers.")
        tensor = torch.as_tensor(from_numpy(numpy_obj), device=_device(device_type, device_id))
        return cls._of(tensor.contiguous(), TensorType(element_type_of(numpy_obj.dtype)))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(
        cls, data: NDArray[Any], /, onnx_element_type: int
    ) -> Self:
        """Reads the array's bits as a type that numpy lacks, such as bfloat16."""
        dtype = _stored_dtype(onnx_element_type)
        if dtype.itemsize != data.itemsize:
            raise RuntimeError(f"An array of {data.dtype} cannot hold the bits of {dtype}.")
        return cls._of(cls.ortvalue_from_numpy(data)._data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str | OrtDevice = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> Self:
        device = memory_info.to_torch() if memory_info else _device(device_type, device_id)
        return cls._of(torch.zeros(tuple(shape), dtype=_stored_dtype(element_type), device=device))

    @classmethod
    def from_dlpack(cls, data: Any, /, is_bool_tensor: bool = False) -> Self:
        tensor = dlpack.from_dlpack(data)
        if not tensor.is_contiguous():
            raise RuntimeError("An OrtValue can share the memory only of a contiguous tensor.")
        return cls._of(tensor.view(torch.bool) if is_bool_tensor else tensor)

    @property
    def _ortvalue(self) -> Self:
        return self

    def _get_c_value(self) -> Self:
        return self

    def has_value(self) -> bool:
        return self._data is not None

    def is_tensor(self) -> bool:
        return isinstance(self._type, TensorType)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._type, SequenceType) and isinstance(self._type.element, TensorType)

    def data_type(self) -> str:
        return type_text(self._type)

    def element_type(self) -> int:
        kind = self._type.element if isinstance(self._type, SequenceType) else self._type
        if not isinstance(kind, TensorType):
            raise RuntimeError(f"A {self.data_type()} has no element type.")
        return kind.element_type

    def shape(self) -> list[int]:
        return list(self._tensor().shape)

    def device_name(self) -> str:
        return self._data.device.type if isinstance(self._data, Tensor) else "cpu"

    def data_ptr(self) -> int:
        return self._memory().data_ptr()

    def tensor_size_in_bytes(self) -> int:
        return self._memory().nbytes

    def numpy(self) -> NDArray[Any]:
        """On the CPU it shares this value's memory."""
        return to_numpy(self._tensor(), self.element_type())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype=dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._memory().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._memory().__dlpack_device__()

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def update_inplace(self, data: "NDArray[Any] | OrtValue") -> None:
        if not isinstance(data, np.ndarray | OrtValue):
            raise TypeError(f"update_inplace takes an array or an OrtValue, not {type(data)}.")
        source = data if isinstance(data, OrtValue) else self.ortvalue_from_numpy(data)
        if (source.data_type(), prod(source.shape())) != (self.data_type(), prod(self.shape())):
            raise RuntimeError(
                f"A {source.data_type()} of shape {source.shape()} does not fit "
                f"a {self.data_type()} of shape {self.shape()}."
            )
        self._memory().copy_(source._memory().reshape(self.shape()))

    def _tensor(self) -> Any:
        if not isinstance(self._data, Tensor | np.ndarray):
            raise RuntimeError(f"This OrtValue, a {self.data_type()}, holds no tensor.")
        return self._data

    def _memory(self) -> Tensor:
        """The tensor, if its bytes lie as they would in onnxruntime."""
        _stored_dtype(self.element_type())
        tensor: Tensor = self._tensor()
        return tensor


def value_at(
    address: int, device: torch.device, element_type: Any, shape: Sequence[int]
) -> OrtValue:
    """A view of memory that the caller owns, and must keep alive."""
    dtype, sizes = _stored_dtype(element_type), tuple(map(int, shape))
    if min(sizes, default=0) < 0:
        raise RuntimeError(f"The shape {list(sizes)} has a negative size.")
    count = prod(sizes) * dtype.itemsize
    if count == 0:
        return OrtValue._of(torch.empty(sizes, dtype=dtype, device=device))
    if not address:
        raise RuntimeError("The buffer's address is 0.")
    if device == CPU:
        buffer = (ctypes.c_char * count).from_address(int(address))
        content = torch.frombuffer(buffer, dtype=torch.uint8)
    elif device.type == "cuda":
        layout = {"shape": (count,), "typestr": "|u1", "data": (int(address), False), "version": 2}
        content = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout), device=device)
    else:
        raise unsupported(f"addresses on {device.type}", "Bind an OrtValue instead.")
    return OrtValue._of(content.view(dtype).view(sizes))


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: None = None) -> None:
    for source, target in zip(src, dst, strict=True):
        target.update_inplace(source)


def _device(device_type: str | OrtDevice, device_id: int) -> torch.device:
    if isinstance(device_type, OrtDevice):
        return device_type.to_torch()
    return torch_device(device_type, device_id)


def _stored_dtype(element_type: Any) -> torch.dtype:
    kind = element_type_of(element_type)
    if kind not in dtypes.NATIVE:
        raise RuntimeError(
            f"The memory of a {type_text(TensorType(kind))} is laid out otherwise than in "
            "onnxruntime, so it cannot be shared. Pass a numpy array to run()."
        )
    return dtypes.NATIVE[kind]
