"""Serialises a model. A file is written tensor by tensor, and appears whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import onnx
import onnx_ir as ir

from ..errors import ExportError
from ..reading.protos import restore_maps
from ..reading.wire import field_header, refer_to
from .tensors import is_streamed, memory_of

LARGEST_FILE = (1 << 31) - 1
"""Protobuf's limit, in bytes. A larger model keeps its weights in a second file."""
_ALIGNMENT = 64
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9

Weights = list[tuple[onnx.TensorProto, ir.TensorProtocol]]


def _split(model: ir.Model) -> tuple[onnx.ModelProto, Weights]:
    """The model without its large initializers, and those, each with an empty TensorProto."""
    weights: Weights = []
    for name, value in list(model.graph.initializers.items()):
        tensor = value.const_value
        if tensor is not None and is_streamed(tensor):
            header = onnx.TensorProto(name=name, data_type=tensor.dtype, dims=tensor.shape.numpy())
            weights.append((header, tensor))
            del model.graph.initializers[name]
    proto = ir.serde.serialize_model(model)
    restore_maps((*proto.graph.input, *proto.graph.output))
    return proto, weights


def _is_too_large(proto: onnx.ModelProto, weights: Weights) -> bool:
    framed = (header.ByteSize() + tensor.nbytes + 32 for header, tensor in weights)
    return proto.ByteSize() + sum(framed) > LARGEST_FILE


def to_proto(model: ir.Model) -> onnx.ModelProto:
    proto, weights = _split(model)
    if _is_too_large(proto, weights):
        raise ExportError("The model is over 2 GB, which no ModelProto can hold. Give a path.")
    for header, tensor in weights:
        proto.graph.initializer.append(header)
        proto.graph.initializer[-1].raw_data = bytes(memory_of(tensor))
    return proto


def save(model: ir.Model, path: Path, check: Callable[[Path], None] | None = None) -> None:
    """`check` sees the new file before it replaces the old one."""
    proto, weights = _split(model)
    try:
        # Renaming never touches the old file's bytes, so modules mapped from it stay valid.
        with tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent) as folder:
            draft = Path(folder, path.name)
            is_external = _is_too_large(proto, weights)
            if is_external:
                _write_with_data(proto, weights, draft)
            else:
                _write_whole(proto, weights, draft)
            if check is not None:
                check(draft)
            if is_external:
                _publish_data(proto, draft, path)
            _replace(draft, path)
            if is_external:
                path.with_name(_spare_name(draft)).unlink(missing_ok=True)
    except OSError as error:
        raise ExportError(f"Cannot write {str(path)!r}: {error.strerror}.") from error


def _write_whole(proto: onnx.ModelProto, weights: Weights, path: Path) -> None:
    graph = proto.graph.SerializeToString()
    proto.ClearField("graph")
    prefixes = []
    for header, tensor in weights:
        start = header.SerializeToString() + field_header(_RAW_DATA, tensor.nbytes)
        prefixes.append(field_header(_INITIALIZER, len(start) + tensor.nbytes) + start)
    size = len(graph) + sum(map(len, prefixes)) + sum(tensor.nbytes for _, tensor in weights)
    with path.open("wb") as file:
        file.writelines((proto.SerializeToString(), field_header(_GRAPH, size), graph))
        for prefix, (_, tensor) in zip(prefixes, weights, strict=True):
            file.writelines((prefix, memory_of(tensor)))


def _data_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def _spare_name(draft: Path) -> str:
    return f"{draft.name}.{draft.parent.name.removeprefix('.')}.data"


def _write_with_data(proto: onnx.ModelProto, weights: Weights, path: Path) -> None:
    with _data_of(path).open("wb") as file:
        for header, tensor in weights:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            refer_to(header, _data_of(path).name, file.tell(), tensor.nbytes)
            file.write(memory_of(tensor))
            proto.graph.initializer.append(header)
    path.write_bytes(proto.SerializeToString())


def _publish_data(proto: onnx.ModelProto, draft: Path, path: Path) -> None:
    """Moves the weights to their place, so that `path` is a whole model at every moment.

    No two files can be replaced at once. So if the old model has weights there, a new model that
    finds its weights under a spare name stands in while they are replaced.
    """
    if _data_of(path).exists():
        spare = path.with_name(_spare_name(draft))
        try:
            spare.hardlink_to(_data_of(draft))
        except OSError:  # FAT and some network drives have no links.
            shutil.copyfile(_data_of(draft), spare)
        for tensor in proto.graph.initializer:
            if tensor.external_data:
                tensor.external_data[0].value = spare.name
        stand_in = draft.with_name(spare.name)
        stand_in.write_bytes(proto.SerializeToString())
        _replace(stand_in, path)
    _replace(_data_of(draft), _data_of(path))


def _replace(new: Path, old: Path) -> None:
    if old.exists():
        shutil.copymode(old, new)
    os.replace(new, old)
