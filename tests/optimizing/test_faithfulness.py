"""optimize() keeps what the model computes, where a quicker way would lose it."""

import functools
import pickle

import numpy as np
import onnx
import pytest
import torch
from onnx.helper import make_node

import onnx2torch_bridge as bridge
from onnx2torch_bridge.compare import Tolerance
from onnx2torch_bridge.errors import InputError, UnsupportedError
from onnx2torch_bridge.optimizing import module as optimized_module
from onnx2torch_bridge.optimizing.backends.inductor import Compiled
from onnx2torch_bridge.optimizing.kernels import winograd
from tests.helpers import assert_same, floats, ints, make_model, node_model, shared
from tests.optimizing.support import CALLS, run, segments, step_names
from tests.optimizing.test_optimize import block
from tests.optimizing.test_options import needs_compiler, residual_block

LAYERS = {
    "3x3": ("Conv", (16, 16, 3, 3), {"pads": [1] * 4}),
    "widening": ("Conv", (64, 16, 3, 3), {}),
    "pointwise": ("Conv", (16, 16, 1, 1), {}),
    "widening pointwise": ("Conv", (96, 16, 1, 1), {}),
    "depthwise": ("Conv", (16, 1, 3, 3), {"group": 16}),
    "transposed": ("ConvTranspose", (16, 16, 2, 2), {"strides": [2, 2]}),
    "product": ("MatMul", (24, 24), {}),
    "widening product": ("MatMul", (24, 96), {}),
}
ENDINGS = {
    **{
        name: [make_node(name, ["a"], ["y"])]
        for name in ("Relu", "Sigmoid", "Tanh", "Gelu", "LeakyRelu", "HardSwish")
    },
    "HardSigmoid": [make_node("HardSigmoid", ["a"], ["y"], alpha=1 / 6)],
    "flat LeakyRelu": [make_node("LeakyRelu", ["a"], ["y"], alpha=0.0)],
    "Clip": [make_node("Clip", ["a", "zero", "six"], ["y"])],
    "MaxPool": [make_node("MaxPool", ["a"], ["y"], kernel_shape=[2, 2])],
}


