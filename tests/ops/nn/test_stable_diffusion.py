"""What onnxruntime's optimiser makes of a UNet. Only CUDA has kernels, so torch is the oracle."""

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.helpers import assert_same, floats, run_bridge
from tests.ops.microsoft_support import assert_trains_optimizes_and_exports, both_types, build

GAMMA, BETA = floats(6, seed=1), floats(6, seed=2)


def group_norm(images, activation):
    arguments = (torch.tensor(GAMMA), torch.tensor(BETA), 0.1)
    y = F.group_norm(torch.tensor(images).float().permute(0, 3, 1, 2), 2, *arguments)
    return (F.silu(y) if activation else y).permute(0, 2, 3, 1).numpy().astype(images.dtype)


@both_types
@pytest.mark.parametrize("activation", [0, 1])
@pytest.mark.parametrize("channels_last", [0, 1])
def test_group_norm(channels_last, activation, dtype, tolerance):
    x, order = floats(2, 3, 4, 6, dtype=dtype), (0, 1, 2, 3) if channels_last else (0, 3, 1, 2)
    attributes = {"groups": 2, "epsilon": 0.1, "activation": activation}
    attributes["channels_last"] = channels_last
    actual = run_bridge(*build("GroupNorm", [x.transpose(order), GAMMA, BETA], attributes))
    assert_same(actual, [group_norm(x, activation).transpose(order)], tolerance)


@pytest.mark.parametrize("shape", [(2, 2, 2, 6), (2, 1, 1, 6), (2, 6)])
def test_skip_group_norm(shape):
    x, skip, bias = floats(2, 2, 2, 6), floats(*shape, seed=3), floats(6, seed=4)
    total = x + (skip.reshape(2, 1, 1, 6) if skip.ndim == 2 else skip) + bias
    attributes = {"groups": 2, "epsilon": 0.1, "activation": 1}
    inputs = [x, GAMMA, BETA, skip, bias]
    model, feeds = build("SkipGroupNorm", inputs, attributes, outputs=2, constant=(1, 2, 4))
    assert_same(run_bridge(model, feeds), [group_norm(total, 1), total])
    assert_trains_optimizes_and_exports(model, feeds, 3)


def test_convolution_with_channels_last():
    x, w, b = floats(2, 4, 7, 6), floats(6, 2, 3, 2, seed=1), floats(6, seed=2)
    padded = F.pad(torch.tensor(x), (0, 1, 1, 2))
    expected = F.conv2d(padded, torch.tensor(w), torch.tensor(b), (2, 1), groups=2).numpy()
    attributes = {"group": 2, "strides": [2, 1], "pads": [1, 0, 2, 1]}
    inputs = [x.transpose(0, 2, 3, 1), w.transpose(0, 2, 3, 1), b]
    model, feeds = build("NhwcConv", inputs, attributes, constant=(1, 2))
    assert_same(run_bridge(model, feeds), [expected.transpose(0, 2, 3, 1)])
    assert_trains_optimizes_and_exports(model, feeds, 2)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.GroupNorm(32, 64) for _ in range(3))
        self.convs = nn.ModuleList(nn.Conv2d(64, 64, 3, padding=1) for _ in range(3))
        self.time = nn.Linear(8, 64)
        for parameter in self.norms.parameters():
            nn.init.normal_(parameter)

    def forward(self, x, time):
        h = self.convs[0](F.silu(self.norms[0](x))) + self.time(time)[:, :, None, None]
        h = x + self.convs[1](F.silu(self.norms[1](h)))
        return h + self.convs[2](self.norms[2](h))


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
def test_a_block_through_the_real_optimiser(tmp_path):
    from onnxruntime.transformers.optimizer import optimize_model

    torch.manual_seed(0)
    block, path = Residual().eval(), tmp_path / "block.onnx"
    feeds = {"x": floats(2, 64, 5, 4), "time": floats(2, 8)}
    args = tuple(map(torch.tensor, feeds.values()))
    axes = {name: {0: "batch"} for name in feeds}
    torch.onnx.export(
        block,
        args,
        path,
        input_names=list(feeds),
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )
    optimised = optimize_model(onnx.load(path), "unet", opt_level=0)
    optimised.topological_sort()
    model = optimised.model
    assert {"GroupNorm", "SkipGroupNorm", "NhwcConv"} <= {node.op_type for node in model.graph.node}
    assert_same(run_bridge(model, feeds), [block(*args).detach().numpy()])
    assert_trains_optimizes_and_exports(model, feeds, len(list(block.parameters())))
