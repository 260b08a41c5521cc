"""verify(): runs a converted model on its data sets."""

import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..compare import Tolerance, compare
from ..conversion import convert
from ..errors import InputError, brief
from ..lowering.module import ConvertedModule
from ..reading.arrays import run_on_arrays
from .data_sets import DataSet, read_data_set
from .errors import DataSetError
from .layout import open_layout
from .report import Check, Report

Judge = Callable[[DataSet, str, Any], Check]
"""Judges the value that the model gave for the named output."""


def verify(
    path: str | os.PathLike[str],
    *,
    rtol: float = Tolerance.rtol,
    atol: float = Tolerance.atol,
    device: torch.device | str = "cpu",
) -> Report:
    """Converts a model, runs it on its test data sets, and compares with the stored outputs.

    A mismatch is in the report. A model or data set that cannot be used raises a BridgeError.

    Args:
        path: A folder in the model zoo's layout, a .tar.gz of one, or the model file in one.
        rtol: The error allowed relative to each expected value.
        atol: The error allowed besides, as a fraction of the expected output's peak.
        device: Where the model runs.
    """
    if not (0 <= rtol < math.inf and 0 <= atol < math.inf):
        raise InputError(f"Tolerances must be finite and not negative: rtol {rtol}, atol {atol}.")
    tolerance = Tolerance(rtol, atol)
    target = usable_device(device)
    with open_layout(Path(path)) as layout:
        module = convert(layout.model, device=target)
        checks = tuple(run_checks(module, layout.data_sets, within(tolerance), target))
    checked = {check.output for check in checks}
    unchecked = tuple(name for name in module.signature.outputs if name not in checked)
    return Report(os.fspath(path), f"rtol {rtol:g}, atol {atol:g} of the peak", checks, unchecked)


def run_checks(
    module: ConvertedModule, data_sets: list[Path], judge: Judge, device: torch.device
) -> Iterator[Check]:
    signature = module.signature
    for path in data_sets:
        data = read_data_set(path, signature)
        try:
            results = run_on_arrays(module, signature, data.inputs, device)
        except InputError as error:
            raise DataSetError(f"{data.name!r} does not fit the model. {error}") from error
        for name, actual in dict(zip(signature.output_names, results, strict=True)).items():
            if name in data.outputs:
                yield judge(data, name, actual)


def within(tolerance: Tolerance) -> Judge:
    def judge(data: DataSet, name: str, actual: Any) -> Check:
        expected = data.outputs[name]
        if data.may_hold_labels and _is_label_for(expected, actual):
            found, label = int(actual.argmax()), int(expected.argmax())
            is_clear = np.count_nonzero(actual == actual.max()) == 1  # Not a tie, and not NaN.
            problem = None if is_clear and found == label else f"the label is {label}"
            note = f"top class {found}" if is_clear else "no top class"
            return Check(data.name, name, None, problem, note)
        difference = compare(actual, expected, tolerance)
        return Check(data.name, name, difference.largest_error, difference.problem)

    return judge


def usable_device(name: torch.device | str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"Cannot run on the device {str(name)!r}: {brief(error)}") from error
    return device


def _is_label_for(expected: Any, scores: Any) -> bool:
    """Whether a one-hot row of integers stands where the model gives floats."""
    return bool(
        isinstance(scores, np.ndarray)
        and scores.dtype.kind == "f"
        and expected.dtype.kind in "iub"
        and expected.size == scores.size > 1
        and np.count_nonzero(expected) == expected.max() == 1
    )
