"""Reads a Where, which tf2onnx writes as a sum of two products."""

import onnx_ir as ir

from ...ir_tools.editing import element_type
from ...ops.dtypes import BOOL
from ..fusions.matching import Match


def selection(match: Match, value: ir.Value | None) -> list[ir.Value | None]:
    """The condition, the value where it holds, and the value where it does not."""
    if where := match.private_maker(value, "Where"):
        return match.operands(where)
    terms = match.operands(match.private_maker(value, "Add"))
    (condition, chosen), (opposite, other) = (_gated(match, term) for term in terms)
    is_opposite = match.operands(match.maker(opposite, "Not"))[0] is condition
    return [condition, chosen, other] if condition and is_opposite else [None] * 3


def _gated(match: Match, term: ir.Value | None) -> tuple[ir.Value | None, ir.Value | None]:
    factors = match.operands(match.private_maker(term, "Mul"))
    for gate, value in (factors, factors[::-1]):
        condition = match.operands(match.maker(gate, "Cast"))[0]
        if element_type(condition) == BOOL:
            return condition, value
    return None, None
