"""Real models, against the outputs that came with them or onnxruntime's."""

import pytest

from onnx2torch_bridge.validation.verification import verify
from tests.helpers import shared, shared_folders


@pytest.mark.parametrize("folder", shared_folders("zoo", "models", "cases"))
def test_matches_its_data_sets(folder):
    report = verify(folder)
    assert report.matches, report
    assert not report.unchecked


def test_the_opset_1_mnist_reads_its_digits():
    report = verify(shared("zoo/archives/mnist-opset1.tar.gz"))
    assert report.matches
    assert [check.note for check in report.checks] == [f"top class {n}" for n in (5, 0, 4)]


def test_the_int8_shufflenet_archive_is_reported_as_a_mismatch():
    """Its stored output came from a CPU on which onnxruntime's 8-bit sums saturate."""
    report = verify(shared("zoo/archives/shufflenet-v2-12-int8.tar.gz"))
    assert not report.matches
    assert report.largest_error == pytest.approx(4.1, abs=0.1)
