"""Real models through optimize()."""

import numpy as np
import pytest
import torch

import onnx2torch_bridge as bridge
from onnx2torch_bridge.compare import Tolerance
from onnx2torch_bridge.optimizing.optimization import optimize
from onnx2torch_bridge.validation.data_sets import read_data_set
from tests.helpers import (
    MINILM,
    PIPER,
    assert_same,
    hub_file,
    ints,
    run_onnxruntime,
    shared,
    shared_folders,
)
from tests.optimizing.support import CALLS, cosine, run


@pytest.mark.parametrize("folder", shared_folders("zoo", "models", "cases"))
def test_matches_its_data_sets(folder):
    fast = optimize(bridge.convert(folder / "model.onnx"))
    sets = [read_data_set(path, fast.signature) for path in sorted(folder.glob("test_data_set_*"))]
    assert sets
    for data in (each for each in sets for _ in range(CALLS)):
        results = dict(zip(fast.signature.output_names, run(fast, data.inputs), strict=True))
        for name, expected in data.outputs.items():
            if "int8" in folder.name:  # Rounding activations amplifies last-bit differences.
                assert cosine(results[name], expected) > 0.999
            else:
                assert_same(results[name], expected, Tolerance())


def _sentences(batch, length, seed):
    ids = np.random.default_rng(seed).integers(1000, 9000, (batch, length))
    mask = np.arange(length) < length - seed - np.arange(batch)[:, None]
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": ids * 0}


def test_minilm_at_two_sizes():
    path = hub_file(MINILM)
    fast = optimize(bridge.convert(path))
    for size in ((1, 16), (3, 60)):
        for feeds in (_sentences(*size, seed) for seed in range(CALLS)):
            assert_same(run(fast, feeds), run_onnxruntime(path, feeds), Tolerance())


def _phonemes(text):
    return {
        "input": ints(1, *(number for sound in text for number in (0, sound)), 0, 2)[None],
        "input_lengths": ints(2 * len(text) + 3),
        "scales": np.array([0, 1, 0], np.float32),
    }


@pytest.mark.exhaustive
def test_piper_at_two_sizes():
    path = hub_file(PIPER)
    fast = optimize(bridge.convert(path))
    hello, world = (20, 59, 24, 120, 27, 100), (35, 120, 62, 122, 24, 17)
    for text in (hello, world, (*hello, 3, *world)):
        expected = run_onnxruntime(path, _phonemes(text))
        for _ in range(CALLS):
            assert_same(run(fast, _phonemes(text)), expected, Tolerance())


@pytest.mark.parametrize("name", ["ppocr-v4-rec", "ppocr-v4-det", "ultraface-320", "silero-vad"])
def test_bfloat16_stays_close(name):
    folder = shared(f"models/{name}")
    fast = optimize(bridge.convert(folder / "model.onnx"), dtype=torch.bfloat16)
    data = read_data_set(folder / "test_data_set_0", fast.signature)
    for output, result in zip(fast.signature.output_names, run(fast, data.inputs), strict=True):
        assert cosine(result, data.outputs[output]) >= 0.999
