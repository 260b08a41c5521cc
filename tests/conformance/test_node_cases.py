"""The standard's node cases and simple models, through the backend."""

import pytest

from onnx2torch_bridge import backend
from tests.conformance.suite import EXPECTED_FAILURES, cases, parameters

CASES = cases(backend, "OnnxBackendNodeModelTest", "OnnxBackendSimpleModelTest")


@pytest.mark.parametrize("name", parameters(CASES))
def test_case(name):
    CASES[name]()


def test_every_expected_failure_names_a_case():
    assert not EXPECTED_FAILURES.keys() - CASES.keys()
