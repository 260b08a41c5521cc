"""softmax(scale * q @ k.T + mask) @ v as Attention.

The one difference: where a mask hides every key with -inf, Softmax gives NaN and Attention zeros.
"""

from math import inf

import onnx_ir as ir

from ...ir_tools.editing import Constant, Rewrite, attribute, rank
from ...opsets.attention import spread_over_keys
from .matching import Match, is_overridden, number, replace


def fuse_attention(softmax: ir.Node) -> None:
    match, axes = Match(softmax), rank(softmax.inputs[0])
    if axes not in (3, 4) or attribute(softmax, "axis", -1) not in (-1, axes - 1):
        return
    weights = _guard_against_nan(match, softmax) or softmax
    last = match.only_user(weights, "MatMul")
    first, mask, scale = _scores(match, softmax.inputs[0], axes)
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
    k = _transposed(match, rewrite, columns, axes)
    if mask is not None:
        needs_head_axis = rank(mask) == axes == 3
        mask = spread_over_keys(rewrite, mask, k)
        if needs_head_axis:
            mask = rewrite.add("Unsqueeze", mask, [1])
    attributes = {"scale": scale, "q_num_heads": heads, "kv_num_heads": heads}
    fused = replace(last, "Attention", q, k, v, mask, **attributes)
    if weights is not softmax:
        fused.meta["marks"] = ("guards_nan",)  # For export to write the guard back.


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
) -> tuple[ir.Node | None, ir.Value | None, float]:
    """The MatMul behind the scores, the mask that is added to it, and the factor in between."""
    operands = match.operands(add := match.private_maker(scores, "Add"))
    for scaled, mask in (operands, operands[::-1]) if add else ([scores, None],):
        product, scale = _unscaled(match, scaled, axes)
        matmul = match.private_maker(product, "MatMul")
        if matmul and (mask is None or rank(mask) in range(axes + 1)):
            return matmul, mask, scale
    return None, None, 1.0


def _unscaled(match: Match, value: ir.Value | None, axes: int) -> tuple[ir.Value | None, float]:
    """A value as another times a constant."""
    node = match.private_maker(value, "Mul", "Div")
    a, b = match.operands(node)
    if node is not None and (factor := number(b, axes)):
        return a, factor if node.op_type == "Mul" else 1 / factor
    if node is not None and node.op_type == "Mul" and (factor := number(a, axes)):
        return b, factor
    return value, 1.0


def _transposed(
    match: Match, rewrite: Rewrite, columns: ir.Value | None, axes: int
) -> ir.Value | None:
    """Swaps the last two axes, by changing the Transpose that is already there if there is one."""
    unmoved = list(range(axes))
    source, order = columns, unmoved
    if transpose := match.maker(columns, "Transpose"):
        source, order = transpose.inputs[0], list(attribute(transpose, "perm", unmoved[::-1]))
    order = [*order[:-2], order[-1], order[-2]]
    return source if order == unmoved else rewrite.add("Transpose", source, perm=order)
