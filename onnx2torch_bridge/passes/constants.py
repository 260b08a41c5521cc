"""Turns initializers and Constant nodes into Constant values, and says which are weights."""

from collections.abc import Mapping
from math import prod

import numpy as np
import onnx_ir as ir
import torch

from ..errors import InputError, InvalidModelError
from ..ir_tools.editing import (
    Constant,
    Rewrite,
    attribute,
    convention_of,
    graphs,
    input_at,
    is_op,
    label,
    subgraphs,
    traits_of,
    walk,
)
from ..ops import dtypes
from ..ops.base import Slot
from ..reading.tensors import checked_shape, stays_mapped, view_tensor
from .cutting import unknown_name
from .non_weights import is_known_table
from .provenance import Provenance

_LARGEST_NON_WEIGHT = 1024
"""Elements. Shapes, axes and scalars are read even when weights are not."""

_LAYERS = ("Conv", "ConvTranspose", "MatMul", "Gemm", "LSTM", "GRU", "RNN")


def lift_constants(graph: ir.Graph, *, read_weights: bool) -> None:
    """Without `read_weights`, large constants become meta tensors."""
    provenance = Provenance(graph)
    for each in graphs(graph):
        for value in list(each.initializers.values()):
            assert value.const_value is not None
            constant = _constant(value.const_value, value.name, read_weights)
            constant.from_initializer = True
            provenance.note(value, constant)
            value.replace_all_uses_with(constant)
        each.initializers.clear()
    for node in walk(graph):
        if node.op_type == "Constant" and not node.domain:
            Rewrite(node).replace(_constant(_value_of(node), node.outputs[0].name, read_weights))


def _value_of(node: ir.Node) -> ir.TensorProtocol:
    if len(node.attributes) != 1:
        raise InvalidModelError(f"There must be exactly one value on {label(node)}.")
    ((name, given),) = node.attributes.data.items()
    if given.type == ir.AttributeType.TENSOR:
        tensor: ir.TensorProtocol = given.value
        return tensor
    if name.startswith("value_string"):
        return ir.Tensor(np.array(given.value, dtype=object), ir.DataType.STRING)
    return ir.Tensor(
        np.array(given.value, np.int64 if name.startswith("value_int") else np.float32)
    )


def _constant(tensor: ir.TensorProtocol, name: str | None, read_weights: bool) -> Constant:
    shape, kind = checked_shape(tensor), int(tensor.dtype)
    if not read_weights and kind != dtypes.STRING and prod(shape) > _LARGEST_NON_WEIGHT:
        empty = torch.empty(shape, dtype=dtypes.torch_dtype(kind), device="meta")
        return Constant(empty, kind, name)
    constant = Constant(view_tensor(tensor), kind, name)
    constant.mapped = stays_mapped(tensor)
    return constant


def mark_weights(graph: ir.Graph, overrides: Mapping[str, bool]) -> None:
    """A weight is a float constant of several elements that a gradient can reach.

    Where layers keep their weights in initializers, Constant nodes are not weights.
    """
    initializers_only = any(
        is_op(node, *_LAYERS) and _stems_from_initializer(input_at(node, 1)) for node in walk(graph)
    )
    possible = set()
    for value in _reached_by_gradients(graph):
        if isinstance(value, Constant) and value.element_type in dtypes.STANDARD_FLOATS:
            possible.add(value.name)
            # A constant without a name was an attribute at the model's own opset.
            value.may_be_weight = value.from_initializer or bool(
                value.name and not initializers_only
            )
            value.may_be_weight &= not is_known_table(value)
            if value.was_learned is not None:
                value.may_be_weight = value.was_learned
            value.trainable = value.may_be_weight and value.tensor.numel() > 1
            if value.name and value.name in overrides:
                value.may_be_weight = value.trainable = overrides[value.name]
    if doubtful := [name for name in overrides if name not in possible]:
        known = {str(v.name) for n in walk(graph) for v in n.inputs if isinstance(v, Constant)}
        for name in doubtful:
            if name not in known:
                raise unknown_name("constant", name, sorted(known))
            if overrides[name]:
                raise InputError(f"The constant {name!r} cannot train: no gradient reaches it.")


def _stems_from_initializer(value: ir.Value | None) -> bool:
    while value and (node := value.producer()) and is_op(node, "Reshape", "Transpose", "Cast"):
        value = node.inputs[0]
    return isinstance(value, Constant) and value.from_initializer


def _reached_by_gradients(graph: ir.Graph) -> set[ir.Value]:
    reached = set(graph.outputs)
    for node in walk(graph, backwards=True):
        if reached.isdisjoint(node.outputs) or traits_of(node).blocks_gradients:
            continue
        if is_op(node, "Shape", "Size"):
            continue
        if is_op(node, "Cast") and attribute(node, "to") not in dtypes.STANDARD_FLOATS:
            continue
        for subgraph in subgraphs(node):
            reached.update(subgraph.outputs)
        takes = convention_of(node)
        inputs = node.inputs[:1] if is_op(node, "CastLike") else node.inputs
        for index, value in enumerate(inputs):
            if value is not None and (takes is None or takes.slot(index) is Slot.TENSOR):
                reached.add(value)
    return reached
