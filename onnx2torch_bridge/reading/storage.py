"""Where weights lie: in the model's own file, or in external files, which are checked first."""

import gc
import os
import posixpath
import uuid
import weakref
from collections import Counter
from pathlib import Path, PureWindowsPath
from typing import Any, TypeGuard, TypeVar

import numpy as np
import onnx
import onnx_ir as ir
import torch
from numpy.typing import NDArray

from ..atomic import real_path
from ..errors import InvalidModelError, UnsupportedError
from .hub import HubFile, follow_links, is_snapshot_link

Kind = TypeVar("Kind")

MAP_ABOVE = 1 << 30
"""Bytes of external data above which weights stay mapped, unless `mmap` says otherwise."""
_SMALLEST_MAPPED = 1 << 14
_MOST_REUSE = 16
"""How many times over a file's bytes may be claimed by tensors."""


def is_a(tensor: object, cls: type[Kind]) -> TypeGuard[Kind]:
    """onnx-ir's tensor classes are protocols, on which a failing isinstance takes 50 us."""
    return cls in type(tensor).__mro__


def map_file(path: Path) -> NDArray[np.uint8]:
    """A private, copy-on-write map. Unlike Python's mmap, torch's keeps no descriptor open."""
    try:
        if not path.is_file():
            problem = "is not a file" if path.exists() else "does not exist"
            raise InvalidModelError(f"{str(path)!r} {problem}.")
        size = path.stat().st_size
        if size == 0:
            return np.empty(0, np.uint8)
        with torch.device("cpu"):
            return torch.from_file(str(path), shared=False, size=size, dtype=torch.uint8).numpy()
    except (OSError, RuntimeError, ValueError) as error:
        raise InvalidModelError(f"Cannot read {str(path)!r}: {error}") from error


def folders_of(model: Path) -> list[Path]:
    """Where a model's external data may lie: beside it, or beside the file that it links to."""
    return [model.parent, follow_links(model).parent]


def normalised(location: str) -> str:
    return posixpath.normpath(location.replace("\\", "/"))


class StoredTensor(ir.LazyTensor):
    """A tensor in a file, which is opened only when the values are needed."""

    def __init__(self, storage: "Storage", external: ir.ExternalTensor) -> None:
        super().__init__(self._read, external.dtype, external.shape, name=external.name)
        self.storage = storage
        self.location = normalised(os.fspath(external.location))
        self.offset = external.offset or 0
        self.length = external.length
        self.stays_mapped = False

    def _read(self) -> ir.TensorProtocol:
        if self.length not in (None, self.nbytes):
            raise ValueError(f"it has {self.length} bytes, and needs {self.nbytes}")
        content = self.storage.read(self)
        if self.dtype.bitwidth < 8:
            packed = onnx.TensorProto(data_type=self.dtype, dims=self.shape.numpy())
            packed.raw_data = content.tobytes()
            return ir.TensorProtoTensor(packed)
        array = content.view(self.dtype.numpy()).reshape(self.shape.numpy())
        return ir.Tensor(array, self.dtype)


