"""Spells out operators that an opset lacks, in the forms that onnxruntime fuses again."""

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from ..ir_tools.editing import Rewrite, attribute, element_type, input_at, rank, source_op_type
from ..ops import dtypes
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
    """Only as fusion makes it: with a scale, a mask that is added, and heads already split."""
    if not was_fused(node):
        raise Inexpressible("the operator does not exist yet")
    rewrite, (query, keys, values), mask = Rewrite(node), node.inputs[:3], input_at(node, 3)
    add, axes, kind = rewrite.add, 3 if attribute(node, "q_num_heads") else 4, _float_type(node)
    perm: Sequence[int] = range(axes)
    before = keys.producer() if keys else None
    if before and before.op_type == "Transpose" and attribute(before, "perm"):
        keys, perm = before.inputs[0], attribute(before, "perm")
    scores = add("MatMul", query, add("Transpose", keys, perm=(*perm[:-2], perm[-1], perm[-2])))
    if (scale := attribute(node, "scale")) != 1:
        scores = add("Div", scores, number(1 / scale, kind))
    # Add needs neither the axis for heads nor the broadcast that fusion gave the mask.
    while mask and (step := mask.producer()) and _was_added_to_mask(step, node):
        mask = step.inputs[0]
    if mask is not None:
        scores = add("Add", scores, mask)
    scores.shape = ir.Shape([None] * axes)
    weights = add("Softmax", scores, axis=axes - 1)
    if "guards_nan" in node.meta["marks"]:
        weights = add("Where", add("IsNaN", weights), number(0, kind), weights)
    rewrite.replace(add("MatMul", weights, values))


def _was_added_to_mask(step: ir.Node, attention: ir.Node) -> bool:
    return step.op_type in ("Expand", "Unsqueeze") and source_op_type(step) == source_op_type(
        attention
    )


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
