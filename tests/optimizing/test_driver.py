"""Regions, the types of their values, and the traits of kernels."""

import copy
import logging
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from onnx.helper import make_node
from torch import nn

import onnx2torch_bridge as bridge
from onnx2torch_bridge.optimizing import driver
from onnx2torch_bridge.optimizing.graph import is_foreign
from onnx2torch_bridge.optimizing.kernels.base import Kernel
from tests.helpers import floats, make_model
from tests.optimizing.support import CALLS, step_names
from tests.optimizing.test_optimize import block
from tests.optimizing.test_rewrites import random_text, text_model


class Scribbling(nn.Module):
    def forward(self, x):
        return x.mul_(0.5).add_(1)


def scribbled(text, outputs):
    """Each Floor becomes a step of the user's that writes to its input."""
    model = bridge.convert(text_model(text, outputs, (2, 16, 3, 24))[0])
    for name, part in list(model.named_modules()):
        if type(part).__name__ == "Floor":
            model.set_submodule(name, Scribbling())
    fast = bridge.optimize(model)
    for seed in range(CALLS + 1):
        x = torch.from_numpy(floats(2, 16, 3, 24, seed=seed))
        with torch.no_grad():
            expected = copy.deepcopy(model)(x.clone())
        torch.testing.assert_close(fast(x), expected, rtol=1e-3, atol=1e-3)
    return step_names(fast)


@pytest.mark.parametrize(
    ("text", "outputs"),
    [
        ("a = Exp x; b = Exp x; y = Floor a", "y b"),
        ("a = Exp x; y = Floor x; b = Exp x", "y a b"),
        ("a = Exp x; v = Transpose a; y = Floor v; z = Neg a", "y z"),
        ("a = Exp x; v = Transpose a; y = Floor a; z = Neg v", "y z"),
        ("a = Conv x k1; f = Floor x; y = Add a f", "y"),
        ("g = Sigmoid x; f = Floor x; y = Mul x g", "y f"),
        ("q = MatMul x matrix; f = Floor x; k = MatMul x narrow", "q f k"),
        ("q = MatMul x matrix; k = MatMul x narrow; f = Floor q", "f k"),
        ("w = Softmax columns; f = Floor w; y = Add x f", "y"),
    ],
)
def test_no_rewrite_misses_what_a_users_step_writes(text, outputs):
    assert "Foreign" in scribbled(text, outputs)


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs_with_steps_that_write(seed):
    assert scribbled(*random_text(np.random.default_rng(seed), ["Floor {}"] * 4))


def test_both_sides_of_a_users_step_are_rewritten():
    text = "w = Mul k1 channels; a = Conv x w; r = Relu a; f = Floor r; b = Conv f w; y = Tanh b"
    assert scribbled(text, "y") == ["Convolution", "Foreign", "Convolution"]


def test_rewrites_never_see_a_users_step(monkeypatch):
    seen = []
    monkeypatch.setattr(driver, "REWRITES", [lambda region: seen.append(list(region.nodes))])
    scribbled("a = Exp x; f = Floor a; y = Neg f", "y")
    assert len(seen) == 2 and not any(is_foreign(node) for nodes in seen for node in nodes)


def test_the_rank_of_a_product_lets_a_bias_of_that_rank_fold():
    nodes = [make_node("Transpose", ["x"], ["t"]), make_node("MatMul", ["t", "w"], ["m"])]
    nodes += [make_node("Mul", ["m", "row"], ["y"])]
    weights = {"w": floats(4, 3), "row": floats(1, 3)}
    for shape, steps in (((4, 2), ["Linear"]), ((4,), ["Linear", "Overwriting"])):
        model = bridge.convert(make_model(nodes, {"x": floats(*shape)}, ["y"], weights))
        fast, x = bridge.optimize(model), torch.rand(shape)
        torch.testing.assert_close(fast(x), model(x))
        assert step_names(fast)[-len(steps) :] == steps


def test_the_graph_is_logged_after_each_rewrite(caplog):
    with caplog.at_level(logging.DEBUG, "onnx2torch_bridge.optimizing"):
        bridge.optimize(block())
    assert len(caplog.messages) == len(driver.REWRITES)
    assert "Conv2d" in caplog.messages[0] and "Convolution" in caplog.messages[-1]
    assert "dtype=torch.float32, rank=4" in caplog.messages[-1]


def test_a_kernel_claims_nothing_by_default():
    traits = ("elementwise", "moves_elements", "fresh", "reads_data", "blocks_compilation")
    assert not any(getattr(Kernel, trait) for trait in traits)


WITHOUT_PRIVATE_NAMES = """
import importlib, pkgutil, torch
import onnx2torch_bridge as bridge

class Refusing(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        assert not isinstance(result, torch.Tensor), f"importing ran {function}"
        return result

del torch.cpu._is_vnni_supported, torch._int_mm, torch._weight_int4pack_mm_for_cpu
torch.ops.mkldnn = torch.ops.onednn = None
for found in pkgutil.walk_packages(bridge.__path__, "onnx2torch_bridge."):
    if found.name.split(".")[1] in ("ops", "optimizing"):
        with Refusing():
            importlib.import_module(found.name)

from tests.optimizing import test_decoding, test_optimize, test_quantized as quantized
from tests.optimizing.support import assert_optimizes
model = test_optimize.block()
test_optimize.assert_agree(bridge.optimize(model), model)
feeds = {"x": quantized.floats(3, 64)}
node, weights = test_decoding.block_product("a", 16, 64)
nodes = [node, quantized.MEASURE, *quantized.dynamic_product("w")]
weights |= quantized.weights("w", (64, 8), axis=1)
assert_optimizes(quantized.make_model(nodes, feeds, ["a", "w_y"], weights), feeds)
"""


def test_importing_runs_no_kernel_and_private_names_may_go():
    subprocess.run(
        [sys.executable, "-c", WITHOUT_PRIVATE_NAMES], cwd=Path(__file__).parents[2], check=True
    )
