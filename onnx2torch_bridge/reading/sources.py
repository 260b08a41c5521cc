"""Opens whatever the user gave as a model."""

import os
from pathlib import Path

import onnx
import onnx_ir as ir

from ..errors import InvalidModelError

Source = str | os.PathLike[str] | bytes | onnx.ModelProto | ir.Model


def read_model(source: Source) -> ir.Model:
    """A model that is ours to change: sorted, with the default domain spelled ""."""
    if isinstance(source, ir.Model):
        model = source.clone()
    elif isinstance(source, onnx.ModelProto):
        model = ir.from_proto(source)
    elif isinstance(source, bytes):
        model = ir.from_proto(onnx.load_model_from_string(source))
    else:
        model = ir.load(_local_path(os.fspath(source)).absolute())
    model.graph.sort()
    return model


def _local_path(name: str) -> Path:
    if not name.startswith("hf://"):
        return Path(name)
    from huggingface_hub import hf_hub_download

    parts = name.removeprefix("hf://").split("/", 2)
    if len(parts) < 3:
        raise InvalidModelError(f"{name!r} is not of the form hf://org/repo/path.onnx")
    return Path(hf_hub_download(f"{parts[0]}/{parts[1]}", parts[2]))
