"""convert(): reading, passes and lowering in a row."""

import os

import torch

from .lowering.builder import lower
from .lowering.module import ConvertedModule
from .passes.pipeline import expose, prepare
from .reading.sources import Source, read_model


def convert(
    source: Source,
    *,
    device: torch.device | str | None = None,
    mmap: bool | None = None,
    base_dir: str | os.PathLike[str] | None = None,
) -> ConvertedModule:
    """Translates an ONNX model into a trainable torch.fx.GraphModule, in eval mode.

    Args:
        source: A path, "hf://org/repo/path.onnx", bytes, a ModelProto or an onnx_ir.Model. It is
            never changed.
        device: Where the weights go; torch's default device if not given.
        mmap: Whether weights stay mapped from their file, copy-on-write. By default they do if
            there is over 1 GiB of external data; otherwise the module owns a copy.
        base_dir: The folder of the external data. A model given in memory reads none without it.
    """
    target = torch.get_default_device() if device is None else torch.device(device)
    model = read_model(source, base_dir=base_dir, mmap=mmap)
    signature = prepare(model, expose(model))
    return lower(model, signature, target)
