"""Whole models, from both exporters, against their true weights."""

import onnx
import pytest
import torch

import onnx2torch_bridge as bridge
from tests.helpers import hub_file
from tests.models import architectures
from tests.recovery import pretrained
from tests.recovery.checks import assert_restored, nameless, scrambled

NOT_EXPORTED = ("pooler", "mask_token")
IN_CI = {("resnet", False), ("gpt2", False), ("bert", False)}


def case(name, dynamo):
    marks = () if (name, dynamo) in IN_CI else pytest.mark.exhaustive
    return pytest.param(name, dynamo, marks=marks, id=f"{name}-{'dynamo' if dynamo else 'script'}")


@pytest.mark.parametrize(
    ("name", "dynamo"),
    [case(name, dynamo) for name in architectures.ARCHITECTURES for dynamo in (False, True)],
)
def test_small_architectures(name, dynamo, tmp_path):
    original, inputs = architectures.original(name), architectures.ARCHITECTURES[name].inputs
    path = architectures.exported(name, dynamo, tmp_path / "model.onnx")
    for source in (path, nameless(onnx.load(path))):
        module = scrambled(original)
        report = bridge.load_weights(module, source, inputs())
        assert_restored(module, original, report, left=NOT_EXPORTED)
        torch.testing.assert_close(module(*inputs(3)), original(*inputs(3)), rtol=1e-3, atol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dynamo", [False, True], ids=["script", "dynamo"])
@pytest.mark.parametrize("name", pretrained.PRETRAINED)
def test_pretrained_models(name, dynamo, tmp_path):
    repository, load, make_inputs = pretrained.PRETRAINED[name]
    hub_file(f"hf://{repository}/config.json")
    original, inputs = load(repository).eval(), make_inputs()
    path = pretrained.exported(original, inputs, tmp_path / "model.onnx", dynamo)
    module = scrambled(original)
    report = bridge.load_weights(module, path, inputs)
    assert_restored(module, original, report, left=NOT_EXPORTED)
