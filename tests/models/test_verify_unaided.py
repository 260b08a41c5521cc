"""Real models against onnxruntime, on inputs that verify makes up."""

import pytest

import onnx2torch_bridge as bridge
from model_zoo.tf32 import needed_atol
from onnx2torch_bridge.compare import Tolerance
from onnx2torch_bridge.validation.tf32 import TF32_TOLERANCE
from tests.helpers import MINILM, PIPER, hub_file, shared, shared_folders


@pytest.mark.parametrize("folder", shared_folders("models"))
def test_shared_models(folder):
    report = bridge.verify(folder / "model.onnx", seed=0, nodes=True)
    assert report.matches and report.outputs_match, report


def test_piper_with_its_noise_on():
    report = bridge.verify(hub_file(PIPER), dims={"batch": 1, "phonemes": 8})
    assert report.matches and "random" in report.notes[1], report


@pytest.mark.exhaustive
def test_int8_minilm_is_right_node_by_node():
    report = bridge.verify(hub_file(MINILM.replace("model.", "model_quantized.")), nodes=True)
    assert report.nodes.largest_isolated < 1e-5 and not report.nodes.faults, report
    assert len(report.nodes.checks) > 600


def test_the_tf32_tolerance_covers_a_model_that_needs_it():
    assert Tolerance.atol < needed_atol(shared("models/ppocr-v4-det")) < TF32_TOLERANCE.atol
