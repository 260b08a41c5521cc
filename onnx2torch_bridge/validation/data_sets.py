"""Reads a data set, and binds its values to a model's inputs and outputs."""

import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import numpy_helper

from ..compare import Tolerance, compare
from ..errors import brief
from ..reading.signature import Signature, fits
from ..reading.value_types import MapType, OptionalType, SequenceType, TensorType, ValueType
from .archives import check_size
from .errors import DataSetError
from .model_folders import numbered

_PROTOS: dict[type, Any] = {
    TensorType: onnx.TensorProto,
    SequenceType: onnx.SequenceProto,
    OptionalType: onnx.OptionalProto,
    MapType: onnx.MapProto,
}
_UNREADABLE = (
    *(DecodeError, zipfile.BadZipFile, zlib.error, EOFError, OSError, MemoryError),
    *(ValueError, TypeError, LookupError, RuntimeError),
)


@dataclass(frozen=True)
class DataSet:
    name: str
    inputs: dict[str, Any]
    outputs: dict[str, Any]
    may_hold_labels: bool = False
    """The oldest sets can hold one-hot labels where the model gives scores."""


def read_data_set(path: Path, signature: Signature) -> DataSet:
    with _reading(path.name):
        data = _read_npz(path, signature) if path.suffix == ".npz" else _read_pb(path, signature)
    if not data.outputs:
        raise DataSetError(f"{path.name!r} holds no expected output.")
    return data


def write_data_set(folder: Path, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
    folder.mkdir()
    for role, values in (("input", inputs), ("output", outputs)):
        for index, (name, value) in enumerate(values.items()):
            (folder / f"{role}_{index}.pb").write_bytes(encode(name, value))


def encode(name: str, value: Any) -> bytes:
    """The content of a .pb file."""
    if isinstance(value, np.ndarray):
        return numpy_helper.from_array(value, name).SerializeToString()
    if isinstance(value, list):
        return numpy_helper.from_list(value, name).SerializeToString()
    if isinstance(value, dict):
        return numpy_helper.from_dict(value, name).SerializeToString()
    return numpy_helper.from_optional(value, name).SerializeToString()


def read_inputs(path: Path, signature: Signature, name: str | None) -> dict[str, Any]:
    """From a .npy, .npz or .pb file, or a data set's folder. `name` is for a value without one."""
    with _reading(str(path)):
        if path.is_dir():
            found = _bind_files(path, "input", list(signature.inputs), signature.inputs)
            if not found:
                raise ValueError("it holds no input_K.pb file.")
            return found
        suffix = path.suffix.lower()
        if suffix == ".npz":
            return _read_arrays(path)
        if suffix not in (".npy", ".pb"):
            raise ValueError("inputs are .npy, .npz or .pb files.")
        if suffix == ".pb" and (named := _by_name(path.read_bytes(), signature.inputs)):
            return {named[0]: _decode(named[1])}
        if name is None:
            raise ValueError(f"the model has no input left for it: {list(signature.inputs)}.")
        if suffix == ".pb":
            return {
                name: _decode(_PROTOS[type(signature.inputs[name])].FromString(path.read_bytes()))
            }
        return {name: read_npy(path)}


def read_npy(path: Path) -> NDArray[Any]:
    with _reading(str(path)), path.open("rb") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except _UNREADABLE as error:
        reason = error.strerror if isinstance(error, OSError) else None
        raise DataSetError(f"Cannot read {name!r}: {reason or brief(error)}") from error


def _read_arrays(file: Path) -> dict[str, NDArray[Any]]:
    with zipfile.ZipFile(file) as members:
        check_size(sum(member.file_size for member in members.infolist()))
    with np.load(file, allow_pickle=False) as arrays:
        return dict(arrays)


def _read_pb(folder: Path, signature: Signature) -> DataSet:
    return DataSet(
        folder.name,
        _bind_files(folder, "input", list(signature.inputs), signature.inputs),
        _bind_files(folder, "output", signature.output_names, signature.outputs),
    )


def _bind_files(
    folder: Path, role: str, order: Sequence[str], types: Mapping[str, ValueType]
) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for position, file in numbered(folder, rf"{role}_(\d+)\.pb"):
        content = file.read_bytes()
        named = _by_name(content, types)
        if named is None:
            if position >= len(order):
                raise ValueError(f"{file.name} is none of the model's {role}s, {list(order)}.")
            named = order[position], _PROTOS[type(types[order[position]])].FromString(content)
        name, proto = named
        value = _decode(proto)
        # A model may list an output twice.
        if name in values and not compare(value, values[name], Tolerance(0, 0)).matches:
            raise ValueError(f"two files hold different values for the {role} {name!r}.")
        values[name] = value
    return values


def _by_name(content: bytes, types: Mapping[str, ValueType]) -> tuple[str, Any] | None:
    """A .pb file does not say what kind of message it is, so try the kinds that the model has."""
    for kind in dict.fromkeys(map(type, types.values())):
        try:
            proto = _PROTOS[kind].FromString(content)
        except DecodeError:
            continue
        if isinstance(types.get(proto.name), kind):
            return proto.name, proto
    return None


def _decode(proto: Any) -> Any:
    if isinstance(proto, onnx.TensorProto):
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError(f"the tensor {proto.name!r} points to another file.")
        if not proto.data_type:
            raise ValueError("a .pb file holds no tensor, where the model has one.")
        return numpy_helper.to_array(proto)
    if isinstance(proto, onnx.MapProto):
        keys = [*proto.keys, *(key.decode() for key in proto.string_keys)]
        return dict(zip(keys, (value.item() for value in _decode(proto.values)), strict=True))
    held = [v for field, v in proto.ListFields() if field.name not in ("name", "elem_type")]
    if isinstance(proto, onnx.OptionalProto):
        return _decode(held[0]) if held else None
    if isinstance(proto, onnx.SequenceProto):
        return [_decode(item) for items in held for item in items]
    raise ValueError(f"a .pb file holds a {type(proto).__name__}, which cannot be compared.")


def _read_npz(file: Path, signature: Signature) -> DataSet:
    """The arrays "inputs" and "outputs" each have one row for each of the model's."""
    arrays = _read_arrays(file)
    inputs, outputs = list(arrays["inputs"]), list(arrays["outputs"])
    if len(inputs) != len(signature.inputs) or len(outputs) > len(signature.output_names):
        raise ValueError(
            f"it holds {len(inputs)} inputs and {len(outputs)} outputs, for a model {signature}."
        )
    ports = zip(signature.inputs.items(), inputs, strict=True)
    return DataSet(
        file.name,
        {name: _unflatten(array, kind) for (name, kind), array in ports},
        dict(zip(signature.output_names, outputs, strict=False)),
        may_hold_labels=True,
    )


def _unflatten(array: NDArray[Any], kind: ValueType) -> NDArray[Any]:
    """Gives flat pixels the declared shape, if that leaves at most one size open."""
    if array.ndim != 1 or not isinstance(kind, TensorType) or fits(kind.shape, array.shape):
        return array
    shape = [size if isinstance(size, int) else -1 for size in kind.shape or ()]
    if shape.count(-1) > 1 or (-1 not in shape and prod(shape) != array.size):
        return array
    return array.reshape(shape)
