import numpy as np
import pytest
import torch
from onnx.helper import make_node
from torch import nn

import onnx2torch_bridge as bridge
from onnx2torch_bridge.ops.nn.convolution import ConvCrop, ConvPad
from tests.helpers import (
    assert_matches_onnxruntime,
    assert_same,
    floats,
    make_model,
    node_model,
    run_bridge,
    run_onnxruntime,
    run_reference,
)
from tests.ops import window_spec

WEIGHTS = [pytest.param((1, 2), id="constant"), pytest.param((), id="run-time")]


def in_order(model):
    module = bridge.convert(model)
    return [module.get_submodule(n.target) for n in module.graph.nodes if n.op == "call_module"]


def conv_inputs(*kernel):
    return [floats(2, 4, *[6] * len(kernel)), floats(4, 4, *kernel, seed=1), floats(4, seed=2)]


@pytest.mark.parametrize(
    ("op_type", "kernel", "attributes", "expected"),
    [
        ("Conv", [3], {}, [nn.Conv1d]),
        ("Conv", [3, 3], {"pads": [4, 1, 4, 1]}, [nn.Conv2d]),
        ("Conv", [3, 1, 3], {"auto_pad": "SAME_LOWER", "dilations": [2, 1, 1]}, [nn.Conv3d]),
        ("Conv", [1, 1], {"auto_pad": "SAME_UPPER", "strides": [2, 2]}, [nn.Conv2d]),
        ("Conv", [3, 3], {"auto_pad": "SAME_UPPER", "strides": [2, 2]}, [ConvPad, nn.Conv2d]),
        ("Conv", [2, 2], {"auto_pad": "SAME_UPPER"}, [ConvPad, nn.Conv2d]),
        ("Conv", [3], {"pads": [2, 0]}, [ConvPad, nn.Conv1d]),
        ("ConvTranspose", [4], {"auto_pad": "SAME_UPPER", "strides": [2]}, [nn.ConvTranspose1d]),
        ("ConvTranspose", [3, 3], {"pads": [1, 1, 0, 0], "strides": [2, 2]}, [nn.ConvTranspose2d]),
        ("ConvTranspose", [2, 2, 2], {"pads": [0, 0, 0, 1, 1, 1]}, [nn.ConvTranspose3d, ConvCrop]),
        (
            "ConvTranspose",
            [3],
            {"output_shape": [14], "strides": [2]},
            [nn.ConvTranspose1d, ConvCrop],
        ),
    ],
)
@pytest.mark.parametrize("opset", [10, 22])
def test_constant_weights_make_a_stock_layer(op_type, kernel, attributes, expected, opset):
    inputs = conv_inputs(*kernel)
    model, feeds = node_model(op_type, inputs, attributes, constant=(1, 2), opset=opset)
    assert [type(layer) for layer in in_order(model)] == expected
    assert len(list(bridge.convert(model).parameters())) == 2
    work_out = window_spec.conv if op_type == "Conv" else window_spec.conv_transpose
    assert_same(run_bridge(model, feeds), work_out(attributes, *inputs))


def test_the_pad_and_the_crop_keep_the_files_attributes():
    attributes = {"auto_pad": "SAME_UPPER", "strides": (2, 2)}
    pad, _ = in_order(node_model("Conv", conv_inputs(3, 3), attributes, constant=(1, 2))[0])
    _, crop = in_order(
        node_model("ConvTranspose", conv_inputs(3, 3), attributes, constant=(1, 2))[0]
    )
    assert pad.keywords() == crop.keywords() == {**attributes, "kernel_shape": (3, 3)}


def test_same_padding_follows_the_size_of_each_call():
    attributes = {"auto_pad": "SAME_LOWER", "strides": [3]}
    _, w, b = inputs = conv_inputs(4)
    module = bridge.convert(
        node_model("Conv", inputs, attributes, constant=(1, 2), dynamic=True)[0]
    )
    for length in range(1, 8):
        x = floats(1, 4, length)
        y = module(torch.from_numpy(x)).detach().numpy()
        assert_same([y], window_spec.conv(attributes, x, w, b))


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("constant", WEIGHTS)
def test_an_empty_batch(op_type, constant):
    x, w, b = conv_inputs(3, 3)
    model, feeds = node_model(
        op_type, [x, w, b], {"pads": [0, 1, 2, 0]}, constant=constant, dynamic=True
    )
    (y,) = run_bridge(model, feeds)
    assert_same(run_bridge(model, feeds | {"in0": x[:0]}), [y[:0]])


@pytest.mark.parametrize(
    ("op_type", "attributes", "message"),
    [
        ("Conv", {"auto_pad": "SAME"}, "auto_pad"),
        ("Conv", {"kernel_shape": [2, 2]}, "the weight has"),
        ("Conv", {"strides": [2]}, "strides"),
        ("Conv", {"dilations": [0, 1]}, "dilations"),
        ("Conv", {"pads": [-1, 0, 0, 0]}, "pads"),
        ("Conv", {"group": 0}, "group"),
        ("Conv", {"group": 3}, "groups"),
        ("Conv", {"kernel_shape": [1, 1, 1, 1]}, "at most 3"),
        ("ConvTranspose", {"output_padding": [1, 1]}, "output_padding"),
        ("ConvTranspose", {"output_shape": [8]}, "output_shape"),
    ],
)
@pytest.mark.parametrize("constant", WEIGHTS)
def test_malformed_nodes_are_refused(op_type, attributes, message, constant):
    with pytest.raises(bridge.BridgeError, match=message):
        run_bridge(*node_model(op_type, conv_inputs(3, 3), attributes, constant=constant))