class Storage:
    def __init__(self, mmap: bool | None) -> None:
        self.mmap = mmap
        self.folders: list[Path] = []
        """The only places where external data may lie."""
        self.hub_file: HubFile | None = None
        self._contents: dict[str, NDArray[np.uint8]] = {}
        self._embedded: dict[str, bool] = {}
        self._claimed: Counter[str] = Counter()
        self._tensors: list[StoredTensor] = []

    def embed(self, content: memoryview, *, may_stay_mapped: bool = False) -> str:
        """Makes bytes that are already at hand readable, under a location no file can guess."""
        location = uuid.uuid4().hex
        self._contents[location] = np.frombuffer(content, np.uint8)
        self._embedded[location] = may_stay_mapped
        return location

    def resolved(self, tensor: Any) -> ir.TensorProtocol:
        if not is_a(tensor, ir.ExternalTensor):
            return tensor  # type: ignore[no-any-return]
        if tensor.dtype in (ir.DataType.STRING, ir.DataType.UNDEFINED):
            raise InvalidModelError(f"The external tensor {tensor.name!r} has no numeric type.")
        if not isinstance(tensor.location, str | os.PathLike):
            raise InvalidModelError(f"The location {tensor.location!r} is not UTF-8.")
        stored = StoredTensor(self, tensor)
        location = stored.location
        if PureWindowsPath(location).anchor or location.split("/")[0] == ".." or "\0" in location:
            raise self._outside(stored)
        self._tensors.append(stored)
        self._claimed[location] += stored.nbytes
        return stored

    def attach(self, model: ir.Model) -> None:
        """Puts a StoredTensor in place of each of the model's external tensors."""
        roots = [model.graph, *(function.graph for function in model.functions.values())]
        holders: list[Any] = [function.attributes for function in model.functions.values()]
        for graph in roots:  # Grows while it is read.
            for value in graph.initializers.values():
                if is_a(value.const_value, ir.ExternalTensor):
                    value.const_value = self.resolved(value.const_value)
            for node in graph:
                if node.attributes:
                    holders.append(node.attributes)
                    for given in node.attributes.data.values():
                        if given.value is not None and given.type == ir.AttributeType.GRAPH:
                            roots.append(given.value)
                        elif given.value is not None and given.type == ir.AttributeType.GRAPHS:
                            roots.extend(given.value)
        for attributes in holders:
            for name, given in list(attributes.data.items()):
                if is_a(given.value, ir.ExternalTensor):
                    attributes[name] = ir.AttrTensor(name, self.resolved(given.value))
                elif given.type == ir.AttributeType.TENSORS and not given.is_ref():
                    attributes[name] = ir.AttrTensors(name, [*map(self.resolved, given.value)])
        self._choose_mapped()

    def _choose_mapped(self) -> None:
        external = sum(size for at, size in self._claimed.items() if at not in self._embedded)
        if self.mmap is False or (self.mmap is None and external <= MAP_ABOVE):
            return
        ends: dict[str, int] = {}
        for tensor in sorted(self._tensors, key=lambda tensor: tensor.offset):
            # Tensors that share bytes must not train each other.
            tensor.stays_mapped = (
                self._embedded.get(tensor.location, True)
                and tensor.nbytes >= _SMALLEST_MAPPED
                and tensor.dtype.bitwidth >= 8
                and tensor.offset % tensor.dtype.itemsize == 0
                and tensor.offset >= ends.get(tensor.location, 0)
            )
            if tensor.stays_mapped:
                ends[tensor.location] = tensor.offset + tensor.nbytes

    def read(self, tensor: StoredTensor) -> NDArray[np.uint8]:
        location = tensor.location
        if location not in self._contents:
            self._contents[location] = map_file(self._find(tensor))
        content, end = self._contents[location], tensor.offset + tensor.nbytes
        if tensor.offset < 0 or end > len(content):
            raise InvalidModelError(
                f"The external data file {location!r} is too short: it has {len(content)} bytes, "
                f"and {tensor.name!r} ends at {end}."
            )
        if self._claimed[location] > _MOST_REUSE * len(content) + _SMALLEST_MAPPED:
            raise UnsupportedError(
                f"The model's tensors claim over {_MOST_REUSE} times the bytes of {location!r}."
            )
        return content[tensor.offset : end]

    def release(self) -> None:
        """Unmaps the files from which no weight stays mapped. Nothing can be read after this."""
        kept = {tensor.location for tensor in self._tensors if tensor.stays_mapped}
        maps = [
            weakref.ref(content)
            for location, content in self._contents.items()
            if self._embedded.get(location, True) and location not in kept
        ]
        self._contents.clear()
        # A graph is full of cycles, and its constants view the files. It is young as a rule, so
        # the whole heap is seldom scanned.
        for generation in (0, 2):
            if any(alive() is not None for alive in maps):
                gc.collect(generation)

    def _find(self, tensor: StoredTensor) -> Path:
        location = tensor.location
        if not self.folders:
            raise InvalidModelError(
                f"The weight {tensor.name!r} lies in the external file {location!r}, but the model "
                "was given in memory. Pass base_dir= to name its folder, or give the model's path."
            )
        if self.hub_file:
            return self.hub_file.beside(location).fetch()
        allowed = [real_path(folder) for folder in self.folders]
        for folder in allowed:
            named = folder / location
            path = real_path(named)
            place = real_path(named.parent) if is_snapshot_link(named) else path
            if not any(map(place.is_relative_to, allowed)):
                raise self._outside(tensor)
            if os.path.exists(path):
                return path
        raise InvalidModelError(
            f"The external data file {location!r} is missing from {str(allowed[0])!r}. "
            f"It holds the weight {tensor.name!r}."
        )

    @staticmethod
    def _outside(tensor: StoredTensor) -> InvalidModelError:
        return InvalidModelError(
            f"The external data of {tensor.name!r}, at {tensor.location!r}, lies outside the "
            "model's folder, and is not read."
        )
