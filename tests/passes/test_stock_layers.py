"""Activations, pools, Flatten and Upsample become torch.nn's layers, and go back as operators."""

import copy
import io
import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from torch import nn

import onnx2torch_bridge as bridge
from tests.helpers import assert_same, floats, make_model, node_model, run_onnxruntime


def layers():
    torch.manual_seed(0)
    prelu = nn.PReLU(3)
    nn.init.normal_(prelu.weight)
    return [
        *(nn.LeakyReLU(0.2), prelu, nn.PReLU(), nn.ELU(0.7), nn.GELU(), nn.GELU("tanh")),
        *(nn.SiLU(), nn.Hardswish(), nn.Mish(), nn.Tanh(), nn.ReLU(), nn.Hardsigmoid()),
        *(nn.Upsample(scale_factor=3), nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.Softmax(1)),
        nn.Upsample(scale_factor=(2, 1), mode="bilinear"),
        nn.AvgPool2d((2, 3), 2, (0, 1), count_include_pad=False),
        nn.Upsample(scale_factor=2, mode="bicubic", align_corners=True),
        *(nn.ReLU6(), nn.Sigmoid(), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
    ]


def run(model, x):
    return torch.from_numpy(run_onnxruntime(model, {"x": x.numpy()})[0])


def operators(model):
    return Counter(node.op_type for node in model.graph.node if node.op_type != "Constant")


def torch_export(model, *args, **options):
    with warnings.catch_warnings(action="ignore"):
        if options["dynamo"]:
            return torch.onnx.export(
                model, args, input_names=["x"], verbose=False, **options
            ).model_proto
        torch.onnx.export(model, args, file := io.BytesIO(), input_names=["x"], **options)
    return onnx.load_from_string(file.getvalue())


@pytest.mark.parametrize("options", [{"dynamo": True}, {"dynamo": False, "opset_version": 13}])
def test_both_exporters_layers_come_back(options):
    theirs, x = nn.Sequential(*layers()).eval(), torch.randn(2, 3, 5, 4) * 4
    file = torch_export(theirs, x, **options)
    ours = bridge.convert(file)
    assert [type(each) for each in ours.children()] == [type(each) for each in theirs]
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    for mine, original in zip(ours.children(), theirs, strict=True):
        given = torch.randn(2, 3, 5, 4, requires_grad=True)
        results = [layer(given * 4) for layer in (mine, original)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), given) for y in results))
    torch.testing.assert_close(bridge.optimize(ours)(x), theirs(x))
    for opset in (11, 14, 18, 22):
        torch.testing.assert_close(run(bridge.export(ours, opset=opset), x), theirs(x))
    for op_type in ("Sigmoid", "Softplus", "HardSwish", "ReduceMean", "Clip", "PRelu", "Resize"):
        assert operators(bridge.export(ours))[op_type] == operators(file)[op_type]


OTHERS = [
    *(nn.Flatten(2), nn.Flatten(0, -2), nn.AdaptiveMaxPool2d(1), nn.AdaptiveAvgPool3d(1)),
    *(nn.MaxPool2d(2, dilation=2), nn.AvgPool2d(3, 2, 1, ceil_mode=True), nn.LogSoftmax(1)),
    nn.Upsample(scale_factor=41, mode="nearest-exact"),
]


@pytest.fixture(scope="module")
def host():
    nodes = [helper.make_node("Relu", ["x"], ["y"], "/block/0/Relu")]
    nodes += [helper.make_node("Neg", ["y"], ["z"], "/block/1/Neg")]
    nodes += [helper.make_node("Abs", ["z"], ["w"])]
    return bridge.convert(make_model(nodes, {"x": floats(2, 3, 5, 4)}, ["w"], dynamic=True))


@pytest.mark.parametrize("layer", [*layers(), *OTHERS], ids=lambda layer: type(layer).__name__)
def test_a_user_s_layer_is_written_without_tracing(host, layer, monkeypatch):
    monkeypatch.delattr(torch.onnx, "export")
    model, x = copy.deepcopy(host), torch.randn(2, 3, 5, 4) * 4
    model.block[0] = layer
    torch.testing.assert_close(bridge.optimize(model)(x), layer(x).abs())
    for opset in (11, 21):
        torch.testing.assert_close(run(bridge.export(model, opset=opset), x), layer(x).abs())


def test_others_see_what_a_layer_overwrites():
    nodes = [
        helper.make_node("Neg", ["x"], ["a"]),
        helper.make_node("Tanh", ["a"], ["b"]),
        helper.make_node("Add", ["a", "b"], ["y"]),
    ]
    model = bridge.convert(make_model(nodes, {"x": floats(2, 3)}, ["y"]))
    model.tanh = nn.ReLU(inplace=True)
    x = torch.from_numpy(floats(2, 3))
    torch.testing.assert_close(bridge.optimize(model)(x), 2 * (-x).relu())
    torch.testing.assert_close(run(bridge.export(model, args=(x,)), x), 2 * (-x).relu())


def test_a_layer_that_overwrites_only_its_own_input_is_not_traced(monkeypatch):
    monkeypatch.delattr(torch.onnx, "export")
    nodes = [helper.make_node("Neg", ["x"], ["a"]), helper.make_node("Tanh", ["a"], ["y"])]
    model = bridge.convert(make_model(nodes, {"x": floats(2, 3)}, ["y"]))
    model.tanh = nn.ReLU(inplace=True)
    assert operators(bridge.export(model)) == {"Neg": 1, "Relu": 1}


IMAGE = floats(1, 2, 3, 3)
WINDOW = {"kernel_shape": [2, 2], "strides": [2, 2]}


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("MaxPool", [floats(1, 2, 1, 1)], WINDOW),
        ("MaxPool", [IMAGE], {**WINDOW, "pads": [0, 0, 1, 1]}),
        ("MaxPool", [IMAGE.astype(np.int8)], {"kernel_shape": [1, 1]}),
        ("HardSigmoid", [IMAGE], {}),
        ("PRelu", [IMAGE, floats(3)], {}),
        ("Clip", [IMAGE.astype(np.int32), np.int32(0), np.int32(6)], {}),
        ("Flatten", [floats(3)], {}),
        ("Flatten", [IMAGE], {"axis": 2}),
        ("Resize", [IMAGE, None, np.float32([1, 1, 1.5, 2])], {}),
        ("Resize", [IMAGE, None, np.float32([1, 1, 2, 2])], {"nearest_mode": "ceil"}),
    ],
)
def test_what_onnx_means_differently_stays_a_wrapper(op_type, inputs, attributes):
    inputs = [None if each is None else np.asarray(each) for each in inputs]
    model, feeds = node_model(op_type, inputs, attributes, constant=(1, 2), dynamic=True)
    module = bridge.convert(model)
    assert not any(type(each).__module__.startswith("torch.nn") for each in module.children())
    result = module(*map(torch.from_numpy, feeds.values()))
    assert_same([result.detach().numpy()], run_onnxruntime(model, feeds))
