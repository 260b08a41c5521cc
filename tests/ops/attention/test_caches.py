"""Windowed caches, padded chunks, norms of queries and keys, and caches that are buffers."""

import numpy as np
import pytest
import torch
from torch import nn

import onnx2torch_bridge as bridge
from tests.helpers import assert_same, floats, run_bridge, run_onnxruntime
from tests.ops.microsoft_support import (
    assert_trains_optimizes_and_exports,
    build,
    call,
    check,
    int32,
)

HEADS = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1}
WINDOWED = HEADS | {"local_window_size": 3, "sliding_window_cache": 1}
TABLES = [(32, 8), (32, 8)]


def step(new, held, lengths):
    batch = len(lengths)
    qkv = [(batch, new, 64), (batch, new, 32), (batch, new, 32)]
    cache = (batch, 2, held, 16)
    return [*qkv, cache, cache, int32(*lengths) - 1, np.int32(max(*lengths, new)), *TABLES]


def resident(length, capacity):
    while length > capacity:
        length -= capacity - WINDOWED["local_window_size"] + 1
    return length


def assert_same_where_specified(model, feeds, tokens, rows):
    actual, expected = run_bridge(model, feeds), run_onnxruntime(model, feeds)
    for sample, (count, filled) in enumerate(zip(tokens, rows, strict=True)):
        assert_same(actual[0][sample, :count], expected[0][sample, :count])
        for ours, theirs in zip(actual[1:], expected[1:], strict=True):
            assert ours.shape == theirs.shape
            assert_same(ours[sample, :, :filled], theirs[sample, :, :filled])


@pytest.mark.parametrize("capacity", [3, 5])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(
    ("new", "lengths"),
    [(2, [2]), (9, [9, 9]), (1, [3, 4]), (1, [5, 6]), (1, [7, 12]), (2, [6]), (7, [15])],
)
def test_windowed_cache(new, lengths, has_bias, capacity):
    bias = (1, 4, new, max(lengths)) if has_bias else None
    inputs = [*step(new, capacity, lengths), None, bias]
    model, feeds = build("GroupQueryAttention", inputs, WINDOWED, outputs=3)
    rows = [resident(length, capacity) for length in lengths]
    assert_same_where_specified(model, feeds, [min(new, length) for length in lengths], rows)


@pytest.mark.parametrize("capacity", [3, 5])
def test_decoding_past_the_window_equals_decoding_with_a_whole_cache(capacity):
    def decoder(attributes):
        options = {"outputs": 3, "constant": (7, 8), "dynamic": True}
        model, _ = build("GroupQueryAttention", step(1, 3, [1]), attributes, **options)
        return bridge.convert(model)

    whole, windowed = decoder(WINDOWED | {"sliding_window_cache": 0}), decoder(WINDOWED)
    runners = [whole, windowed, bridge.optimize(windowed)]
    caches = [[torch.zeros(1, 2, rows, 16)] * 2 for rows in (0, capacity, capacity)]
    for length in range(1, 14):
        qkv = torch.tensor(floats(1, 1, 128, seed=length)).split((64, 32, 32), 2)
        total = torch.tensor(length, dtype=torch.int32)
        results = []
        for runner, cache in zip(runners, caches, strict=True):
            y, *cache[:] = runner(*qkv, *cache, total[None] - 1, total)
            results.append(y)
        torch.testing.assert_close(results[1:], results[:1] * 2)
        assert caches[1][0].shape[2] == caches[2][0].shape[2] == capacity


def test_a_windowed_cache_must_hold_the_window():
    model, feeds = build("GroupQueryAttention", step(2, 0, [2]), WINDOWED, outputs=3)
    with pytest.raises(bridge.BridgeError, match=r"the_node.*0 rows.*at least 3"):
        run_bridge(model, feeds)


def test_several_queries_cannot_read_the_windowed_cache_of_another_layer():
    inputs = [(1, 2, 64), (1, 0, 32), (1, 0, 32), *step(2, 3, [6])[3:]]
    with pytest.raises(bridge.BridgeError, match="each query needs a new key"):
        run_bridge(*build("GroupQueryAttention", inputs, WINDOWED, outputs=3))


