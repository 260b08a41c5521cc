"""Finds `standardised * scale + bias`, in whichever order an exporter multiplied it out."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import onnx_ir as ir

from ...ir_tools.editing import Constant, is_op
from ..fusions.matching import Match
from ..layers.recognition import is_weight
from .sizes import Axes, Shape, Sizes, broadcasts_as

Terms = dict[tuple[ir.Value, ...], int]
"""A polynomial: each product of values, with its coefficient."""

ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "Reciprocal")
_STEPS = 6
_MOST_TERMS = 4


@dataclass
class Affine:
    last: ir.Node
    scale: Constant | None = None
    bias: Constant | None = None


def times(a: Terms, b: Terms) -> Terms:
    result: Terms = {}
    for (left, m), (right, n) in product(a.items(), b.items()):
        result = plus(result, {tuple(sorted(left + right, key=id)): m * n})
    return result


def plus(a: Terms, b: Terms, sign: int = 1) -> Terms:
    sums = {term: a.get(term, 0) + sign * b.get(term, 0) for term in a | b}
    return {term: coefficient for term, coefficient in sums.items() if coefficient}


@dataclass
class Search:
    """`known` gives the terms of the values from which `standardised` is made.

    `root` stands for its own reciprocal in terms. Weights vary over `axes` of the shape `whole`.
    """

    sizes: Sizes
    match: Match
    known: Callable[[ir.Value], Terms | None]
    standardised: Terms
    whole: Shape
    axes: Axes
    root: ir.Value | None = None
    has_bias: bool = True

    def after(self, start: ir.Node) -> Affine | None:
        """The longest such expression that follows a node."""
        found, nodes = None, [start]
        for _ in range(_STEPS + 1):
            found = next(filter(None, map(self._ending_at, nodes)), found)
            users = dict.fromkeys(u for node in nodes for u in self.match.uses(node.outputs[0]))
            nodes = [n for n in users if is_op(n, *ARITHMETIC)]
        return found

    def _ending_at(self, last: ir.Node) -> Affine | None:
        inner: list[ir.Node | None] = []
        terms = self._terms(last.outputs[0], inner, _STEPS) or {}
        weights = {value for term in terms for value in term if is_weight(value)}
        for scale, bias in product([None, *weights], [None, *weights] if self.has_bias else [None]):
            scaled = times(self.standardised, {(scale,) if scale else (): 1})
            if terms == plus(scaled, {(bias,): 1} if bias else {}):
                is_closed = self.match.is_closed([n for n in inner if n is not last], [last])
                return Affine(last, scale, bias) if is_closed else None
        return None

    def _terms(
        self, value: ir.Value | None, inner: list[ir.Node | None], depth: int
    ) -> Terms | None:
        value = self.match.source(value)
        if value and (terms := self.known(value)):
            return terms
        if expand := self.match.private_maker(value, "Expand"):
            wide = self.sizes.of(value)
            is_idle = wide and self.sizes.broadcast(wide, self.whole) == self.whole
            return self._terms(expand.inputs[0], inner, 0) if is_idle else None
        if isinstance(value, Constant):
            return self._of_constant(value)
        node = self.match.maker(value, *ARITHMETIC)
        if node is None or not depth:
            return None
        inner.append(node)
        operands = self.match.operands(node)
        divides = node.op_type in ("Div", "Reciprocal")
        if divides and operands.pop() is not self.root:
            return None
        found = [self._terms(each, inner, depth - 1) for each in operands]
        parts = [each for each in found if each is not None and len(each) <= _MOST_TERMS]
        if len(parts) < len(found):
            return None
        if divides and self.root:
            return times(parts[0] if parts else {(): 1}, {(self.root,): 1})
        if node.op_type == "Mul":
            return times(*parts)
        return plus(parts[0] if parts[1:] else {}, parts[-1], 1 if node.op_type == "Add" else -1)

    def _of_constant(self, constant: Constant) -> Terms | None:
        """Exporters write ones and zeros for the weights that a layer lacks."""
        shape = tuple(size if axis in self.axes else 1 for axis, size in enumerate(self.whole))
        data, fits = constant.tensor, broadcasts_as(constant, shape)
        if is_weight(constant) and fits:
            return {(constant,): 1}
        if constant.is_state or data.is_meta or not (fits or data.ndim == 0):
            return None
        return {(): 1} if (data == 1).all() else None if data.any() else {}
