"""Writes the safetensors files that `support.TensorFile` reads."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from ..errors import ExportError

# Those that every supported release of safetensors knows.
_PORTABLE = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
}


def check_storable(tensor: Tensor, name: str) -> None:
    if tensor.is_meta:
        raise ExportError(f"{name!r} is on the meta device, so it has no values to write.")
    is_plain = type(tensor.data) is Tensor and tensor.layout == torch.strided
    if not is_plain or tensor.is_quantized:
        raise ExportError(f"{name!r} is not a plain, dense tensor, which safetensors needs.")


def ties(tensors: Mapping[str, object]) -> dict[str, str]:
    """For each later name of a tensor or layer, its first one."""
    firsts: dict[int, str] = {}
    named = {name: firsts.setdefault(id(tensor), name) for name, tensor in tensors.items()}
    return {name: first for name, first in named.items() if name != first}


def save(tensors: Mapping[str, Tensor], path: Path) -> None:
    tied, as_bytes, stored = ties(tensors), {}, {}
    storages: set[int] = set()
    for name, tensor in tensors.items():
        if name in tied:
            continue
        check_storable(tensor, name)
        data = tensor.detach().cpu().contiguous()
        if data.dtype not in _PORTABLE:
            as_bytes[name] = str(data.dtype).removeprefix("torch.")
            data = data.unsqueeze(-1).view(torch.uint8)
        if data.untyped_storage().data_ptr() in storages:
            data = data.clone()  # safetensors refuses tensors that share memory.
        storages.add(data.untyped_storage().data_ptr())
        stored[name] = data
    save_file(stored, path, {"notes": json.dumps({"tied": tied, "bytes": as_bytes})})
