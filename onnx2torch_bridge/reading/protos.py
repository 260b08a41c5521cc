"""Rewrites the two things that onnx-ir cannot read: map types and sparse tensors."""

from collections.abc import Iterable, Iterator
from math import prod

import numpy as np
import onnx
import onnx_ir as ir

from ..errors import InvalidModelError, UnsupportedError
from .storage import Storage
from .structure import check_depth
from .tensors import read_array
from .value_types import MAP_DENOTATIONS, MAP_KEYS
from .wire_format import refer_to

LARGEST_SPARSE = 1 << 30
"""Bytes that all of a model's sparse tensors may take once they are dense."""

_Unreadable = onnx.TypeProto | onnx.GraphProto | onnx.AttributeProto


def make_readable(
    model: onnx.ModelProto, storage: Storage, *, is_borrowed: bool
) -> onnx.ModelProto:
    """A borrowed model is copied first, if it has to change."""
    found = list(_in_graph(model.graph, 0))
    for function in model.functions:
        found += [*_in_types(function.value_info), *_in_nodes(function.node, 0)]
    if found and is_borrowed:
        copy = onnx.ModelProto()
        copy.CopyFrom(model)
        return make_readable(copy, storage, is_borrowed=False)
    densifier = _Densifier(storage)
    for part in found:
        if isinstance(part, onnx.TypeProto):
            part.denotation = MAP_DENOTATIONS.get(part.map_type.key_type, MAP_DENOTATIONS[0])
            part.tensor_type.elem_type = part.map_type.value_type.tensor_type.elem_type
        elif isinstance(part, onnx.GraphProto):
            for sparse in part.sparse_initializer:
                densifier.write(sparse, part.initializer.add())
        else:
            densifier.write(part.sparse_tensor, part.t)
            part.type = onnx.AttributeProto.TENSOR
            if part.name == "sparse_value":
                part.name = "value"
    return model


def restore_maps(values: Iterable[onnx.ValueInfoProto]) -> None:
    """Turns the types that stand for maps back into maps."""
    for value in values:
        kind = _innermost(value.type)
        if kind.denotation in MAP_KEYS:
            kind.map_type.value_type.tensor_type.elem_type = kind.tensor_type.elem_type
            kind.map_type.key_type = MAP_KEYS[kind.denotation]
            kind.ClearField("denotation")


def _innermost(kind: onnx.TypeProto) -> onnx.TypeProto:
    while (form := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, form).elem_type
    return kind


def _in_graph(graph: onnx.GraphProto, depth: int) -> Iterator[_Unreadable]:
    check_depth(depth)
    yield from _in_types((*graph.input, *graph.output, *graph.value_info))
    if graph.sparse_initializer:
        yield graph
    yield from _in_nodes(graph.node, depth)


def _in_types(values: Iterable[onnx.ValueInfoProto]) -> Iterator[_Unreadable]:
    for value in values:
        if (kind := _innermost(value.type)).HasField("map_type"):
            yield kind


def _in_nodes(nodes: Iterable[onnx.NodeProto], depth: int) -> Iterator[_Unreadable]:
    for node in nodes:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from _in_graph(attribute.g, depth + 1)
            elif attribute.type == onnx.AttributeProto.SPARSE_TENSOR:
                yield attribute


class _Densifier:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.budget = LARGEST_SPARSE

    def write(self, sparse: onnx.SparseTensorProto, dense: onnx.TensorProto) -> None:
        name, shape = sparse.values.name, tuple(sparse.dims)
        try:
            values, indices = (
                read_array(self.storage.resolved(ir.serde.deserialize_tensor(part)))
                for part in (sparse.values, sparse.indices)
            )
            self.budget -= prod(map(abs, shape)) * values.itemsize
            if self.budget < 0:
                raise UnsupportedError(
                    f"With {name!r}, the sparse tensors would take over {LARGEST_SPARSE >> 20} MiB "
                    "when dense. Store them dense, as external data."
                )
            if indices.ndim == 2:
                indices = np.ravel_multi_index(tuple(indices.T), shape)
            if indices.shape != values.shape or indices.min(initial=0) < 0:
                raise ValueError("its indices do not fit its values")
            is_text = values.dtype == object
            array = np.full(shape, b"", object) if is_text else np.zeros(shape, values.dtype)
            array.reshape(-1)[indices] = values
        except (ValueError, IndexError, TypeError, ir.serde.SerdeError) as error:
            raise InvalidModelError(f"The sparse tensor {name!r} is malformed: {error}") from error
        if is_text or ir.DataType(sparse.values.data_type).bitwidth < 8:
            dense.CopyFrom(onnx.numpy_helper.from_array(array, name))
            return
        dense.MergeFrom(onnx.TensorProto(name=name, dims=shape, data_type=sparse.values.data_type))
        content = array.reshape(-1).view(np.uint8).data
        refer_to(dense, self.storage.embed(content), 0, array.nbytes)
