"""What trains, and how: weights in subgraphs, modes, and quantised weights."""

import copy

import ml_dtypes
import numpy as np
import pytest
import torch
from onnx import numpy_helper
from onnx.helper import make_node
from torch.func import functional_call

import onnx2torch_bridge as bridge
from onnx2torch_bridge.errors import InputError
from tests.conformance.gradient_cases import nested_control_flow
from tests.helpers import assert_same, floats, make_model, node_model, run_onnxruntime


def sizes_of_parameters(model, **options):
    return sorted(p.numel() for p in bridge.convert(model, **options).parameters())


def test_weights_inside_if_loop_and_scan_get_their_gradients():
    model, feeds = nested_control_flow(weights_as_inputs=False)
    module = bridge.convert(model).double()
    inputs = tuple(torch.tensor(array).double() for array in feeds.values())
    weights = dict(module.named_parameters())
    assert sorted(weight.numel() for weight in weights.values()) == [3, 9]

    def outputs(*values):
        return functional_call(module, dict(zip(weights, values, strict=True)), inputs)

    assert torch.autograd.gradcheck(outputs, tuple(weights.values()))


@pytest.mark.parametrize(
    ("name", "trains"),
    [
        *((name, False) for name in ("attn.mask", "rope.cos_cached", "inv_freq", "head.anchors")),
        *((name, False) for name in ("norm.mean", "/a/Constant_3_output_0")),
        *(
            (name, True)
            for name in ("mask_token", "mask_head.weight", "pos_embed", "/Mul_output_0")
        ),
    ],
)
def test_tables_are_told_from_weights_by_name(name, trains):
    model = make_model(
        [make_node("Mul", ["x", name], ["y"])], {"x": floats(3)}, ["y"], {name: floats(3)}
    )
    assert sizes_of_parameters(model) == [3] * trains
    assert sizes_of_parameters(model, trainable={name: not trains}) == [3] * (not trains)


@pytest.mark.parametrize(("state", "sizes"), [(0, [4, 6]), (0.5, [2, 4, 6])])
def test_an_initial_state_trains_only_if_it_was_learned(state, sizes):
    inputs = [floats(5, 1, 3), floats(1, 2, 3), floats(1, 2, 2), None, None]
    inputs.append(np.full((1, 1, 2), state, np.float32))
    model, _ = node_model("RNN", inputs, {"hidden_size": 2}, constant=(1, 2, 5))
    assert sizes_of_parameters(model) == sizes


def test_train_and_eval_switch_batch_norm_and_dropout():
    nodes = [
        make_node("BatchNormalization", ["x", "g", "b", "m", "v"], ["normal"], momentum=0.75),
        make_node("Dropout", ["x", "ratio"], ["dropped"]),
    ]
    ones, x = np.ones(4, np.float32), floats(500, 4) * 2 + 3
    weights = {"g": ones, "b": ones * 0, "m": ones * 0, "v": ones, "ratio": np.float32(0.2)}
    module = bridge.convert(make_model(nodes, {"x": x}, ["normal", "dropped"], weights))
    x = torch.tensor(x)
    torch.testing.assert_close(module(x), (x, x), rtol=1e-4, atol=0)
    normal, dropped = module.train()(x)
    torch.testing.assert_close(normal, (x - x.mean(0)) / x.std(0, correction=0))
    assert (dropped == 0).float().mean() == pytest.approx(0.2, abs=0.04)
    torch.testing.assert_close(dropped[dropped != 0], x[dropped != 0] / 0.8)
    updated = (x - x.mean(0) / 4) / (0.75 + x.var(0) / 4 + 1e-5).sqrt()
    torch.testing.assert_close(module.eval()(x), (updated, x))


def quantised_layer(dtype=np.int8, scale_shape=(4,), **granularity):
    """x -> QDQ -> Gemm, with a weight and a bias that are stored as integers."""
    nodes = [
        make_node("QuantizeLinear", ["x", "x_scale", "x_zero"], ["levels"]),
        make_node("DequantizeLinear", ["levels", "x_scale", "x_zero"], ["rounded"]),
        make_node("DequantizeLinear", ["w", "w_scale", "w_zero"], ["weight"], **granularity),
        make_node("DequantizeLinear", ["b", "b_scale"], ["bias"]),
        make_node("Gemm", ["rounded", "weight", "bias"], ["y"]),
    ]
    weights = {
        "x_scale": np.float32(0.02),
        "x_zero": np.int8(0),
        "w": np.random.default_rng(0).integers(0, 7, (6, 4)).astype(dtype),
        "w_scale": np.asarray(0.05 + abs(floats(*scale_shape)) / 50),
        "w_zero": np.full(scale_shape, 3, dtype),
        "b": np.int32([5000, -70000, 0, 1]),
        "b_scale": np.float32(1e-5),
    }
    return make_model(nodes, {"x": floats(64, 6)}, ["y"], weights)


