"""The signature follows edits, and costs nothing until there is one."""

import copy
import io

import pytest
import torch
from torch import nn

import onnx2torch_bridge as bridge
from onnx2torch_bridge.module import edits


@pytest.fixture(scope="module")
def source():
    file = io.BytesIO()
    original = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Conv2d(4, 5, 1))
    names = {"input_names": ["x"], "output_names": ["y"]}
    axes = {name: {0: "n", 2: "h", 3: "w"} for name in "xy"}
    torch.onnx.export(
        original, torch.ones(1, 3, 4, 4), file, dynamo=False, dynamic_axes=axes, **names
    )
    return file.getvalue()


def shape(model):
    return model.signature.outputs["y"].shape


def test_an_unedited_model_is_not_run(source, monkeypatch):
    monkeypatch.delattr(edits, "_examine")
    model, file = bridge.convert(source), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    others = [copy.deepcopy(model).half().train(), torch.load(file, weights_only=False)]
    assert {shape(each) for each in (model, *others)} == {("n", 5, "h", "w")}


def test_each_edit_shows(source):
    model = bridge.convert(source)
    model[2] = nn.Conv2d(4, 7, 1)
    assert shape(model) == ("n", 7, "h", "w")
    assert model.signature.bind({"x": (3, 3, 8, 9)}) == {"y": (3, 7, 8, 9)}
    model[2].stride = (2, 1)
    assert shape(model) == ("n", 7, None, "w")
    model[2] = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
    assert shape(model) == ("n", 2)
    assert shape(copy.deepcopy(model)) == ("n", 2)
    assert str(model.half().signature.outputs["y"]) == "float16[n, 2]"


def test_a_size_that_cannot_be_confirmed_is_unknown(source, capfd):
    model = bridge.convert(source)
    model[0] = nn.Conv2d(3, 6, 1)
    assert shape(model) == ("n", None, "h", "w")
    assert not capfd.readouterr().err


def test_reading_it_changes_nothing(source):
    model, seen = bridge.convert(source), []
    model[2] = nn.Sequential(nn.Conv2d(4, 7, 1), nn.BatchNorm2d(7))
    model[2].register_forward_hook(lambda *call: seen.append(call))
    before = copy.deepcopy(model.train().state_dict())
    assert shape(model) == ("n", 7, "h", "w")
    assert not seen and model[2][1].training
    torch.testing.assert_close(model.state_dict(), before)
