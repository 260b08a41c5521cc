"""Each idiom beside its near misses."""

import io

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx2torch_bridge as bridge
from tests.helpers import assert_same, floats, ints, run_onnxruntime
from tests.passes.test_fusions import Graph, called

X, SCALE, BIAS = floats(2, 4, 4), floats(4, seed=1), floats(4, seed=2)


def fixed(**inputs):
    g = Graph(**inputs)
    g.dynamic = False
    return g


def flax_norm(g, axes=(2,), other_axes=(2,), floor=0.0, keepdims=1):
    mean = g.ReduceMean("x", axes=axes, keepdims=keepdims)
    squares = g.ReduceMean(g.Mul("x", "x"), axes=other_axes, keepdims=keepdims)
    root = g.Sqrt(g.Add(g.Max(g.Sub(squares, g.Mul(mean, mean)), floor), 1e-3))
    return g.Add(g.Mul(g.Sub("x", mean), g.Mul(g.Reciprocal(root), SCALE)), BIAS)


def test_a_variance_from_the_mean_of_squares():
    g = fixed(x=X)
    assert g.check(flax_norm(g)) == ["LayerNorm"]


@pytest.mark.parametrize("change", [{"other_axes": (1,)}, {"floor": 0.5}, {"keepdims": 0}], ids=str)
def test_what_only_resembles_a_variance_stays(change):
    g = fixed(x=floats(4, 4, 4))
    assert "Sqrt" in g.check(flax_norm(g, **change))


@pytest.mark.parametrize("shape", [(4,), (4, 1)])
@pytest.mark.parametrize("is_multiplied_out", [False, True])
def test_a_batch_norm_with_its_statistics(shape, is_multiplied_out):
    g = fixed(x=X)
    scale, bias, mean, variance = (abs(floats(*shape, seed=seed)) for seed in range(4))
    gain = g.Mul(g.Reciprocal(g.Sqrt(g.Add(variance, 1e-3))), scale)
    if is_multiplied_out:
        y = g.Add(g.Mul("x", gain), g.Sub(bias, g.Mul(mean, gain)))
    else:
        y = g.Add(g.Mul(g.Sub("x", mean), gain), bias)
    assert [name for name in g.check(y) if name != "Transpose"] == ["BatchNorm1d"]
    state = bridge.convert(g.model(y)).state_dict()
    assert_same(state["batch_norm.running_var"].numpy(), variance.flatten())
    for name in (name for name, data in g.weights.items() if np.array_equal(data, mean)):
        assert len(list(bridge.convert(g.model(y), trainable={name: True}).parameters())) == 3


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((2, 4, 6), ["Linear"]),
        ((4, 2, 6), ["Reshape", "Linear"]),
        ((2, 4, 2, 3), ["Linear", "Reshape"]),
        ((2, 6, 4), ["Reshape", "Linear", "Reshape"]),
    ],
)
def test_reshapes_around_a_linear(shape, expected):
    g = fixed(x=X)
    product = g.Gemm(g.Reshape("x", ints(-1, 4)), floats(4, 6), floats(6))
    assert g.check(g.Reshape(product, ints(*shape))) == expected


def test_a_bias_that_has_another_use_stays_one_parameter():
    g = fixed(x=X)
    bias = g.constant(floats(2, 3))
    y = g.Add(g.Reshape(g.MatMul("x", floats(4, 6)), ints(2, 4, 2, 3)), bias)
    y = g.Mul(y, bias)
    assert "Add" not in g.check(y)
    assert sorted(p.numel() for p in bridge.convert(g.model(y)).parameters()) == [6, 24]


class Projection(nn.Module):
    """A linear layer as GPT-2 has it."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(8, 8)), nn.Parameter(torch.randn(8))

    def forward(self, x):
        rows = torch.addmm(self.bias, x.view(-1, x.size(-1)), self.weight)
        return rows.view(*x.size()[:-1], 8)


class Tempered(nn.Module):
    def __init__(self, temper):
        super().__init__()
        self.norm, self.projection, self.temper = nn.GroupNorm(2, 6), Projection(), temper
        self.temperature = nn.Parameter(torch.tensor(0.7))
        for weight in self.norm.parameters():
            nn.init.normal_(weight)

    def forward(self, x):
        x = self.projection(self.norm(x)) / 4
        return self.temper(x @ x.transpose(1, 2), self.temperature).softmax(-1) @ x


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("temper", [torch.div, lambda scores, t: t.exp() * scores])
def test_torchs_group_norm_projection_and_temperature(temper):
    torch.manual_seed(0)
    original, file, x = Tempered(temper), io.BytesIO(), torch.randn(3, 6, 8)
    options = {
        "input_names": ["x"],
        "dynamic_axes": {"x": {0: "batch"}},
        "do_constant_folding": False,
    }
    torch.onnx.export(original, (x[:2],), file, dynamo=False, **options)
    module = bridge.convert(onnx.load_from_string(file.getvalue()))
    assert (type(module.norm), type(module.projection)) == (nn.GroupNorm, nn.Linear)
    assert "Attention" in called(module)
    assert "Reshape" not in called(module)
    for each in (original, module):
        each(x).square().sum().backward()
    for key in ("temperature", "norm.weight", "norm.bias", "projection.bias"):
        ours, theirs = (each.get_parameter(key).grad for each in (module, original))
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
    exported = run_onnxruntime(bridge.export(module), {"x": x.numpy()})
    np.testing.assert_allclose(exported[0], original(x).detach(), atol=1e-4)


@pytest.mark.parametrize(("target", "is_stock"), [("-1, 12", True), ("0, 0, 0, -1", False)])
def test_a_group_norm_whose_last_reshape_was_merged_with_another(target, is_stock):
    file = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        net (float[n, 3, 4] x) => (float[] y)
        <int64[4] groups = {{-1, 3, 2, 2}}, int64[{target.count(",") + 1}] flat = {{{target}}},
         float e = {{0.001}}, float[2, 2] g = {{1, 2, 3, 4}}, float[2, 2] b = {{4, 3, 2, 5}}> {{
            parts = Reshape(x, groups)
            mean = ReduceMean<axes = [1, 3]>(parts)
            centred = Sub(parts, mean)
            squares = Mul(centred, centred)
            variance = ReduceMean<axes = [1, 3]>(squares)
            padded = Add(variance, e)
            root = Sqrt(padded)
            standard = Div(centred, root)
            scaled = Mul(standard, g)
            shifted = Add(scaled, b)
            y = Reshape(shifted, flat)
        }}""")
    file.graph.output[0].type.tensor_type.ClearField("shape")
    module, x = bridge.convert(file), torch.randn(5, 3, 4)
    assert ("GroupNorm" in called(module)) == is_stock
    (expected,) = run_onnxruntime(file, {"x": x.numpy()})
    for run in (module, bridge.optimize(module)):
        np.testing.assert_allclose(run(x).detach(), expected, atol=1e-5)
