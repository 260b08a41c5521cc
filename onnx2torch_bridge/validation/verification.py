"""verify(): compares a converted model with its data sets, or with onnxruntime."""

import math
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from .. import conversion
from ..errors import InputError
from ..passes.interface import declared_signature
from ..passes.samples import Dims, Feeds, candidates, described
from ..reading.arrays import run_on_arrays
from ..reading.hub import HubFile
from ..reading.signature import Signature
from ..reading.sources import Source, opened_model
from .data_sets import DataSet, read_data_set
from .errors import DataSetError
from .model_folders import open_layout
from .nodes import Progress, compare_nodes
from .outputs import compare_outputs
from .reference import read_flat
from .report import Check, Report
from .tf32 import TF32_TOLERANCE, allowed_tf32, full_float32
from .tolerances import Judge, Limits

Inputs = Mapping[str, Any] | Callable[[Signature], Mapping[str, Any]]


def verify(
    source: Source,
    *,
    inputs: Inputs | None = None,
    dims: Dims | None = None,
    seed: int | None = None,
    nodes: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    device: torch.device | str = "cpu",
    strict_float32: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Converts a model, runs it, and compares with its test data sets or else with onnxruntime.

    A mismatch is in the report. A model or data set that cannot be used raises a BridgeError.

    Args:
        source: A folder in the model zoo's layout, a .tar.gz of one, or anything that `convert`
            takes. Data sets beside a model file count, unless `inputs`, `dims` or `seed` is given.
        inputs: Arrays or tensors by name, or a function from the signature to those. The rest
            are made up.
        dims: For made-up inputs, sizes by symbol or whole shapes by input name.
        seed: For made-up inputs.
        nodes: Also compares every node with onnxruntime, accumulated and in isolation.
        rtol: The error allowed relative to each expected value. Both this and `atol` follow the
            model's precision by default, and are 1e-3 and 1e-4 for float32.
        atol: The error allowed besides, as a fraction of the peak.
        device: Where the model runs, under torch's precision flags as they are.
        strict_float32: Turns TF32 off for the length of the call.
        progress: Called with what is being done, the parts done, and the parts in all.
    """
    target = usable_device(device)
    with ExitStack() as stack:
        if strict_float32:
            stack.enter_context(full_float32())
        limits, notes = limits_on(target, rtol, atol)
        job = _Job(limits, target, progress or (lambda *_: None))
        is_path = isinstance(source, str | os.PathLike)
        shown = os.fspath(source) if isinstance(source, str | os.PathLike) else "the model"
        model, data_sets = source, []
        is_told = bool(inputs or dims) or seed is not None
        if is_path and not HubFile.at(shown):
            layout = stack.enter_context(open_layout(Path(shown)))
            model, data_sets = layout.model, [] if is_told else layout.data_sets
            if not (data_sets or is_told or nodes or layout.model == Path(shown)):
                raise DataSetError(
                    f"{shown!r} holds no test_data_set_N folder and no test_data_N.npz file, so "
                    "there is nothing to compare with. Name the model file, to use onnxruntime."
                )
        if nodes and data_sets:
            notes.append(f"The inputs are those of {data_sets[0].name}.")
            inputs = lambda signature: read_data_set(data_sets[0], signature).inputs  # noqa: E731
        job.progress("Reading", 0, 0)
        opened = stack.enter_context(opened_model(model))
        if data_sets and not nodes:
            report = job.against_data_sets(opened, data_sets)
        else:
            report = job.against_onnxruntime(opened, inputs or {}, dims, seed or 0, nodes)
    return replace(report, source=shown, notes=(*report.notes, *notes))


def limits_on(
    device: torch.device, rtol: float | None, atol: float | None
) -> tuple[Limits, list[str]]:
    """The limits under torch's present flags, and what to tell the user of them."""
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not 0 <= value < math.inf:
            raise InputError(f"Tolerances must be finite and not negative: {name} is {value}.")
    if not (tf32 := allowed_tf32(device)):
        return Limits(rtol, atol), []
    note = (
        f"Torch's flags allow TF32 in {' and '.join(tf32)}, so the default tolerance is wider. "
        "--strict-float32 checks without it."
    )
    return Limits(rtol, atol, least=TF32_TOLERANCE), [note]


@dataclass(frozen=True)
class _Job:
    limits: Limits
    device: torch.device
    progress: Progress

    def against_data_sets(self, model: ir.Model, data_sets: list[Path]) -> Report:
        self.progress("Converting", 0, 0)
        module = conversion.convert(model, device=self.device)
        signature = module.signature

        def all_feeds() -> list[Feeds]:
            return [read_data_set(path, signature).inputs for path in data_sets]

        judge, checks = Judge(read_flat(model), all_feeds, self.limits), []
        for done, path in enumerate(data_sets):
            self.progress("Running data sets", done, len(data_sets))
            data = read_data_set(path, signature)
            try:
                results = run_on_arrays(module, signature, data.inputs, self.device)
            except InputError as error:
                raise DataSetError(f"{data.name!r} does not fit the model. {error}") from error
            for name, actual in dict(zip(signature.output_names, results, strict=True)).items():
                if name in data.outputs:
                    checks.append(_check(judge, data, name, actual))
        return Report("", judge.criterion, tuple(checks), _unchecked(signature, checks))

    def against_onnxruntime(
        self, source: ir.Model, inputs: Inputs, dims: Dims | None, seed: int, by_node: bool
    ) -> Report:
        model = read_flat(source)
        signature = declared_signature(model.graph)
        given = inputs(signature) if callable(inputs) else inputs
        choices = candidates(signature, model.graph, given, dims, seed)
        outcome = compare_outputs(model, choices, self.limits, self.device, self.progress)
        notes = []
        if made := {name: value for name, value in outcome.feeds.items() if name not in given}:
            notes.append(f"Made up with seed {seed}: {described(made)}.")
        if outcome.random_nodes:
            notes.append(
                f"The model is random. Its {outcome.random_nodes} random node(s) are not checked: "
                "the rest is given onnxruntime's draws."
            )
        if outcome.blank:
            notes.append(
                f"Every value of {outcome.blank} is near zero or not finite on these inputs, so "
                "a match there shows little. Give real inputs, or compare node by node."
            )
        unchecked = () if outcome.failure else _unchecked(signature, list(outcome.checks))
        nodes = None
        if by_node:
            tolerance = self.limits.tolerance()
            nodes = compare_nodes(model, outcome.feeds, tolerance, self.device, self.progress)
        errors = outcome.errors.items()
        if errors and nodes is None:
            notes.append("--nodes tells a faulty operator from rounding that the model amplifies.")
        return Report(
            source="",
            criterion=outcome.criterion,
            checks=outcome.checks,
            unchecked=unchecked,
            notes=tuple(notes),
            failure=outcome.failure,
            nodes=nodes,
            is_rounding=bool(errors and nodes and all(nodes.explains(*each) for each in errors)),
        )


def _unchecked(signature: Signature, checks: list[Check]) -> tuple[str, ...]:
    checked = {check.output for check in checks}
    return tuple(name for name in signature.outputs if name not in checked)


def _check(judge: Judge, data: DataSet, name: str, actual: Any) -> Check:
    expected = data.outputs[name]
    if not (data.may_hold_labels and _is_label_for(expected, actual)):
        return judge.check(data.name, name, actual, expected)
    found, label = int(actual.argmax()), int(expected.argmax())
    is_clear = np.count_nonzero(actual == actual.max()) == 1  # Not a tie, and not NaN.
    problem = None if is_clear and found == label else f"the label is {label}"
    note = f"top class {found}" if is_clear else "no top class"
    return Check(data.name, name, None, problem, note)


def usable_device(name: torch.device | str) -> torch.device:
    device = conversion.usable_device(name)
    if device.type == "meta":
        raise InputError("Cannot run on the device 'meta', which holds no values.")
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
