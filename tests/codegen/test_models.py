"""Real models and the standard's cases give the converted module's answers, bit for bit.

SOURCE_CASE_STEP=1 takes every one of the standard's cases, in place of a sample.
"""

import os
import warnings

import onnx
import pytest
import torch
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import onnx2torch_bridge as bridge
from onnx2torch_bridge.reading.arrays import torch_inputs
from onnx2torch_bridge.validation.data_sets import read_data_set
from tests.codegen.support import Batch, assert_clean_under_ruff
from tests.conformance.suite import EXPECTED_FAILURES
from tests.helpers import MINILM, hub_file, shared_folders

FOLDERS = shared_folders("zoo", "models", "cases")
STEP = int(os.environ.get("SOURCE_CASE_STEP", 20))


def add(batch, label, source, feeds):
    module = bridge.convert(source)
    named = torch_inputs(module.signature, feeds(module.signature), torch.device("cpu"))
    batch.add(label, module, [named.get(name) for name in module.signature.inputs])


def as_numpy(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    batch = Batch(tmp_path_factory.mktemp("packages"))
    for folder in filter(None, (each.values[0] for each in FOLDERS)):
        data = folder / "test_data_set_0"
        add(batch, folder, folder / "model.onnx", lambda s, d=data: read_data_set(d, s).inputs)
    try:
        ids = torch.tensor([[101, 7592, 2088, 102], [101, 2742, 102, 0]])
        batch.add(MINILM, bridge.convert(hub_file(MINILM)), [ids, (ids > 0).long(), ids * 0])
    except pytest.skip.Exception:
        pass  # Its own test says why.
    with warnings.catch_warnings(action="ignore"):
        cases = sorted(load_model_tests(kind="node"), key=lambda case: case.name)
    for case in cases[::STEP]:
        if case.name not in EXPECTED_FAILURES:
            inputs = list(map(as_numpy, case.data_sets[0][0]))
            add(batch, case.name, case.model, lambda _, inputs=inputs: inputs)
    return batch.run()


@pytest.mark.parametrize("folder", FOLDERS)
def test_shared_model(batch, folder):
    batch.check(folder)


def test_minilm_is_one_layer_class_in_a_loop(batch):
    hub_file(MINILM)
    batch.check(MINILM)
    text = (batch.folder / batch.packages[MINILM] / "model.py").read_text()
    assert "nn.ModuleList(Layer() for _ in range(6))" in text
    assert "for layer in self.layer:\n            x = layer(x, " in text


def test_node_cases(batch):
    names = [label for label in batch.packages if str(label).startswith("test_")]
    assert len(names) > 1500 // STEP
    failures = {}
    for name in names:
        try:
            batch.check(name)
        except AssertionError as error:
            failures[name] = str(error)[-400:]
    assert not failures


def test_clean_under_ruff(batch):
    assert_clean_under_ruff(batch.folder)


def test_no_pickles_and_no_paths(batch):
    for file in batch.folder.glob("*/**/*.*"):
        assert file.suffix in (".py", ".toml", ".safetensors")
        if file.suffix == ".py":
            text = file.read_text()
            assert str(batch.folder) not in text and bridge.__path__[0] not in text
