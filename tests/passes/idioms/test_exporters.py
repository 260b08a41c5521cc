"""Files that the real exporters of Keras and Flax wrote."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx2torch_bridge as bridge
from onnx2torch_bridge.passes import pipeline
from tests.helpers import assert_same, floats, run_onnxruntime, shared
from tests.passes.test_fusions import called

EXPORTS = Path(__file__).with_name("exports")
LEFTOVERS = {"Sqrt", "MatMul", "Gemm", "Einsum", "ReduceMean", "ReduceSum", "BatchNormalization"}
ATTENTION = ("query", "key", "value", "attention_output")
PROJECTIONS = [f"multi_head_attention.{name}" for name in ATTENTION]
# How many numbers train, and the layers.
MODELS = {
    "keras-cross": (224, {"Linear": 4, "Attention": 1}),
    "keras-masked": (148, {"Linear": 4, "Attention": 1}),
    "keras-images": (110, {"Linear": 1, "LayerNorm": 1, "GroupNorm": 1, "RMSNorm": 1}),
    "keras-sequences": (138 + 12, {"Conv1d": 1, "LayerNorm": 1}),  # ONNX's LSTM has two biases.
    "keras-twice": (44, {"Linear": 2, "GroupNorm": 2}),
    # Its attention is masked by a Where, which no fused kernel equals.
    "flax-layers": (355, {"Linear": 5, "LayerNorm": 2, "GroupNorm": 1, "Einsum": 2}),
    "keras-mha": (3075, {"Linear": 7, "LayerNorm": 2, "Attention": 1, "Embedding": 1}),
    "keras-lstm": (1447 + 48, {"Linear": 1, "Embedding": 1, "Add": 0}),
    "keras-cnn": (2197 - 8, {"Linear": 2, "Conv2d": 5}),  # One BatchNorm is folded into a Conv.
    "jax-transformer": (2208, {"Linear": 6, "LayerNorm": 1, "RMSNorm": 1, "Attention": 1}),
}
ALL = [*MODELS, "keras-causal"]


def path_of(name):
    own = EXPORTS / f"{name}.onnx"
    return own if own.exists() else shared(f"exporters/{name}/model.onnx")


def feeds_of(path):
    """The masks that these make hide every key from some queries."""
    feeds = {}
    for seed, given in enumerate(onnx.load(path).graph.input):
        kind = given.type.tensor_type
        sizes = (3, 5 + seed)
        data = floats(*(d.dim_value or sizes[i] for i, d in enumerate(kind.shape.dim)), seed=seed)
        is_float = kind.elem_type == onnx.TensorProto.FLOAT
        feeds[given.name] = data if is_float else (2 * data).astype(np.int32)
    return feeds


def run(module, feeds):
    return module(*map(torch.tensor, feeds.values()))


def gradients(module, feeds):
    """Sorted, since weights have other names and layouts once their layer is recognised."""
    y = run(module, feeds)
    found = torch.autograd.grad(y, list(module.parameters()), torch.tensor(floats(*y.shape)))
    return torch.cat([each.flatten() for each in found]).sort().values


@pytest.mark.parametrize("name", MODELS)
def test_layers_are_recognised_and_train_as_the_file_does(name, monkeypatch):
    path, (trained, layers) = path_of(name), MODELS[name]
    module, feeds = bridge.convert(path), feeds_of(path)
    found = Counter(called(module))
    assert {kind: found[kind] for kind in layers} == layers
    assert LEFTOVERS.difference(layers).isdisjoint(found)
    assert sum(each.numel() for each in module.parameters()) == trained
    monkeypatch.setattr(pipeline, "recover_layers", lambda graph: None)
    expected = gradients(bridge.convert(path), feeds)
    torch.testing.assert_close(gradients(module, feeds), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ALL)
def test_the_module_its_export_and_its_optimized_form_match_the_file(name):
    path = path_of(name)
    module, feeds = bridge.convert(path), feeds_of(path)
    expected = run_onnxruntime(path, feeds)
    for each in (module, bridge.optimize(module)):
        assert_same([run(each, feeds).detach().numpy()], expected)
    assert_same(run_onnxruntime(bridge.export(module), feeds), expected)


@pytest.mark.parametrize(
    ("name", "kind", "paths"),
    [
        ("keras-mha", nn.Linear, [*PROJECTIONS, "dense_5", "dense_6", "dense_7"]),
        ("keras-cross", nn.Linear, PROJECTIONS),
        ("keras-causal", nn.Linear, [*PROJECTIONS, "dense"]),
        ("keras-images", nn.Conv2d, ["conv2d", "depthwise_conv2d", "conv2d_1"]),
        ("keras-images", nn.LayerNorm, ["layer_normalization"]),
        ("keras-twice", nn.GroupNorm, ["group_normalization"]),
        ("keras-sequences", nn.Conv1d, ["conv1d"]),
    ],
)
def test_layers_have_their_names_in_keras(name, kind, paths):
    modules = bridge.convert(path_of(name)).named_modules()
    assert {path.partition(".")[2] for path, each in modules if type(each) is kind} == set(paths)


def test_an_unnamed_lstm_gets_its_layers_scope():
    keys = bridge.convert(path_of("keras-sequences")).state_dict()
    assert {key.split(".")[1] for key in keys} == {"conv1d", "lstm", "layer_normalization"}


def test_a_folded_mask_does_not_train():
    assert sum(p.numel() for p in bridge.convert(path_of("keras-causal")).parameters()) == 279


def made_up_state(shapes):
    return {
        key: torch.tensor(floats(*shape, seed=seed) / 4)
        for seed, (key, shape) in enumerate(shapes.items())
    }


@pytest.mark.parametrize("name", ALL)
def test_a_state_dict_of_format_1_loads_strictly(name):
    """The file has format 1's keys, and the first results that it gave for this made-up state."""
    stored, path = json.loads((EXPORTS / "format-1.json").read_text())[name], path_of(name)
    module = bridge.convert(path)
    module.load_state_dict(made_up_state(stored["shapes"]))
    results = run(module, feeds_of(path)).flatten()[:8]
    torch.testing.assert_close(results, torch.tensor(stored["results"]), rtol=1e-4, atol=1e-5)
