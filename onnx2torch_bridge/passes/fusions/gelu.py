"""x * (1 + erf(x / sqrt 2)) / 2, and its approximation by tanh, as Gelu.

Exporters order and group the factors in many ways, so both sides of the Erf or Tanh are multiplied
out and compared as polynomials.
"""

from collections import defaultdict
from itertools import product
from math import isclose, pi, sqrt

import onnx_ir as ir
import torch

from ...ir_tools.editing import Rewrite, attribute, element_type, rank
from ...ir_tools.numbers import constant_of
from ...ops.dtypes import STANDARD_FLOATS, torch_dtype
from .fuse import decomposition, fusion
from .matching import Match, float_type, is_overridden, number, replace

Polynomial = dict[tuple[ir.Value | None, ...], float]
"""The coefficient of each product of values."""

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "Neg")
_CUBIC = 0.044715
_MOST_STEPS_AFTER = 3
_DEEPEST = 6
_MOST_TERMS = 4


@fusion("Erf", "Tanh")
def fuse_gelu(curve: ir.Node) -> None:
    match = Match(curve)
    expansion = _Expansion(match, rank(curve.inputs[0]))
    argument = expansion.of(curve.inputs[0])
    variables = {value for term in argument for value in term}
    if len(variables) != 1 or is_overridden("Gelu"):
        return
    (x,) = variables
    if rank(x) != rank(curve.inputs[0]):
        return
    sign = 1 if argument.get((x,), 0) > 0 else -1  # Both curves are odd; jax writes 1 - erf(-x).
    wanted: Polynomial
    if curve.op_type == "Erf":
        approximate, wanted = None, {(x,): sign * sqrt(0.5)}
    else:
        slope = sign * sqrt(2 / pi)
        approximate, wanted = "tanh", {(x,): slope, (x, x, x): slope * _CUBIC}
    if not expansion.agree(argument, wanted):
        return
    result = {(x,): 0.5, _term(x, curve.outputs[0]): sign * 0.5}
    last: ir.Node | None = curve
    for _ in range(_MOST_STEPS_AFTER):
        last = match.only_user(last, *_ARITHMETIC)
        if last is not None and expansion.agree(expansion.of_node(last), result):
            replace(last, "Gelu", x, approximate=approximate)
            return


@decomposition("Gelu")
def decompose_gelu(node: ir.Node) -> None:
    rewrite, x, kind = Rewrite(node), node.inputs[0], float_type(node)
    add = rewrite.add
    if attribute(node, "approximate", "none") == "none":
        gate = add("Erf", add("Div", x, constant_of(sqrt(2), kind)))
    else:
        cube = add("Mul", add("Pow", x, constant_of(3.0, kind)), constant_of(_CUBIC, kind))
        gate = add("Tanh", add("Mul", add("Add", x, cube), constant_of(sqrt(2 / pi), kind)))
    doubled = add("Mul", x, add("Add", gate, constant_of(1.0, kind)))
    rewrite.replace(add("Mul", doubled, constant_of(0.5, kind)))


def _term(*factors: ir.Value | None) -> tuple[ir.Value | None, ...]:
    return tuple(sorted(factors, key=id))


class _Expansion:
    """Multiplies out the nodes whose values have just one use. It thus stops at x."""

    def __init__(self, match: Match, x_rank: int | None) -> None:
        self.match, self.x_rank = match, x_rank
        self.rounding = 0.0

    def of(self, value: ir.Value | None, depth: int = 0) -> Polynomial:
        if (constant := number(value, self.x_rank)) is not None:
            if element_type(value) in STANDARD_FLOATS:
                self.rounding = torch.finfo(torch_dtype(element_type(value))).eps
            return {(): constant}
        node = self.match.private_maker(value, *_ARITHMETIC) if depth < _DEEPEST else None
        return {(self.match.source(value),): 1.0} if node is None else self.of_node(node, depth)

    def of_node(self, node: ir.Node, depth: int = 0) -> Polynomial:
        operands = [self.of(value, depth + 1) for value in node.inputs]
        a, b = operands[0], operands[-1]
        constant = b[()] if b.keys() == {()} else None
        match node.op_type if len(a) + len(b) <= _MOST_TERMS else None:
            case "Add":
                return _sum(a, b)
            case "Sub":
                return _sum(a, _product(b, {(): -1.0}))
            case "Neg":
                return _product(a, {(): -1.0})
            case "Mul":
                return _product(a, b)
            case "Div" if constant:
                return _product(a, {(): 1 / constant})
            case "Pow" if constant in (2, 3):
                return _product(_product(a, a), a if constant == 3 else {(): 1.0})
        return {(node.outputs[0],): 1.0}

    def agree(self, found: Polynomial, wanted: Polynomial) -> bool:
        """But for the rounding of the constants to their type."""
        return found.keys() == wanted.keys() and all(
            isclose(found[term], wanted[term], rel_tol=2 * self.rounding) for term in wanted
        )


def _sum(a: Polynomial, b: Polynomial) -> Polynomial:
    return {term: a.get(term, 0) + b.get(term, 0) for term in a | b}


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    result: Polynomial = defaultdict(float)
    for left, right in product(a, b):
        result[_term(*left, *right)] += a[left] * b[right]
    return dict(result)
