"""Fused attention equals its nodes in values and gradients, whatever the mask hides."""

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import onnx2torch_bridge as bridge
from onnx2torch_bridge.ops.attention.standard_attention import Attention
from tests.helpers import assert_same, floats, run_onnxruntime
from tests.passes.test_fusions import attention, attention_graph, torch_attention

LOWEST = float(np.finfo(np.float32).min)


def left_padded(fill, future=None):
    """The first queries of one sample see only padding."""
    mask = np.zeros((2, 1, 5, 6), np.float32)
    mask[0, ..., :2] = fill
    mask[..., ~np.tri(5, 6, dtype=bool)] = fill if future is None else future
    return mask


def by_hand(q, k, v, mask):
    return (q @ k.mT / 2 + mask).softmax(-1) @ v


def with_gradients(function, feeds, learned=3):
    inputs = [torch.tensor(x, requires_grad=i < learned) for i, x in enumerate(feeds.values())]
    y = function(*inputs)
    seed = torch.from_numpy(floats(*y.shape, seed=9)).to(y.dtype)
    return y, *torch.autograd.grad(y, inputs[:learned], seed)


def assert_close(actual, expected, atol=1e-5):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=atol, equal_nan=True)


def fused(write=attention):
    g = attention_graph()
    return g, bridge.convert(g.model(write(g)))


@pytest.mark.parametrize("spread", [1, 40])
@pytest.mark.parametrize("future", [None, -np.inf])
@pytest.mark.parametrize("fill", [-1e9, LOWEST])
def test_rows_of_padding_train_on_the_fused_kernel(fill, future, spread):
    g, module = fused()
    g.feeds |= {"mask": left_padded(fill, future), "q": g.feeds["q"] * spread}
    expected = with_gradients(by_hand, g.feeds)
    for function in (module, Attention()):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            assert_close(with_gradients(function, g.feeds), expected, atol=1e-5 * spread)
            with torch.no_grad():
                y = function(*map(torch.from_numpy, g.feeds.values()))
        assert_close(y, expected[0], atol=1e-5 * spread)


@pytest.mark.parametrize("fill", [-1e4, -1e5])
def test_a_milder_mask_costs_no_more_than_its_own_rounding(fill):
    g, module = fused()
    g.feeds["mask"] = left_padded(fill)
    step = float(np.spacing(np.float32(-fill)))
    assert_close(with_gradients(module, g.feeds), with_gradients(by_hand, g.feeds), atol=2 * step)


def test_a_mask_that_trains():
    g, module = fused()
    g.feeds["mask"] = left_padded(-1e9) + floats(3, 5, 6)
    assert_close(with_gradients(module, g.feeds, 4), with_gradients(by_hand, g.feeds, 4))


def test_a_bare_softmax_keeps_its_nan_in_the_gradients():
    g, module = fused()
    g.feeds["mask"] = left_padded(-np.inf)
    assert_close(with_gradients(module, g.feeds), with_gradients(by_hand, g.feeds))


@pytest.mark.parametrize("write", [attention, torch_attention])
@pytest.mark.parametrize("spoiled", ["q", "k", "v", "mask"])
@pytest.mark.parametrize("extreme", [np.nan, np.inf])
def test_nan_goes_where_the_file_sends_it(write, spoiled, extreme):
    g = attention_graph()
    g.feeds["mask"] = left_padded(-np.inf)
    g.feeds[spoiled][1, 0, 1, 1] = extreme
    model = g.model(write(g))
    module, expected = bridge.convert(model), run_onnxruntime(model, g.feeds)
    for function in (module, bridge.optimize(module)):
        assert_same([function(*map(torch.from_numpy, g.feeds.values())).numpy()], expected)
    assert_same(run_onnxruntime(bridge.export(module), g.feeds), expected)


@pytest.mark.parametrize("fill", [-1e9, LOWEST])
def test_autocast_does_not_turn_padding_into_infinity(fill):
    g, module = fused()
    g.feeds["mask"] = left_padded(fill)
    with torch.autocast("cpu", torch.bfloat16):
        y, *gradients = with_gradients(module, g.feeds)
        with torch.no_grad():
            inferred = module(*map(torch.from_numpy, g.feeds.values()))
    expected = with_gradients(by_hand, g.feeds)
    assert_close((y.float(), *gradients), expected, atol=0.05)
    assert_close(inferred.float(), expected[0], atol=0.05)


@pytest.mark.filterwarnings("ignore")
def test_a_traced_module_trains_too():
    g, module = fused()
    traced = torch.jit.trace(module, [torch.tensor(x).requires_grad_() for x in g.feeds.values()])
    g.feeds["mask"][0] = LOWEST
    assert_close(with_gradients(traced, g.feeds), with_gradients(by_hand, g.feeds))


@pytest.mark.parametrize("is_causal", [0, 1])
@pytest.mark.parametrize("keys", [1, 3, 20])
@pytest.mark.parametrize("extreme", [np.nan, -np.inf])
def test_a_spoiled_query_gives_nan_without_a_mask(extreme, keys, is_causal):
    q, k, v = (torch.rand(1, 2, keys, 8) for _ in range(3))
    q[0, 0, 0, 0] = extreme
    mask = torch.full((keys, keys), -torch.inf if is_causal else 0.0).triu(1)
    assert_close(Attention(is_causal=is_causal, scale=0.5)(q, k, v), by_hand(q, k, v, mask))


def test_a_lone_infinite_key_gives_nan():
    q, v = torch.rand(2, 1, 1, 1, 8)
    assert Attention()(q, torch.full_like(q, -torch.inf), v).isnan().all()
