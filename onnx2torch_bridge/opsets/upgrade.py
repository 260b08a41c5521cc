"""The rules that cover most changes between opsets, and the table of adapters for the rest."""

from collections.abc import Callable
from functools import cache
from typing import Any

import onnx_ir as ir
import torch
from onnx.defs import OpSchema

from ..errors import BridgeError, UnsupportedError
from ..ir_tools.editing import Constant, is_custom, label, set_attribute, set_input, walk
from ..ir_tools.schemas import attribute_defaults, attribute_types, newest_schema, schema_at
from ..ops.registry import import_families

Adapter = Callable[[ir.Node], None]

_ADAPTERS: dict[tuple[str, str], list[tuple[int, Adapter]]] = {}
RETIRED_BEFORE: dict[str, int] = {}
"""By retired operator, the opset from which the standard gives its name another meaning."""


def adapter(*op_types: str, before: int, domain: str = "") -> Callable[[Adapter], Adapter]:
    """Registers a step from the meaning that an operator had until opset `before`, to the next.

    A step edits the node in place, or replaces it through `Rewrite`, which ends its upgrade. It
    raises ValueError for what it cannot honour. Types and shapes are not yet known.
    """

    def register(step: Adapter) -> Adapter:
        for op_type in op_types:
            steps = _ADAPTERS.setdefault((domain, op_type), [])
            steps.append((before, step))
            steps.sort(key=lambda entry: entry[0])
        return step

    return register


@cache
def _adapters() -> dict[tuple[str, str], list[tuple[int, Adapter]]]:
    import_families(__file__, __package__)
    return _ADAPTERS


def has_adapter(domain: str, op_type: str) -> bool:
    return (domain, op_type) in _adapters()


def is_retired(node: ir.Node) -> bool:
    if node.domain or not has_adapter("", node.op_type):
        return False
    return (node.version or 1) < RETIRED_BEFORE.get(node.op_type, 0)


def upgrade_opsets(model: ir.Model) -> None:
    for node in walk(model.graph):
        try:
            _upgrade(node, node.version or 1)
        except BridgeError:
            raise
        except (ValueError, TypeError, LookupError) as error:
            raise UnsupportedError(
                f"Cannot translate {label(node)} from its old opset: {error}. "
                "Correct the node, or export the model at a newer opset."
            ) from error


def _upgrade(node: ir.Node, opset: int) -> None:
    old = schema_at(node.domain, node.op_type, opset)
    is_early = newest_schema(node.domain, node.op_type) and not is_retired(node)
    if old is None and (is_custom(node) or is_early):
        return  # No older meaning is known.
    if old is not None:
        # A hint about memory reuse at opset 1, with no effect on results.
        node.attributes.pop("consumed_inputs", None)
        for name, value in changed_defaults(old).items():
            if name not in node.attributes:
                set_attribute(node, name, value)
    for before, step in _adapters().get((node.domain, node.op_type), ()):
        if opset < before and node.graph is not None:
            step(node)
    if node.graph is not None and node.attributes:
        for name, index in moved_to_inputs(node.domain, node.op_type).items():
            if name in node.attributes:
                set_input(node, index, _as_constant(node.attributes.pop(name)))


@cache
def changed_defaults(old: OpSchema) -> dict[str, Any]:
    new = newest_schema(old.domain, old.name)
    assert new is not None
    return {
        name: value
        for name, value in attribute_defaults(old).items()
        if name in attribute_types(new) and attribute_defaults(new).get(name) != value
    }


@cache
def moved_to_inputs(domain: str, op_type: str) -> dict[str, int]:
    """Where an attribute that the operator no longer has goes: to the input of the same name."""
    schema = newest_schema(domain, op_type)
    if schema is None:
        return {}
    names = [formal.name.lower() for formal in schema.inputs]
    return {name: i for i, name in enumerate(names) if name not in attribute_types(schema)}


def _as_constant(given: ir.Attr) -> Constant:
    is_float = given.type in (ir.AttributeType.FLOAT, ir.AttributeType.FLOATS)
    return Constant(torch.tensor(given.value, dtype=torch.float32 if is_float else torch.int64))
