"""What a module remembers of the ONNX file that it came from."""

from dataclasses import dataclass, field

import onnx_ir as ir

from ..errors import node_label
from ..ir_tools.editing import element_type, is_custom, rank, source_op_type
from ..ops.registry import CUSTOM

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
    inputs: tuple[tuple[int, int | None], ...] = ()
    """The element type and rank of each input, which a Python number does not show."""
    output_types: tuple[int, ...] = ()
    attributes: tuple[str, ...] = ()
    """The names of those that the node had."""
    marks: tuple[str, ...] = ()
    """What a fusion needs to know, to spell the node out again."""
    custom_attributes: tuple[bytes, ...] | None = None
    """The AttributeProtos of a user's operator, whose class need not keep them."""
    custom_class: str = ""

    @classmethod
    def of(cls, node: ir.Node) -> "Origin":
        name, domain = node.name or "", node.domain
        outputs = tuple(value.name or "" for value in node.outputs)
        inputs = tuple((element_type(value), rank(value)) for value in node.inputs)
        types = tuple(map(element_type, node.outputs))
        facts = (outputs, inputs, types, tuple(node.attributes), node.meta.get("marks", ()))
        if not is_custom(node):
            return cls(name, domain, source_op_type(node), *facts)
        attributes = tuple(
            ir.serde.serialize_attribute(given).SerializeToString()
            for given in node.attributes.values()
            if given.type != ir.AttributeType.GRAPH
        )
        custom_class = CUSTOM[domain, node.op_type].__qualname__
        return cls(name, domain, node.op_type, *facts, attributes, custom_class)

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
    functions: tuple[bytes, ...] = field(default=(), repr=False)
    """The FunctionProtos that stayed calls, because the user registered a class for them."""

    @classmethod
    def of(cls, model: ir.Model) -> "ModelInfo":
        return cls(
            dict(model.opset_imports),
            model.ir_version,
            _text(model.producer_name),
            _text(model.producer_version),
            _text(model.domain),
            model.model_version or 0,
            _text(model.doc_string),
            _text(model.graph.name),
            {_text(key): _text(value) for key, value in model.metadata_props.items()},
            tuple(ir.to_proto(each).SerializeToString() for each in model.functions.values()),
        )


def _text(given: str | bytes | None) -> str:
    """Protobuf hands over bytes where a string is not UTF-8."""
    return given.decode(errors="replace") if isinstance(given, bytes) else given or ""