def test_a_qdq_model_passes_gradients_straight_through_where_it_does_not_saturate():
    module = bridge.convert(quantised_layer())
    assert not list(module.parameters())
    x = torch.tensor(floats(64, 6) * 2, requires_grad=True)
    module(x).sum().backward()
    inside = (x > -128.5 * 0.02) & (x < 127.5 * 0.02)
    assert not inside.all()
    torch.testing.assert_close(x.grad, ((module.w - 3) * module.w_scale).sum(1) * inside)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": np.uint8, "scale_shape": ()},
        {"dtype": ml_dtypes.int4, "scale_shape": (2, 4), "axis": 0, "block_size": 3},
    ],
    ids=["per channel", "per tensor", "4 bits in blocks"],
)
def test_quantised_weights_train_and_are_stored_quantised_again(options):
    model, x = quantised_layer(**options), torch.tensor(floats(64, 6))
    module = bridge.convert(model)
    before = module(x)
    assert bridge.unfreeze_quantized(module) is module
    assert torch.equal(module(x), before)
    assert stored(bridge.export(module)) == stored(model)

    target = x @ torch.tensor(floats(6, 4, seed=1) / 10) + 0.3
    optimizer = torch.optim.Adam(module.parameters(), 0.02)
    for _ in range(100):
        optimizer.zero_grad()
        (loss := (module(x) - target).square().mean()).backward()
        optimizer.step()
    assert loss < (before - target).square().mean() / 20

    exported = bridge.export(copy.deepcopy(module), check=True)
    assert [n.op_type for n in exported.graph.node] == [n.op_type for n in model.graph.node]
    assert [kind for kind, _ in stored(exported)] == [kind for kind, _ in stored(model)]
    assert_same(run_onnxruntime(exported, {"x": x.numpy()}), [module(x).detach().numpy()])


def stored(model):
    tensors = model.graph.initializer
    return sorted(((t.data_type, *t.dims), numpy_helper.to_array(t).tobytes()) for t in tensors)


def test_unfreezing_a_model_without_such_weights_is_an_error():
    with pytest.raises(InputError, match="no weight behind a DequantizeLinear"):
        bridge.unfreeze_quantized(bridge.convert(node_model("Relu", [floats(2)])[0]))


def test_a_float_weight_behind_a_pair_trains_as_it_is():
    nodes = [
        make_node("QuantizeLinear", ["w", "scale", "zero"], ["levels"]),
        make_node("DequantizeLinear", ["levels", "scale", "zero"], ["weight"]),
        make_node("Mul", ["x", "weight"], ["y"]),
    ]
    weights = {"w": floats(3), "scale": np.float32(0.1), "zero": np.int8(0)}
    module, x = bridge.convert(make_model(nodes, {"x": floats(3)}, ["y"], weights)), torch.randn(3)
    module(x).sum().backward()
    torch.testing.assert_close([parameter.grad for parameter in module.parameters()], [x])


def test_a_gradient_crosses_matmul_n_bits_where_it_rounds_its_input():
    inputs = [floats(2, 32), np.arange(64, dtype=np.uint8).reshape(4, 1, 16) * 3, floats(4)]
    gradients = []
    for level in (0, 4):
        attributes = {"K": 32, "N": 4, "block_size": 32, "accuracy_level": level}
        model, _ = node_model(
            "MatMulNBits", inputs, attributes, constant=(1, 2), domain="com.microsoft"
        )
        x = torch.tensor(inputs[0], requires_grad=True)
        gradients += torch.autograd.grad(bridge.convert(model)(x).sum(), x)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("is_hooked", [False, True])
def test_quantised_weights_inside_a_block_are_unfrozen(is_hooked):
    model = quantised_layer()
    for node in model.graph.node:
        node.name = f"/block/{node.op_type}_{node.output[0]}"
    module = bridge.convert(model)
    if is_hooked:
        module.block.register_forward_hook(lambda *call: None)
    bridge.unfreeze_quantized(module)
    assert sorted(each.numel() for each in module.block.parameters()) == [4, 24]
