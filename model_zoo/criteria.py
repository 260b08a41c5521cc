"""What it takes for a file to match onnxruntime."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import numpy_helper

from onnx2torch_bridge import backend
from onnx2torch_bridge.compare import Tolerance
from onnx2torch_bridge.conversion import convert
from onnx2torch_bridge.validation.data_sets import DataSet, read_data_set
from onnx2torch_bridge.validation.layout import open_layout
from onnx2torch_bridge.validation.report import Check, Report
from onnx2torch_bridge.validation.sessions import open_session
from onnx2torch_bridge.validation.verification import Judge, run_checks, verify, within

from .oracle import Feeds, answers
from .recipes import kokoro
from .recipes.language import next_step

Criterion = Callable[[Path, str], Report]
"""Takes a folder and a device."""

DECODED_TOKENS = 20
NUDGED_COPIES = 3
SLACK = 4
"""In cosine distance, so twice the angle."""
FARTHEST = 0.1
"""However unsteady onnxruntime is. An output of all zeros is at 0.5."""


def default_tolerance(folder: Path, device: str) -> Report:
    return verify(folder, device=device)


def same_tokens(folder: Path, device: str) -> Report:
    """The default tolerance, and a greedy decode in which each side keeps its own KV cache."""
    report = verify(folder, device=device)
    model = folder / "model.onnx"
    ours, session = backend.prepare(model, device), open_session(model)
    signature = ours.module.signature
    prompt = read_data_set(folder / "test_data_set_0", signature).inputs
    actual = _decode(lambda f: dict(zip(signature.output_names, ours.run(f), strict=True)), prompt)
    expected = _decode(lambda feeds: answers(session, feeds), prompt)
    problem = None if actual == expected else f"tokens {actual}, expected {expected}"
    check = Check("greedy decode", "tokens", None, problem, f"{DECODED_TOKENS} tokens")
    return replace(report, checks=(*report.checks, check))


def _decode(run: Callable[[Feeds], dict[str, Any]], feeds: Feeds) -> list[int]:
    tokens = []
    for _ in range(DECODED_TOKENS):
        feeds = next_step(feeds, run(feeds))
        tokens.append(int(feeds["input_ids"].item()))
    return tokens


def as_near_as_onnxruntime(folder: Path, device: str) -> Report:
    """For files that amplify last-bit differences, so that no two runtimes agree closely.

    An output outside the default tolerance passes if its cosine distance from onnxruntime's is at
    most SLACK times onnxruntime's own, when it optimises or its weights move by one last bit.
    """
    with open_layout(folder) as layout:
        module = convert(layout.model, device=device)
        data_sets = [read_data_set(path, module.signature) for path in layout.data_sets]
        yardsticks = dict.fromkeys(module.signature.outputs, 0.0)
        for session in _other_onnxruntimes(layout.model):
            for data in data_sets:
                for name, value in answers(session, data.inputs).items():
                    if value.shape == data.outputs[name].shape:
                        own = distance(value, data.outputs[name])
                        yardsticks[name] = max(yardsticks[name], own)
        judge = by_distance(yardsticks)
        checks = tuple(run_checks(module, layout.data_sets, judge, torch.device(device)))
    return Report(str(folder), f"cosine distance within {SLACK} x onnxruntime's own", checks)


def by_distance(yardsticks: dict[str, float]) -> Judge:
    strictly = within(Tolerance())

    def judge(data: DataSet, name: str, actual: Any) -> Check:
        check = strictly(data, name, actual)
        if check.matches or check.largest_error == np.inf:
            return check
        ours = distance(actual, data.outputs[name])
        problem = (
            None if ours <= min(SLACK * yardsticks[name], FARTHEST) else "too far from onnxruntime"
        )
        note = f"cosine distance {ours:.1e}, onnxruntime's own {yardsticks[name]:.1e}"
        return replace(check, problem=problem, note=note)

    return judge


def distance(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """1 - cosine for vectors of one length. Unlike the cosine, it also sees a wrong scale."""
    a, e = actual.astype(np.float64), expected.astype(np.float64)
    return float(np.square(a - e).sum() / max(2 * np.square(e).sum(), np.finfo(float).tiny))


def _other_onnxruntimes(model: Path) -> Iterator[Any]:
    yield open_session(model, optimised=True)
    for seed in range(NUDGED_COPIES):
        with tempfile.TemporaryDirectory() as scratch:
            _nudge(model, Path(scratch, "model.onnx"), np.random.default_rng(seed))
            yield open_session(Path(scratch, "model.onnx"))


def _nudge(model: Path, target: Path, random: np.random.Generator) -> None:
    """Moves each fractional weight to a neighbouring float. Scalars, which may be exponents or
    factors of a size, stay."""
    proto = onnx.load(model)
    for tensor in proto.graph.initializer:
        if tensor.data_type in (tensor.FLOAT, tensor.FLOAT16) and np.prod(tensor.dims) > 8:
            values = numpy_helper.to_array(tensor)
            towards = np.array([-np.inf, np.inf], values.dtype)[
                random.integers(2, size=values.shape, dtype=np.uint8)
            ]
            moved = np.where(values == np.round(values), values, np.nextafter(values, towards))
            tensor.CopyFrom(numpy_helper.from_array(moved, tensor.name))
    onnx.save(proto, target)


def kokoro_in_parts(name: str, criterion: Criterion, folder: Path, device: str) -> Report:
    """The cut file by the criterion, and the published one node by node."""
    report = criterion(folder, device)
    whole = verify(kokoro.published(name), inputs=kokoro.inputs(), nodes=True, device=device)
    assert whole.nodes is not None
    problem = None if whole.matches else " ".join(whole.lines())
    note = f"{len(whole.nodes.checks)} nodes, each within {whole.nodes.largest_isolated:.1e}"
    check = Check("published file", "nodes", None, problem, note)
    return replace(report, checks=(*report.checks, check))
