"""The operators of Qwen3.5's and LFM2's recurrent layers, against onnxruntime."""

import numpy as np
import pytest

import onnx2torch_bridge as bridge
from onnx2torch_bridge.errors import UnsupportedError
from tests.helpers import assert_same, floats, run_bridge, run_onnxruntime
from tests.ops.microsoft_support import (
    assert_trains_optimizes_and_exports,
    both_types,
    build,
    check,
    int32,
)


def small(*shape, seed=0):
    return floats(*shape, seed=seed) / 4


def fading(*shape):
    return -np.abs(floats(*shape, seed=7))


@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
@pytest.mark.parametrize(
    ("queries", "keys", "values"), [(2, 2, 2), (4, 2, 2), (2, 2, 4), (1, 1, 2), (4, 2, 4)]
)
def test_linear_attention(queries, keys, values, rule):
    decay = fading(2, 5, values * (3 if rule == "gated" else 1)) if "gated" in rule else None
    beta = np.abs(small(2, 5, values if rule == "delta" else 1)) if "delta" in rule else None
    qkv = [(2, 5, queries * 3), small(2, 5, keys * 3), (2, 5, values * 4)]
    attributes = {"q_num_heads": queries, "kv_num_heads": values, "update_rule": rule}
    inputs = [*qkv, (2, values, 3, 4), decay, beta]
    check("LinearAttention", inputs, attributes | {"chunk_size": 2}, outputs=2)


@pytest.mark.parametrize("length", [1, 2, 5])
def test_a_state_window_holds_the_states_after_the_last_tokens(length):
    """onnxruntime's CPU kernels have no window, so they run once for each prefix."""
    attention = {"q_num_heads": 2, "kv_num_heads": 2, "chunk_size": 2}
    tokens = [small(2, length, 6, seed=seed) for seed in range(3)]
    gates = [fading(2, length, 2), np.abs(small(2, length, 2))]
    samples, weight = floats(2, 4, length), floats(4, 1, 3)

    def attention_inputs(end, state):
        return [*(x[:, :end] for x in tokens), state, *(x[:, :end] for x in gates)]

    def convolution_inputs(end, state):
        return [samples[..., :end], weight, None, state]

    for op_type, attributes, inputs, window in (
        ("LinearAttention", attention, attention_inputs, floats(3, 2, 2, 3, 3)),
        ("CausalConvWithState", {}, convolution_inputs, floats(3, 2, 4, 2)),
    ):
        runs = [
            run_onnxruntime(*build(op_type, inputs(end, window[-1]), attributes, outputs=2))
            for end in range(1, length + 1)
        ]
        states = [*np.zeros_like(window), *(state for _, state in runs)][-3:]
        windowed = attributes | {"state_window": 3}
        model, feeds = build(op_type, inputs(length, window), windowed, outputs=2)
        assert_same(run_bridge(model, feeds), [runs[-1][0], np.stack(states)])


@both_types
@pytest.mark.parametrize("outputs", [1, 2])
def test_linear_attention_gate(outputs, dtype, tolerance):
    inputs = [(2, 3, 4), floats(4) * 20, fading(4), (2, 3, 4) if outputs == 2 else None]
    check("LinearAttentionGate", inputs, {}, dtype, outputs=outputs, tolerance=tolerance)


@both_types
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_gated_rms_norm(activation, dtype, tolerance):
    attributes = {"activation": activation, "epsilon": 0.1}
    check("GatedRMSNorm", [(2, 3, 8), (4,), (2, 3, 8)], attributes, dtype, tolerance=tolerance)


@pytest.mark.parametrize("tokens", [(2, 3), (6,), int32(0, 2, 6)], ids=str)
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    ("activation", "decay"), [("none", (4,)), ("softplus", (4,)), ("sigmoid", (4, 3))]
)
def test_gated_delta_net(activation, decay, is_packed, tokens):
    bounds, tokens = (None, tokens) if isinstance(tokens, tuple) else (tokens, (6,))
    qkv = [(*tokens, 2, 3), (*tokens, 2, 3), (*tokens, 4, 5)]
    qkv = [(*tokens, 32), None, None] if is_packed else qkv
    gate = [] if activation == "none" else [(4,), decay]
    inputs = [*qkv, bounds, fading(*tokens, *decay), (*tokens, 4), (2, 4, 5, 3), *gate]
    attributes = {"gate_activation": activation, "beta_activation": "sigmoid", "qk_l2_norm": 1}
    check("GatedDeltaNet", inputs, attributes, outputs=2)


