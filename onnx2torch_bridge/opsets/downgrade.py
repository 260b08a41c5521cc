"""The rules that bring a node from the newest opset down to an older one, and the table of steps
for what those do not cover."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import chain, cycle
from typing import Any

import onnx_ir as ir
import torch
from onnx.defs import OpSchema

from ..ir_tools.editing import label, literal, set_attribute, walk
from ..ir_tools.schemas import attribute_defaults, attribute_types, newest_schema, schema_at
from ..ops.registry import import_families
from ..reading.value_types import is_map
from .upgrade import Adapter, changed_defaults, moved_to_inputs

# The opset from which an attribute may have a value.
_VALUES_SINCE = {
    ("Pad", "mode", "wrap"): 19,
    ("Resize", "coordinate_transformation_mode", "half_pixel_symmetric"): 19,
    ("ScatterElements", "reduction", "max"): 18,
    ("ScatterElements", "reduction", "min"): 18,
    ("ScatterND", "reduction", "max"): 18,
    ("ScatterND", "reduction", "min"): 18,
}

_STEPS: dict[str, list[tuple[int, Adapter]]] = {}


class Inexpressible(Exception):
    """An opset cannot say what a node means."""


def downgrade(*op_types: str, before: int) -> Callable[[Adapter], Adapter]:
    """Registers a step from an operator's meaning at opset `before`, to the one that came earlier.

    A step edits the node in place, or replaces it through `Rewrite`, which ends its downgrade. It
    raises Inexpressible where there is no way. Types and shapes have been inferred.
    """

    def register(step: Adapter) -> Adapter:
        for op_type in op_types:
            steps = _STEPS.setdefault(op_type, [])
            steps.append((before, step))
            steps.sort(key=lambda entry: -entry[0])
        return step

    return register


@cache
def _steps() -> dict[str, list[tuple[int, Adapter]]]:
    import_families(__file__, __package__)
    return _STEPS


@contextmanager
def blaming(node: ir.Node) -> Iterator[None]:
    try:
        yield
    except Inexpressible as error:
        raise Inexpressible(f"{label(node)}: {error}") from None


def downgrade_opsets(graph: ir.Graph, opsets: dict[str, int]) -> None:
    """Raises Inexpressible, with the node in the way."""
    for node in walk(graph):
        for before, step in () if node.domain else _steps().get(node.op_type, ()):
            if opsets[""] < before and node.graph is not None:
                with blaming(node):
                    step(node)
    for node in walk(graph):
        if newest := newest_schema(node.domain, node.op_type):
            with blaming(node):
                _fit_schema(node, newest, opsets[node.domain])


def _fit_schema(node: ir.Node, new: OpSchema, opset: int) -> None:
    old = schema_at(node.domain, node.op_type, opset)
    if old is None:
        raise Inexpressible("the operator does not exist yet")
    if old.since_version != new.since_version:
        _move_inputs_to_attributes(node, old)
        _fit_attributes(node, old, new, opset)
    if len(node.outputs) > old.max_output:
        raise Inexpressible(f"it cannot have {len(node.outputs)} outputs")
    for value, allowed in (*typed_inputs(node, old), *typed_outputs(node, old)):
        kind = type_text(value.type) if value else None
        if kind and kind not in allowed:
            raise Inexpressible(f"it does not take or give {kind}")


def _move_inputs_to_attributes(node: ir.Node, old: OpSchema) -> None:
    names = {index: name for name, index in moved_to_inputs(node.domain, node.op_type).items()}
    for index in range(old.max_input, len(node.inputs)):
        value, name = node.inputs[index], names.get(index, "")
        if value is None:
            continue
        numbers = literal(value)
        if name not in attribute_types(old) or numbers is None:
            raise Inexpressible(f"it has no input {name!r}")
        if numbers != []:
            node.attributes[name] = ir.Attr(
                name, ir.AttributeType(attribute_types(old)[name]), numbers
            )
        elif node.op_type in ("Squeeze", "Unsqueeze"):
            raise Inexpressible("its axes cannot be empty")
    if len(node.inputs) > old.max_input:
        node.resize_inputs(old.max_input)


def _fit_attributes(node: ir.Node, old: OpSchema, new: OpSchema, opset: int) -> None:
    defaults = attribute_defaults(new)
    if "axes" in node.attributes:
        node.attributes.pop("noop_with_empty_axes", None)
    for name in changed_defaults(old):
        if name in defaults and name not in node.attributes:
            set_attribute(node, name, defaults[name])
    for name, given in list(node.attributes.items()):
        if name not in attribute_types(old):
            if not is_default(given.value, defaults.get(name)):
                raise Inexpressible(f"it has no attribute {name!r}")
            del node.attributes[name]
        elif isinstance(given.value, str) and opset < _VALUES_SINCE.get(
            (node.op_type, name, given.value), 0
        ):
            raise Inexpressible(f"its {name} cannot be {given.value!r}")


def is_default(value: Any, default: Any) -> bool:
    if isinstance(value, float) and isinstance(default, float):
        return bool(torch.tensor(value, dtype=torch.float32) == default)
    return bool(value == default)


def typed_inputs(node: ir.Node, schema: OpSchema) -> Iterator[tuple[ir.Value | None, set[str]]]:
    """Each input that the schema has a place for, with the types that it may have there."""
    return zip(node.inputs[: schema.max_input], _allowed_types(schema, "inputs"), strict=False)


def typed_outputs(node: ir.Node, schema: OpSchema) -> Iterator[tuple[ir.Value, set[str]]]:
    return zip(node.outputs, _allowed_types(schema, "outputs"), strict=False)


def _allowed_types(schema: OpSchema, side: str) -> Iterator[set[str]]:
    listed = _listed_types(schema, side)
    return chain(listed, cycle(listed[-1:]))  # The last one may be variadic.


@cache
def _listed_types(schema: OpSchema, side: str) -> list[set[str]]:
    return [set(formal.types) for formal in getattr(schema, side)]


def type_text(kind: ir.TypeProtocol | None) -> str | None:
    if isinstance(kind, ir.TensorType) and not is_map(kind):
        return f"tensor({kind.dtype.name.lower()})"
    if isinstance(kind, ir.SequenceType) and (inner := type_text(kind.elem_type)):
        return f"seq({inner})"
    return None
