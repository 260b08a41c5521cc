"""Separates weights that an exporter merged because they were equal.

A layer that was never trained has weights of all ones or all zeros, like every other of its size.
"""

import onnx_ir as ir

from ..ir_tools.editing import STOCK, Constant, walk
from .scopes import scope_of


def untie_equal_weights(graph: ir.Graph) -> None:
    used = (value for node in walk(graph) for value in node.inputs)
    for weight in {value for value in used if isinstance(value, Constant) and value.trainable}:
        if len(weight.uses()) > 1 and _is_uniform(weight):
            _untie(weight)


def _is_uniform(weight: Constant) -> bool:
    data = weight.tensor
    if data.is_meta or data.numel() < 2:
        return False
    first = data[(0,) * data.ndim]
    return bool(first == data[(-1,) * data.ndim] and (data == first).all())


def _untie(weight: Constant) -> None:
    copies: dict[object, Constant] = {}
    for node, index in weight.uses():
        scope = scope_of(node)
        if scope is None or not scope.from_torch:
            continue
        owner = (scope.path, node.op_type, index)
        if owner not in copies:
            copies[owner] = copy = weight.moved(("clone",))
            copy.mapped = False
            folder, _, leaf = str(weight.original_name).rpartition(".")
            if not f"{folder}.".startswith(".".join((*scope.path, ""))):
                copy.original_name = None if node.domain == STOCK else ".".join((*scope.path, leaf))
        node.replace_input_with(index, copies[owner])
