"""Opens whatever the user gave as a model."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO

import onnx
import onnx_ir as ir

from ..errors import InvalidModelError, brief
from .formats import parse
from .hub import HubFile
from .protos import make_readable
from .storage import Storage, folders_of, map_file
from .structure import check_structure

Source = str | os.PathLike[str] | bytes | IO[bytes] | onnx.ModelProto | ir.Model

# onnx-ir logs the faults that check_structure then raises.
_is_reading = ContextVar("is_reading", default=False)
logging.getLogger("onnx_ir.serde").addFilter(lambda record: not _is_reading.get())


@contextmanager
def opened_model(
    source: Source, *, base_dir: str | os.PathLike[str] | None = None, mmap: bool | None = None
) -> Iterator[ir.Model]:
    """As `read_model`, but on exit the model is emptied and its files are let go of.

    Windows cannot replace a file while it is mapped.
    """
    storage = Storage(mmap)
    model = _read(source, base_dir, storage)
    try:
        yield model
    finally:
        model.graph = ir.Graph((), (), nodes=())
        model.functions.clear()
        storage.release()


def read_model(
    source: Source, *, base_dir: str | os.PathLike[str] | None = None, mmap: bool | None = None
) -> ir.Model:
    """A well-formed, sorted model that is ours to change. Weights are read when they are used."""
    return _read(source, base_dir, Storage(mmap))


def _read(source: Source, base_dir: str | os.PathLike[str] | None, storage: Storage) -> ir.Model:
    if base_dir is not None:
        storage.folders = [Path(base_dir)]
    if isinstance(source, ir.Model):
        model = _clone(source, storage)
    elif isinstance(source, onnx.ModelProto):
        model = _from_proto(source, storage, is_borrowed=True)
    elif isinstance(source, bytes | bytearray | memoryview):
        model = _from_proto(parse(memoryview(source), "The data", storage), storage)
    elif isinstance(source, str | os.PathLike):
        model = _from_proto(_open(os.fspath(source), storage), storage)
    elif hasattr(source, "read"):
        model = _from_proto(_read_stream(source, storage), storage)
    else:
        raise InvalidModelError(
            f"A {type(source).__name__} is not a model. Give a path, 'hf://org/repo/file.onnx', "
            "an open file, bytes, an onnx.ModelProto or an onnx_ir.Model."
        )
    check_structure(model)
    storage.attach(model)
    return model


def local_path(name: str | os.PathLike[str]) -> Path:
    """Where a model's file lies, after downloading it if it is on the hub."""
    hub_file = HubFile.at(os.fspath(name))
    return hub_file.fetch() if hub_file else Path(name)


def _open(name: str, storage: Storage) -> onnx.ModelProto:
    path = local_path(name)
    if not storage.folders:
        storage.folders = folders_of(path)
        storage.hub_file = HubFile.at(name)
    return parse(map_file(path).data, repr(name), storage, is_mapped=True)


def _read_stream(file: IO[bytes], storage: Storage) -> onnx.ModelProto:
    try:
        if isinstance(file.read(0), str):
            raise ValueError("it is open as text. Open it with the mode 'rb'")
        content = file.read()
    except (OSError, ValueError) as error:
        raise InvalidModelError(f"Cannot read the open file: {brief(error)}.") from error
    # A stream's name need not be its path: it may be that of a member of an archive.
    with suppress(AttributeError, OSError, TypeError):
        if not storage.folders and os.path.samestat(os.fstat(file.fileno()), os.stat(file.name)):
            storage.folders = folders_of(Path(file.name))
    return parse(memoryview(content), "The open file", storage)


def _clone(model: ir.Model, storage: Storage) -> ir.Model:
    try:
        return model.clone()
    except (RuntimeError, ValueError):  # Cloning needs sorted nodes, and sorting would change it.
        return _from_proto(ir.to_proto(model), storage)


def _from_proto(proto: onnx.ModelProto, storage: Storage, *, is_borrowed: bool = False) -> ir.Model:
    if not proto.HasField("graph"):
        raise InvalidModelError("The model has no graph.")
    proto = make_readable(proto, storage, is_borrowed=is_borrowed)
    token = _is_reading.set(True)
    try:
        return ir.serde.deserialize_model(proto)
    except Exception as error:  # onnx-ir checks as it reads, and wraps whatever it finds.
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise InvalidModelError(f"The model is malformed: {brief(cause)}") from cause
    finally:
        _is_reading.reset(token)
