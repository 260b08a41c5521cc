"""Compares every node's results with onnxruntime's: accumulated, and in isolation."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from ..compare import Tolerance, compare
from ..conversion import convert
from ..errors import brief
from ..passes.samples import Feeds
from ..reading.arrays import run_on_arrays
from .node_report import NodeCase, NodeCheck, NodeReport
from .pieces import Pieces, Step, runs_of
from .reference import Reference, own_error

Progress = Callable[[str, int, int], None]
"""Takes what is being done, how many parts of it are done, and how many there are (0: unknown)."""

Verdict = tuple[float, str | None]
"""The largest error as a fraction of the peak, and what is wrong if that is too much."""

_HALF_FLOATS = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
_STEPS_ALLOWED = 2


def compare_nodes(
    model: ir.Model, feeds: Feeds, tolerance: Tolerance, device: torch.device, progress: Progress
) -> NodeReport:
    runs = runs_of(model.graph)
    last_use = {name: i for i, run in enumerate(runs) for step in run for name in step.inputs}
    walker = _Walker(Pieces(model), feeds, tolerance, device)
    total = sum(map(len, runs))
    for index, run in enumerate(runs):
        progress("Comparing nodes", len(walker.checks), total)
        walker.check(run)
        walker.keep({name for name in walker.expected if last_use.get(name, -1) > index})
    return NodeReport(tuple(walker.checks), walker.case)


class _Walker:
    def __init__(
        self, pieces: Pieces, feeds: Feeds, tolerance: Tolerance, device: torch.device
    ) -> None:
        self.pieces, self.tolerance, self.device = pieces, tolerance, device
        self.expected = dict(feeds)
        self.own = dict(feeds)
        """Our accumulated values."""
        self.is_accumulating = True
        """Until a shape differs, after which values no longer correspond."""
        self.exact = set(feeds)
        """The accumulated values that have no error at all."""
        self.checks: list[NodeCheck] = []
        self.case: NodeCase | None = None

    def keep(self, names: set[str]) -> None:
        self.expected = {name: self.expected[name] for name in names}
        self.own = {name: self.own[name] for name in names & self.own.keys()}

    def check(self, run: list[Step]) -> None:
        model = self.pieces.model(run, self.expected)
        reference = Reference(model)
        self.expected |= reference.run({v.name: self.expected[v.name] for v in model.graph.input})
        self.pieces.types |= reference.output_types()
        del model, reference
        for name in (name for step in run if step.is_random for name in step.outputs):
            self.own[name] = self.expected[name]
            self.exact.add(name)
        steps = [step for step in run if not step.is_random]
        isolated = self._isolated(steps)
        accumulated = self._accumulated(steps)
        for step in run:
            self._record(step, isolated.get(step), accumulated.get(step))

    def _run(self, steps: Sequence[Step], values: Mapping[str, Any], apart: bool) -> dict[str, Any]:
        module = convert(self.pieces.model(steps, values, apart=apart), device=self.device)
        signature = module.signature
        results = run_on_arrays(
            module, signature, [values[n] for n in signature.inputs], self.device
        )
        return dict(zip((name for step in steps for name in step.outputs), results, strict=True))

    def _isolated(self, steps: list[Step]) -> dict[Step, Verdict]:
        """All in one module. If that raises, halving it finds the nodes that do."""
        try:
            results = self._run(steps, self.expected, apart=True) if steps else {}
        except Exception as error:  # A user's operator may raise anything.
            if len(steps) == 1:
                return {steps[0]: (math.inf, f"it raised: {brief(error.__cause__ or error)}")}
            half = len(steps) // 2
            return self._isolated(steps[:half]) | self._isolated(steps[half:])
        return {step: self._judge(step, results) for step in steps}

    def _accumulated(self, steps: list[Step]) -> dict[Step, Verdict]:
        if not self.is_accumulating or not steps:
            return {}
        try:
            self.own |= self._run(steps, self.own, apart=False)
        except Exception:  # The isolated run, or the whole model's, reports what went wrong.
            self.is_accumulating = False
            return {}
        verdicts = {}
        for step in steps:
            verdicts[step] = self._judge(step, self.own)
            if any(_shape(self.own[name]) != _shape(self.expected[name]) for name in step.outputs):
                self.is_accumulating = False
                break
        return verdicts

    def _judge(self, step: Step, results: Mapping[str, Any]) -> Verdict:
        # onnxruntime computes narrow floats in float32, and skips the rounding between nodes.
        types = (getattr(self.expected[n], "dtype", None) for n in (*step.inputs, *step.outputs))
        floor = _STEPS_ALLOWED * max(_HALF_FLOATS.get(str(dtype), 0.0) for dtype in types)
        limit = Tolerance(self.tolerance.rtol, max(self.tolerance.atol, floor))
        noise = own_error([step.node])
        verdicts = [_verdict(results[n], self.expected[n], limit, noise) for n in step.outputs]
        return max(verdicts, key=lambda verdict: (verdict[1] is not None, verdict[0]))

    def _record(self, step: Step, isolated: Verdict | None, accumulated: Verdict | None) -> None:
        error, problem = isolated or (None, None)
        drift, drift_problem = accumulated or (None, None)
        if drift == 0:
            self.exact.update(step.outputs)
        if drift_problem and not problem and self.exact.issuperset(step.inputs):
            problem = f"right alone, but not among its neighbours: {drift_problem}"
        node = step.node
        self.checks.append(
            NodeCheck(
                *(node.name or "", node.domain, node.op_type, step.outputs),
                *(error, drift, problem, drift_problem is not None),
            )
        )
        if problem and self.case is None:
            self.case = NodeCase(
                self.pieces.model([step], self.expected),
                {name: self.expected[name] for name in step.inputs},
                {name: self.expected[name] for name in step.outputs},
            )


def _shape(value: Any) -> Any:
    return list(map(_shape, value)) if isinstance(value, list) else getattr(value, "shape", None)


def _verdict(actual: Any, expected: Any, limit: Tolerance, noise: float) -> Verdict:
    error = _quick_error(actual, expected)
    if error <= limit.atol:
        return error, None
    if limit.atol + limit.rtol < error < math.inf and not noise:
        return error, f"off by {error:.2g} of the peak"
    difference = compare(actual, expected, limit)
    if difference.problem and 0 < difference.largest_error <= noise:
        return difference.largest_error, None
    return difference.largest_error / (peak(expected) or 1), difference.problem


def _quick_error(actual: Any, expected: Any) -> float:
    """`compare` takes longer than most operators, and this settles nearly all values. Else NaN."""
    arrays = isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray)
    if not (arrays and actual.dtype == expected.dtype == np.float32 and expected.size):
        return math.nan
    if actual.shape != expected.shape:
        return math.nan
    with np.errstate(all="ignore"):
        error = actual - expected
        size = float(max(expected.max(), -expected.min()))
        largest = float(max(error.max(), -error.min()))
    return largest / size if 0 < size < math.inf else math.nan


def peak(value: Any) -> float:
    if isinstance(value, list | dict):
        return max(map(peak, value.values() if isinstance(value, dict) else value), default=0.0)
    array = np.asarray(value)
    if array.dtype.kind in "OSU":
        return 0.0
    sizes = np.abs(array.astype(np.complex128 if array.dtype.kind == "c" else np.float64))
    return float(np.max(sizes, initial=0, where=np.isfinite(sizes)))
