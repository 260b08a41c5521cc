"""The scripts in examples/, run as a user would run them."""

import os
import runpy
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import sklearn.datasets
from PIL import Image

from tests.helpers import MINILM, hub_file, shared

EXAMPLES = Path(__file__).parents[2] / "examples"
PHOTOGRAPHS = Path(sklearn.datasets.__file__).parent / "images"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a script in an empty folder, and gives the percentages that it prints, by name."""

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        lines = (line.split(": ") for line in capsys.readouterr().out.splitlines())
        return {name: float(share.removesuffix("%")) for name, share in lines}

    monkeypatch.chdir(tmp_path)
    return run


def test_digits(run):
    accuracy = run("digits.py")
    assert 50 < accuracy["trained"] == accuracy["converted"] < accuracy["retrained"]
    assert accuracy["retrained"] > 97
    assert accuracy["transferred"] > 93


def test_lora(run):
    original = onnx.load(hub_file(MINILM))
    accuracy = run("lora.py")
    assert accuracy["before"] <= 50
    assert accuracy["adapted"] == accuracy["exported"] == 100
    tuned = onnx.load("minilm-lora.onnx")
    assert tuned.opset_import[0].version == 11
    assert tuned.graph.input == original.graph.input


@pytest.mark.exhaustive
def test_lora_on_4_bits(run):
    if not (folder := os.environ.get("SMOLLM2_INT4")):
        pytest.skip("set SMOLLM2_INT4 to the folder that the example's first command writes")
    assert run("lora_int4.py", folder) == {"before": 0, "adapted": 100, "exported": 100}
    original = onnx.load(Path(folder) / "model.onnx", load_external_data=False)
    counts = [
        sum(node.op_type == "MatMulNBits" for node in each.graph.node)
        for each in (original, onnx.load("smollm2-lora.onnx"))
    ]
    assert counts[0] == counts[1] > 0


def test_super_resolution_beats_bicubic(run):
    model = shared("zoo/super-resolution-10/model.onnx")
    # scikit-learn's photograph is 427 pixels high, so it is mirrored to fill 672.
    pixels = np.array(Image.open(PHOTOGRAPHS / "china.jpg"))
    truth = Image.fromarray(np.pad(pixels, [(0, 245), (0, 32), (0, 0)], "reflect"))
    truth.save("photograph.png")
    run("super_resolution.py", model, "photograph.png")
    candidates = (Image.open("enlarged.png"), truth.resize((224, 224)).resize(truth.size))
    ours, bicubic = (np.square(np.float32(each) - np.float32(truth)).mean() for each in candidates)
    assert ours < bicubic


def test_classification(run):
    hub_file("hf://timm/resnet18.a1_in1k/model.safetensors")
    found = run("classify.py", PHOTOGRAPHS / "china.jpg")
    assert found.keys() & {"palace", "stupa, tope", "monastery"}, found
    assert run("classify.py", PHOTOGRAPHS / "china.jpg", "--model", "resnet18.onnx") == found
