"""Inference on the CPU runs with channels last, and nothing but the strides inside shows it."""

import numpy as np
import pytest
import torch
from onnx.helper import make_node

import onnx2torch_bridge as bridge
from onnx2torch_bridge.compare import Tolerance
from tests.helpers import assert_matches_onnxruntime, floats, make_model


def network(x, geometries):
    """Each geometry is the weight's shape and the attributes."""
    nodes = [
        make_node("Conv", [f"v{i}", f"w{i}"], [f"v{i + 1}"], **attributes)
        for i, (_, attributes) in enumerate(geometries)
    ]
    weights = {f"w{i}": floats(*shape, seed=i) for i, (shape, _) in enumerate(geometries)}
    return make_model(nodes, {"v0": x}, nodes[-1].output, weights, dynamic=True)


def test_layers_see_channels_last_only_in_inference():
    x, seen = floats(2, 3, 9, 9), []
    model = network(x, [((3, 3, 2, 2), {})] * 4)
    module = bridge.convert(model)
    module.conv_2.register_forward_hook(lambda layer, args, y: seen.append(y.is_contiguous()))
    with torch.no_grad():
        assert module(torch.from_numpy(x)).is_contiguous()
    module(torch.from_numpy(x))
    assert seen == [False, True]
    assert [node.op_type for node in bridge.export(bridge.convert(model)).graph.node] == [
        "Conv"
    ] * 4


@pytest.mark.parametrize(("size", "is_row_major"), [(6, True), (40, False)])
def test_few_pixels_for_many_weights_keep_their_layout(size, is_row_major):
    x, seen = floats(1, 64, size, size), []
    module = bridge.convert(network(x, [((64, 64, 3, 3), {"pads": [1] * 4})] * 4))
    module.conv_2.register_forward_hook(lambda layer, args, y: seen.append(y.is_contiguous()))
    with torch.no_grad():
        module(torch.from_numpy(x))
    assert seen == [is_row_major]


def random_network(seed):
    rng = np.random.default_rng(seed)
    channels, sizes, geometries = int(rng.choice([1, 3])), rng.integers(1, 14, 2), []
    x = floats(int(rng.integers(1, 3)), channels, *sizes)
    for _ in range(5):
        group = int(rng.choice([1, channels]))
        rows = group * int(rng.choice([1, 2, 16] if group == 1 else [1, 2]))
        kernel, strides, gaps = (rng.integers(1, top, 2) for top in (6, 4, 3))
        extent = (kernel - 1) * gaps + 1
        pads = np.maximum(rng.integers(0, extent), (extent - sizes + 1) // 2)
        attributes = {"group": group, "strides": strides, "dilations": gaps, "pads": [*pads, *pads]}
        geometries.append(((rows, channels // group, *kernel), attributes))
        channels, sizes = rows, (sizes + 2 * pads - extent) // strides + 1
    return network(x, geometries), {"v0": x}


@pytest.mark.parametrize("first_seed", [0, 100])
def test_random_networks(first_seed):
    for seed in range(first_seed, first_seed + 100):
        assert_matches_onnxruntime(*random_network(seed), Tolerance())