def assert_as_converted(model, *all_feeds, **options):
    """The first feeds are those that get recorded. NaN must be in the same places."""
    plain = bridge.convert(model)
    fast = bridge.optimize(plain, **options)
    for feeds in [*all_feeds[:1] * CALLS, *all_feeds[1:]]:
        for actual, expected in zip(run(fast, feeds), run(plain, feeds), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
    return fast


def spoiled(x, value):
    x = x.copy()
    x.flat[x.size // 3 + 5] = value
    return x


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("ending", ENDINGS)
def test_nan_survives_a_layer_and_what_follows(layer, ending):
    op_type, shape, attributes = LAYERS[layer]
    nodes = [make_node(op_type, ["x", "w"], ["a"], **attributes), *ENDINGS[ending]]
    x, w = floats(2, 16, 20, 24), floats(*shape) / 8
    bounds = {"zero": np.float32(0), "six": np.float32(6)} if ending == "Clip" else {}
    model = make_model(nodes, {"x": x}, ["y"], {"w": w} | bounds)
    assert_as_converted(model, {"x": x}, {"x": spoiled(x, np.nan)})


@pytest.mark.parametrize("layer", ["3x3", "widening", "widening product"])
def test_nan_in_the_weights_survives(layer):
    op_type, shape, attributes = LAYERS[layer]
    nodes = [make_node(op_type, ["x", "w"], ["a"], **attributes | {"pads": None}), *ENDINGS["Relu"]]
    feeds = {"x": floats(2, 16, 20, 24)}
    weights = {"w": spoiled(floats(*shape), np.nan)}
    assert_as_converted(make_model(nodes, feeds, ["y"], weights), feeds)


@pytest.mark.parametrize("compile", [False, True], ids=["residual", "Winograd"])
def test_nan_and_infinity_spread_no_further_in_a_residual_block(compile, monkeypatch):
    monkeypatch.setattr(winograd, "_transforms", winograd.BoundedCache(8))
    monkeypatch.setattr(winograd, "Compiled", lambda function: function)
    model, feeds = residual_block((1, 32, 24, 24))
    others = [{"x": spoiled(feeds["x"], value)} for value in (np.nan, np.inf, -np.inf)]
    assert_as_converted(model, feeds, *others, compile=compile)


@pytest.mark.parametrize("place", range(4))
def test_nan_survives_attention(place):
    mask = np.where(floats(2, 1, 96, 100) > 0, -np.inf, 0).astype(np.float32)
    inputs = [floats(2, 4, 96, 8), floats(2, 4, 100, 8), floats(2, 4, 100, 8), mask]
    mask[:, :, 3] = -np.inf  # A query that sees no key.
    inputs[place] = spoiled(inputs[place], np.nan)
    assert_as_converted(*node_model("Attention", inputs, opset=24))


def test_nan_survives_an_lstm():
    inputs = [spoiled(floats(9, 3, 5), np.nan), floats(1, 24, 5), floats(1, 24, 6)]
    assert_as_converted(*node_model("LSTM", inputs, {"hidden_size": 6}, constant=(1, 2)))


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [("GroupNormalization", {"num_groups": 4}), ("InstanceNormalization", {})],
)
def test_a_norm_after_convolutions_takes_a_large_mean(op_type, attributes, is_constant):
    nodes = [make_node("Conv", [f"v{i}", "w"], [f"v{i + 1}"]) for i in range(3)]
    nodes.append(make_node("Conv", ["v3", "w", "mean"], ["a"]))
    nodes.append(make_node(op_type, ["a", "gain", "shift"], ["y"], **attributes))
    feeds = {"v0": floats(1, 16, 20, 20)}
    weights = {"w": floats(16, 16, 3, 3) / 12, "mean": np.full(16, 300, np.float32)}
    (weights if is_constant else feeds).update(gain=floats(16), shift=floats(16, seed=1))
    model = make_model(nodes, feeds, ["y"], weights)
    plain = bridge.convert(model)
    wide = {name: array.astype(np.float64) for name, array in feeds.items()}
    expected = run(bridge.convert(model).double(), wide)[0].astype(np.float32)
    for module in [plain, *[bridge.optimize(plain)] * CALLS]:
        assert_same(run(module, feeds), [expected], Tolerance(1e-3, 1e-3))


@pytest.mark.parametrize("layer", ["pointwise", "product"])
@pytest.mark.parametrize(("shift", "size"), [(12582912, 1), (-196608, 2**-8), (96, 2**-19)])
@pytest.mark.parametrize("is_before", [True, False])
def test_a_shift_that_rounds_is_not_folded_away(layer, shift, size, is_before):
    op_type, shape, _ = LAYERS[layer]
    steps = [("Add", "c"), ("Sub", "c")]
    steps.insert(2 if is_before else 0, (op_type, "w"))
    nodes = [make_node(op, [f"v{i}", other], [f"v{i + 1}"]) for i, (op, other) in enumerate(steps)]
    # Eighths, so that every sum is exact in any order.
    feeds = {"v0": np.round(floats(2, 16, 20, 24) * 8) / 8 * np.float32(size)}
    weights = {"w": np.round(floats(*shape) * 8) / 8, "c": np.float32(shift)}
    plain = bridge.convert(make_model(nodes, feeds, ["v3"], weights))
    fast = bridge.optimize(plain)
    for _ in range(CALLS):
        assert np.array_equal(run(fast, feeds)[0], run(plain, feeds)[0])


@needs_compiler
def test_compiled_code_keeps_nan_and_rounding(monkeypatch):
    monkeypatch.setattr("onnx2torch_bridge.optimizing.backends.inductor._FEWEST_STEPS", 1)
    nodes = [
        make_node("Conv", ["x", "w"], ["a"]),
        make_node("LeakyRelu", ["a"], ["b"]),
        make_node("Conv", ["b", "w"], ["c"]),
        make_node("Relu", ["c"], ["d"]),
        make_node("MaxPool", ["d"], ["e"], kernel_shape=[2, 2]),
        make_node("Conv", ["e", "w"], ["f"]),
        make_node("Clip", ["f", "zero", "six"], ["y"]),
        make_node("Add", ["x", "large"], ["g"]),
        make_node("Sub", ["g", "large"], ["whole"]),
        make_node("Exp", ["whole"], ["h"]),
        make_node("Log", ["h"], ["z"]),
    ]
    numbers = {"zero": np.float32(0), "six": np.float32(6), "large": np.float32(12582912)}
    x, weights = floats(1, 16, 20, 24), {"w": floats(16, 16, 3, 3) / 12} | numbers
    model = make_model(nodes, {"x": x}, ["y", "z"], weights)
    fast = assert_as_converted(model, {"x": x}, {"x": spoiled(x, np.nan)}, compile=True)
    (shortcut,) = segments(fast)[0].shortcuts._entries.values()
    assert any(isinstance(each, Compiled) for each in shortcut.__globals__.values())


def test_adding_zeros_still_clears_the_sign_of_zero():
    nodes = [make_node("Neg", ["x"], ["a"]), make_node("Add", ["a", "zeros"], ["b"])]
    nodes.append(make_node("Reciprocal", ["b"], ["y"]))
    feeds = {"x": np.zeros(3, np.float32)}
    assert_as_converted(make_model(nodes, feeds, ["y"], {"zeros": feeds["x"]}), feeds)


@pytest.mark.parametrize("on_class", [False, True])
def test_a_replaced_forward_is_refused(on_class):
    model = block()
    owner = type(model) if on_class else model
    forward = owner.forward
    owner.forward = functools.wraps(forward)(lambda *args: forward(*args) + 1)
    with pytest.raises(InputError, match="forward was replaced"):
        bridge.optimize(model)


def test_imputers_with_other_values_stay_apart():
    nodes = [
        make_node("Imputer", ["x"], [y], domain="ai.onnx.ml", imputed_value_floats=[value])
        for y, value in (("a", 2.0), ("b", 3.0))
    ]
    feeds = {"x": np.float32([[0, 1]])}
    fast = assert_as_converted(make_model(nodes, feeds, ["a", "b"]), feeds)
    assert step_names(fast) == ["Imputer"] * 2


def test_a_scikit_learn_pipeline():
    folder = shared("exporters/sklearn-columns-mlp")
    files = sorted(folder.glob("test_data_set_0/input_*.pb"))
    feeds = [onnx.numpy_helper.to_array(onnx.load_tensor(file)) for file in files]
    plain = bridge.convert(folder / "model.onnx")
    fast = bridge.optimize(plain)
    for _ in range(CALLS):
        assert_same(run(fast, feeds), run(plain, feeds))


@pytest.mark.parametrize(
    "node",
    [
        make_node("Slice", ["w", "start", "size"], ["y"]),
        make_node("Expand", ["w", "size"], ["y"]),
        make_node("Reshape", ["w", "size"], ["y"]),
        make_node("Gather", ["w", "first"], ["y"]),
        make_node("Sum", ["w"], ["y"]),
        make_node("Dropout", ["w"], ["y"]),
        make_node("SequenceConstruct", ["w", "x"], ["y"]),
    ],
    ids=lambda node: node.op_type,
)
def test_writing_to_a_result_leaves_the_constants_alone(node):
    nodes = [make_node("Shape", ["x"], ["size"]), make_node("Size", ["x"], ["count"])]
    nodes += [make_node("Sub", ["count", "count"], ["first"]), node]
    model = make_model(nodes, {"x": floats(4)}, ["y"], {"w": floats(4), "start": ints(0)})
    fast, seen = bridge.optimize(bridge.convert(model)), []
    for _ in range(CALLS + 1):
        y = fast(torch.ones(4))
        y = y[0] if isinstance(y, list) else y
        seen.append(y.tolist())
        y += 5
    assert seen == seen[:1] * (CALLS + 1)


@pytest.mark.parametrize("changed", ["package", "torch"])
def test_a_pickle_from_another_version_says_to_optimize_again(changed):
    versions = optimized_module._versions()
    version = (versions.split()[1] if changed == "package" else torch.__version__).encode()
    stored = pickle.dumps(bridge.optimize(block())).replace(version, b"0" * len(version))
    with pytest.raises(UnsupportedError, match="optimize it again"):
        pickle.loads(stored.replace(b"Convolution", b"SinceMoved_"))
