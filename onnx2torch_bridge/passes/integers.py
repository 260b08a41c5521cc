"""Finds, from what a graph does with an integer input, the values that mean something to it."""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np
import onnx_ir as ir

from ..ir_tools.editing import attribute, input_at, traits_of
from ..reading.tensors import read_array

# The operator and the position of its indices, and the position of the table that they index.
_LOOKUPS = {
    ("Gather", 1): 0,
    ("GatherBlockQuantized", 1): 0,
    ("EmbedLayerNormalization", 0): 2,
    ("EmbedLayerNormalization", 1): 4,
}
_MOST_COMPARED = 1 << 16


def meaningful_integers(value: ir.Value) -> Sequence[int]:
    """The rows of the smallest table that it indexes, else the constants that it is compared to."""
    rows, compared = [], set()
    for node, position in _final_uses(value):
        if (node.op_type, position) in _LOOKUPS:
            table = _constant(input_at(node, _LOOKUPS[node.op_type, position]))
            axis = attribute(node, "axis", 0) or attribute(node, "gather_axis", 0)
            if table is not None and -len(table.shape) <= axis < len(table.shape):
                rows.append(table.shape.numpy()[axis])
        elif (node.op_type, position) == ("OneHot", 0):
            rows += _numbers(input_at(node, 1))
        elif node.op_type == "Equal":
            compared.update(_numbers(input_at(node, 1 - position)))
    if rows:
        return range(min(rows))
    # One constant against many values marks the exception, such as padding, and not the rule.
    is_scalar = value.shape is not None and all(size == 1 for size in value.shape)
    return sorted(compared) if is_scalar or len(compared) > 1 else ()


def _final_uses(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    pending = [value]
    while pending:
        for node, position in pending.pop().uses():
            if (traits_of(node).moves_elements or node.op_type == "Cast") and position == 0:
                pending += node.outputs
            else:
                yield node, position


def _constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    while value and (node := value.producer()) and node.op_type != "Constant":
        if node.op_type not in ("Identity", "Cast", "DequantizeLinear"):
            return None
        value = input_at(node, 0)
    return None if value is None else ir.convenience.get_const_tensor(value)


def _numbers(value: ir.Value | None) -> list[int]:
    tensor = _constant(value)
    if tensor is None or prod(tensor.shape.numpy()) > _MOST_COMPARED:
        return []
    array = read_array(tensor)
    return array[np.isfinite(array)].astype(int).tolist() if array.dtype.kind in "iuf" else []
