"""Normalisations: their versions, their types, and the stock layers that they become."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from onnx.helper import make_node
from torch import nn

import onnx2torch_bridge as bridge
from onnx2torch_bridge.compare import Tolerance
from tests.helpers import (
    assert_matches_onnxruntime,
    assert_same,
    floats,
    make_model,
    node_model,
    run_bridge,
    run_onnxruntime,
)

WEIGHTS = (1, 2, 3, 4)
HALF = Tolerance(rtol=5e-3, atol=5e-3)
both_ways = pytest.mark.parametrize("constant", [(), WEIGHTS], ids=["inputs", "constants"])


def weights(count, *shape, dtype=np.float32):
    return [np.abs(floats(*shape, seed=seed + 1, dtype=dtype)) + 0.5 for seed in range(count)]


def stock_layers(model):
    modules = bridge.convert(model).modules()
    return [module for module in modules if type(module).__module__.startswith("torch.nn")]


def standardised(x, axes, epsilon=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


CASES = [
    ("BatchNormalization", (4, 3), weights(4, 3), {}, nn.BatchNorm1d),
    ("BatchNormalization", (2, 3, 5), weights(4, 3), {"epsilon": 0.1}, nn.BatchNorm1d),
    ("BatchNormalization", (2, 3, 4, 5), weights(4, 3), {}, nn.BatchNorm2d),
    ("BatchNormalization", (2, 1, 2, 2, 3), weights(4, 1), {}, nn.BatchNorm3d),
    ("BatchNormalization", (2, 3, 2, 2, 1, 2), weights(4, 3), {}, nn.BatchNorm1d),
    ("BatchNormalization", (2, 3, 2), weights(4, 3), {"epsilon": 0.0}, None),
    ("BatchNormalization", (5,), weights(4, 1), {}, None),
    ("InstanceNormalization", (2, 3, 5), weights(2, 3), {"epsilon": 0.1}, nn.InstanceNorm1d),
    ("InstanceNormalization", (2, 3, 4, 5), weights(2, 3), {}, nn.InstanceNorm2d),
    ("InstanceNormalization", (1, 3, 1, 1), weights(2, 3), {"epsilon": 0.1}, None),
    ("GroupNormalization", (2, 6, 3, 2), weights(2, 6), {"num_groups": 2}, nn.GroupNorm),
    ("GroupNormalization", (2, 6, 3), weights(2, 6), {"num_groups": 3, "stash_type": 11}, None),
    ("LayerNormalization", (2, 3, 4), weights(2, 4), {"epsilon": 0.1}, nn.LayerNorm),
    ("LayerNormalization", (2, 3, 4), weights(1, 3, 4), {"axis": 1}, nn.LayerNorm),
    ("LayerNormalization", (2, 3, 4), weights(2, 2, 1, 4), {}, None),
    ("LayerNormalization", (2, 3, 4), weights(2, 1, 4), {"axis": 1}, None),
    ("LayerNormalization", (2, 4, 4), weights(2, 4), {"axis": 1}, None),
    ("RMSNormalization", (2, 3, 4), weights(1, 4), {"epsilon": 0.1}, nn.RMSNorm),
    ("RMSNormalization", (2, 3, 4), weights(1, 4), {"axis": -2}, None),
    ("SimplifiedLayerNormalization", (2, 3, 4), weights(1, 3, 4), {"axis": 1}, nn.RMSNorm),
    ("LpNormalization", (2, 3, 4), [], {"p": 1, "axis": 0}, None),
    ("MeanVarianceNormalization", (2, 3, 4), [], {"axes": [0, 2]}, None),
    ("LRN", (2, 6, 3, 2), [], {"size": 5, "alpha": 0.5, "beta": 0.6, "bias": 2.0}, None),
]
every_case = pytest.mark.parametrize(
    ("op_type", "shape", "held", "attributes", "layer"), CASES, ids=[case[0] for case in CASES]
)


@both_ways
@every_case
def test_matches_onnxruntime(op_type, shape, held, attributes, layer, constant):
    inputs = [floats(*shape), *held]
    model, feeds = node_model(op_type, inputs, attributes, constant=constant, opset=23)
    assert_matches_onnxruntime(model, feeds)
    assert [type(each) for each in stock_layers(model)] == ([layer] if layer and constant else [])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
@every_case
def test_other_types(op_type, shape, held, attributes, layer, dtype):
    # Squares of these overflow float16.
    x = torch.from_numpy(floats(*shape) * 300)
    module = bridge.convert(node_model(op_type, [x.numpy(), *held], attributes, opset=23)[0])
    inputs = [each.to(dtype) for each in (x, *map(torch.from_numpy, held))]
    expected = module(*(each.float() for each in inputs))
    actual = module.to(dtype)(*inputs)
    assert actual.dtype == dtype
    torch.testing.assert_close(actual.float(), expected, rtol=3e-2, atol=3e-2)


@both_ways
@every_case
def test_empty_batch(op_type, shape, held, attributes, layer, constant):
    x = floats(0, *shape[1:])
    held = [each[:1] if each.ndim == x.ndim > 1 else each for each in held]
    model, feeds = node_model(op_type, [x, *held], attributes, constant=constant, opset=23)
    assert_same(run_bridge(model, feeds), [x])


def test_batch_norm_keeps_statistics_out_of_training_and_turns_momentum_round():
    inputs = [floats(4, 3), *weights(4, 3)]
    model, _ = node_model("BatchNormalization", inputs, {"momentum": 0.99}, constant=WEIGHTS)
    (layer,) = stock_layers(model)
    assert (layer.momentum, layer.eps) == (0.01, 1e-5)
    assert [name for name, _ in layer.named_parameters()] == ["weight", "bias"]


@pytest.mark.parametrize("shape", [(4, 3), (2, 3, 4, 5), (0, 3, 2)])
def test_batch_norm_trains_at_unknown_rank(shape):
    x, held = floats(*shape), weights(4, 3)
    model, feeds = node_model("BatchNormalization", [x, *held], constant=WEIGHTS)
    model.graph.input[0].type.tensor_type.ClearField("shape")
    assert_matches_onnxruntime(model, feeds)
    if x.size:
        y = bridge.convert(model).train()(torch.from_numpy(x)).detach().numpy()
        assert_same(y.mean((0, *range(2, x.ndim))), held[1])


@both_ways
@pytest.mark.parametrize("opset", [7, 9, 14])
def test_batch_norm_versions(opset, constant):
    inputs = [floats(2, 3, 4), *weights(4, 3)]
    model, feeds = node_model("BatchNormalization", inputs, constant=constant, opset=opset)
    assert_matches_onnxruntime(model, feeds)


@both_ways
def test_batch_norm_per_activation(constant):
    inputs = [floats(2, 3, 4), *weights(4, 3, 4)]
    model, feeds = node_model(
        "BatchNormalization", inputs, {"spatial": 0}, constant=constant, opset=7
    )
    assert_matches_onnxruntime(model, feeds)


@pytest.mark.parametrize(("opset", "attributes"), [(7, {"spatial": 0}), (6, {"is_test": 1})])
def test_old_spellings_of_plain_batch_norm(opset, attributes):
    inputs = [floats(2, 3, 4, 2), *weights(4, 3)]
    old, feeds = node_model("BatchNormalization", inputs, attributes, constant=WEIGHTS, opset=opset)
    new, _ = node_model("BatchNormalization", inputs, constant=WEIGHTS)
    assert_same(run_bridge(old, feeds), run_onnxruntime(new, feeds))
    assert [type(layer) for layer in stock_layers(old)] == [nn.BatchNorm2d]


@pytest.mark.parametrize(
    ("opset", "attributes", "outputs"),
    [(6, {}, 1), (6, {}, 5), (7, {"spatial": 0}, 5), (9, {}, 5), (15, {"training_mode": 1}, 3)],
)
def test_batch_norm_in_training_mode(opset, attributes, outputs):
    x = floats(5, 3, 4)
    axes, shape = ((0,), (3, 4)) if "spatial" in attributes else ((0, 2), (3,))
    scale, bias, mean, var = held = weights(4, *shape)
    model, feeds = node_model(
        "BatchNormalization",
        [x, *held],
        {"momentum": 0.75, **attributes},
        outputs=outputs,
        constant=WEIGHTS,
        opset=opset,
    )
    y = standardised(x, axes) * scale.reshape(3, -1) + bias.reshape(3, -1)
    running = [mean * 0.75 + x.mean(axes) * 0.25, var * 0.75 + x.var(axes) * 0.25]
    assert_same(run_bridge(model, feeds), [y, *running, x.mean(axes), x.var(axes)][:outputs])


def test_batch_norm_trains_by_its_outputs_even_where_none_is_read():
    x, (scale, bias, mean, var) = floats(5, 3), weights(4, 3)
    held = {"scale": scale, "bias": bias, "mean": mean, "var": var}
    node = helper.make_node("BatchNormalization", ["x", *held], ["y", "a", "b", "c", "d"])
    model = make_model([node], {"x": x}, ["y"], held, opset=9)
    assert_same(run_bridge(model, {"x": x}), [standardised(x, 0) * scale + bias])


def test_batch_norm_with_mixed_types():
    inputs = [floats(2, 3, 4, dtype=np.float16), *weights(2, 3), *weights(2, 3, dtype=np.float64)]
    (actual,) = run_bridge(*node_model("BatchNormalization", inputs, constant=WEIGHTS))
    x, scale, bias, mean, var = inputs[0], *(each[:, None] for each in inputs[1:])
    assert_same(actual, ((x - mean) / np.sqrt(var + 1e-5) * scale + bias).astype(x.dtype), HALF)


@both_ways
def test_group_norm_18_scales_per_group(constant):
    x, (scale, bias) = floats(2, 6, 5), weights(2, 3)
    model, feeds = node_model(
        "GroupNormalization", [x, scale, bias], {"num_groups": 3}, constant=constant, opset=18
    )
    expected = standardised(x.reshape(2, 3, 10), 2) * scale[:, None] + bias[:, None]
    assert_same(run_bridge(model, feeds), [expected.reshape(x.shape)])


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(
    ("op_type", "outputs"), [("LayerNormalization", 3), ("SimplifiedLayerNormalization", 2)]
)
def test_statistics_as_outputs(op_type, outputs, dtype):
    inputs = [floats(2, 3, 4, dtype=dtype), *weights(1, 4, dtype=dtype)]
    model, feeds = node_model(op_type, inputs, outputs=outputs, constant=WEIGHTS)
    assert_matches_onnxruntime(model, feeds, HALF)


def test_rms_norm_takes_the_type_of_its_scale():
    x, (scale,) = floats(2, 4, dtype=np.float16), weights(1, 4)
    model, feeds = node_model("RMSNormalization", [x, scale], constant=WEIGHTS, opset=23)
    x = x.astype(np.float32)
    expected = x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5) * scale
    assert_same(run_bridge(model, feeds), [expected])


def test_lp_norm_of_zero_and_tiny_vectors():
    x = np.array([[0, 0], [3e-15, 4e-15]], np.float32)
    expected = np.array([[0, 0], [0.6, 0.8]], np.float32)
    assert_same(run_bridge(*node_model("LpNormalization", [x])), [expected])


@pytest.mark.parametrize("size", [1, 2, 4, 9])
@pytest.mark.parametrize("shape", [(2, 5), (1, 5, 2, 3, 2)])
def test_lrn_windows(size, shape):
    x = floats(*shape)
    windows = [x[:, max(c - (size - 1) // 2, 0) : c + size // 2 + 1] for c in range(5)]
    sums = np.stack([(window**2).sum(1) for window in windows], 1)
    model, feeds = node_model("LRN", [x], {"size": size, "alpha": 2.0})
    assert_same(run_bridge(model, feeds), [x / (1 + 2 / size * sums) ** 0.75])


@pytest.mark.parametrize(
    ("op_type", "count", "attributes"),
    [
        ("LpNormalization", 0, {"p": 3}),
        ("LRN", 0, {"size": 0}),
        ("LayerNormalization", 1, {"stash_type": 7}),
        ("SimplifiedLayerNormalization", 1, {"unheard_of": 1}),
    ],
)
def test_refusals(op_type, count, attributes):
    model, _ = node_model(op_type, [floats(2, 3), *weights(count, 3)], attributes, constant=WEIGHTS)
    with pytest.raises(bridge.BridgeError, match=next(iter(attributes))):
        bridge.convert(model)


def free_norm(op_type="InstanceNormalization", **attributes):
    inputs = [floats(2, 3, 4, 5), *weights(2, 3)]
    model, _ = node_model(op_type, inputs, attributes, constant=[1, 2], dynamic=True)
    return model, bridge.convert(model)


@pytest.mark.parametrize("shape", [(0, 3, 4, 5), (1, 3, 1, 1), (0, 3, 1, 1), (2, 3, 1, 4)])
@pytest.mark.parametrize(
    ("op_type", "attributes", "layer"),
    [
        ("InstanceNormalization", {}, nn.InstanceNorm2d),
        ("GroupNormalization", {"num_groups": 3}, nn.GroupNorm),
    ],
)
def test_a_stock_norm_takes_an_empty_batch_and_a_single_pixel(op_type, attributes, layer, shape):
    _, module = free_norm(op_type, **attributes)
    (norm,) = (each for each in module.modules() if type(each) is layer)
    x = torch.from_numpy(floats(*shape)).requires_grad_()
    variance = (x - x.mean((2, 3), keepdim=True)).square().mean((2, 3), keepdim=True)
    standard = (x - x.mean((2, 3), keepdim=True)) / (variance + 1e-5).sqrt()
    expected = standard * norm.weight[:, None, None] + norm.bias[:, None, None]
    actual, leaves = module(x), [x, norm.weight, norm.bias]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(y.square().sum(), leaves) for y in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_the_steps_around_an_instance_norm_leave_no_trace(tmp_path):
    _, module = free_norm()
    assert list(module.state_dict()) == ["instance_norm.weight", "instance_norm.bias"]
    bridge.export(module, tmp_path / "m.onnx")
    assert [n.op_type for n in onnx.load(tmp_path / "m.onnx").graph.node] == [
        "InstanceNormalization"
    ]
    compiled = torch.compile(module, backend="eager", fullgraph=True, dynamic=True)
    for shape in [(2, 3, 4, 5), (0, 3, 4, 5), (2, 3, 1, 1)]:
        x = torch.rand(shape)
        torch.testing.assert_close(compiled(x), module(x))


@pytest.mark.parametrize("attributes", [{}, {"num_groups": 2}], ids=["instance", "group"])
@pytest.mark.parametrize("constant", [(), (1, 2)], ids=["inputs", "constants"])
def test_channels_last_input_with_a_large_mean(attributes, constant):
    x, gain = floats(2, 16, 16, 4) + 300, np.ones(4, np.float32)
    name = "GroupNormalization" if attributes else "InstanceNormalization"
    arrays = [x.transpose(0, 3, 1, 2), gain, gain * 0]
    model, feeds = node_model(name, arrays, attributes, constant=constant)
    inputs = list(map(torch.from_numpy, feeds.values()))
    exact = nn.functional.group_norm(inputs[0].double(), attributes.get("num_groups", 4))
    torch.testing.assert_close(bridge.convert(model)(*inputs), exact.float(), rtol=0, atol=2e-4)


@pytest.mark.parametrize("constant", [(), (1, 2)], ids=["inputs", "constants"])
def test_a_single_pixel_gives_just_the_bias(constant):
    inputs = [floats(2, 4, 1, 1) + 300, floats(4, seed=1), floats(4, seed=2)]
    model, feeds = node_model("InstanceNormalization", inputs, constant=constant, dynamic=True)
    (y,) = run_bridge(model, feeds)
    assert (y == inputs[2][:, None, None]).all()


@pytest.mark.parametrize("name", ["BatchNormalization", "InstanceNormalization"])
@pytest.mark.parametrize("shape", [(1, 3, 3, 4), (2, 1, 3, 4), (2, 3, 1, 4)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_gradients_beside_a_transpose(name, shape, is_transposed):
    x = floats(*shape) if is_transposed else floats(*shape).transpose(0, 3, 1, 2).copy()
    weights = {key: abs(floats(4, seed=ord(key))) for key in "gbmv"[: 4 if "Batch" in name else 2]}
    nodes = [
        make_node("Transpose", ["x"], ["image"], perm=[0, 3, 1, 2])
        if is_transposed
        else make_node("Identity", ["x"], ["image"]),
        make_node(name, ["image", *weights], ["normal"]),
        make_node("Transpose", ["normal"], ["y"], perm=[0, 2, 3, 1]),
    ]
    module = bridge.convert(make_model(nodes, {"x": x}, ["y"], weights)).double()
    assert torch.autograd.gradcheck(module, torch.tensor(x).double().requires_grad_())