def test_gated_delta_net_normalises_tiny_keys_as_onnxruntime_does():
    qkv = [floats(1, 3, 1, 4) * 1e-5, floats(1, 3, 1, 4, seed=1) * 1e-6, (1, 3, 1, 4)]
    inputs = [*qkv, None, None, None, (1, 1, 4, 4)]
    check("GatedDeltaNet", inputs, {"update_rule": "linear", "qk_l2_norm": 1}, outputs=2)


@pytest.mark.parametrize("has_past", [False, True])
@pytest.mark.parametrize(
    ("shape", "state", "attributes"),
    [
        ((2, 6, 1), (2, 6, 2), {"activation": "silu", "ndim": 1, "state_window": 0}),
        ((2, 6, 5), (2, 6, 4), {"dilation": 2}),
        ((2, 5, 6), (2, 2, 6), {"channels_last": 1}),
        ((2, 5, 2, 3), (2, 2, 2, 3), {"channels_last": 1}),
    ],
)
def test_causal_convolution(shape, state, attributes, has_past):
    inputs = [shape, (6, 1, 3), (6,), state if has_past else None]
    check("CausalConvWithState", inputs, attributes, outputs=2)


@pytest.mark.parametrize("layout", [0, 1])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((2, 3, 32), {"mrope_section": [4, 3, 1], "num_heads": 2}),
        ((2, 3, 32), {"mrope_section": [1, 2, 5], "num_heads": 2, "interleaved": 1, "scale": 1.5}),
        ((2, 2, 3, 24), {"mrope_section": [5, 1, 2], "num_heads": 2, "rotary_embedding_dim": 16}),
    ],
)
def test_rotation_by_time_row_and_column(shape, attributes, layout):
    positions = np.random.default_rng(0).integers(0, 9, (3, 2, 3))
    inputs = [shape, positions, (9, 8), (9, 8)]
    check("MRotaryEmbedding", inputs, attributes | {"mrope_layout": layout})


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "outputs", "constant", "weights"),
    [
        ("CausalConvWithState", [(2, 4, 3), (4, 1, 3), (4,), (2, 4, 2)], {}, 2, (1, 2), 2),
        ("LinearAttentionGate", [(2, 3, 4), (4,), (4,), (2, 3, 4)], {}, 2, (1, 2), 2),
        ("GatedRMSNorm", [(2, 3, 8), (4,), (2, 3, 8)], {}, 1, (1,), 1),
        (
            "LinearAttention",
            [(1, 3, 4), (1, 3, 4), (1, 3, 4), (1, 2, 2, 2)],
            {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": "linear"},
            *(2, (), 0),
        ),
        (
            "GatedDeltaNet",
            [(1, 3, 12), None, None, None, (1, 3, 2), (1, 3, 2), (1, 2, 2, 2), (2,), (2,)],
            {"gate_activation": "softplus", "qk_l2_norm": 1},
            *(2, (7, 8), 2),
        ),
        (
            "MRotaryEmbedding",
            [(1, 2, 8), np.arange(6).reshape(3, 1, 2), (6, 4), (6, 4)],
            {"mrope_section": [2, 1, 1], "num_heads": 1},
            *(1, (2, 3), 0),
        ),
    ],
)
def test_abilities(op_type, inputs, attributes, outputs, constant, weights):
    model, feeds = build(op_type, inputs, attributes, outputs=outputs, constant=constant)
    assert_trains_optimizes_and_exports(model, feeds, weights, run_onnxruntime)


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("CausalConvWithState", {"ndim": 2}),
        ("CausalConvWithState", {"state_length": 4}),
        ("GatedDeltaNet", {"state_update_capacity": 2}),
        ("GatedRMSNorm", {"activation": "tanh"}),
    ],
)
def test_refusals(op_type, attributes):
    with pytest.raises(UnsupportedError, match=f"the_node.*{next(iter(attributes))}"):
        bridge.convert(build(op_type, [(1, 2, 2)] * 3, attributes)[0])
