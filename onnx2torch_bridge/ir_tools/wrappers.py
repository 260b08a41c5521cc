"""Builds the nn.Module for a node."""

from typing import Any

import onnx_ir as ir
import torch
from torch import nn

from ..errors import InvalidModelError, UnsupportedError, brief
from ..ops.base import CONTEXT_KEYWORDS, Op, Slot
from ..ops.registry import Convention, convention, find
from ..reading.tensors import view_tensor
from ..reading.value_types import dims
from .editing import convention_of, element_type, label, subgraphs


def build_wrapper(
    node: ir.Node, branches: dict[str, nn.Module] | None = None, captures: int = 0
) -> nn.Module:
    """`branches` are the node's subgraphs, already lowered, by attribute name."""
    cls: Any = find(node.domain, node.op_type)
    if cls is None:
        raise UnsupportedError(f"There is no translation for {label(node)}: see register_op.")
    takes = convention(cls)
    _check_inputs(node, takes)
    context = takes.keywords & CONTEXT_KEYWORDS if issubclass(cls, Op) else frozenset()
    keywords = {name: _context(node, name, captures) for name in context}
    for name, given in node.attributes.items():
        keyword = takes.keyword(name)
        if keyword in context or not (keyword in takes.keywords or takes.takes_any_keyword):
            raise UnsupportedError(
                f"In {label(node)}, the attribute {name!r} is not one that {cls.__name__} takes. "
                "Remove it, or give @bridge.register_op a class that takes it."
            )
        keywords[keyword] = (
            branches[name] if branches and name in branches else attribute_value(given)
        )
    try:
        wrapper: nn.Module = cls(**keywords)
    except Exception as error:  # The attributes come from the file, and may be anything.
        raise UnsupportedError(
            f"Cannot translate {label(node)}: {brief(error)}. Correct the node, or override "
            "the operator with @bridge.register_op."
        ) from error
    return wrapper


def given_inputs(node: ir.Node) -> list[ir.Value | None]:
    """The inputs, less the optional ones that are left out at the end."""
    inputs = list(node.inputs)
    while inputs and inputs[-1] is None:
        inputs.pop()
    return inputs


def _check_inputs(node: ir.Node, takes: Convention) -> None:
    too_many = not takes.variadic and len(given_inputs(node)) > len(takes.slots)
    if too_many or len(node.inputs) < takes.required_inputs:
        raise InvalidModelError(
            f"There are {len(node.inputs)} inputs on {label(node)}, "
            f"which takes ({', '.join(takes.input_names)})."
        )


def _context(node: ir.Node, keyword: str, captures: int) -> Any:
    if keyword in ("outputs", "captures"):
        return len(node.outputs) if keyword == "outputs" else captures
    if keyword == "body_shapes":
        return tuple(_shape_hint(value) for graph in subgraphs(node) for value in graph.outputs)
    return tuple(map(element_type, node.inputs if keyword == "input_types" else node.outputs))


def _shape_hint(value: ir.Value) -> tuple[int | None, ...] | None:
    sizes = dims(value.meta.get("declared_shape") if value.shape is None else value.shape)
    return None if sizes is None else tuple(s if isinstance(s, int) else None for s in sizes)


def attribute_value(given: ir.Attr) -> Any:
    kind = ir.AttributeType
    match given.type:
        case kind.TENSOR:
            return _owned(given.value)
        case kind.TENSORS:
            return tuple(map(_owned, given.value))
        case kind.INTS | kind.FLOATS | kind.STRINGS:
            return tuple(given.value)
        case kind.TYPE_PROTO:
            return ir.serde.serialize_attribute(given).tp.SerializeToString()
    return given.value


def _owned(tensor: ir.TensorProtocol) -> Any:
    data = view_tensor(tensor)
    return data.clone() if isinstance(data, torch.Tensor) else data


def in_slot(items: list[Any], rank: int, slot: Slot) -> Any:
    """A value's flat elements, in the form that a host slot takes."""
    is_scalar = rank == 0 if slot in (Slot.HOST, Slot.INDEX) else slot is Slot.SCALAR
    if not is_scalar:
        return tuple(items)
    if len(items) != 1:
        raise ValueError(f"an input has {len(items)} elements where one is expected")
    return items[0]


def wants_host(slot: Slot, rank: int | None = None) -> bool:
    return rank == 0 if slot is Slot.INDEX else slot not in (Slot.TENSOR, Slot.FIXED)


def run_wrapper(node: ir.Node, inputs: list[torch.Tensor | None]) -> list[torch.Tensor]:
    """Computes a node now, on tensors, whatever form its inputs take."""
    wrapper, takes = build_wrapper(node), convention_of(node)
    assert takes is not None
    arguments = [
        in_slot(tensor.reshape(-1).tolist(), tensor.ndim, takes.slot(index))
        if tensor is not None and wants_host(takes.slot(index), tensor.ndim)
        else tensor
        for index, tensor in enumerate(inputs)
    ]
    result = wrapper.forward(*arguments)
    return list(result) if len(node.outputs) > 1 else [result]
