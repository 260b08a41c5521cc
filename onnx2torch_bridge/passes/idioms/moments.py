"""Reads the means and variances that Keras and Flax compute."""

from dataclasses import dataclass

import onnx_ir as ir

from ...ir_tools.editing import attribute, element_type, rank
from ...ops.dtypes import DOUBLE
from ..fusions.matching import Match, number
from .sizes import Axes, reduced_axes


@dataclass
class Moments:
    """Each method gives x if the value is that function of x over `axes`, and else None."""

    match: Match
    axes: Axes = ()
    """Those of the first reduction that is met."""

    def mean(self, value: ir.Value | None) -> ir.Value | None:
        narrowing = self.match.maker(value, "Cast")
        if narrowing and element_type(narrowing.inputs[0]) == DOUBLE:  # jax2onnx sums in doubles.
            widening = self.match.maker(self.mean(narrowing.inputs[0]), "Cast")
            x = self.match.operands(widening)[0]
            return x if element_type(x) == element_type(value) else None
        return self._reduced(value, "ReduceMean", "GlobalAveragePool")

    def centred(self, value: ir.Value | None) -> ir.Value | None:
        if guard := self.match.maker(value, "Where"):
            condition, fill, rest = self.match.operands(guard)
            x = self.centred(rest)
            return x if number(fill, rank(x)) == 0 and self._all_equal(condition) is x else None
        x, mean = self.match.operands(self.match.maker(value, "Sub"))
        return x if self.mean(mean) is x else None

    def mean_square(self, value: ir.Value | None) -> ir.Value | None:
        return self._square(self.mean(value))

    def variance(self, value: ir.Value | None) -> ir.Value | None:
        if clamp := self.match.maker(value, "Max", "Relu"):
            others = [each for each in clamp.inputs if number(each, rank(value)) != 0]
            value = others[0] if len(others) == 1 else None
        if difference := self.match.maker(value, "Sub"):
            x = self.mean_square(difference.inputs[0])
            is_variance = self.mean(self._square(difference.inputs[1])) is x
            return (self.centred(x) or x) if is_variance else None
        return self.centred(self.mean_square(value))

    def _reduced(self, value: ir.Value | None, *op_types: str) -> ir.Value | None:
        node = self.match.maker(value, *op_types)
        if node is None or not attribute(node, "keepdims", 1) or not (axes := reduced_axes(node)):
            return None
        self.axes = self.axes or axes
        return self.match.source(node.inputs[0]) if axes == self.axes else None

    def _square(self, value: ir.Value | None) -> ir.Value | None:
        node = self.match.maker(value, "Mul", "Pow")
        x, other = self.match.operands(node)
        is_square = number(other, rank(x)) == 2 if node and node.op_type == "Pow" else other is x
        return x if is_square else None

    def _all_equal(self, condition: ir.Value | None) -> ir.Value | None:
        """jax2onnx sets x - mean to zero where it would be, but for rounding."""
        test = self.match.operands(self.match.maker(condition, "And"))[0]
        least, most = self.match.operands(self.match.maker(test, "Equal"))
        x = self._reduced(least, "ReduceMin")
        return x if self._reduced(most, "ReduceMax") is x else None
