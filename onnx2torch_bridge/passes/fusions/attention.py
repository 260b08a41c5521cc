"""softmax(scale * q @ k.T + mask) @ v as Attention.

Attention gives zeros where -inf hides every key, and lets any other NaN through. A bare Softmax
gives NaN for both, and torch's guard gives zeros for both, so a step after it makes that good.
"""

from collections.abc import Sequence
from math import inf

import onnx_ir as ir

from ...ir_tools.editing import (
    Constant,
    Rewrite,
    attribute,
    input_at,
    is_op,
    literal,
    moved_inputs,
    rank,
    source_op_type,
    traits_of,
)
from ...ir_tools.numbers import constant_of
from ...ops.base import BRIDGE
from ...ops.dtypes import FLOAT16
from ...opsets.attention import spread_over_keys
from .fuse import decomposition, fusion
from .matching import Match, float_type, follow_with, is_overridden, number, permuted, replace


@fusion("Softmax")
def fuse_attention(softmax: ir.Node) -> None:
    match, axes = Match(softmax), rank(softmax.inputs[0])
    if axes not in (3, 4) or attribute(softmax, "axis", -1) not in (-1, axes - 1):
        return
    weights = _guard_against_nan(match, softmax) or softmax
    last = match.only_user(weights, "MatMul")
    first, mask, scale, tempering = _scores(match, softmax.inputs[0], axes)
    left, v = match.operands(last)
    if first is None or last is None or left is not weights.outputs[0]:
        return
    q, q_scale = _unscaled(match, first.inputs[0], axes)
    columns, k_scale = _unscaled(match, first.inputs[1], axes)
    scale *= q_scale * k_scale
    if any(rank(x) != axes or isinstance(x, Constant) for x in (q, columns, v)):
        return
    if not 0 < scale < inf or is_overridden("Attention"):
        return

    rewrite, heads = Rewrite(last), 1 if axes == 3 else None
    if tempering is not None:
        temperature = next(x for x in tempering.inputs[::-1] if _is_temperature(x, axes))
        q = Rewrite(tempering).add(tempering.op_type, q, temperature)
    k = permuted(rewrite, columns, [*range(axes - 2), axes - 1, axes - 2])
    spread = mask and spread_over_keys(rewrite, mask, k)
    if rank(mask) == axes == 3:
        spread = rewrite.add("Unsqueeze", spread, [1])  # The axis of the heads.
    attributes = {"scale": scale, "q_num_heads": heads, "kv_num_heads": heads}
    fused = replace(last, "Attention", q, k, v, spread, **attributes)
    if weights is not softmax:
        fused.meta["marks"] = ("guards_nan",)  # For export to write the guard back.
        follow_with(fused.outputs[0], "ZeroIfNan", v, domain=BRIDGE)
    elif mask is not None and not _is_finite(mask):
        follow_with(fused.outputs[0], "NanIfAllMasked", mask, domain=BRIDGE)


@decomposition("Attention", always=True)
def decompose_attention(node: ir.Node) -> None:
    """Runtimes and onnx's shape rules broadcast less in Attention than in its MatMuls."""
    rewrite, (query, keys, values), mask = Rewrite(node), node.inputs[:3], input_at(node, 3)
    add, axes, kind = rewrite.add, 3 if attribute(node, "q_num_heads") else 4, float_type(node)
    perm: Sequence[int] = range(axes)
    before = keys.producer() if keys else None
    if before and before.op_type == "Transpose" and attribute(before, "perm"):
        keys, perm = before.inputs[0], attribute(before, "perm")
    scale = attribute(node, "scale")
    if kind == FLOAT16 and scale < 1:  # The unscaled product could overflow.
        query, scale = add("Mul", query, constant_of(scale, kind)), 1
    scores = add("MatMul", query, add("Transpose", keys, perm=(*perm[:-2], perm[-1], perm[-2])))
    if scale != 1:
        scores = add("Div", scores, constant_of(1 / scale, kind))
    # Add needs neither the axis for heads nor the broadcast that fusion gave the mask.
    while mask and (step := mask.producer()) and _was_added_to_mask(step, node):
        mask = step.inputs[0]
    if mask is not None:
        scores = add("Add", scores, mask)
    weights = add("Softmax", scores, axis=axes - 1)
    if "guards_nan" in node.meta["marks"]:
        weights = add("Where", add("IsNaN", weights), constant_of(0, kind), weights)
    rewrite.replace(add("MatMul", weights, values))


