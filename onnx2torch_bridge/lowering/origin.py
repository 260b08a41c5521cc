"""What a module remembers of the ONNX file that it came from."""

from dataclasses import dataclass, field

import onnx_ir as ir

from ..errors import node_label
from ..passes.editing import is_custom, source_op_type

ORIGIN = "onnx"
"""The key in `fx.Node.meta` of the node's Origin."""
ELEMENT_TYPE = "onnx_element_type"
"""The key in `fx.Node.meta` of the element type of a constant or of a number on the host."""
INPUT = "onnx_input"
"""The key in a placeholder's `meta` of its ONNX name and ValueType."""


@dataclass(frozen=True, slots=True)
class Origin:
    name: str
    domain: str
    op_type: str
    outputs: tuple[str, ...]
    custom_attributes: tuple[bytes, ...] | None = None
    """The AttributeProtos of a user's operator, whose class need not keep them."""

    @classmethod
    def of(cls, node: ir.Node) -> "Origin":
        attributes = None
        if is_custom(node):
            attributes = tuple(
                ir.serde.serialize_attribute(given).SerializeToString()
                for given in node.attributes.values()
                if given.type != ir.AttributeType.GRAPH
            )
        outputs = tuple(value.name or "" for value in node.outputs)
        op_type = source_op_type(node) if attributes is None else node.op_type
        return cls(node.name or "", node.domain, op_type, outputs, attributes)

    def __str__(self) -> str:
        return node_label(self.name, self.op_type, next(filter(None, self.outputs), ""))


@dataclass(frozen=True)
class ModelInfo:
    opsets: dict[str, int]
    ir_version: int
    producer_name: str = ""
    producer_version: str = ""
    domain: str = ""
    model_version: int = 0
    doc_string: str = ""
    graph_name: str = ""
    metadata: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, model: ir.Model) -> "ModelInfo":
        return cls(
            dict(model.opset_imports),
            model.ir_version,
            model.producer_name or "",
            model.producer_version or "",
            model.domain or "",
            model.model_version or 0,
            model.doc_string or "",
            model.graph.name or "",
            dict(model.metadata_props),
        )
