"""Refuses, before any work, a model whose operators or attributes have no translation."""

import typing
from dataclasses import dataclass, fields
from types import NoneType
from typing import Any

import onnx
import onnx_ir as ir

from ..errors import InvalidModelError, UnsupportedError
from ..ir_tools.cleanup import is_result
from ..ir_tools.editing import convention_of, is_custom, label, walk
from ..ir_tools.schemas import NEWEST_OPSETS, REQUIRED, attribute_types, newest_schema, schema_at
from ..ir_tools.wrappers import given_inputs
from ..ops.base import BRIDGE
from ..ops.registry import find
from ..opsets.upgrade import has_adapter, is_retired
from ..reading.tensors import read_array
from .defaults import optional_input
from .gradient_bodies import has_gradient_body


@dataclass(frozen=True)
class UnsupportedOperator:
    domain: str
    op_type: str
    count: int
    example: str
    """One of its nodes, in words."""

    def __str__(self) -> str:
        domain = f" of domain {self.domain!r}" if self.domain else ""
        nodes = "1 node" if self.count == 1 else f"{self.count} nodes"
        return f"{self.op_type!r}{domain}: {nodes}, such as {self.example}"


def unsupported_operators(graph: ir.Graph) -> list[UnsupportedOperator]:
    found: dict[tuple[str, str], list[ir.Node]] = {}
    for node in walk(graph):
        if not _is_supported(node):
            found.setdefault((node.domain, node.op_type), []).append(node)
    return [UnsupportedOperator(*key, len(nodes), label(nodes[0])) for key, nodes in found.items()]


def _is_supported(node: ir.Node) -> bool:
    if node.domain == BRIDGE:
        return is_result(node) or has_gradient_body(node) or optional_input(node) is not None
    return is_known_operator(node.domain, node.op_type)


def is_known_operator(domain: str, op_type: str) -> bool:
    key = (domain, op_type)
    return find(*key) is not None or has_adapter(*key) or key in _WITHOUT_CLASS


# Constants become values, and sizes are read on the host.
_WITHOUT_CLASS = {("", "Constant"), ("", "Shape"), ("", "Size")}

# onnxruntime's optimiser writes these for the machine that it runs on.
_MACHINE_DOMAINS = ("com.microsoft.nchwc", "com.ms.internal.nhwc")


def check_support(model: ir.Model) -> None:
    """Also settles the opset of each domain that the file uses and does not import."""
    nodes = [node for node in walk(model.graph) if not is_custom(node)]
    _import_missing_opsets(model, nodes)
    opsets = {(node.domain, node.version) for node in nodes}
    for domain, opset in opsets:
        if domain in NEWEST_OPSETS:
            _check_opset(domain, opset)
    if tied := next((node for node in nodes if node.domain in _MACHINE_DOMAINS), None):
        raise UnsupportedError(
            f"onnxruntime saved this file with operators for one kind of machine: {label(tied)} "
            f"is of domain {tied.domain!r}. Convert the original file, or save it again with "
            "SessionOptions.graph_optimization_level set to ORT_ENABLE_EXTENDED or lower."
        )
    if missing := unsupported_operators(model.graph):
        example = missing[0]
        raise UnsupportedError(
            "The model uses operators that have no translation:\n"
            + "".join(f"  {operator}\n" for operator in missing)
            + "For each, write an nn.Module and decorate it, as in "
            f"@bridge.register_op({example.op_type!r}, domain={example.domain!r})."
        )
    for node in nodes:
        _check_against_schema(node, node.version or 0)


def _import_missing_opsets(model: ir.Model, nodes: list[ir.Node]) -> None:
    """onnxruntime runs such files. The newest opset that has all of these nodes is meant."""
    for domain in filter(None, NEWEST_OPSETS):
        if users := [node for node in nodes if node.domain == domain and node.version is None]:
            opsets = range(NEWEST_OPSETS[domain], 0, -1)
            fitting = (opset for opset in opsets if all(_exists_at(node, opset) for node in users))
            model.opset_imports.setdefault(domain, next(fitting, opsets[0]))
            for node in users:
                node.version = model.opset_imports[domain]