@decomposition("ZeroIfNan", "NanIfAllMasked", always=True)
def drop_step(node: ir.Node) -> None:
    """The decomposed Attention in front of it has the file's own Softmax again."""
    assert node.inputs[0] is not None
    Rewrite(node).replace(node.inputs[0])


def _was_added_to_mask(step: ir.Node, attention: ir.Node) -> bool:
    is_view = step.op_type in ("Expand", "Unsqueeze")
    return is_view and source_op_type(step) == source_op_type(attention)


def _is_finite(mask: ir.Value) -> bool:
    """Whether it is surely so, because all its elements are taken from finite constants."""
    pending: list[ir.Value | None] = [mask]
    seen: set[ir.Value | None] = set()
    while pending:
        value = pending.pop()
        node = value and value.producer()
        if value in seen:
            continue
        seen.add(value)
        if isinstance(value, Constant):
            if value.tensor.is_meta or not value.tensor.isfinite().all():
                return False
        elif node and is_op(node, "Where"):
            pending += node.inputs[1:]
        elif node and traits_of(node).moves_elements:
            pending += moved_inputs(node)
        else:
            return False
    return True


def _guard_against_nan(match: Match, softmax: ir.Node) -> ir.Node | None:
    """torch's Where(IsNaN(weights), 0, weights), for rows without keys."""
    uses = match.uses(softmax.outputs[0])
    for test in uses if len(uses) == 2 else ():
        where = match.only_user(match.maker(test.outputs[0], "IsNaN"), "Where")
        if where in uses and where is not None:
            _, fill, kept = match.operands(where)
            if number(fill, rank(softmax.inputs[0])) == 0 and kept is softmax.outputs[0]:
                return where
    return None


def _scores(
    match: Match, scores: ir.Value | None, axes: int
) -> tuple[ir.Node | None, ir.Value | None, float, ir.Node | None]:
    """The MatMul behind the scores, the mask that is added to it, and what scales it in between:
    a number, and a node that applies a temperature."""
    operands = match.operands(add := match.private_maker(scores, "Add"))
    for scaled, mask in (operands, operands[::-1]) if add else ([scores, None],):
        product, scale = _unscaled(match, scaled, axes)
        tempering, product = _untempered(match, product, axes)
        product, inner_scale = _unscaled(match, product, axes) if tempering else (product, 1.0)
        matmul = match.private_maker(product, "MatMul")
        if matmul and (mask is None or rank(mask) in range(axes + 1)):
            return matmul, mask, scale * inner_scale, tempering
    return None, None, 1.0, None


def _unscaled(match: Match, value: ir.Value | None, axes: int) -> tuple[ir.Value | None, float]:
    """A value as another times a constant."""
    node = match.private_maker(value, "Mul", "Div")
    a, b = match.operands(node)
    if node is not None and (factor := number(b, axes)):
        return a, factor if node.op_type == "Mul" else 1 / factor
    if node is not None and node.op_type == "Mul" and (factor := number(a, axes)):
        return b, factor
    return value, 1.0


def _untempered(
    match: Match, value: ir.Value | None, axes: int
) -> tuple[ir.Node | None, ir.Value | None]:
    """The node that scales another value by a temperature, and that value."""
    node = match.private_maker(value, "Mul", "Div")
    a, b = match.operands(node)
    if _is_temperature(b, axes):
        return node, a
    return (node, b) if is_op(node, "Mul") and _is_temperature(a, axes) else (None, value)


def _is_temperature(value: ir.Value | None, axes: int) -> bool:
    """Whether it has one element, and is state or a function of state, such as its Exp."""
    if value is None or rank(value) not in range(axes + 1):
        return False
    if any(size != 1 for size in value.shape or ()):
        return False
    while value and (node := value.producer()) and traits_of(node).elementwise:
        value = next((x for x in node.inputs if x and literal(x) is None), None)
    return isinstance(value, Constant) and value.is_state
