"""Compares a model's outputs with onnxruntime's, where no data set holds the answers."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
import torch

from ..conversion import convert
from ..errors import NodeError, UnsupportedError
from ..ir_tools.editing import label
from ..passes.samples import Feeds, first_accepted
from ..reading.arrays import run_on_arrays
from .nodes import Progress, peak
from .reference import is_random, whole_reference
from .report import LIVE, Check
from .tolerances import Judge, Limits


@dataclass(frozen=True)
class Outcome:
    feeds: Feeds
    criterion: str
    random_nodes: int
    checks: tuple[Check, ...] = ()
    failure: str | None = None
    """Why the module raised, on inputs that onnxruntime accepts."""
    errors: dict[str, float] = field(default_factory=dict)
    """Of the outputs that differ, as fractions of their peaks."""
    blank: list[str] = field(default_factory=list)
    """Outputs that hold nothing that a fault would be likely to change."""


def compare_outputs(
    model: ir.Model,
    choices: Iterator[Feeds],
    limits: Limits,
    device: torch.device,
    progress: Progress,
) -> Outcome:
    """No two runtimes draw the same numbers, so the module is given onnxruntime's draws."""
    random = [node for node in model.graph if is_random(node)]
    drawn = [value for node in random for value in node.outputs]
    outputs = dict.fromkeys(str(v.name) for v in model.graph.outputs if v not in drawn)
    if not outputs:
        raise UnsupportedError(
            f"The model is random: its outputs come straight from {label(random[0])}, so no two "
            "runs agree and there is nothing to compare."
        )
    draws = [str(value.name) for value in drawn if value.uses() or value.is_graph_output()]
    progress("Converting", 0, 0)
    module = convert(model, device=device, inputs=draws or None)
    progress("Running onnxruntime", 0, 0)
    with whole_reference(model, draws) as reference:
        feeds, expected = first_accepted(choices, reference.run)
    del reference
    progress("Running the module", 0, 0)
    judge, signature = Judge(model, lambda: [feeds], limits), module.signature
    inputs = {each: (feeds if each in feeds else expected)[each] for each in signature.inputs}
    try:
        results = run_on_arrays(module, signature, inputs, device)
    except NodeError as error:
        return Outcome(feeds, judge.criterion, len(random), failure=str(error))
    actual = dict(zip(signature.output_names, results, strict=True))
    checks = tuple(judge.check(LIVE, each, actual[each], expected[each]) for each in outputs)
    blank = [each for each in outputs if _is_blank(expected[each], judge.sigmoid_error)]
    errors = {
        check.output: (check.largest_error or 0) / (peak(expected[check.output]) or 1)
        for check in checks
        if check.problem
    }
    return Outcome(feeds, judge.criterion, len(random), checks, errors=errors, blank=blank)


def _is_blank(value: object, noise: float) -> bool:
    if not isinstance(value, np.ndarray):
        return False
    if value.dtype.kind != "f":
        return not value.size
    return not (np.abs(value[np.isfinite(value)]) > noise).any()
