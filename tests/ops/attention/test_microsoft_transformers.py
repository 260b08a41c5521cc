"""onnxruntime's transformer operators, against onnxruntime."""

import numpy as np
import pytest
from onnx import helper
from torch import nn

import onnx2torch_bridge as bridge
from onnx2torch_bridge.errors import UnsupportedError
from tests.helpers import (
    assert_matches_onnxruntime,
    assert_same,
    floats,
    ints,
    make_model,
    node_model,
    run_bridge,
    run_onnxruntime,
)
from tests.ops.microsoft_support import MICROSOFT, both_types, build, check, int32


@both_types
@pytest.mark.parametrize("constant", [(), (2, 3, 4)])
@pytest.mark.parametrize("outputs", [1, 4])
@pytest.mark.parametrize(
    ("op_type", "inputs"),
    [
        ("SkipLayerNormalization", [(2, 3, 8), (2, 3, 8), (8,), (8,), (8,)]),
        ("SkipLayerNormalization", [(2, 3, 8), (3, 8), (8,), None, (8,)]),
        ("SkipLayerNormalization", [(2, 3, 8), (1, 3, 8), (8,)]),
        ("SkipSimplifiedLayerNormalization", [(2, 3, 8), (2, 3, 8), (8,), (8,)]),
        ("SkipSimplifiedLayerNormalization", [(3, 8), (3, 8), (8,)]),
    ],
)
def test_skip_norms(op_type, inputs, outputs, constant, dtype, tolerance):
    options = {"outputs": outputs, "constant": constant, "tolerance": tolerance}
    check(op_type, inputs, {"epsilon": 0.1}, dtype, **options)


@pytest.mark.parametrize(
    ("op_type", "held", "layer"),
    [
        ("SkipLayerNormalization", ["gamma", "beta", "bias"], nn.LayerNorm),
        ("SkipSimplifiedLayerNormalization", ["gamma", "bias"], nn.RMSNorm),
    ],
)
def test_skip_norms_become_stock_layers(op_type, held, layer):
    weights = {"w": floats(8, 8), **{name: floats(8, seed=i) for i, name in enumerate(held)}}
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["h"]),
        helper.make_node(op_type, ["h", "x", *held], ["y", "", "", "sum"], domain=MICROSOFT),
    ]
    feeds = {"x": floats(2, 3, 8)}
    model = make_model(nodes, feeds, ["y", "sum"], weights)
    assert_matches_onnxruntime(model, feeds)
    linear, _, norm = bridge.convert(model).children()
    assert type(norm) is layer and norm.eps == 1e-12
    assert type(linear) is nn.Linear and linear.bias is not None


def test_simplified_layer_norm_in_both_domains():
    inputs, attributes = [floats(2, 3, 4), floats(4)], {"epsilon": 0.1}
    expected = run_onnxruntime(*node_model("SimplifiedLayerNormalization", inputs, attributes))
    assert_same(run_bridge(*build("SimplifiedLayerNormalization", inputs, attributes)), expected)


@pytest.mark.parametrize("has_segments", [False, True])
@pytest.mark.parametrize("mask", [None, int32([1, 1, 0], [1, 0, 1])])
@pytest.mark.parametrize("positions", [None, int32([2, 0, 4])])
def test_embed_layer_norm(has_segments, mask, positions):
    words = int32([3, 1, 6], [0, 5, 5])
    segments, table = (words % 2, (2, 8)) if has_segments else (None, None)
    inputs = [words, segments, (7, 8), (5, 8), table, (8,), (8,), mask, positions]
    check("EmbedLayerNormalization", inputs, {"epsilon": 0.1}, outputs=3, constant=range(2, 7))


