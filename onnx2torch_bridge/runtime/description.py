"""A model's inputs, outputs and metadata, as onnxruntime reports them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from ..module.origin import ModelInfo
from ..reading.value_types import Dim, TensorType, ValueType, value_type
from .element_types import type_text, without_optional

_NO_VERSION = 2**63 - 1
_FIRST_IR_WITH_DEFAULTS = 4


@dataclass(frozen=True, eq=False)
class NodeArg:
    name: str
    type: str
    _sizes: tuple[Dim, ...]

    @property
    def shape(self) -> list[Dim]:
        """A new list each time: programs write sizes into it. It is empty for an unknown rank."""
        return list(self._sizes)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def metadata_of(info: ModelInfo, header: onnx.ModelProto) -> ModelMetadata:
    return ModelMetadata(
        producer_name=info.producer_name,
        graph_name=info.graph_name,
        domain=info.domain,
        description=info.doc_string,
        graph_description=header.graph.doc_string,
        version=info.model_version if header.HasField("model_version") else _NO_VERSION,
        custom_metadata_map=dict(info.metadata),
    )


def overridable_types(header: onnx.ModelProto) -> dict[str, ValueType]:
    """The initializers that the graph also lists as inputs."""
    if header.ir_version < _FIRST_IR_WITH_DEFAULTS:
        return {}
    initializers = {tensor.name for tensor in header.graph.initializer}
    listed = (value for value in header.graph.input if value.name in initializers)
    values = (ir.serde.deserialize_value_info_proto(value, None) for value in listed)
    return {str(value.name): value_type(value.type, value.shape) for value in values}


def node_args(
    names: Iterable[str], types: Mapping[str, ValueType], declared: Iterable[onnx.ValueInfoProto]
) -> list[NodeArg]:
    in_file = {value.name: value.type for value in declared}
    return [
        NodeArg(name, type_text(types[name]), _reported_shape(in_file[name], types[name]))
        for name in names
    ]


def _reported_shape(declared: onnx.TypeProto, kind: ValueType) -> tuple[Dim, ...]:
    """The file's shape, filled in by inference. Where they conflict, neither is believed."""
    kind = without_optional(kind)
    if not isinstance(kind, TensorType) or kind.shape is None:
        return ()
    if declared.HasField("optional_type"):
        declared = declared.optional_type.elem_type
    if not declared.tensor_type.HasField("shape"):
        return kind.shape
    sizes = [_declared_size(size) for size in declared.tensor_type.shape.dim]
    if len(sizes) != len(kind.shape):
        return ()
    pairs = list(zip(sizes, kind.shape, strict=True))
    if any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
        return tuple(a if a == b else None for a, b in pairs)
    return tuple(b if a is None or isinstance(b, int) else a for a, b in pairs)


def _declared_size(size: onnx.TensorShapeProto.Dimension) -> Dim:
    if size.HasField("dim_value"):
        return size.dim_value if size.dim_value >= 0 else None
    return size.dim_param or None
