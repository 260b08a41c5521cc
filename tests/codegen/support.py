"""Writes packages, and runs them where neither onnx nor the converter can be imported."""

import importlib.util
import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from onnx2torch_bridge import to_source

_NUMBERS = itertools.count()

RUNNER = """
import importlib, sys, traceback
absent = ["onnx", "onnx_ir", "onnxscript", "ml_dtypes", "onnx2torch_bridge"]
sys.modules.update(dict.fromkeys(absent))
import torch
results = {}
for name, inputs in torch.load("inputs.pt", weights_only=False).items():
    try:
        model = importlib.import_module(name).load()
        torch.manual_seed(0)
        with torch.no_grad():
            results[name] = list(model.state_dict()), model(*inputs)
    except Exception:
        results[name] = traceback.format_exc()
torch.save(results, "results.pt")
"""


class Batch:
    """Many packages in one folder, for one run of Python and one of ruff."""

    def __init__(self, folder):
        self.folder = folder
        self.packages, self.inputs, self.expected = {}, {}, {}

    def add(self, label, module, inputs):
        name = self.packages[label] = f"net{len(self.packages)}"
        to_source(module, self.folder / name)
        self.inputs[name] = inputs
        torch.manual_seed(0)
        with torch.no_grad():
            self.expected[name] = list(module.state_dict()), module(*inputs)

    def run(self):
        torch.save(self.inputs, self.folder / "inputs.pt")
        subprocess.run([sys.executable, "-B", "-c", RUNNER], cwd=self.folder, check=True)
        self.results = torch.load(self.folder / "results.pt", weights_only=False)
        return self

    def check(self, label):
        name = self.packages[label]
        assert not isinstance(self.results[name], str), self.results[name]
        (keys, actual), (expected_keys, expected) = self.results[name], self.expected[name]
        assert sorted(keys) == sorted(expected_keys)
        assert_identical(actual, expected)


def assert_identical(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, tuple | list):
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
    elif isinstance(expected, dict):
        assert_identical(list(actual.items()), list(expected.items()))
    elif isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.is_floating_point() or expected.is_complex():
            wide = torch.complex128 if expected.is_complex() else torch.float64
            torch.testing.assert_close(
                actual.to(wide), expected.to(wide), rtol=0, atol=0, equal_nan=True
            )
        else:
            assert torch.equal(actual, expected)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def imported(folder):
    name = f"generated{next(_NUMBERS)}"
    spec = importlib.util.spec_from_file_location(name, Path(folder) / "__init__.py")
    sys.modules[name] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return package


def written(module, folder):
    """The module, written as source and loaded from there."""
    to_source(module, folder)
    return imported(folder).load()


def assert_clean_under_ruff(folder, *options):
    pytest.importorskip("ruff")
    for command in (["check"], ["format", "--diff"]):
        arguments = [sys.executable, "-m", "ruff", *command, "--no-cache", *options, folder]
        done = subprocess.run(arguments, capture_output=True, text=True)
        assert done.returncode == 0, (done.stdout + done.stderr)[:6000]