def _exists_at(node: ir.Node, opset: int) -> bool:
    schema = schema_at(node.domain, node.op_type, opset)
    if schema is None or schema.deprecated:
        return False
    return node.attributes.keys() <= attribute_types(schema).keys()


def _check_opset(domain: str, opset: int | None) -> None:
    name = domain or "ai.onnx"
    if opset is None or opset < 1:
        raise InvalidModelError(f"The model uses operators of {name}, but imports no opset of it.")
    if opset > NEWEST_OPSETS[domain]:
        raise UnsupportedError(
            f"The model has opset {opset} of {name}, and the newest known is "
            f"{NEWEST_OPSETS[domain]}. Upgrade onnx2torch_bridge, or export at an older opset."
        )
    installed = onnx.defs.onnx_opset_version()
    if not domain and opset > installed:
        raise UnsupportedError(
            f"The model has opset {opset}, but the installed onnx ends at {installed}. Upgrade it."
        )


def _check_against_class(node: ir.Node) -> None:
    """onnxruntime's operators have no schema in onnx, so their fields say what they take."""
    cls = find(node.domain, node.op_type)
    annotations = {} if cls is None else {field.name: field.type for field in fields(cls)}  # type: ignore[arg-type]
    for name, given in node.attributes.items():
        annotation = annotations.get(name) or annotations.get(name + "_")
        if annotation is not None and not _fits(given.value, annotation):
            raise InvalidModelError(f"In {label(node)}, the attribute {name!r} has the wrong type.")
    takes = convention_of(node)
    if takes and not takes.variadic and len(given_inputs(node)) > len(takes.slots):
        # onnxruntime adds inputs to its operators without a new opset, so the file may be valid.
        raise UnsupportedError(
            f"There are {len(given_inputs(node))} inputs on {label(node)}, and only the first "
            f"{len(takes.slots)} have a translation: {', '.join(takes.input_names)}. "
            "Override the operator with @bridge.register_op."
        )


def _fits(value: object, annotation: Any) -> bool:
    if typing.get_origin(annotation) is tuple:
        item = typing.get_args(annotation)[0]
        return isinstance(value, tuple | list) and all(_fits(each, item) for each in value)
    if options := typing.get_args(annotation):
        return any(_fits(value, option) for option in options)
    if annotation in (int, float, str):
        return isinstance(value, annotation)
    return value is not None and annotation is not NoneType


def _check_against_schema(node: ir.Node, opset: int) -> None:
    if is_retired(node):
        return  # Its adapter checks it.
    # Some exporters use an operator under an opset that predates it.
    schema = schema_at(node.domain, node.op_type, opset) or newest_schema(node.domain, node.op_type)
    if schema is None:
        _check_against_class(node)
        return
    types = attribute_types(schema)
    for name, given in node.attributes.data.items():
        if name not in types:
            raise UnsupportedError(
                f"In {label(node)}, the attribute {name!r} is not one that the operator has at "
                f"opset {opset}. Remove it, or override the operator with @bridge.register_op."
            )
        if isinstance(given.value, bytes) or given.is_ref():
            raise InvalidModelError(f"In {label(node)}, the attribute {name!r} is not readable.")
        if given.type == ir.AttributeType.TENSOR and node.op_type != "Constant":
            read_array(given.value)
        if given.type != types[name]:
            raise InvalidModelError(
                f"In {label(node)}, the attribute {name!r} must be "
                f"{ir.AttributeType(types[name]).name}, but is {given.type.name}."
            )
    for noun, count, least, most in (
        ("inputs", len(node.inputs), schema.min_input, schema.max_input),
        ("outputs", len(node.outputs), schema.min_output, schema.max_output),
    ):
        if not least <= count <= most:
            bound = f"at least {least}" if count < least else f"at most {most}"
            raise InvalidModelError(f"There are {count} {noun} on {label(node)}; it has {bound}.")
    for index, value in enumerate(node.inputs):
        if value is None and index < len(schema.inputs):
            formal = schema.inputs[index]
            # Exporters leave out Resize's roi and scales even at the opset that requires them.
            if formal.option == REQUIRED and formal.name not in ("roi", "scales"):
                raise InvalidModelError(f"The input {formal.name!r} of {label(node)} is missing.")
