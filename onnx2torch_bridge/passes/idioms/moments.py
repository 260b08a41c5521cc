"""Reads the means and variances that Keras and Flax compute."""

from dataclasses import dataclass

import onnx_ir as ir

from ...ir_tools.editing import element_type, rank
from ...ops.dtypes import DOUBLE
from ..fusions.matching import Match, number
from .editor import Editor
from .sizes import Axes, product, reduced_axes, reduced_shape


@dataclass
class Moments:
    """Each method gives x if the value is that function of x over `axes`, and else None."""

    editor: Editor
    match: Match
    axes: Axes = ()
    """Those of the first reduction that is met."""

    def mean(self, value: ir.Value | None) -> ir.Value | None:
        value = self.editor.unviewed(value)
        narrowing = self.match.maker(value, "Cast")
        if narrowing and element_type(narrowing.inputs[0]) == DOUBLE:  # jax2onnx sums in doubles.
            widening = self.match.maker(self.mean(narrowing.inputs[0]), "Cast")
            x = self.match.operands(widening)[0]
            return x if element_type(x) == element_type(value) else None
        return self._reduced(value, "ReduceMean", "GlobalAveragePool") or self._share(
            value, "ReduceSum"
        )

    def aligned_mean(self, value: ir.Value | None) -> ir.Value | None:
        """The mean, in a shape that broadcasts along `axes`."""
        x = self.mean(value)
        return x if self._is_aligned(value, x) else None

    def centred(self, value: ir.Value | None) -> ir.Value | None:
        if guard := self.match.maker(value, "Where"):
            condition, fill, rest = self.match.operands(guard)
            x = self.centred(rest)
            return x if number(fill, rank(x)) == 0 and self._all_equal(condition) is x else None
        x, mean = self.match.operands(self.match.maker(value, "Sub"))
        return x if self.aligned_mean(mean) is x else None

    def mean_square(self, value: ir.Value | None) -> ir.Value | None:
        return self._square(self.mean(value)) or self._share(value, "ReduceSumSquare")

    def variance(self, value: ir.Value | None) -> ir.Value | None:
        if clamp := self._maker(value, "Max", "Relu"):
            others = [each for each in clamp.inputs if number(each, rank(clamp.outputs[0])) != 0]
            value = others[0] if len(others) == 1 else None
        if difference := self._maker(value, "Sub"):
            x = self.mean_square(difference.inputs[0])
            are_alike = len(set(map(self.editor.sizes.of, difference.inputs))) == 1
            square = self.editor.unviewed(difference.inputs[1])
            is_variance = are_alike and self.mean(self._square(square)) is x
            return (self.centred(x) or x) if is_variance else None
        return self.centred(self.mean_square(value))

    def _maker(self, value: ir.Value | None, *op_types: str) -> ir.Node | None:
        return self.match.maker(self.editor.unviewed(value), *op_types)

    def _is_aligned(self, value: ir.Value | None, x: ir.Value | None) -> bool:
        return self.editor.sizes.of(value) == reduced_shape(self.editor.sizes.of(x), self.axes)

    def _share(self, value: ir.Value | None, op_type: str) -> ir.Value | None:
        """A sum, divided by the number of its terms."""
        total, count = self.match.operands(self._maker(value, "Div"))
        x = self._reduced(total, op_type)
        terms = [size for axis, size in enumerate(self.editor.sizes.of(x)) if axis in self.axes]
        return x if number(count, rank(total)) == product(terms) else None

    def _reduced(self, value: ir.Value | None, *op_types: str) -> ir.Value | None:
        node = self._maker(value, *op_types)
        if node is None or not (axes := reduced_axes(node)):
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
        is_aligned = self._is_aligned(least, x) and self._is_aligned(most, x)
        return x if is_aligned and self._reduced(most, "ReduceMax") is x else None
