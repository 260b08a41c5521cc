"""Brings the attention of Keras and Flax to the form that `fuse_attention` takes."""

import onnx_ir as ir

from ...ir_tools.editing import SCOPE, Constant, Rewrite, attribute, element_type, literal, rank
from ...ir_tools.numbers import constant_of
from ...ops.dtypes import BOOL
from ..fusions.attention import fuse_attention
from ..fusions.matching import Match, number, permuted, replace
from ..scopes import scope_of
from .editor import is_from_torch, reader
from .selection import selection

_HIDING = -1e9
"""A score this low gets no weight beside an ordinary one."""


def recover_attention(softmax: ir.Node) -> None:
    match, axes = Match(softmax), rank(softmax.inputs[0])
    last = match.only_user(softmax, "MatMul", "Einsum")
    if last is None or is_from_torch(softmax) or axes not in (3, 4):
        return
    if attribute(softmax, "axis", -1) not in (-1, axes - 1):
        return
    scores = softmax.inputs[0]
    if masking := _masking(match, scores, axes):
        scores = _as_where(match, softmax, *masking)
    shifted = None if masking else match.private_maker(scores, "Add")
    products = (_product(match, each) for each in (shifted.inputs if shifted else [scores]))
    first = next(filter(None, products), None)
    first = first and _as_matmul(first)
    last = first and _as_matmul(last)
    if first is None or last is None:
        return
    if masking:
        _add_mask(match, softmax, first)
    last.meta[SCOPE] = scope_of(last) or scope_of(softmax)
    fuse_attention(softmax)


def _product(match: Match, scores: ir.Value | None) -> ir.Node | None:
    """The product behind scores that may be scaled."""
    scaling = match.private_maker(scores, "Mul", "Div")
    operands = scaling.inputs[: 1 if scaling.op_type == "Div" else 2] if scaling else [scores]
    products = (match.private_maker(each, "MatMul", "Einsum") for each in operands)
    return next(filter(None, products), None)


def _as_matmul(node: ir.Node) -> ir.Node | None:
    """An Einsum that is a batch of matrix products, as a MatMul between Transposes."""
    if node.op_type == "MatMul":
        return node
    equation = attribute(node, "equation", "").replace(" ", "").replace("...", ".")
    terms = equation.replace("->", ",").split(",")
    values = [*node.inputs, *node.outputs]
    if len(terms) != 3 or len(values) != 3:
        return None
    if any(
        not len(t) == len(set(t)) == rank(value) for t, value in zip(terms, values, strict=True)
    ):
        return None
    *operands, out = terms
    batch = [letter for letter in out if all(letter in term for term in operands)]
    own, summed = (
        [letter for letter in out if letter not in batch],
        set(equation) - set(out + ",->"),
    )
    if len(own) != 2 or len(summed) != 1:
        return None
    left = 0 if own[0] in operands[0] else 1
    orders = {left: [*batch, own[0], *summed], 1 - left: [*batch, *summed, own[1]]}
    if any(set(order) != set(operands[index]) for index, order in orders.items()):
        return None
    rewrite = Rewrite(node)
    factors = [
        permuted(rewrite, node.inputs[index], [operands[index].index(each) for each in order])
        for index, order in orders.items()
    ]
    matmul = rewrite.add_node("MatMul", factors, {})
    result = matmul.outputs[0]
    result.type, result.shape = node.outputs[0].type, ir.Shape([None] * len(out))
    rewrite.replace(permuted(rewrite, result, [[*batch, *own].index(each) for each in out]))
    return matmul


def _masking(
    match: Match, value: ir.Value | None, axes: int
) -> tuple[ir.Value, ir.Value, float] | None:
    """The mask, scores and fill of `mask * scores + (1 - mask) * fill`, which hides scores.

    A real Where hides even a score that is NaN, and no fused kernel does, so that one stays.
    """
    if match.maker(value, "Where"):
        return None
    mask, scores, constant = selection(match, value)
    fill = number(constant, axes)
    if mask is None:
        term, filling = match.operands(match.private_maker(value, "Add"))
        factor, scores = match.operands(match.private_maker(term, "Mul"))
        if isinstance(factor, Constant) and isinstance(filling, Constant):
            mask, fill = _folded_selection(factor, filling)
    if mask is None or scores is None or fill is None or not -float("inf") < fill <= _HIDING:
        return None
    fits = element_type(mask) == BOOL and rank(mask) in range(1, axes + 1) and rank(scores) == axes
    fits = fits and element_type(scores) != 0
    return (mask, scores, fill) if fits else None


def _folded_selection(factor: Constant, filling: Constant) -> tuple[Constant | None, float | None]:
    ones, fills = factor.tensor, filling.tensor
    if ones.is_meta or ones.shape != fills.shape or not ones.numel():
        return None, None
    mask, fill = ones == 1, float(fills.min())
    if not (fill <= _HIDING and (ones == mask).all() and (fills == ~mask * fill).all()):
        return None, None
    for constant in (factor, filling):  # They looked like weights, so a state_dict may hold others.
        constant.trainable &= constant.given_role is not None
    return (None, None) if factor.is_state or filling.is_state else (Constant(mask), fill)


def _as_where(
    match: Match, softmax: ir.Node, mask: ir.Value, scores: ir.Value, fill: float
) -> ir.Value:
    """Also drops the ones in the shape of the scores with which Keras broadcasts its mask."""
    ones, given = match.operands(match.maker(mask, "And"))
    one, shape = match.operands(match.maker(ones, "Expand"))
    while cast := match.maker(shape, "Cast"):
        shape = cast.inputs[0]
    measure = match.maker(shape, "Shape")
    is_like_scores = measure and not measure.attributes and measure.inputs[0] is scores
    if given and rank(given) and is_like_scores and literal(one) is True:
        mask = given
    selection = match.maker(softmax.inputs[0], "Add")
    assert selection is not None
    replace(selection, "Where", mask, scores, constant_of(fill, element_type(scores)))
    return scores


def _add_mask(match: Match, softmax: ir.Node, first: ir.Node) -> None:
    """A query that sees no key weighs all alike and gets no gradient, as if it were zeroed."""
    where = match.maker(softmax.inputs[0], "Where")
    mask, scores, fill = match.operands(where)
    assert where is not None and mask is not None
    add, kind = Rewrite(where).add, element_type(fill)
    if isinstance(mask, Constant) and mask.tensor.any(-1).all():
        shift: ir.Value = Constant(~mask.tensor * constant_of(literal(fill), kind).tensor)
    else:
        keep = add("Cast", mask, to=kind)
        sees = add("ReduceMax", keep, [-1])
        shift = add("Where", add("Less", keep, sees), fill, constant_of(0, kind))
        query = add("Mul", first.inputs[0], sees)
        shift.shape, query.shape = mask.shape, ir.Shape([None] * (rank(scores) or 0))
        first.replace_input_with(0, query)
        node: ir.Node | None = first
        while node and node is not where:  # The mask may be made later than the scores were.
            where.prepend(node)
            node = reader(node)
    replace(where, "Add", scores, shift)
