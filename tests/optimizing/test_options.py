"""optimize() with `dtype` and with `compile`."""

import itertools
import shutil

import numpy as np
import pytest
import torch
from onnx.helper import make_node

import onnx2torch_bridge as bridge
from onnx2torch_bridge.errors import NodeError, UnsupportedError
from onnx2torch_bridge.optimizing.backends import inductor as compiling
from onnx2torch_bridge.optimizing.backends import onednn, private
from onnx2torch_bridge.optimizing.kernels import winograd
from onnx2torch_bridge.optimizing.replay import segment
from tests.helpers import assert_same, floats, ints, make_model, run_onnxruntime
from tests.optimizing.support import CALLS, assert_optimizes, cosine, run

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
needs_onednn = pytest.mark.skipif(
    not onednn.supports(torch.ones(1), torch.ones(1)), reason="needs oneDNN"
)


def residual_block(shape, pads=(1, 1)):
    nodes = [
        make_node("Conv", ["x", "w", "b"], ["c"], pads=[*pads, *pads]),
        make_node("LeakyRelu", ["c"], ["r"]),
        make_node("Conv", ["r", "v"], ["d"], pads=[1] * 4),
        make_node("Add", ["d", "r"], ["s"]),
        make_node("Relu", ["s"], ["y"]),
    ]
    weights = {"w": floats(48, 32, 3, 3) / 17, "b": floats(48), "v": floats(48, 48, 3, 3) / 20}
    feeds = {"x": floats(*shape)}
    return make_model(nodes, feeds, ["y"], weights, dynamic=True), feeds


def layer_types(fast):
    layers = (step.function for step in fast.program.steps())
    return [layer.weight.dtype for layer in layers if hasattr(layer, "packed")]


def encoder():
    nodes = [make_node("Gather", ["table", "ids"], ["h0"], "lookup")]
    for i in range(3):
        nodes += [
            make_node("MatMul", [f"h{i}", "w"], [f"m{i}"]),
            make_node("Softmax", [f"m{i}"], [f"s{i}"]),
            make_node("Add", [f"s{i}", f"m{i}"], [f"a{i}"]),
            make_node("Gelu", [f"a{i}"], [f"g{i}"]),
            make_node("LayerNormalization", [f"g{i}", "scale"], [f"h{i + 1}"]),
        ]
    nodes.append(make_node("Transpose", ["h3"], ["y"]))
    weights = {"table": floats(9, 384), "w": floats(384, 384) / 16, "scale": floats(384)}
    feeds = {"ids": ints(3, 1, 4, 1, 5, -2)[None]}
    return make_model(nodes, feeds, ["y", "m0"], weights, dynamic=True), feeds


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("case", [lambda: residual_block((2, 32, 9, 9)), encoder])
def test_large_layers_run_narrow_and_outputs_keep_their_type(case, dtype):
    model, feeds = case()
    fast = bridge.optimize(bridge.convert(model), dtype=dtype)
    assert set(layer_types(fast)) == {dtype}
    expected = run_onnxruntime(model, feeds)
    for _ in range(CALLS):
        results = fast(*map(torch.from_numpy, feeds.values()))
        results = results if isinstance(results, tuple) else [results]
        assert {result.dtype for result in results} == {torch.float32}
        assert min(map(cosine, results, expected)) > 0.9999


def test_small_layers_and_those_that_decide_a_shape_stay_float32():
    nodes = [
        make_node("MatMul", ["x", "small"], ["a"]),
        make_node("MatMul", ["a", "large"], ["b"]),
        make_node("Relu", ["b"], ["c"]),
        make_node("NonZero", ["c"], ["places"]),
        make_node("MatMul", ["c", "large"], ["y"]),
    ]
    weights = {"small": floats(4, 384), "large": floats(384, 384)}
    for outputs, second in ((["y"], torch.bfloat16), (["y", "places"], torch.float32)):
        model = bridge.convert(make_model(nodes, {"x": floats(2, 4)}, outputs, weights))
        fast = bridge.optimize(model, dtype=torch.bfloat16)
        assert layer_types(fast) == [torch.float32, second, torch.bfloat16]


