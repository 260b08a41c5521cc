"""Turns initializers and Constant nodes into Constant values."""

from math import prod

import numpy as np
import onnx_ir as ir
import torch

from ..errors import InvalidModelError
from ..ir_tools.editing import (
    Constant,
    Rewrite,
    graphs,
    label,
    walk,
)
from ..ops import dtypes
from ..reading.tensors import checked_shape, stays_mapped, view_tensor
from .provenance import Provenance

_LARGEST_NON_WEIGHT = 1024
"""Elements. Shapes, axes and scalars are read even when weights are not."""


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
    if not read_weights:
        shape, kind = checked_shape(tensor), int(tensor.dtype)
        if kind != dtypes.STRING and prod(shape) > _LARGEST_NON_WEIGHT:
            empty = torch.empty(shape, dtype=dtypes.torch_dtype(kind), device="meta")
            return Constant(empty, kind, name)
    constant = Constant(view_tensor(tensor), int(tensor.dtype), name)
    constant.mapped = stays_mapped(tensor)
    return constant