@pytest.mark.parametrize(("attributes", "held"), [(HEADS, 12), (WINDOWED, 4)])
def test_padded_chunks(attributes, held):
    lengths, tokens = [9, 2, 5], [3, 2, 0]
    inputs = [*step(4, held, lengths), *[None] * 7, int32(*tokens)]
    model, feeds = build("GroupQueryAttention", inputs, attributes, outputs=3)
    assert_same_where_specified(model, feeds, tokens, [resident(n, held) for n in lengths])


@pytest.mark.parametrize("constant", [(7, 8), (7, 8, 14, 15)])
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("new", [1, 3])
def test_norms_of_queries_and_keys(new, is_packed, constant):
    """onnxruntime's CPU kernel lacks them, so it gets queries and keys that are normalised."""

    def normalised(x, weight, epsilon):
        heads = x.reshape(1, new, -1, 16)
        scaled = heads / np.sqrt(np.square(heads).mean(-1, keepdims=True) + epsilon) * weight
        return scaled.reshape(x.shape)

    q, k, v = np.split(packed := floats(1, new, 128), (64, 96), 2)
    weights, rest = [floats(16, seed=1), floats(16, seed=2)], step(new, 4, [4 + new])[3:]
    plain = [normalised(q, weights[0], 0.5), normalised(k, weights[1], 0.25), v, *rest]
    expected = run_onnxruntime(*build("GroupQueryAttention", plain, HEADS, outputs=3))

    inputs = [*([packed, None, None] if is_packed else [q, k, v]), *rest, *[None] * 5, *weights]
    attributes = HEADS | {"qk_norm_epsilon": 0.5, "k_norm_epsilon": 0.25}
    model, feeds = build("GroupQueryAttention", inputs, attributes, outputs=3, constant=constant)
    module = bridge.convert(model)
    assert_same([each.detach().numpy() for each in call(module, feeds)], expected)
    if 14 in constant:
        assert [type(each) for each in module.modules()].count(nn.RMSNorm) == 2
        assert_trains_optimizes_and_exports(model, feeds, 2, run_onnxruntime)
    else:
        assert_trains_optimizes_and_exports(model, feeds, 0)


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize(("new", "past"), [(1, 0), (1, 3), (3, 0), (2, 3)])
@pytest.mark.parametrize("is_masked", [False, True])
def test_multi_head_attention_writes_into_a_buffer(is_masked, new, past, unidirectional):
    tokens, cache, total = (2, new, 8), (2, 2, 6, 4), past + new
    masks = [int32(total, 1), (1, 2, new, total)] if is_masked else [None, None]
    inputs = [tokens, tokens, tokens, (24,), *masks, cache, cache, int32(past)]
    attributes = {"num_heads": 2, "unidirectional": unidirectional}
    check("MultiHeadAttention", inputs, attributes, outputs=3)


def test_multi_head_attention_follows_beams():
    tokens, cache = (4, 1, 8), (4, 2, 6, 4)
    sources = (floats(2, 2, 6) > 0).astype(np.int32)
    inputs = [tokens, tokens, tokens, (24,), None, None, cache, cache, int32(4), sources]
    check("MultiHeadAttention", inputs, {"num_heads": 2}, outputs=3)
    model, feeds = build("MultiHeadAttention", inputs, {"num_heads": 2}, outputs=3, constant=(3,))
    assert_trains_optimizes_and_exports(model, feeds, 1, run_onnxruntime)


def test_a_full_buffer_is_refused():
    tokens, cache = (1, 2, 8), (1, 2, 4, 4)
    inputs = [tokens, tokens, tokens, None, None, None, cache, cache, int32(3)]
    with pytest.raises(bridge.BridgeError, match="rows 3 to 5"):
        run_bridge(*build("MultiHeadAttention", inputs, {"num_heads": 2}, outputs=3))