@pytest.fixture(autouse=True)
def compiled_code_wins(monkeypatch):
    """It is timed first in each round."""
    times = itertools.cycle((1, 2))
    monkeypatch.setattr(segment, "_seconds", lambda *args: next(times))


@needs_onednn
@pytest.mark.parametrize("times", [(1, 2), (2, 1)])
def test_compiled_code_is_kept_only_if_quicker(times, monkeypatch):
    calls, clock = [], itertools.cycle(times)
    monkeypatch.setattr(segment, "_seconds", lambda *args: next(clock))
    monkeypatch.setattr(winograd, "_transforms", winograd.BoundedCache(8))
    monkeypatch.setattr(winograd, "Compiled", lambda f: lambda *a: calls.append(f) or f(*a))
    model, feeds = residual_block((1, 32, 30, 21))
    fast = assert_optimizes(model, feeds, compile=True)
    calls.clear()
    run(fast, feeds)
    assert bool(calls) == (times[0] < times[1])


@pytest.fixture
def compilations(monkeypatch):
    seen, by_inductor = [], compiling._by_inductor
    monkeypatch.setattr(compiling, "_by_inductor", lambda *a: seen.append(a) or by_inductor(*a))
    return seen


@needs_onednn
@pytest.mark.parametrize("band_bytes", [1, 1 << 20, 1 << 30])
@pytest.mark.parametrize(
    ("shape", "pads"),
    [((1, 32, 61, 30), (1, 1)), ((7, 32, 14, 11), (0, 2)), ((3, 32, 40, 70), (2, 0))],
)
def test_winograd_in_bands_of_any_size(shape, pads, band_bytes, monkeypatch):
    """With the transforms left uncompiled, which is quick."""
    used = []
    monkeypatch.setattr(winograd, "_BAND_BYTES", band_bytes)
    monkeypatch.setattr(winograd, "_transforms", winograd.BoundedCache(8))
    monkeypatch.setattr(winograd, "Compiled", lambda function: used.append(function) or function)
    assert_optimizes(*residual_block(shape, pads), compile=True)
    assert len(used) == 4


@needs_compiler
@needs_onednn
def test_winograd_compiled(compilations, monkeypatch):
    monkeypatch.setattr(winograd, "_BAND_BYTES", 1)
    assert_optimizes(*residual_block((1, 32, 30, 21)), compile=True)
    assert len(compilations) == 4


@needs_compiler
def test_a_shape_is_compiled_once_and_others_still_run(compilations):
    model, feeds = encoder()
    fast = assert_optimizes(model, feeds, compile=True)
    for ids in (ints(8, 0, 2, 7, 7, 6)[None], ints(1, 2, 3, 4).reshape(2, 2)):
        assert_same(run(fast, {"ids": ids}), run_onnxruntime(model, {"ids": ids}))
        assert all(y.is_contiguous() for y in fast(torch.from_numpy(ids)))
    assert len(compilations) == 2
    with pytest.raises(NodeError, match="'lookup'"):
        run(fast, {"ids": np.full((1, 6), 99)})


def test_a_failure_to_compile_is_explained(monkeypatch):
    monkeypatch.setattr(compiling, "_by_inductor", lambda *args: 1 / 0)
    with pytest.raises(UnsupportedError, match="Without compile=True"):
        assert_optimizes(*encoder(), compile=True)


def test_without_the_compilers_private_names_it_runs_uncompiled(compilations, monkeypatch):
    monkeypatch.setattr(private, "find", lambda path: None)
    monkeypatch.setattr(private, "compiler", private.compiler.__wrapped__)
    for kernels in ("onednn", "int8", "blocks", "half", "small_int8"):  # Spares their caches.
        monkeypatch.setattr(private, kernels, lambda: None)
    monkeypatch.setattr(onednn, "has_kernels", lambda dtype: False)
    with pytest.warns(UserWarning, match="compile=True does nothing"):
        assert_optimizes(*encoder(), compile=True)
    assert not compilations
