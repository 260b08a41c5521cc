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
from .reference import own_error, region_reference
from .regions import SourceNode, Submodels, regions_of

Progress = Callable[[str, int, int], None]
"""Takes what is being done, how many parts of it are done, and how many there are (0: unknown)."""

Verdict = tuple[float, str | None]
"""The largest error as a fraction of the peak, and what is wrong if that is too much."""

_HALF_FLOATS = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
_STEPS_ALLOWED = 2


def compare_nodes(
    model: ir.Model, feeds: Feeds, tolerance: Tolerance, device: torch.device, progress: Progress
) -> NodeReport:
    regions = regions_of(model.graph)
    last_use = {
        name: i for i, region in enumerate(regions) for node in region for name in node.inputs
    }
    walker = _Walker(Submodels(model), feeds, tolerance, device)
    total = sum(map(len, regions))
    for index, region in enumerate(regions):
        progress("Comparing nodes", len(walker.checks), total)
        walker.check(region)
        walker.keep({name for name in walker.expected if last_use.get(name, -1) > index})
    return NodeReport(tuple(walker.checks), walker.case)


class _Walker:
    def __init__(
        self, submodels: Submodels, feeds: Feeds, tolerance: Tolerance, device: torch.device
    ) -> None:
        self.submodels, self.tolerance, self.device = submodels, tolerance, device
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

    def check(self, region: list[SourceNode]) -> None:
        model = self.submodels.model(region, self.expected)
        reference = region_reference(model)
        self.expected |= reference.run({v.name: self.expected[v.name] for v in model.graph.input})
        self.submodels.types |= reference.output_types()
        del model, reference
        for name in (name for node in region if node.is_random for name in node.outputs):
            self.own[name] = self.expected[name]
            self.exact.add(name)
        nodes = [node for node in region if not node.is_random]
        isolated = self._isolated(nodes)
        accumulated = self._accumulated(nodes)
        for node in region:
            self._record(node, isolated.get(node), accumulated.get(node))

    def _run(
        self, nodes: Sequence[SourceNode], values: Mapping[str, Any], apart: bool
    ) -> dict[str, Any]:
        module = convert(self.submodels.model(nodes, values, apart=apart), device=self.device)
        signature = module.signature
        results = run_on_arrays(
            module, signature, [values[n] for n in signature.inputs], self.device
        )
        return dict(zip((name for node in nodes for name in node.outputs), results, strict=True))

    def _isolated(self, nodes: list[SourceNode]) -> dict[SourceNode, Verdict]:
        """All in one module. If that raises, halving it finds the nodes that do."""
        try:
            results = self._run(nodes, self.expected, apart=True) if nodes else {}
        except Exception as error:  # A user's operator may raise anything.
            if len(nodes) == 1:
                return {nodes[0]: (math.inf, f"it raised: {brief(error.__cause__ or error)}")}
            half = len(nodes) // 2
            return self._isolated(nodes[:half]) | self._isolated(nodes[half:])
        return {node: self._judge(node, results) for node in nodes}

    def _accumulated(self, nodes: list[SourceNode]) -> dict[SourceNode, Verdict]:
        if not self.is_accumulating or not nodes:
            return {}
        try:
            self.own |= self._run(nodes, self.own, apart=False)
        except Exception:  # The isolated run, or the whole model's, reports what went wrong.
            self.is_accumulating = False
            return {}
        verdicts = {}
        for node in nodes:
            verdicts[node] = self._judge(node, self.own)
            if any(_shape(self.own[name]) != _shape(self.expected[name]) for name in node.outputs):
                self.is_accumulating = False
                break
        return verdicts

    def _judge(self, node: SourceNode, results: Mapping[str, Any]) -> Verdict:
        # onnxruntime computes narrow floats in float32, and skips the rounding between nodes.
        types = (getattr(self.expected[n], "dtype", None) for n in (*node.inputs, *node.outputs))
        floor = _STEPS_ALLOWED * max(_HALF_FLOATS.get(str(dtype), 0.0) for dtype in types)
        limit = Tolerance(self.tolerance.rtol, max(self.tolerance.atol, floor))
        noise = own_error([node.original])
        verdicts = [_verdict(results[n], self.expected[n], limit, noise) for n in node.outputs]
        return max(verdicts, key=lambda verdict: (verdict[1] is not None, verdict[0]))

    def _record(
        self, node: SourceNode, isolated: Verdict | None, accumulated: Verdict | None
    ) -> None:
        error, problem = isolated or (None, None)
        drift, drift_problem = accumulated or (None, None)
        if drift == 0:
            self.exact.update(node.outputs)
        if drift_problem and not problem and self.exact.issuperset(node.inputs):
            problem = f"right alone, but not among its neighbours: {drift_problem}"
        self.checks.append(
            NodeCheck(
                name=node.original.name or "",
                domain=node.original.domain,
                op_type=node.original.op_type,
                outputs=node.outputs,
                isolated=error,
                accumulated=drift,
                problem=problem,
                drifts=drift_problem is not None,
            )
        )
        if problem and self.case is None:
            self.case = NodeCase(
                self.submodels.model([node], self.expected),
                {name: self.expected[name] for name in node.inputs},
                {name: self.expected[name] for name in node.outputs},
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
