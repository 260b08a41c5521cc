"""Compares a model's outputs with onnxruntime's, where no data set holds the answers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
import torch

from ..compare import Tolerance, compare
from ..conversion import convert
from ..errors import NodeError, UnsupportedError
from ..ir_tools.editing import label
from ..passes.samples import Feeds, first_accepted
from ..reading.arrays import run_on_arrays
from .nodes import Progress, peak
from .reference import is_random, own_error, whole_reference
from .report import LIVE, Check


@dataclass(frozen=True)
class Outcome:
    feeds: Feeds
    checks: tuple[Check, ...]
    failure: str | None
    """Why the module raised, on inputs that onnxruntime accepts."""
    random_nodes: int
    errors: dict[str, float]
    """Of the outputs that differ, as fractions of their peaks."""
    blank: list[str]
    """Outputs that hold nothing that a fault would be likely to change."""


def compare_outputs(
    model: ir.Model,
    choices: Iterator[Feeds],
    tolerance: Tolerance,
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
    signature = module.signature
    inputs = {each: (feeds if each in feeds else expected)[each] for each in signature.inputs}
    try:
        results = run_on_arrays(module, signature, inputs, device)
    except NodeError as error:
        return Outcome(feeds, (), str(error), len(random), {}, [])
    actual = dict(zip(signature.output_names, results, strict=True))
    noise, checks = own_error(model.graph), []
    for each in outputs:
        difference = compare(actual[each], expected[each], tolerance)
        check = Check(LIVE, each, difference.largest_error, difference.problem)
        if check.problem and 0 < difference.largest_error <= noise:
            check = replace(check, problem=None, note="within the error of its Sigmoid")
        checks.append(check)
    blank = [each for each in outputs if _is_blank(expected[each], noise)]
    errors = {
        check.output: (check.largest_error or 0) / (peak(expected[check.output]) or 1)
        for check in checks
        if check.problem
    }
    return Outcome(feeds, tuple(checks), None, len(random), errors, blank)


def _is_blank(value: object, noise: float) -> bool:
    if not isinstance(value, np.ndarray):
        return False
    if value.dtype.kind != "f":
        return not value.size
    return not (np.abs(value[np.isfinite(value)]) > noise).any()