@both_types
@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("positions", [ints(2), ints([4, 0, 1], [2, 2, 6])])
@pytest.mark.parametrize(
    ("shape", "pairs", "attributes"),
    [
        ((2, 3, 16), 4, {}),
        ((2, 3, 16), 2, {"num_heads": 2, "rotary_embedding_dim": 4}),
        ((2, 5, 3, 8), 4, {}),
    ],
)
def test_rotary_embedding(shape, pairs, attributes, positions, interleaved, dtype, tolerance):
    inputs = [shape, positions, (7, pairs), (7, pairs)]
    attributes = {"interleaved": interleaved, **attributes}
    check("RotaryEmbedding", inputs, attributes, dtype, tolerance=tolerance)


def paddings(queries, keys):
    flags = (floats(2, queries, keys) > -0.5).astype(np.int32)
    flags[..., 0] = 1
    return [None, int32(keys, 2), flags[:, 0], flags, int32(keys, 3, 0, 0)]


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("past", [0, 2])
@pytest.mark.parametrize("form", range(5))
def test_attention(form, past, unidirectional):
    cache = (2, 2, 2, past, 4) if past else None
    padding, bias = paddings(3, 3 + past)[form], (1, 2, 3, 3 + past) if form % 2 else None
    inputs = [(2, 3, 5), (5, 24), (24,), padding, cache, None if past else bias]
    attributes = {"num_heads": 2, "unidirectional": unidirectional}
    check("Attention", inputs, attributes, outputs=2 if past else 1, constant=(1, 2))


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("padding", [int32(3, 3, 1, 2), int32([0, 1, 1], [0, 0, 0])])
def test_attention_with_left_padding_and_a_weak_filter(padding, unidirectional):
    attributes = {
        "num_heads": 2,
        "qkv_hidden_sizes": [8, 8, 4],
        "scale": 0.1,
        "mask_filter_value": -2.0,
        "unidirectional": unidirectional,
    }
    check("Attention", [(2, 3, 5), (5, 20), (20,), padding], attributes)


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize(
    ("queries", "keys", "past"), [(3, 3, 0), (3, 3, 2), (1, 1, 3), (3, 5, 0), (1, 4, 0)]
)
@pytest.mark.parametrize("form", range(4))
def test_multi_head_attention(form, queries, keys, past, unidirectional):
    cache = (2, 2, past, 4) if past else None
    bias = (2, 1, queries, keys + past) if form % 2 else None
    padding = paddings(queries, keys + past)[form]
    inputs = [(2, queries, 8), (2, keys, 8), (2, keys, 8), (24,), padding, bias, cache, cache]
    attributes = {"num_heads": 2, "unidirectional": unidirectional, "scale": 0.3}
    check("MultiHeadAttention", inputs, attributes, outputs=3)


def test_multi_head_attention_to_a_cache():
    check("MultiHeadAttention", [(2, 3, 8), (2, 2, 5, 4), (2, 2, 5, 4), (24,)], {"num_heads": 2})


def test_multi_head_attention_with_narrower_values():
    check("MultiHeadAttention", [(2, 3, 8), (2, 5, 8), (2, 5, 4), (20,)], {"num_heads": 2})


def test_multi_head_attention_gives_its_scores():
    inputs = [(2, 3, 8), (2, 3, 8), (2, 3, 8), None, int32(3, 2), (1, 2, 3, 3)]
    model, feeds = build(
        "MultiHeadAttention", inputs, {"num_heads": 2, "mask_filter_value": -3.0}, outputs=4
    )
    model.graph.output[3].type.tensor_type.elem_type = 1  # onnxruntime cannot infer it.
    assert_matches_onnxruntime(model, feeds)


def test_multi_head_attention_on_packed_inputs():
    packed = floats(2, 3, 2, 3, 4)
    q, k, v = (packed[:, :, :, index].reshape(2, 3, 8) for index in range(3))
    expected = run_onnxruntime(*build("MultiHeadAttention", [q, k, v], {"num_heads": 2}))
    for inputs in ([packed], [q, packed[:, :, :, 1:]]):
        assert_same(run_bridge(*build("MultiHeadAttention", inputs, {"num_heads": 2})), expected)


