"""Runs one piece of code on onnxruntime and on the stand-in."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from onnx2torch_bridge import runtime

ROOT = Path(__file__).parents[2]
RELU = "g (float[N,2] x) => (float[N,2] y, float[N,2] z) { y = Relu(x) z = Neg(x) }"
X = np.array([[1, -2], [-3, 4]], np.float32)


def model_bytes(text):
    header = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3, "acme": 1]>'
    return onnx.parser.parse_model(header + text).SerializeToString()


def session(ort, text=RELU, *args, **kwargs):
    return ort.InferenceSession(model_bytes(text), *args, **kwargs)


def plain(value):
    """A form that == compares exactly, types included."""
    if isinstance(value, np.ndarray):
        return ("array", str(value.dtype), value.shape, value.tolist())
    if isinstance(value, list | tuple):
        return (type(value).__name__, *map(plain, value))
    return value


def on_both(action):
    """Asserts that both give the same value, which it returns."""
    ours, theirs = action(runtime), action(onnxruntime)
    assert plain(ours) == plain(theirs), f"\n{ours}\n{theirs}"
    return ours


def error_on_both(action):
    """Asserts that both raise the error of one name, and returns the name."""

    def raised(ort):
        try:
            action(ort)
        except Exception as error:
            return type(error).__name__
        raise AssertionError(f"{ort.__name__} raised nothing")

    return on_both(raised)


def described(arguments):
    return [(each.name, each.type, each.shape) for each in arguments]


def python(*arguments, cwd, paths=(), timeout=300):
    search = [*map(str, (*paths, ROOT)), *filter(None, [os.environ.get("PYTHONPATH")])]
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(search)},
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def under_exec(*arguments, **options):
    return python("-m", "onnx2torch_bridge", "exec", *arguments, **options)
