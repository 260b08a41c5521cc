"""Random graphs agree with onnxruntime down every route, and in gradients with unfused copies.

To look at one that fails, print `onnx.printer.to_text(random_case(seed).model)`.
"""

import numpy as np
import pytest
from onnx.helper import make_node
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from onnx2torch_bridge.optimizing.backends import onednn, quantized_operators
from onnx2torch_bridge.optimizing.kernels import (
    attention,
    convolution,
    float_layers,
    in_parts,
    plain_product,
)
from onnx2torch_bridge.optimizing.rewrites import dynamic_int8, static_int8
from tests.helpers import floats, make_model
from tests.random_graphs.cases import random_case
from tests.random_graphs.judging import disagreement, shaken
from tests.random_graphs.motifs import MOTIFS
from tests.random_graphs.routes import Routes, session

QUICK = 4 * len(MOTIFS)
SEEDS = [
    pytest.param(seed, marks=[pytest.mark.exhaustive] if seed >= QUICK else [])
    for seed in range(3000)
]


def treat_as_large(monkeypatch):
    """Sends tiny tensors to the kernels that are meant for large ones."""
    monkeypatch.setattr(float_layers, "_LEAST_PRODUCTS", (0, 0))
    monkeypatch.setattr(convolution, "_MOST_GATHERED", (-np.inf, 0))
    monkeypatch.setattr(convolution, "_LEAST_RELEASED", 0)
    monkeypatch.setattr(convolution, "_LEAST_CONVOLVED", 0)
    monkeypatch.setattr(plain_product, "LEAST_HEAVY", 0)
    monkeypatch.setattr(onednn, "has_level_blas", lambda: False)
    monkeypatch.setattr(in_parts, "_PART_BYTES", 64)
    monkeypatch.setattr(attention, "_FEWEST_MASKED_SCORES", 0)
    if onednn.is_x86():  # The motifs' weights have 7 bits, which is exact without VNNI too.
        for module in (dynamic_int8, static_int8, quantized_operators):
            monkeypatch.setattr(module, "has_exact_int8", lambda: True)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(seed, tmp_path, monkeypatch):
    if seed // len(MOTIFS) % 3:
        treat_as_large(monkeypatch)
    try:
        routes = Routes(random_case(seed), tmp_path)
    except Fail:  # One near miss in a thousand leaves shapes that do not fit.
        assert seed >= QUICK
        pytest.skip("onnxruntime cannot run this graph")
    checks = (routes.convert, routes.optimize, routes.export, routes.source, routes.gradients)
    assert [f"{check.__name__}, {fault}" for check in checks for fault in check()] == []


@pytest.mark.parametrize(
    ("offset", "error", "is_noticed"), [(0, 1e-3, True), (300, 1e-4, False), (300, 1e-2, True)]
)
def test_the_allowance_follows_the_conditioning(offset, error, is_noticed):
    feeds = {"x": floats(4, 32) + offset}
    node = make_node("LayerNormalization", ["x", "scale"], ["y"])
    model = make_model([node], feeds, ["y"], {"scale": np.ones(32, np.float32)})
    (y,), run_shaken = session(model)(feeds), session(shaken(model))
    assert bool(disagreement([y + error], [y], lambda: run_shaken(feeds))) == is_noticed
    assert disagreement([np.where(y > 1, np.nan, y)], [y], lambda: run_shaken(feeds))
