"""Sizes that keep changing take other kernels than sizes that recur, and give the same answers."""

import pickle

import numpy as np
import onnx
import pytest
import torch
from onnx.helper import make_node

import onnx2torch_bridge as bridge
from onnx2torch_bridge.optimizing.backends import onednn
from onnx2torch_bridge.optimizing.kernels import convolution, plain_product
from tests.helpers import assert_same, floats, make_model, run_onnxruntime
from tests.optimizing.support import CALLS, assert_optimizes, run, step_names
from tests.random_graphs.test_random_graphs import treat_as_large

pytestmark = pytest.mark.skipif(not onednn.has_kernels(torch.float32), reason="needs oneDNN")


def converted(op_type, x, weight, outputs, **attributes):
    nodes = [
        make_node(op_type, ["x", "w", "b"], ["sum"], **attributes),
        make_node("Relu", ["sum"], ["y"]),
    ]
    model = make_model(nodes, {"x": x}, ["y"], {"w": weight, "b": floats(outputs)})
    for value in (*model.graph.input, *model.graph.output):
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            dim.dim_param = f"{value.name}{axis}"
    return bridge.convert(model)


def random_convolution(random):
    axes, is_transposed = random.integers(1, 3), random.random() < 0.5
    strides, dilations = random.integers(1, 4, axes), random.choice([1, 1, 1, 2], axes)
    kernel, pads = random.integers(1, 4, axes), random.integers(0, 3, axes)
    group = random.choice([1, 1, 1, 2])
    attributes = {"strides": strides, "dilations": dilations, "pads": np.tile(pads, 2)}
    if is_transposed:
        kernel = kernel * strides
        attributes["output_padding"] = random.integers(0, strides)
    weight = floats(4, 6 // group, *kernel) if is_transposed else floats(6, 4 // group, *kernel)
    attributes = {name: value.tolist() for name, value in attributes.items()}
    op_type = "ConvTranspose" if is_transposed else "Conv"
    return converted(op_type, floats(1, 4, *[9] * axes), weight, 6, group=group, **attributes), axes


@pytest.mark.parametrize("kernels", ["small", "large", "large with AVX2"])
@pytest.mark.parametrize("seed", range(30))
def test_convolutions_at_random_sizes_keep_nan_in_its_place(seed, kernels, monkeypatch):
    if kernels != "small":
        treat_as_large(monkeypatch)
        monkeypatch.setattr(onednn, "has_level_blas", lambda: kernels != "large")
    random = np.random.default_rng(seed)
    model, axes = random_convolution(random)
    fast = bridge.optimize(model)
    for _ in range(3):
        shape = (random.integers(1, 3), 4, *random.integers(5, 24, axes))
        for call in range(CALLS):
            x = torch.from_numpy(random.standard_normal(shape, np.float32))
            if call != 1:
                x.view(-1)[random.integers(x.numel())] = torch.nan
            torch.testing.assert_close(fast(x), model(x), equal_nan=True, rtol=1e-4, atol=1e-4)


def test_rows_that_are_added_for_onednn_leave_no_trace(monkeypatch):
    treat_as_large(monkeypatch)
    model = converted("Gemm", floats(2, 8), floats(8, 24), 24)
    fast = bridge.optimize(model)
    assert fast.program.steps()[0].function.weight.is_meta
    for module in (fast, pickle.loads(pickle.dumps(fast))):
        for rows in (0, 1, 3, 4, 37, 130, 130, 130):
            x = torch.from_numpy(floats(rows, 8))
            x[-1:, 0] = torch.nan
            torch.testing.assert_close(module(x), model(x), equal_nan=True)


@pytest.mark.parametrize(("size", "is_rewritten"), [(4, True), (3, False)])
def test_a_transposed_convolution_becomes_an_ordinary_one_if_it_splits(size, is_rewritten):
    model = converted("ConvTranspose", floats(1, 4, 9), floats(4, 6, size), 6, strides=[2])
    assert ("SpreadChannels" in step_names(bridge.optimize(model))) == is_rewritten


def test_sizes_with_one_layout_share_their_packed_weights():
    packed, weight = onednn.PackedWeights(), torch.ones(128, 64, 3, 3)
    geometry = onednn.Geometry((1, 1), (1, 1), (1, 1), 1)
    copies = [
        packed.for_convolution(lambda: weight, geometry, (1, 64, 8, n)) for n in range(80, 96)
    ]
    assert len(set(map(id, copies))) <= 4


@pytest.mark.parametrize(("dilation", "padding"), [(1, 0), (1, 1), (3, 3), (9, 9), (2, 4)])
def test_one_long_signal_with_a_residual(dilation, padding, monkeypatch):
    monkeypatch.setattr(convolution, "_MOST_GATHERED", (-np.inf, 0))
    monkeypatch.setattr(onednn, "has_level_blas", lambda: True)
    weight, bias = torch.from_numpy(floats(6, 4, 3)), torch.from_numpy(floats(6))
    window = {"stride": (1,), "padding": (padding,), "dilation": (dilation,), "groups": 1}
    layer = convolution.Convolution(weight=weight, bias=bias, **window)
    for length in (5, 40):
        x = torch.from_numpy(floats(1, 4, length))
        x[0, 1, 0] = torch.nan
        y = torch.conv1d(x, weight, bias, **window)
        residual = torch.from_numpy(floats(*y.shape))
        torch.testing.assert_close(layer(x, residual), y + residual, equal_nan=True)


@pytest.mark.parametrize("axes", [1, 2])
def test_plain_weights_go_while_a_size_recurs_and_come_back_for_another(axes, monkeypatch):
    treat_as_large(monkeypatch)
    model = converted("Conv", floats(1, 4, *[9] * axes), floats(6, 4, *[3] * axes), 6)
    fast = bridge.optimize(model)
    (layer,) = (s.function for s in fast.program.steps() if hasattr(s.function, "packed"))
    for size in (9, 12):
        x = torch.from_numpy(floats(1, 4, *[size] * axes))
        for call in range(CALLS):
            torch.testing.assert_close(fast(x), model(x))
            assert layer.weight.is_meta == (call > 0)
        torch.testing.assert_close(pickle.loads(pickle.dumps(fast))(x), model(x))


def test_a_replayed_view_follows_an_input_that_starts_elsewhere():
    graph = """g (float[2, 3] x) => (float[1, 3] y) <int64[1] a = {1}, int64[1] b = {2}> {
        row = Slice(x, a, b)  column = Transpose(row)  back = Transpose(column)  y = Neg(back)
    }"""
    header = '<ir_version: 9, opset_import: ["" : 18]>'
    fast = bridge.optimize(bridge.convert(onnx.parser.parse_model(header + graph)))
    for x in torch.arange(24.0).view(4, 2, 3):
        assert torch.equal(fast(x), -x[1:])


@pytest.mark.parametrize("has_bias", [False, True])
def test_an_lstm_on_a_stream_of_unknown_rank(has_bias):
    feeds = {"x": floats(1, 2, 3), "h": floats(1, 2, 4), "c": floats(1, 2, 4)}
    weights = {"w": floats(1, 16, 3), "r": floats(1, 16, 4)}
    weights |= {"b": floats(1, 32)} if has_bias else {}
    inputs, outputs = ["x", "w", "r", "b" * has_bias, "", "h", "c"], ["y", "new_h", "new_c"]
    node = make_node("LSTM", inputs, outputs, hidden_size=4)
    model = make_model([node], feeds, outputs, weights)
    model.graph.input[0].type.tensor_type.ClearField("shape")
    assert "PackedLSTM" in step_names(assert_optimizes(model, feeds))


@pytest.mark.parametrize("seed", range(20))
def test_columns_that_are_added_for_onednn_leave_no_trace(seed, monkeypatch):
    treat_as_large(monkeypatch)
    monkeypatch.setattr(onednn, "has_level_blas", lambda: False)
    random, convolve, widths = np.random.default_rng(seed), onednn.convolve, set()

    def watched(*args):
        widths.add(args[-1].shape[-1])
        return convolve(*args)

    axes, groups = random.integers(1, 3), int(random.choice([1, 2, 4]))
    stride, padding, dilation = (tuple(random.integers(1, 3, axes).tolist()) for _ in range(3))
    window = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    weight, bias = torch.randn(4, 4 // groups, *[3] * axes), torch.randn(4)
    layer = convolution.Convolution(weight=weight, bias=bias, **window)
    monkeypatch.setattr(onednn, "convolve", watched)
    for width in range(60, 100):
        x = torch.randn(2, 4, *[7] * (axes - 1), width)
        x[0, 0, ..., -1], x[1, 0, ..., -2] = torch.nan, torch.inf
        y = (torch.conv1d, torch.conv2d)[axes - 1](x, weight, bias, **window)
        residual = torch.randn_like(y) if width % 3 == 0 else None
        expected = y if residual is None else y + residual
        torch.testing.assert_close(layer(x, residual), expected, equal_nan=True)
    assert {80, 96, 112} <= widths and len(widths) < 10


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("outputs", [["y"], ["y", "h"]])
def test_steps_that_are_added_to_an_lstm_leave_no_trace(direction, outputs):
    sides = 1 + (direction == "bidirectional")
    weights = {"w": floats(sides, 16, 3), "r": floats(sides, 16, 4), "b": floats(sides, 32)}
    node = make_node("LSTM", ["x", *weights], ["y", "h", "c"], hidden_size=4, direction=direction)
    model = make_model([node], {"x": floats(5, 2, 3)}, outputs, weights, dynamic=True)
    fast = bridge.optimize(bridge.convert(model))
    assert step_names(fast).count("PackedLSTM") == 1
    for length in (4, 5, 37, 37, 37, 70):
        feeds = {"x": floats(length, 2, 3, seed=length)}
        assert_same(run(fast, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(("outputs", "parts"), [(384, 4), (98, 2), (97, 1)])
def test_a_heavy_product_in_a_part_for_each_thread(outputs, parts, has_bias, monkeypatch):
    monkeypatch.setattr(onednn, "has_level_blas", lambda: True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(plain_product, "LEAST_HEAVY", 0)
    assert plain_product._part_count(outputs, 2) == parts
    nodes = [make_node("MatMul", ["x", "w"], ["p" if has_bias else "y"])]
    nodes += [make_node("Add", ["p", "b"], ["y"])] * has_bias
    weights = {"w": floats(8, outputs), "b": floats(outputs)}
    model = bridge.convert(make_model(nodes, {"x": floats(2, 3, 8)}, ["y"], weights, dynamic=True))
    fast = bridge.optimize(model)
    for shape in ((1, 1), (2, 0), (3, 5), (2, 200)):
        for _ in range(CALLS):
            x = torch.randn(*shape, 8)
            x[-1, -1:, 0] = torch.nan
            torch.testing.assert_close(fast(x), model(x), equal_nan=True)
