"""The window operators under autograd, vmap, other float types and symbolic sizes."""

import pytest
import torch
from torch import nn

from onnx2torch_bridge.ops.nn import convolution, pooling
from onnx2torch_bridge.ops.nn import deformable_convolution as deformable
from onnx2torch_bridge.ops.nn import unpooling as placing
from onnx2torch_bridge.ops.tensor import padding

SAME = {"auto_pad": "SAME_LOWER", "strides": (2, 3), "kernel_shape": (3, 2)}
CEIL = {"pads": (2, 0, 0, 1), "strides": (2, 2), "kernel_shape": (3, 2), "ceil_mode": 1}
DILATED = CEIL | {"dilations": (1, 2)}
SOLID = {"kernel_shape": (2, 2, 1), "pads": (1, 1, 0, 1, 1, 0)}
UNPOOL = placing.MaxUnpool(kernel_shape=(3, 2))


def ramp(x, *shape):
    return torch.arange(torch.Size(shape).numel()).reshape(shape).cos().to(x.dtype)


def unpool(pool, x):
    return UNPOOL(*pool(x), tuple(x.shape))


def deform(conv, x):
    offset = x[:, :1].expand(-1, 2, -1, -1)
    return conv(x, ramp(x, 3, 2, 1, 1), offset, None, x[:, 1:])


def col2im(fold, x):
    return fold(x.flatten(2), (x.shape[2] + 1, x.shape[3] - 1), (2, 1))


def conv(layer, x):
    return layer(x, ramp(x, 2, 2, 3, 2), ramp(x, 2))


def pad(layer, x):
    return layer(x, (0, 1, 9, -1, 0, 0, 1, 2), x.sum())


CASES = {
    "conv": (convolution.Conv(**SAME), conv),
    "transposed": (convolution.ConvTranspose(strides=(2, 1), output_shape=(12, 7)), conv),
    "causal": (
        convolution.CausalConvWithState(dilation=2),
        lambda layer, x: layer(x.flatten(2), ramp(x, 2, 1, 3))[0],
    ),
    "deform": (deformable.DeformConv(), deform),
    "max": (pooling.MaxPool(**DILATED), None),
    "unpool": (pooling.MaxPool(**SAME, outputs=2), unpool),
    "average": (pooling.AveragePool(**CEIL), None),
    "average-same": (pooling.AveragePool(**SAME), None),
    "average-dilated": (pooling.AveragePool(**DILATED, count_include_pad=1), None),
    "average-3d": (pooling.AveragePool(**SOLID), lambda pool, x: pool(x[..., None])),
    "lp": (pooling.LpPool(**CEIL, p=3), None),
    "col2im": (placing.Col2Im(pads=(0, 1, 0, 0)), col2im),
    "constant": (padding.Pad(), pad),
    "reflect": (padding.Pad(mode="reflect"), pad),
    "wrap": (padding.Pad(mode="wrap"), pad),
    "edge": (padding.Pad(mode="edge"), lambda layer, x: layer(x, (0, 0, 2, 0, 0, 0, -1, 3))),
    "centre": (padding.CenterCropPad(axes=(2, 3)), lambda layer, x: layer(x, (6, 7))),
}


class Call(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.layer, self.call = CASES[name]

    def forward(self, x):
        return self.call(self.layer, x) if self.call else self.layer(x)


def images(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=dtype)


@pytest.mark.parametrize("name", CASES)
def test_gradients_and_vmap(name):
    module, x = Call(name), images(2, 1, 2, 5, 6, dtype=torch.float64)
    torch.testing.assert_close(torch.vmap(module)(x), torch.stack([module(each) for each in x]))
    assert torch.autograd.gradcheck(module, x[0].requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(name, dtype):
    module, x = Call(name), images(2, 2, 5, 6, dtype=dtype)
    expected = module(x.float())
    rounding = 4 * torch.finfo(dtype).eps * expected.abs().max().item()
    torch.testing.assert_close(module(x), expected.to(dtype), rtol=0, atol=rounding)


@pytest.mark.parametrize("name", CASES)
def test_one_exported_program_serves_every_size(name):
    module, free = Call(name), torch.export.Dim.DYNAMIC
    program = torch.export.export(
        module, (images(3, 2, 11, 14),), dynamic_shapes=({0: free, 2: free, 3: free},)
    ).module()
    for height, width in [(12, 15), (13, 16), (16, 13)]:
        x = images(2, 2, height, width)
        torch.testing.assert_close(program(x), module(x))
