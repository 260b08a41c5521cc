"""Serialises a model. A file is written tensor by tensor, and appears whole or not at all."""

import io
import shutil
from collections.abc import Callable
from itertools import chain, count
from pathlib import Path
from typing import IO

import onnx
import onnx_ir as ir

from ..atomic import drafting, real_path, replace, reporting_failure
from ..errors import ExportError, brief
from ..reading.data_files import data_files, other_reader
from ..reading.hub import follow_links, is_snapshot_link
from ..reading.protos import restore_maps
from ..reading.wire_format import field_header, refer_to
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
        raise ExportError(
            "The model is over 2 GB, which no ModelProto or single file can hold. Give a path."
        )
    for header, tensor in weights:
        proto.graph.initializer.append(header)
        proto.graph.initializer[-1].raw_data = bytes(memory_of(tensor))
    return proto


def write_to_stream(proto: onnx.ModelProto, file: IO[bytes]) -> None:
    rest = memoryview(proto.SerializeToString())
    try:
        with reporting_failure(getattr(file, "name", "the open file")):
            # An unbuffered file may take only a part.
            while isinstance(file, io.RawIOBase) and rest:
                rest = rest[file.write(rest) :]
            file.write(rest.tobytes())
            if hasattr(file, "flush"):
                file.flush()
    except (TypeError, ValueError) as error:
        raise ExportError(f"The file must be open with the mode 'wb': {brief(error)}.") from error


def save(model: ir.Model, path: Path, check: Callable[[Path], None] | None = None) -> None:
    """`check` sees the new file before it replaces the old one."""
    proto, weights = _split(model)
    spare = None
    with drafting(path) as draft:
        _check_replaceable(path)
        is_external = _is_too_large(proto, weights)
        if is_external:
            data = draft.with_name(_data_name(path))
            _write_with_data(proto, weights, draft, data)
        else:
            _write_whole(proto, weights, draft)
        if check is not None:
            check(draft)
        if is_external:
            spare = _publish_data(proto, data, real_path(path))
    if spare is not None:
        spare.unlink()


def _check_replaceable(path: Path) -> None:
    place = real_path(path)
    if is_snapshot_link(follow_links(path)):
        problem = "it links into the Hugging Face cache, whose files other models share"
    elif not place.exists() or not place.stat().st_size or data_files(place) is not None:
        return
    elif reader := other_reader(place, place):
        problem = f"it holds the weights of {reader.name!r}"
    elif place.suffix.lower() != ".onnx":
        problem = "it is no ONNX model, and may hold a model's weights"
    else:
        return
    raise ExportError(f"{str(path)!r} is not written over: {problem}. Choose another name.")


def _data_name(path: Path) -> str:
    """The first name that is free, or that only the model being replaced uses."""
    place = real_path(path)
    owned = data_files(place) or set()

    def is_usable(name: str) -> bool:
        file, beside_link = place.with_name(name), path.with_name(name)
        # A reader that is given a link looks beside the link first.
        if beside_link.exists() and real_path(beside_link) != real_path(file):
            return False
        if not file.exists():
            return True
        return real_path(file) in owned and not other_reader(real_path(file), place)

    numbered = (f"{place.name}.{number}.data" for number in count(1))
    return next(filter(is_usable, chain([f"{place.name}.data"], numbered)))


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


def _write_with_data(proto: onnx.ModelProto, weights: Weights, path: Path, data: Path) -> None:
    with data.open("wb") as file:
        for header, tensor in weights:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            refer_to(header, data.name, file.tell(), tensor.nbytes)
            file.write(memory_of(tensor))
            proto.graph.initializer.append(header)
    path.write_bytes(proto.SerializeToString())


def _publish_data(proto: onnx.ModelProto, data: Path, path: Path) -> Path | None:
    """Moves the weights to their place, so that `path` is a whole model at every moment.

    No two files can be replaced at once. So if the old model has weights there, a new model that
    finds its weights under a spare name stands in while they are replaced. Returns that spare.
    """
    place, spare = path.with_name(data.name), None
    if place.exists():
        spare = path.with_name(f"{path.name}{data.parent.name}.data")
        try:
            spare.hardlink_to(data)
        except OSError:  # FAT and some network drives have no links.
            shutil.copyfile(data, spare)
        for tensor in proto.graph.initializer:
            if tensor.external_data:
                tensor.external_data[0].value = spare.name
        with drafting(path) as stand_in:
            stand_in.write_bytes(proto.SerializeToString())
    replace(data, place)
    return spare
