"""The one rule by which verify, export(check=True) and the model zoo judge an output."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import onnx_ir as ir

from ..compare import Tolerance, compare
from ..errors import NodeError, UnsupportedError
from ..ir_tools.editing import attribute, element_type, input_at, walk
from ..passes.samples import Feeds
from .reference import dependents, own_error
from .report import Check
from .rounding_noise import Spread, measure_noise

TOLERANCES = {
    "float32": Tolerance(),
    # Four steps of the type at the peak: runtimes round at different points of a chain of nodes.
    "float16": Tolerance(rtol=1e-3, atol=4e-3),
    # A last bit moves a value to the next of 256 steps, which span up to twice the peak.
    "quantised": Tolerance(rtol=1e-3, atol=1e-2),
    "bfloat16": Tolerance(rtol=1e-3, atol=3e-2),
}
"""By precision, from the finest to the coarsest."""

_QUANTISERS = ("QuantizeLinear", "DynamicQuantize", "QLinear", "QGemm", "QAttention")
_ACCURACY_LEVELS = {2: "float16", 3: "bfloat16", 4: "quantised"}
_NARROW_FLOATS = {ir.DataType.FLOAT16.value: "float16", ir.DataType.BFLOAT16.value: "bfloat16"}


@dataclass(frozen=True)
class Limits:
    """What the caller adds to the rule."""

    rtol: float | None = None
    atol: float | None = None
    least: Tolerance = TOLERANCES["float32"]
    """What the device needs, whatever the model's precision."""

    def tolerance(self, precision: str = "float32") -> Tolerance:
        usual = TOLERANCES[precision]
        return Tolerance(
            rtol=max(usual.rtol, self.least.rtol) if self.rtol is None else self.rtol,
            atol=max(usual.atol, self.least.atol) if self.atol is None else self.atol,
        )

    @property
    def is_explicit(self) -> bool:
        return self.rtol is not None or self.atol is not None


class Judge:
    """Holds each output to the tolerance of the coarsest rounding on the way to it.

    A deep model that rounds its activations amplifies last bits beyond any fixed tolerance worth
    having. So such an output may also be as far off as onnxruntime proves to be from itself.
    """

    def __init__(
        self, model: ir.Model, inputs: Callable[[], Sequence[Feeds]], limits: Limits
    ) -> None:
        """`model` has its functions inlined. `inputs` is called only if noise is measured."""
        self.model = model
        self.inputs = inputs
        self.limits = limits
        self.precisions = output_precisions(model.graph)
        self.sigmoid_error = own_error(model.graph)

    @property
    def criterion(self) -> str:
        coarsest = max(self.precisions.values(), key=list(TOLERANCES).index)
        tolerance = self.limits.tolerance(coarsest)
        text = f"rtol {tolerance.rtol:g}, atol {tolerance.atol:g} of the peak"
        if coarsest == "float32" or self.limits.is_explicit:
            return text
        return f"{coarsest}: {text}, or within onnxruntime's rounding noise"

    def check(self, data_set: str, output: str, actual: Any, expected: Any) -> Check:
        precision = self.precisions[output]
        difference = compare(actual, expected, self.limits.tolerance(precision))
        problem, note = difference.problem, None
        if problem and not self.limits.is_explicit:
            if 0 < difference.largest_error <= self.sigmoid_error:
                problem, note = None, "within the error of onnxruntime's Sigmoid"
            elif precision != "float32" and (ours := Spread.between(actual, expected)):
                own = self._noise.get(output)
                if own is None:
                    note = "onnxruntime's rounding noise could not be measured"
                else:
                    problem = None if ours.is_within(own) else problem
                    note = f"off by {ours.norm:.2g} in norm, onnxruntime by {own.norm:.2g}"
        return Check(data_set, output, difference.largest_error, problem, note)

    @cached_property
    def _noise(self) -> dict[str, Spread]:
        try:
            return measure_noise(self.model, self.inputs())
        except (UnsupportedError, NodeError):  # Data sets can be checked without onnxruntime.
            return {}


def output_precisions(graph: ir.Graph) -> dict[str, str]:
    precisions = {str(value.name): "float32" for value in graph.outputs}
    roundings = {node: _rounding(node) for node in walk(graph)}
    for precision in list(TOLERANCES)[1:]:
        sources = {node for node, rounding in roundings.items() if rounding == precision}
        if sources:
            rounded = dependents(graph, sources.__contains__)
            precisions |= {str(each.name): precision for each in graph.outputs if each in rounded}
    return precisions


def _rounding(node: ir.Node) -> str | None:
    """The precision to which a node rounds what it computes. Narrow weights alone round nothing."""
    if node.op_type == "QuantizeLinear" and (data := input_at(node, 0)) and data.is_initializer():
        return None
    if node.op_type.startswith(_QUANTISERS):
        return "quantised"
    if (level := attribute(node, "accuracy_level")) in list(_ACCURACY_LEVELS):
        return _ACCURACY_LEVELS[level]
    if node.op_type == "Cast":
        types = [attribute(node, "to")]
    elif node.op_type == "Constant":
        types = []
    else:
        types = [_type_of(value) for value in (*node.inputs, *node.outputs)]
    return next((name for kind, name in _NARROW_FLOATS.items() if kind in types), None)


def _type_of(value: ir.Value | None) -> int:
    producer = value.producer() if value is not None else None
    if producer is not None and producer.op_type == "Constant":
        return int(getattr(attribute(producer, "value"), "dtype", 0))
    return element_type(value)
