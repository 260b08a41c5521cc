"""The standard's node cases give the same answers through optimize() as without it."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.loader import load_model_tests
from torch import fx, nn

import onnx2torch_bridge as bridge
from onnx2torch_bridge.compare import Tolerance, compare
from onnx2torch_bridge.optimizing.flattening import Flattener
from onnx2torch_bridge.optimizing.optimization import optimize
from onnx2torch_bridge.optimizing.replay.listing import leaves
from onnx2torch_bridge.optimizing.value_types import infer_types, type_of
from onnx2torch_bridge.reading.tensors import from_numpy
from tests.optimizing.support import run

PARTS = 8

with warnings.catch_warnings(action="ignore"):
    CASES = [case for case in load_model_tests(kind="node") if "_expanded" not in case.name]


def _array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _reversed(value):
    """Other data of the same shape, so that a value that a recording baked in shows."""
    is_array = isinstance(value, np.ndarray) and value.ndim
    return value.ravel()[::-1].reshape(value.shape).copy() if is_array else value


def _seeded(module, inputs):
    torch.manual_seed(0)
    return run(module, inputs)


def _problems(case):
    inputs = [_array(value) for value in case.data_sets[0][0]]
    model = bridge.convert(case.model)
    fast = optimize(model)
    for call, given in enumerate([inputs, inputs, inputs, list(map(_reversed, inputs))]):
        try:
            expected = _seeded(model, given)
        except bridge.BridgeError:
            assert call == 3, "only the reversed inputs may be invalid"
            return
        difference = compare(_seeded(fast, given), expected, Tolerance(1e-3, 1e-5))
        if not difference.matches:
            yield f"{case.name}, call {call}: {difference.problem}"


@pytest.mark.parametrize("part", range(PARTS))
def test_node_cases(part, monkeypatch):
    # Most cases are one node, which is otherwise not worth recording.
    monkeypatch.setattr("onnx2torch_bridge.optimizing.replay.program._SHORTEST_SEGMENT", 0)
    assert not [problem for case in CASES[part::PARTS] for problem in _problems(case)]


@pytest.mark.parametrize("cases", [CASES[::7], pytest.param(CASES, marks=pytest.mark.exhaustive)])
def test_inferred_types_are_those_of_the_results(cases):
    wrong, known = [], 0
    for case in cases:
        graph = Flattener(lambda body: nn.Identity()).flatten(bridge.convert(case.model))
        infer_types(graph)
        results = leaves(graph.output_node().args)
        for result, expected in zip(results, map(_array, case.data_sets[0][1]), strict=False):
            dtype, rank = type_of(result)
            if isinstance(result, fx.Node) and isinstance(expected, np.ndarray):
                known += None not in (dtype, rank)
                if rank not in (None, expected.ndim) or (
                    dtype and dtype != from_numpy(expected).dtype
                ):
                    wrong.append((case.name, dtype, rank))
    assert not wrong
    assert known > len(cases) / 2
