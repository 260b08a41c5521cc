"""Runs models through optimize(), often enough to take every path."""

import numpy as np
import torch

import onnx2torch_bridge as bridge
from onnx2torch_bridge.optimizing.optimization import optimize
from onnx2torch_bridge.optimizing.replay.listing import name_of
from onnx2torch_bridge.optimizing.replay.segment import Segment
from onnx2torch_bridge.reading.arrays import run_on_arrays
from tests.helpers import TIGHT, assert_same, run_onnxruntime

CALLS = 3
"""The first call runs the general code, the second is recorded, and the third is replayed."""


def run(module, feeds):
    return run_on_arrays(module, module.signature, feeds, torch.device("cpu"))


def cosine(actual, expected):
    a, e = (np.asarray(each).astype(np.float64).ravel() for each in (actual, expected))
    return a @ e / np.linalg.norm(a) / np.linalg.norm(e)


def step_names(fast):
    return [name for step in fast.program.steps() if (name := name_of(step.function)) != "Release"]


def segments(fast):
    called = (step.function for step in fast.program.listing.steps)
    return [each for each in called if isinstance(each, Segment)]


def assert_optimizes(model, feeds, tolerance=TIGHT, **options):
    """Against onnxruntime, with other floats on each call. Returns the optimized module."""
    fast = optimize(bridge.convert(model), **options)
    for call in range(CALLS):
        given = {
            name: array * (1 - call * 0.75) if array.dtype.kind == "f" and array.ndim else array
            for name, array in feeds.items()
        }
        assert_same(run(fast, given), run_onnxruntime(model, given), tolerance)
    return fast
