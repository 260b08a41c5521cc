"""Real models go back to ONNX, and onnxruntime cannot tell them from their sources."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

import onnx2torch_bridge as bridge
from onnx2torch_bridge.compare import Tolerance
from tests.helpers import (
    MINILM,
    PIPER,
    assert_same,
    hub_file,
    ints,
    passes_checker,
    run_onnxruntime,
    shared_folders,
)


def check_round_trip(source, all_feeds, folder):
    module, path = bridge.convert(source), folder / "exported.onnx"
    bridge.export(module, path)
    assert passes_checker(path) or not passes_checker(source)
    for feeds in all_feeds:
        assert_same(run_onnxruntime(path, feeds), run_onnxruntime(source, feeds), Tolerance())
    assert bridge.inspect(path).signature.inputs == module.signature.inputs


def doubled(feeds, signature):
    """Doubles the free sizes. Silero's window and PaddleOCR's line height are only declared so."""
    free = {name: [not isinstance(s, int) for s in signature.inputs[name].shape] for name in feeds}
    if "sr" in feeds:
        free["input"][1] = False
    if "x" in feeds and feeds["x"].shape[1:3] == (3, 48):
        free["x"][2] = False
    return {
        name: np.tile(x, [1 + f for f in free[name]]) if x.ndim else x for name, x in feeds.items()
    }


@pytest.mark.parametrize("folder", shared_folders("zoo", "models", "cases"))
def test_shared_models(folder, tmp_path):
    signature = bridge.inspect(folder / "model.onnx").signature
    tensors = map(onnx.load_tensor, sorted(folder.glob("test_data_set_0/input_*.pb")))
    feeds = {
        tensor.name or name: onnx.numpy_helper.to_array(tensor)
        for name, tensor in zip(signature.inputs, tensors, strict=True)
    }
    check_round_trip(folder / "model.onnx", [feeds, doubled(feeds, signature)], tmp_path)


def tokens(batch, length):
    ids = np.random.default_rng(0).integers(1000, 9000, (batch, length))
    mask = (np.arange(length) < length - np.arange(batch)[:, None]).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}


@pytest.mark.parametrize("address", [MINILM, MINILM.replace("model.", "model_quantized.")])
def test_minilm(address, tmp_path):
    check_round_trip(hub_file(address), [tokens(1, 5), tokens(3, 17)], tmp_path)


@pytest.mark.exhaustive
def test_piper(tmp_path):
    all_feeds = [
        {"input": ints(range(3, 3 + n)), "input_lengths": ints(n), "scales": np.float32([0, 1, 0])}
        for n in (6, 11)
    ]
    check_round_trip(hub_file(PIPER), all_feeds, tmp_path)


def test_onnxruntime_fuses_the_exported_minilm_as_it_does_the_source(tmp_path):
    def fused(path):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(tmp_path / "fused.onnx")
        onnxruntime.InferenceSession(path, options)
        return Counter(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)

    bridge.export(bridge.convert(hub_file(MINILM)), tmp_path / "exported.onnx")
    ours, source = fused(tmp_path / "exported.onnx"), fused(hub_file(MINILM))
    assert (ours["LayerNormalization"], ours["BiasGelu"]) == (13, 6)
    assert ours["Attention"] + ours["FusedMatMul"] == 6
    assert ours.total() <= source.total()