HEADS = {"num_heads": 4, "kv_num_heads": 2}
# New tokens, rows of the cache, each sample's length afterwards.
STEPS = {
    "prompt": (5, None, [5, 5]),
    "prompt_with_an_empty_cache": (5, 0, [5, 5]),
    "padded_prompt": (5, 0, [5, 3]),
    "prompt_into_a_buffer": (4, 9, [4, 4]),
    "token": (1, 5, [6, 6]),
    "ragged_token": (1, 5, [3, 6]),
    "token_into_a_buffer": (1, 9, [6, 4]),
    "second_prompt": (3, 4, [7]),
}


def step_inputs(step, packed=False):
    new, held, lengths = STEPS[step]
    batch, cache = len(lengths), None if held is None else (len(lengths), 2, held, 16)
    qkv = [(batch, new, 64), (batch, new, 32), (batch, new, 32)]
    qkv = [(batch, new, 128), None, None] if packed else qkv
    return [*qkv, cache, cache, int32(*lengths) - 1, np.int32(max(lengths))]


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"scale": 0.1, "softcap": 1.5},
        {"local_window_size": 3},
        {"smooth_softmax": 1},
        {"causal": 0},
        {"do_rotary": 1},
        {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 2},
    ],
    ids=str,
)
def test_group_query_attention(attributes, step):
    tables = [(12, 8), (12, 8)] if "do_rotary" in attributes else []
    inputs = step_inputs(step, packed=len(attributes) > 1) + tables
    check("GroupQueryAttention", inputs, HEADS | attributes, outputs=3, constant=(7, 8))


@both_types
@pytest.mark.parametrize("step", ["prompt", "ragged_token", "token_into_a_buffer", "second_prompt"])
def test_group_query_attention_with_positions_a_bias_and_sinks(step, dtype, tolerance):
    new, _, lengths = STEPS[step]
    positions = np.arange(len(lengths) * new).reshape(-1, new)[:, ::-1] + 1
    extras = [(12, 8), (12, 8), positions, (1, 4, new, max(lengths)), (4,)]
    attributes = HEADS | {"do_rotary": 1, "softcap": 4.0}
    options = {"outputs": 3, "tolerance": tolerance}
    check("GroupQueryAttention", step_inputs(step) + extras, attributes, dtype, **options)


def test_group_query_attention_to_the_cache_of_another_layer():
    inputs = [(1, 2, 64), (1, 0, 32), (1, 0, 32), (1, 2, 5, 16), (1, 2, 5, 16), int32(4), int32(5)]
    check("GroupQueryAttention", [*inputs, (12, 8), (12, 8)], HEADS | {"do_rotary": 1}, outputs=3)


def test_rotary_tables_do_not_train():
    inputs = [*step_inputs("token"), (12, 8), (12, 8)]
    model, _ = build("GroupQueryAttention", inputs, HEADS | {"do_rotary": 1}, constant=(7, 8))
    module = bridge.convert(model)
    assert (len(list(module.parameters())), len(module.state_dict())) == (0, 2)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("Attention", [(1, 2, 4), (4, 12)], {"num_heads": 1, "do_rotary": 1}, "do_rotary"),
        ("RotaryEmbedding", [(1, 2, 4), ints(0), (3, 2), (3, 2)], {"scale": 2.0}, "scale"),
        ("SkipLayerNormalization", [(1, 2, 4), (2, 4), (4,)], {"axis": 1}, "axis"),
        *(
            ("GroupQueryAttention", step_inputs("token"), HEADS | {name: value}, name)
            for name, value in [("k_quant_type", "PER_TENSOR"), ("sliding_window_cache", 1)]
        ),
    ],
)
def test_refusals(op_type, inputs, attributes, message):
    with pytest.raises(UnsupportedError, match=message):
        bridge.convert(build(op_type, inputs, attributes)[0])
