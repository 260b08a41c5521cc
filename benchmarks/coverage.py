"""What each contestant can do at all. Nothing is timed, so they all work at once."""

import io
import tempfile
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import onnx2torch_bridge as bridge
from onnx2torch_bridge.reading.arrays import numpy_outputs, torch_inputs
from onnx2torch_bridge.reading.signature import Signature

from .contestants import RUNTIME, Subject, bind, check_available, listed, load, tensors
from .judging import Question
from .models import Model
from .records import Outcome, Record
from .workers import Settings, Worker, alone

NODE_CASES = "node cases"
MATCHES = "right answer"
_SETTINGS = Settings(patience=180)


def node_cases(contestants: Sequence[str]) -> list[Record]:
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in load_model_tests(kind="node") if not _is_random(case.name)]
    with tempfile.TemporaryDirectory() as scratch:
        trials = []
        for case in cases:
            assert case.model
            file = Path(scratch, f"{case.name}.onnx")
            file.write_bytes(case.model.SerializeToString())
            trials.append((file, bridge.inspect(file).signature, replace(case, model=None)))

        def count(contestant: str) -> Record:
            place = ("standard", NODE_CASES, f"of {len(cases):,}", contestant)
            try:
                check_available(contestant, Subject(file), "cpu")
            except Outcome as outcome:
                return outcome.record(*place)
            return Record(*place, _count_passes(contestant, trials))

        with ThreadPoolExecutor() as pool:
            return list(pool.map(count, contestants))


def _is_random(name: str) -> bool:
    """Their expected values are draws from numpy's generator."""
    return name.startswith(("test_bernoulli", "test_training_dropout")) and "zero_ratio" not in name


def _count_passes(contestant: str, trials: Sequence[tuple[Path, Signature, TestCase]]) -> int:
    passed, remaining = 0, list(trials)
    while remaining:  # A crash costs one case, and a new process takes the rest.
        with Worker(replace(_SETTINGS, patience=30)) as worker:
            while remaining and worker.is_alive():
                try:
                    worker.call(pass_case, contestant, *remaining.pop())
                except Outcome:
                    continue
                passed += 1
    return passed


def pass_case(contestant: str, file: Path, signature: Signature, case: TestCase) -> None:
    """Every converter gets the same tensors, and is judged by the standard's own comparison."""
    loaded = load(contestant, Subject(file))
    for inputs, expected in case.data_sets or ():
        feeds = dict(zip(signature.inputs, map(_array, inputs), strict=False))
        if contestant == RUNTIME:
            actual = loaded.run(None, feeds)
        else:
            with torch.no_grad():
                results = loaded(*torch_inputs(signature, feeds, torch.device("cpu")).values())
            actual = numpy_outputs(signature, results if len(expected) == 1 else listed(results))
        Runner.assert_similar_outputs(list(map(_array, expected)), actual, case.rtol, case.atol)


def _array(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def abilities(model: Model, contestants: Sequence[str]) -> list[Record]:
    subject, question = model.subject(), model.question(next(iter(model.inputs)))

    def attempt(contestant: str, ability: str) -> Record:
        place = ("coverage", model.name, ability, contestant)
        try:
            check_available(contestant, subject, "cpu")
            alone(_SETTINGS, _answer_through, ability, contestant, subject, question)
        except Outcome as outcome:
            return outcome.record(*place)
        return Record(*place, 1)

    def attempts(contestant: str) -> list[Record]:
        first = attempt(contestant, MATCHES)
        if first.status != "ok" or contestant == RUNTIME:
            return [first]
        return [first, *(attempt(contestant, ability) for ability in ABILITIES)]

    with ThreadPoolExecutor() as pool:
        return [record for records in pool.map(attempts, contestants) for record in records]


def _answer_through(ability: str, contestant: str, subject: Subject, question: Question) -> None:
    loaded = load(contestant, subject)
    with torch.no_grad():
        if ability != MATCHES:
            loaded = ABILITIES[ability](loaded, tensors(question.feeds))
        question.check(contestant, bind(loaded, question.feeds)())


def _pickled(module: torch.nn.Module, _: object) -> Any:
    saved = io.BytesIO()
    torch.save(module, saved)
    saved.seek(0)
    return torch.load(saved, weights_only=False)


ABILITIES: dict[str, Callable[[torch.nn.Module, tuple[torch.Tensor, ...]], Any]] = {
    "torch.compile(fullgraph=True)": lambda m, _: torch.compile(m, fullgraph=True, backend="eager"),
    "torch.export": lambda module, arguments: torch.export.export(module, arguments).module(),
    "pickling": _pickled,
}
