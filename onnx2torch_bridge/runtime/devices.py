"""onnxruntime's ways to say where memory lies, and torch's device for each."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from ..conversion import usable_device
from ..errors import UnsupportedError
from .enums import (
    OrtAllocatorType,
    OrtDeviceMemoryType,
    OrtDeviceVendorId,
    OrtMemoryInfoDeviceType,
    OrtMemType,
)

CPU = torch.device("cpu")


def torch_device(device_type: str, device_id: int = 0) -> torch.device:
    name = device_type.lower()
    if name == "cpu":
        return CPU
    try:
        return usable_device(f"{'cuda' if name == 'gpu' else name}:{device_id}")
    except UnsupportedError as error:
        raise RuntimeError(str(error)) from error


def vendor_of(device_type: str) -> OrtDeviceVendorId:
    if device_type != "cuda":
        return OrtDeviceVendorId.NONE
    return OrtDeviceVendorId.AMD if torch.version.hip else OrtDeviceVendorId.NVIDIA


class OrtDevice:
    """Stands for both of onnxruntime's classes of this name, the outer one and capi's."""

    def __init__(self, kind: "int | OrtDevice", memory_type: int = 0, *ids: int) -> None:
        """`ids` is the device's number, or the vendor's and then the device's."""
        if isinstance(kind, OrtDevice):
            ids = (kind.vendor_id(), kind.device_id())
            kind = kind.device_type()
        self._kind = OrtMemoryInfoDeviceType(kind)
        self._vendor, self._index = (0, 0, *ids)[-2:]

    @classmethod
    def make(cls, ort_device_name: str, device_id: int, vendor_id: int = -1) -> Self:
        kind = cls.cpu() if ort_device_name == "cpu" else cls.gpu()
        vendor = vendor_of(ort_device_name) if vendor_id < 0 else vendor_id
        return cls(kind, cls.default_memory(), int(vendor), device_id)

    @staticmethod
    def cpu() -> int:
        return int(OrtMemoryInfoDeviceType.CPU)

    @staticmethod
    def gpu() -> int:
        return int(OrtMemoryInfoDeviceType.GPU)

    cuda = gpu

    @staticmethod
    def default_memory() -> int:
        return int(OrtDeviceMemoryType.DEFAULT)

    def device_id(self) -> int:
        return self._index

    def device_type(self) -> int:
        return int(self._kind)

    def device_vendor_id(self) -> int:
        return self._vendor

    vendor_id = device_vendor_id

    def device_mem_type(self) -> int:
        return self.default_memory()

    def _get_c_device(self) -> Self:
        return self

    def to_torch(self) -> torch.device:
        return torch_device(self._kind.name, self._index)


@dataclass(frozen=True)
class OrtMemoryInfo:
    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType

    device_mem_type = OrtDeviceMemoryType.DEFAULT

    @classmethod
    def of(cls, device: torch.device) -> Self:
        allocator = OrtAllocatorType.ORT_DEVICE_ALLOCATOR
        return cls(device.type.capitalize(), allocator, device.index or 0, OrtMemType.DEFAULT)

    @property
    def device_vendor_id(self) -> int:
        return int(vendor_of(self.name.lower()))

    def to_torch(self) -> torch.device:
        return CPU if self.name.endswith("Pinned") else torch_device(self.name, self.device_id)


class OrtArenaCfg:
    """torch has its own allocators, so the sizes given here have no effect."""

    def __init__(self, *settings: Any) -> None:
        names = (
            "max_mem",
            "arena_extend_strategy",
            "initial_chunk_size_bytes",
            "max_dead_bytes_per_chunk",
        )
        is_by_name = len(settings) == 1 and isinstance(settings[0], dict)
        vars(self).update(settings[0] if is_by_name else zip(names, settings, strict=True))
