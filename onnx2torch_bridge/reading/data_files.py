"""Which external data files the models on disk refer to."""

from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import Message

from ..atomic import real_path
from ..errors import InvalidModelError
from .formats import parse
from .storage import Storage, folders_of, map_file, normalised


def data_files(model: Path) -> set[Path] | None:
    """The real paths at which the model may find its weights. None if the file is no model."""
    try:
        proto = parse(map_file(model).data, str(model), Storage(mmap=False))
    except InvalidModelError:
        return None
    names = {normalised(each) for each in _locations(proto) if "\0" not in each}
    paths = (real_path(folder / name) for folder in folders_of(model) for name in names)
    return set(paths)


def other_reader(file: Path, model: Path) -> Path | None:
    """A model beside `file`, other than `model`, that keeps weights in it."""
    for each in sorted(file.parent.iterdir()):
        is_other = ".onnx" in each.name.lower() and real_path(each) not in (file, model)
        if is_other and file in (data_files(each) or ()):
            return each
    return None


def _locations(message: Message) -> Iterator[str]:
    if isinstance(message, onnx.TensorProto):
        yield from (str(each.value) for each in message.external_data if each.key == "location")
    elif not isinstance(message, onnx.ValueInfoProto):
        for field, value in message.ListFields():
            if field.message_type is not None:
                for child in [value] if isinstance(value, Message) else value:
                    yield from _locations(child)
