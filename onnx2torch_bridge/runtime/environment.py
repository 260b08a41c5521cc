"""Process-wide functions. Those that tune onnxruntime's own machinery have nothing to act on."""

from typing import Any

import torch

from .installing import API_VERSION
from .providers import get_available_providers


def get_version_string() -> str:
    return API_VERSION


def get_build_info() -> str:
    return f"onnx2torch_bridge with the API of onnxruntime {API_VERSION}, torch {torch.__version__}"


def print_debug_info() -> None:
    print(get_build_info(), f"Providers: {', '.join(get_available_providers())}", sep="\n")


def has_collective_ops() -> bool:
    return False


def set_seed(seed: int) -> None:
    """Random operators without a seed of their own draw from torch's generators."""
    torch.manual_seed(seed)


def set_default_logger_severity(severity: int) -> None:
    if severity not in range(5):
        raise RuntimeError(f"A logging severity is from 0 to 4, not {severity!r}.")


def _no_effect(*args: Any, **kwargs: Any) -> None:
    """There is no log, telemetry, arena or thread pool here, and torch loads its own libraries."""


create_and_register_allocator = _no_effect
create_and_register_allocator_v2 = _no_effect
disable_telemetry_events = _no_effect
enable_telemetry_events = _no_effect
preload_dlls = _no_effect
set_default_logger_callback = _no_effect
set_default_logger_verbosity = _no_effect
set_global_thread_pool_sizes = _no_effect
