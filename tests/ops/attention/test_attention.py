"""The standard's attention operators, where its own cases do not reach."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper

import onnx2torch_bridge as bridge
from onnx2torch_bridge.compare import Tolerance
from onnx2torch_bridge.ops.attention.linear_attention import LinearAttention
from onnx2torch_bridge.ops.attention.standard_attention import Attention
from tests.helpers import (
    assert_matches_onnxruntime,
    assert_same,
    floats,
    ints,
    make_model,
    node_model,
    run_bridge,
    run_onnxruntime,
    run_reference,
)


def qkv(queries=3, keys=5, batch=2):
    return [floats(batch, 4, queries, 8), *(floats(batch, 2, keys, 8, seed=s) for s in (1, 2))]


def assert_matches_reference(model, feeds):
    assert_same(run_bridge(model, feeds), run_reference(model, feeds))


@pytest.mark.parametrize("seed", range(60))
def test_random_attention(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    queries, keys, cache = pick(1, 3), pick(1, 3, 5), pick("none", "past", "lengths")
    inputs, past = [*qkv(queries, keys), None, None, None, None], 0
    attributes = {
        "is_causal": pick(0, 1),
        "softcap": pick(0.0, 0.0, 2.0),
        "scale": pick(None, 0.2),
        "left_window_size": pick(-1, -1, 0, 2),
        "qk_matmul_output_mode": pick(0, 1, 2, 3),
    }
    if not attributes["is_causal"]:
        attributes["right_window_size"] = pick(-1, 0, 1)
    if pick(True, False):
        inputs[:3] = [x.swapaxes(1, 2).reshape(2, x.shape[2], -1) for x in inputs[:3]]
        attributes |= {"q_num_heads": 4, "kv_num_heads": 2}
    if cache == "past":
        inputs[4:6] = qkv(keys=(past := 2))[1:]
    elif cache == "lengths":
        inputs[6] = rng.integers(0, keys + 1, 2)
    mask = floats(*pick((), (4,), (2, 1)), queries, keys + past, seed=3)
    inputs[3] = pick(None, mask, mask > 0)
    outputs = pick(1, 3, 4) if cache == "past" else 1
    assert_matches_reference(
        *node_model("Attention", inputs, attributes, outputs=outputs, opset=25)
    )


@pytest.mark.parametrize("constant", [(), (3,)])
def test_a_mask_of_one_column_broadcasts_at_23_and_is_padded_at_24(constant):
    inputs, mask = qkv(), floats(3, 1)
    for opset, full in ((23, mask + np.zeros(5, "f")), (24, np.tile(np.arange(5) < 1, (3, 1)))):
        model, feeds = node_model("Attention", [*inputs, mask], opset=opset, constant=constant)
        expected = run_onnxruntime(*node_model("Attention", [*inputs, full], opset=opset))
        assert_same(run_bridge(model, feeds), expected)


def test_a_mask_at_23_spans_the_past():
    inputs = [*qkv(), floats(3, 7), *qkv(keys=2)[1:]]
    assert_matches_onnxruntime(*node_model("Attention", inputs, outputs=3, opset=23))


def test_an_integer_mask_is_added():
    mask = np.arange(15, dtype=np.int32).reshape(3, 5) % 4
    assert_matches_onnxruntime(*node_model("Attention", [*qkv(), mask], opset=24))


@pytest.mark.parametrize("softcap", [0.0, 2.0])
@pytest.mark.parametrize("sizes", [{"batch": 0}, {"queries": 0}, {"keys": 0}], ids=str)
def test_attention_on_empty_tensors(sizes, softcap):
    inputs = qkv(**sizes)
    model, feeds = node_model("Attention", inputs, {"softcap": softcap}, opset=24)
    assert_same(run_bridge(model, feeds), [np.zeros_like(inputs[0])])


def test_causal_attention_with_a_negative_scale():
    q, k, v = map(torch.from_numpy, qkv())
    expected = Attention(is_causal=1, scale=0.5)(-q, k, v)
    torch.testing.assert_close(Attention(is_causal=1, scale=-0.5)(q, k, v), expected)


def test_values_of_another_type():
    q, k, v = map(torch.from_numpy, qkv())
    torch.testing.assert_close(Attention()(q, k, v.double()), Attention()(q, k, v))


@pytest.mark.parametrize("softcap", [0.0, 2.0])
def test_a_query_without_keys_has_finite_gradients(softcap):
    inputs = [torch.from_numpy(x).requires_grad_() for x in qkv()]
    mask = torch.zeros(3, 5)
    mask[1] = -torch.inf
    y = Attention(softcap=softcap)(*inputs, mask)
    assert not y[:, :, 1].any()
    assert all(each.isfinite().all() for each in torch.autograd.grad(y.sum(), inputs))


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_rotary_embedding_keeps_its_tables_fixed(dtype, interleaved):
    x, cos, sin = (
        floats(*s, seed=i, dtype=dtype) for i, s in enumerate([(2, 3, 16), (5, 2), (5, 2)])
    )
    attributes = {"num_heads": 2, "rotary_embedding_dim": 4, "interleaved": interleaved}
    inputs = [x, cos, sin, ints([4, 0, 1], [2, 2, 3])]
    model, feeds = node_model("RotaryEmbedding", inputs, attributes, constant=(1, 2), opset=23)
    assert_matches_onnxruntime(model, feeds, Tolerance(rtol=2e-3, atol=1e-3))
    assert not list(bridge.convert(model).parameters())


def test_rotary_tables_must_fit_the_heads():
    inputs = [floats(1, 2, 3, 8), floats(1, 3, 2), floats(1, 3, 2)]
    with pytest.raises(bridge.BridgeError, match="2 columns"):
        run_bridge(*node_model("RotaryEmbedding", inputs, opset=23))


@pytest.mark.parametrize(("tokens", "chunk_size"), [(0, 64), (7, 3), (70, 1000)])
@pytest.mark.parametrize("heads", [(4, 2, 0), (2, 2, 4), (1, 1, 3)], ids=str)
@pytest.mark.parametrize(
    ("rule", "decay_width"),
    [("linear", 0), ("delta", 0), ("gated", 1), ("gated_delta", 1), ("gated_delta", 4)],
)
def test_linear_attention_in_chunks(rule, decay_width, heads, tokens, chunk_size):
    q, k, v = heads[0], heads[1], heads[2] or heads[1]
    decay = -np.abs(floats(2, tokens, v * decay_width, seed=4)) if decay_width else None
    if decay_width:
        decay[:, 2:3] = -np.inf
    inputs = [
        floats(2, tokens, q * 4),
        floats(2, tokens, k * 4, seed=1) / 3,
        floats(2, tokens, v * 3, seed=2),
        floats(2, v, 4, 3, seed=3),
        decay,
        np.abs(floats(2, tokens, v, seed=5)) / 2 if "delta" in rule else None,
    ]
    attributes = dict(zip(("q_num_heads", "kv_num_heads", "v_num_heads"), heads, strict=True))
    attributes |= {"update_rule": rule, "chunk_size": chunk_size}
    assert_matches_reference(
        *node_model("LinearAttention", inputs, attributes, outputs=3, opset=29)
    )


def test_linear_attention_has_gradients():
    layer = LinearAttention(q_num_heads=2, kv_num_heads=1, chunk_size=2)
    shapes = [(1, 3, 4), (1, 3, 2), (1, 3, 2), (1, 1, 2, 2), (1, 3, 2), (1, 3, 1)]
    inputs = [torch.from_numpy(floats(*s, seed=i, dtype=float)) for i, s in enumerate(shapes)]
    assert torch.autograd.gradcheck(layer, [x.requires_grad_() for x in inputs], fast_mode=True)


def test_linear_attention_wants_the_inputs_of_its_rule():
    x = torch.zeros(1, 2, 2)
    with pytest.raises(ValueError, match="needs decay"):
        LinearAttention(q_num_heads=1, kv_num_heads=1)(x, x, x)


def test_flex_attention_reads_outer_values():
    def modifier(op_type, operand):
        before, after = (
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "ab"
        )
        node = helper.make_node(op_type, ["a", operand], ["b"])
        return helper.make_graph([node], op_type, [before], [after])

    feeds = dict(zip(("q", "k", "v", "bias"), [*qkv(), floats(3, 5)], strict=True))
    modifiers = {"score_mod": modifier("Add", "bias"), "prob_mod": modifier("Mul", "two")}
    node = helper.make_node("FlexAttention", [*"qkv"], ["y"], domain="ai.onnx.preview", **modifiers)
    model = make_model([node], feeds, ["y"], {"two": np.float32(2)}, opset=25)
    (plain,) = run_onnxruntime(*node_model("Attention", list(feeds.values()), opset=24))
    assert_same(run_bridge(model, feeds), [plain * 2])


@pytest.mark.parametrize(
    "attributes", [{"qk_matmul_output_mode": 4}, {"softmax_precision": 7}, {"left_window_size": -2}]
)
def test_refusals(attributes):
    with pytest.raises(bridge.BridgeError, match=next(iter(attributes))):
        bridge.convert(node_model("Attention", qkv(), attributes, opset=25)[0])
