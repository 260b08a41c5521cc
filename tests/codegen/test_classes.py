"""The classes that blocks become, and the blocks that a user put in."""

import ast
import io
import warnings

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper
from torch import nn

import onnx2torch_bridge as bridge
from tests.codegen import custom_layers
from tests.codegen.support import assert_clean_under_ruff, assert_identical
from tests.codegen.test_packages import X, check
from tests.codegen.test_snapshots import blocks
from tests.helpers import floats, make_model


class Unit(nn.Module):
    def __init__(self, inputs, width, stride=1):
        super().__init__()
        self.conv = nn.Conv2d(inputs, 2 * width, 3, stride, 1)
        self.gain = nn.Parameter(torch.rand(width, 1, 1))
        self.width = width

    def forward(self, x):
        a, b = self.conv(x).split([self.width, self.width], 1)
        return a * self.gain + b


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = Unit(3, 4, 2)
        self.parts = nn.ModuleDict({"units": nn.ModuleList(Unit(4, 4) for _ in range(3))})
        self.head = Unit(4, 5)

    def forward(self, x):
        x = self.stem(x)
        for unit in self.parts["units"]:
            x = unit(x)
        return self.head(x)


def exported(original, *inputs):
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(original.eval(), inputs, file, dynamo=False)
    return bridge.convert(file.getvalue())


def classes(folder):
    tree = ast.parse((folder / "model.py").read_text())
    return [node for node in tree.body if isinstance(node, ast.ClassDef)]


def test_blocks_that_differ_in_sizes_are_one_class(tmp_path):
    x = torch.from_numpy(floats(1, 3, 8, 8))
    model = check(exported(Network(), x), tmp_path, x)
    assert [each.body[-1].name for each in classes(tmp_path)] == ["forward"] * 2
    assert type(model.stem) is type(model.head) is type(model.parts.units[1])
    text = (tmp_path / "model.py").read_text()
    assert "for _ in range(3)" in text and "for layer in self.parts.units:" in text
    assert "stride: int = 1" in text and "ops.Add" not in text
    assert_clean_under_ruff(tmp_path)


def test_a_loop_keeps_its_other_arguments(tmp_path):
    nodes, x = [helper.make_node("Cos", ["x"], ["shift"])], "x"
    for index in range(3):
        nodes += [
            helper.make_node("Sin", [x], [f"s{index}"], f"/layers.{index}/Sin"),
            helper.make_node(
                "Sub", [f"s{index}", "shift"], [x := f"y{index}"], f"/layers.{index}/Sub"
            ),
        ]
    nodes.append(helper.make_node("Mul", [x, "x"], ["y"]))
    check(bridge.convert(make_model(nodes, {"x": X.numpy()}, ["y"])), tmp_path, X)
    assert "for layer in self.layers:" in (tmp_path / "model.py").read_text()


def test_replaced_blocks(tmp_path):
    class Adapter(nn.Module):
        def __init__(self, block, rank):
            super().__init__()
            self.inner = block
            self.low = nn.Sequential(nn.Linear(4, rank), nn.Linear(rank, 4))
            self.register_buffer("scale", torch.rand(4))

        def forward(self, x):
            return self.inner(x) + self.low(x) * (self.scale + 1)

    module = bridge.convert(blocks())
    module.layers[0] = Adapter(module.layers[0], 2)
    module.layers[1] = nn.Identity()
    module.layers[2].dense = custom_layers.Forgetful(3.0)
    model = check(module, tmp_path, X)
    assert "Adapter" in [each.name for each in classes(tmp_path)]
    for each in (model, module):
        each.layers[0].scale.zero_()
    assert_identical(model(X), module(X))
    assert_clean_under_ruff(tmp_path)


def test_a_layer_in_several_blocks_stays_one(tmp_path):
    module = bridge.convert(blocks())
    module.layers[0].dense = module.layers[2].dense = nn.BatchNorm1d(4).eval()
    model = check(module, tmp_path, X).double()
    assert model.layers[0].dense is model.layers[2].dense


def test_a_weight_that_is_a_buffer_stays_one(tmp_path):
    module = bridge.convert(blocks())
    weight = module.layers[1].dense.weight.data
    del module.layers[1].dense.weight
    module.layers[1].dense.register_buffer("weight", weight)
    model = check(module, tmp_path, X)
    assert dict(model.named_parameters()).keys() == dict(module.named_parameters()).keys()


def test_an_optional_input(tmp_path):
    nodes = [helper.make_node("Add", ["x", "shift"], ["y"])]
    inputs = {"x": X.numpy(), "shift": floats(4)}
    module = bridge.convert(make_model(nodes, inputs, ["y"], {"shift": floats(4)}))
    model = check(module, tmp_path, X)
    assert_identical(model(X, shift=X[0]), X + X[0])
    with pytest.raises(ValueError, match="Input 'shift' must be"):
        model(X, X)


def test_a_float16_files_float32_parts_stay_so(tmp_path):
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["narrow"]),
        helper.make_node("Cast", ["narrow"], ["wide"], to=TensorProto.FLOAT),
        helper.make_node("Mul", ["wide", "gain"], ["y"]),
    ]
    weights = {"w": floats(4, 4).astype(np.float16), "gain": floats(4) * 1e6}
    module = bridge.convert(make_model(nodes, {"x": X.half().numpy()}, ["y"], weights))
    model = check(module, tmp_path / "plain", X.half()).half()
    assert_identical(model(X.half()), module.half()(X.half()))
    assert model(X.half()).dtype == torch.float32
    model = check(module.double(), tmp_path / "cast", X.double()).half()
    assert_identical(model(X.half()), module.half()(X.half()))


def test_narrow_floats_are_widened(tmp_path):
    module = bridge.convert(blocks())
    assert check(module, tmp_path / "plain", X.half())(X.half()).dtype == torch.float32
    assert check(module.double(), tmp_path / "cast", X)(X).dtype == torch.float64


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(kind, tmp_path):
    x = torch.from_numpy(floats(5, 1, 4))
    check(exported(kind(4, 3, bidirectional=True), x), tmp_path, x)
    assert_clean_under_ruff(tmp_path)


def test_nested_results_of_a_stock_layer(tmp_path):
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(4, 4)

        def forward(self, x):
            y, (_, cell) = self.lstm(x)
            return y + cell

    module = bridge.convert(blocks())
    module.layers[1] = Reader()
    check(module, tmp_path, X)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_tracers(tmp_path):
    model = check(bridge.convert(blocks()), tmp_path, X)
    assert_identical(torch.fx.symbolic_trace(model)(X), model(X))
    assert_identical(torch.jit.trace(model, X)(X[:1]), model(X[:1]))
