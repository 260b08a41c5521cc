"""Turns a list of execution providers into the torch devices to try, in order."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .devices import CPU, vendor_of
from .enums import OrtHardwareDeviceType
from .errors import unsupported
from .installing import forced_device

CPU_PROVIDER = "CPUExecutionProvider"
_DEVICE_TYPES = {
    "NvTensorRTRTXExecutionProvider": "cuda",
    "TensorrtExecutionProvider": "cuda",
    "CUDAExecutionProvider": "cuda",
    "MIGraphXExecutionProvider": "cuda",
    "ROCMExecutionProvider": "cuda",
    "CoreMLExecutionProvider": "mps",
    CPU_PROVIDER: "cpu",
}

Providers = Sequence[str | tuple[str, dict[Any, Any]]]
Requests = dict[str, dict[str, str]]
"""Providers in order of preference, each with its options."""


@dataclass(frozen=True)
class Placement:
    device: torch.device
    options: dict[str, str] = field(default_factory=dict)

    def reported(self) -> Requests:
        """Names the provider of the device that is really used, whichever was asked for."""
        if self.device.type == "cpu":
            return {CPU_PROVIDER: {}}
        options = {**self.options, "device_id": str(self.device.index or 0)}
        return {_provider_of(self.device.type): options, CPU_PROVIDER: {}}

    def check_options(self) -> None:
        """Refuses those that could change an answer, unless torch already works that way."""
        if self.device.type != "cuda":
            return
        if self.options.get("use_tf32") in ("0", "False") and torch.backends.cudnn.allow_tf32:
            raise unsupported("use_tf32=0", "Set torch.backends.cudnn.allow_tf32 = False first.")
        stream = int(self.options.get("user_compute_stream", 0))
        if stream and stream != torch.cuda.current_stream(self.device).cuda_stream:
            raise unsupported(
                "a user_compute_stream other than torch's current stream",
                "Open and run the session under torch.cuda.stream().",
            )


@dataclass(frozen=True)
class OrtHardwareDevice:
    type: OrtHardwareDeviceType
    vendor_id: int
    vendor: str
    device_id: int = 0
    metadata: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class OrtEpDevice:
    ep_name: str
    device: OrtHardwareDevice
    ep_vendor: str = "PyTorch"
    ep_metadata: dict[str, str] = field(default_factory=dict)
    ep_options: dict[str, str] = field(default_factory=dict)


def get_all_providers() -> list[str]:
    return list(_DEVICE_TYPES)


def get_available_providers() -> list[str]:
    return [_provider_of(kind) for kind in _available_types()]


def get_device() -> str:
    return "GPU" if "cuda" in _available_types() else "CPU"


def get_ep_devices() -> list[OrtEpDevice]:
    return [ep_device_of(kind) for kind in reversed(_available_types())]


def ep_device_of(device_type: str) -> OrtEpDevice:
    kind = OrtHardwareDeviceType.CPU if device_type == "cpu" else OrtHardwareDeviceType.GPU
    vendor = vendor_of(device_type)
    hardware = OrtHardwareDevice(kind, int(vendor), vendor.name if vendor else "")
    return OrtEpDevice(_provider_of(device_type), hardware)


def requests_of(providers: Providers | None, options: Sequence[dict[Any, Any]] | None) -> Requests:
    given: Any = [providers] if isinstance(providers, str) else providers or []
    if not isinstance(given, Sequence):
        raise ValueError(f"providers must be a list, not {providers!r}.")
    if providers is not None and options is not None:
        if not isinstance(options, Sequence) or len(options) != len(given):
            raise ValueError("provider_options must be a list with one dict for each provider.")
        given = list(zip(given, options, strict=True))
    requests: Requests = {}
    for entry in given:
        match (entry, {}) if isinstance(entry, str) else entry:
            case (str(name), dict(settings)):
                requests.setdefault(name, {str(k): str(v) for k, v in settings.items()})
            case _:
                raise ValueError(f"A provider is a name or a (name, options) pair, not {entry!r}.")
    return requests


def placements(requests: Requests) -> list[Placement]:
    """Without a forced device, the last one is the CPU."""
    if (forced := forced_device()) is not None:
        device = torch.device(forced)
        fitting = (v for name, v in requests.items() if _DEVICE_TYPES.get(name) == device.type)
        return [Placement(device, next(fitting, {}))]
    found: dict[torch.device, Placement] = {}
    for name, options in requests.items():
        kind = _DEVICE_TYPES.get(name)
        if kind == "cpu":
            break
        if kind in _available_types():
            device = torch.device(kind, int(options.get("device_id", 0)))
            found.setdefault(device, Placement(device, options))
        else:
            # Programs filter this warning by its first words.
            warnings.warn(
                f"Specified provider {name!r} is not in available provider names. "
                f"torch offers {', '.join(get_available_providers())} here.",
                stacklevel=4,
            )
    return [*found.values(), Placement(CPU)]


def _available_types() -> list[str]:
    if (forced := forced_device()) is not None:
        return list(dict.fromkeys([torch.device(forced).type, "cpu"]))
    found = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    return [kind for kind, is_available in found.items() if is_available]


def _provider_of(device_type: str) -> str:
    cuda = "ROCM" if torch.version.hip else "CUDA"
    name = {"cuda": cuda, "mps": "CoreML"}.get(device_type, device_type.upper())
    return f"{name}ExecutionProvider"
