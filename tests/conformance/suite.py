"""The standard's own cases, generated and judged by onnx.backend.test."""

import tomllib
import warnings
from pathlib import Path

import pytest
from onnx.backend.test import BackendTest

_GROUPS = tomllib.loads((Path(__file__).parent / "expected_failures.toml").read_text())["failures"]
EXPECTED_FAILURES = {name: group["why"] for group in _GROUPS for name in group["cases"]}
RANDOM_CASES = {name for group in _GROUPS if group.get("random") for name in group["cases"]}
_UNSURE = {
    name for group in _GROUPS if group.get("depends_on_processor") for name in group["cases"]
}


def cases(backend, *categories):
    """By name, a function that runs the case on the CPU and judges the result."""
    with warnings.catch_warnings(action="ignore"):
        suites = BackendTest(backend, __name__).test_cases
    return {
        name.removesuffix("_cpu"): getattr(suites[category](name), name)
        for category in categories
        for name in dir(suites[category])
        if name.startswith("test_") and name.endswith("_cpu")
    }


def parameters(names):
    return [pytest.param(name, marks=_marks(name)) for name in names]


def _marks(name):
    reason = EXPECTED_FAILURES.get(name)
    return [pytest.mark.xfail(reason=reason, strict=name not in _UNSURE)] if reason else []