@pytest.mark.parametrize("constant", WEIGHTS)
def test_an_input_without_a_batch_axis_is_refused(constant):
    x, w, b = conv_inputs(3, 3)
    with pytest.raises(bridge.BridgeError, match="rank 3"):
        run_bridge(*node_model("Conv", [x[0], w, b], constant=constant))


def fused_conv(attributes, constant=(1, 2), z=None):
    attributes = {"pads": [1, 1, 1, 1], **attributes}
    inputs = conv_inputs(3, 3) + ([] if z is None else [z])
    return node_model("FusedConv", inputs, attributes, constant=constant, domain="com.microsoft")


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"activation": "Relu"},
        {"activation": "Tanh"},
        {"activation": "Sigmoid"},
        {"activation": "LeakyRelu", "activation_params": [0.3]},
        {"activation": "HardSigmoid", "activation_params": [0.1, 0.4]},
        {"activation": "Clip", "activation_params": [-1.0, 6.0]},
    ],
)
@pytest.mark.parametrize("constant", WEIGHTS)
def test_fused_conv(attributes, constant):
    assert_matches_onnxruntime(*fused_conv(attributes, constant))
    assert_matches_onnxruntime(*fused_conv(attributes, constant, z=floats(2, 4, 6, 6, seed=3)))


def test_fused_conv_with_constant_weights_holds_a_stock_layer():
    conv, activation = in_order(fused_conv({"activation": "Relu"})[0])
    assert (type(conv), type(activation)) == (nn.Conv2d, nn.ReLU)


@pytest.mark.parametrize("attributes", [{"activation": "Gelu"}, {"activation": "LeakyRelu"}])
def test_fused_conv_refuses_what_it_cannot_apply(attributes):
    with pytest.raises(bridge.BridgeError, match="activation"):
        bridge.convert(fused_conv(attributes)[0])


@pytest.mark.parametrize("seed", range(6))
def test_deform_conv(seed):
    rng = np.random.default_rng(seed)
    group, offset_group, *strides = rng.integers(1, 3, 4).tolist()
    attributes = {"strides": strides, "pads": rng.integers(0, 3, 4).tolist(), "dilations": [1, 2]}
    attributes["group"] = group
    x, w = floats(2, 4, 6, 7), floats(6, 4 // group, 3, 2, seed=1)
    counts = window_spec.conv(attributes, x, w)[0].shape[2:]
    offset = 2 * floats(2, offset_group * 12, *counts, seed=2)
    extras = [floats(6, seed=3), floats(2, offset_group * 6, *counts, seed=4)][: seed % 3]
    attributes["offset_group"] = offset_group
    inputs, constant = [x, w, offset, *extras], (1, 3) if seed % 2 else ()
    assert_matches_onnxruntime(*node_model("DeformConv", inputs, attributes, constant=constant))


@pytest.mark.parametrize("kernel", [[3], [2, 1, 3]])
def test_deform_conv_halfway_between_two_convolutions(kernel):
    """The oracles do images only. Moving every tap half a step averages two shifted results."""
    x, w, _ = conv_inputs(*kernel)
    rank = len(kernel)
    (wide,) = window_spec.conv({"pads": [0] * (2 * rank - 1) + [1]}, x, w)
    expected = (wide[..., :-1] + wide[..., 1:]) / 2
    offset = np.zeros((2, np.prod(kernel) * rank, *expected.shape[2:]), np.float32)
    offset[:, rank - 1 :: rank] = 0.5
    assert_same(run_bridge(*node_model("DeformConv", [x, w, offset])), [expected])


@pytest.mark.parametrize(("dilation", "width", "cut"), [(1, 4, 2), (3, 3, 1), (2, 1, 4), (2, 3, 0)])
def test_causal_conv_in_two_chunks_is_the_whole(dilation, width, cut):
    x, w, b = floats(2, 3, 9), floats(3, 1, width, seed=1), floats(3, seed=2)

    def model(x, *state):
        attributes = {"dilation": dilation, "activation": "silu"}
        inputs = [x, w, b, *state]
        return node_model("CausalConvWithState", inputs, attributes, outputs=2, opset=29)

    head, state = run_bridge(*model(x[..., :cut]))
    tail, state = run_bridge(*model(x[..., cut:], state))
    assert_same([np.concatenate([head, tail], 2), state], list(run_reference(*model(x))))


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize("op_type", ["Conv", "ConvInteger"])
def test_one_channel_that_comes_last_and_an_output_one_wide(op_type, constant):
    """oneDNN's channels-last kernel gets this wrong."""
    x, w = floats(2, 8, 7, 1), floats(16, 1, 2, 5, seed=1)
    if op_type == "ConvInteger":
        x, w = (np.abs(20 * each).astype(np.uint8) for each in (x, w))
    nodes = [
        make_node("Transpose", ["x"], ["t"], perm=[0, 3, 1, 2]),
        make_node(op_type, ["t", "w"], ["y"], strides=[1, 3]),
    ]
    feeds, weights = ({"x": x}, {"w": w}) if constant else ({"x": x, "w": w}, {})
    model = make_model(nodes, feeds, ["y"], weights)
    assert_matches_onnxruntime(model, feeds)
    assert_matches_onnxruntime(bridge.export(bridge.convert(model)), feeds)
    fast = bridge.optimize(bridge.convert(model))
    for _ in range(3):
        result = fast(*map(torch.from_numpy, feeds.values()))
        assert_same([result.numpy()], run_onnxruntime(model, feeds))
