"""The standard's own cases, generated and judged by onnx.backend.test."""

import tomllib
import warnings
from pathlib import Path

import pytest
from onnx.backend.test import BackendTest

from onnx2torch_bridge import backend

EXPECTED_FAILURES = tomllib.loads((Path(__file__).parent / "expected_failures.toml").read_text())

with warnings.catch_warnings(action="ignore"):
    _suites = BackendTest(backend, __name__).test_cases

CASES = {
    name.removesuffix("_cpu"): suite(name)
    for suite in (_suites["OnnxBackendNodeModelTest"], _suites["OnnxBackendSimpleModelTest"])
    for name in dir(suite)
    if name.startswith("test_") and name.endswith("_cpu")
}


def _parameter(name):
    reason = EXPECTED_FAILURES.get(name)
    return pytest.param(name, marks=[pytest.mark.xfail(reason=reason)] if reason else [])


@pytest.mark.parametrize("name", [_parameter(name) for name in CASES])
def test_case(name):
    getattr(CASES[name], f"{name}_cpu")()


def test_every_expected_failure_names_a_case():
    assert not EXPECTED_FAILURES.keys() - CASES.keys()
