"""Spells out operators that an opset lacks, in the forms that onnxruntime fuses again."""

import math
from collections.abc import Callable

import onnx_ir as ir

from ..ops import dtypes
from ..passes.editing import Rewrite, attribute, element_type, input_at, rank, source_op_type
from .emitter import number


class Inexpressible(Exception):
    """An opset cannot say what a node means."""


def _float_type(node: ir.Node) -> int:
    kind = next(filter(None, map(element_type, (*node.inputs, *node.outputs))), 0)
    if not kind:
        raise Inexpressible("its element type is not known")
    return kind


def _normalization(node: ir.Node) -> None:
    if any(value.uses() for value in node.outputs[1:]):
        raise Inexpressible("its statistics are used")
    rewrite, x, kind = Rewrite(node), node.inputs[0], _float_type(node)
    add, axis, count = rewrite.add, attribute(node, "axis", -1), rank(x)
    if axis >= 0:
        if count is None:
            raise Inexpressible("the rank of its input is not known")
        axis -= count
    axes = list(range(axis, 0))
    # Half precision would overflow in the square.
    wide = kind if kind in (dtypes.FLOAT, dtypes.DOUBLE) else dtypes.FLOAT
    y = x if wide == kind else add("Cast", x, to=wide)
    if node.op_type == "LayerNormalization":
        y = add("Sub", y, add("ReduceMean", y, axes))
    variance = add("ReduceMean", add("Pow", y, number(2.0, wide)), axes)
    epsilon = number(attribute(node, "epsilon", 1e-5), wide)
    y = add("Div", y, add("Sqrt", add("Add", variance, epsilon)))
    result_type = element_type(node.inputs[1]) or kind
    y = add("Mul", y if wide == result_type else add("Cast", y, to=result_type), node.inputs[1])
    rewrite.replace(y if input_at(node, 2) is None else add("Add", y, node.inputs[2]))


def _gelu(node: ir.Node) -> None:
    rewrite, x, kind = Rewrite(node), node.inputs[0], _float_type(node)
    add = rewrite.add
    if attribute(node, "approximate", "none") == "none":
        gate = add("Erf", add("Div", x, number(math.sqrt(2), kind)))
    else:
        cube = add("Mul", add("Pow", x, number(3.0, kind)), number(0.044715, kind))
        gate = add("Tanh", add("Mul", add("Add", x, cube), number(math.sqrt(2 / math.pi), kind)))
    doubled = add("Mul", x, add("Add", gate, number(1.0, kind)))
    rewrite.replace(add("Mul", doubled, number(0.5, kind)))


def _attention(node: ir.Node) -> None:
    """Only as fusion makes it: four axes, a scale, and a mask that is added."""
    if not was_fused(node):
        raise Inexpressible("the operator does not exist yet")
    rewrite, (query, keys, values), mask = Rewrite(node), node.inputs[:3], input_at(node, 3)
    add = rewrite.add
    assert keys is not None
    before = keys.producer()
    if before and before.op_type == "Transpose" and (perm := attribute(before, "perm")):
        columns = add("Transpose", before.inputs[0], perm=(*perm[:2], perm[3], perm[2]))
    else:
        columns = add("Transpose", keys, perm=(0, 1, 3, 2))
    scores, scale = add("MatMul", query, columns), attribute(node, "scale")
    if scale != 1:
        scores = add("Div", scores, number(1 / scale, _float_type(node)))
    if mask is not None:
        spread = mask.producer()
        # Add broadcasts the mask by itself.
        if spread and spread.op_type == "Expand" and source_op_type(spread) != "Expand":
            mask = spread.inputs[0]
        scores = add("Add", scores, mask)
    rewrite.replace(add("MatMul", add("Softmax", scores, axis=3), values))


def was_fused(node: ir.Node) -> bool:
    return source_op_type(node) != node.op_type


def _cast_like(node: ir.Node) -> None:
    to = element_type(node.inputs[1])
    if not to:
        raise Inexpressible("the type to cast to is not known")
    rewrite, attributes = Rewrite(node), {k: a.value for k, a in node.attributes.items()}
    rewrite.replace(rewrite.add("Cast", node.inputs[0], to=to, **attributes))


SPELLINGS: dict[str, Callable[[ir.Node], None]] = {
    "LayerNormalization": _normalization,
    "RMSNormalization": _normalization,
    "Gelu": _gelu,
    "Attention": _attention,
    "CastLike": _cast_like,
}
