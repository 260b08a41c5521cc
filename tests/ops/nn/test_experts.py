"""Mixtures of experts, against onnxruntime, or against the formula where its CPU has no kernel."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import onnx2torch_bridge as bridge
from onnx2torch_bridge.compare import Tolerance
from onnx2torch_bridge.errors import UnsupportedError
from tests.helpers import assert_same, floats, run_bridge, run_onnxruntime
from tests.models.genai_models import import_builder
from tests.ops.microsoft_support import (
    assert_trains_optimizes_and_exports,
    both_types,
    build,
    call,
    check,
)

EXPERTS, HIDDEN, INNER = 4, 64, 128
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2, "normalize_routing_weights": 1}
GPT_OSS = SWIGLU | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.7}
X, LOGITS = floats(2, 3, HIDDEN), floats(6, EXPERTS, seed=1)


def layer(rows, columns, seed=0, dtype=np.float32):
    weights = floats(EXPERTS, rows, columns, seed=seed) / columns**0.5
    return [weights.astype(dtype), floats(EXPERTS, rows, seed=seed + 1, dtype=dtype)]


def float_inputs(fused=True, dtype=np.float32):
    first, second = layer(INNER * (1 + fused), HIDDEN, 2, dtype), layer(HIDDEN, INNER, 4, dtype)
    return [X.astype(dtype), LOGITS.astype(dtype), *first, *second]


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def quantised_inputs(bits=(4, 4), block_size=32, has_zero_points=False):
    inputs, zero_points = [X, LOGITS], []
    for width, rows, columns in zip(bits, (2 * INNER, HIDDEN), (HIDDEN, INNER), strict=True):
        shape = (EXPERTS, rows, columns // block_size) if block_size else (EXPERTS, rows)
        scales = floats(*shape, seed=rows) / (2**width * 4)
        inputs += [random_bytes(EXPERTS, rows, columns * width // 8), scales, floats(EXPERTS, rows)]
        zero_points.append(random_bytes(*shape[:-1], -(-shape[-1] * width // 8)))
    return [*inputs, None, None, None, *(zero_points if has_zero_points else [None, None]), None]


@both_types
@pytest.mark.parametrize(
    "attributes",
    [
        SWIGLU,
        GPT_OSS,
        {},
        {"activation_type": "gelu", "k": 3},
        {"activation_type": "silu", "k": 4},
        {"activation_type": "identity", "normalize_routing_weights": 1},
    ],
    ids=str,
)
def test_float_experts(attributes, dtype, tolerance):
    inputs = float_inputs("swiglu_fusion" in attributes, dtype)
    check("MoE", inputs, attributes, tolerance=tolerance)


def test_experts_that_are_declared_the_old_way_round():
    x, logits, first, first_bias, second, _ = float_inputs()
    first, second = (w.reshape(w.transpose(0, 2, 1).shape) for w in (first, second))
    check("MoE", [x.reshape(6, HIDDEN), logits, first, first_bias, second], SWIGLU)


@pytest.mark.parametrize(
    ("attributes", "formula"),
    [
        ({"activation_type": "silu"}, lambda gate, up: F.silu(gate) * up),
        ({"activation_type": "relu2"}, lambda gate, up: gate.relu() ** 2 * up),
        ({"activation_type": "swiglu"}, lambda gate, up: F.silu(gate) * up),
        (
            {"activation_type": "geglu", "swiglu_fusion": 2},
            lambda gate, up: F.gelu(gate, approximate="tanh") * up,
        ),
        (
            {"activation_type": "swiglu", "swiglu_limit": 0.5, "swiglu_limit_after_activation": 1},
            lambda gate, up: F.silu(gate).clamp(max=0.5) * up.clamp(-0.5, 0.5),
        ),
    ],
)
def test_gates_that_only_cuda_has(attributes, formula):
    gate, up, down = layer(INNER, HIDDEN, 2), layer(INNER, HIDDEN, 6), layer(HIDDEN, INNER, 4)

    def apply(pair, x):
        weights, biases = (torch.tensor(each[LOGITS.argmax(1)]) for each in pair)
        return (weights @ x[..., None])[..., 0] + biases

    x = torch.tensor(X).flatten(0, 1)
    expected = apply(down, formula(apply(gate, x), apply(up, x))).reshape(X.shape).numpy()
    layers = [*gate, *down, *up]
    if "swiglu_fusion" in attributes:
        layers = [*(np.concatenate(pair, 1) for pair in zip(gate, up, strict=True)), *down]
    model, feeds = build("MoE", [X, LOGITS, *layers], attributes | {"normalize_routing_weights": 1})
    assert_same(run_bridge(model, feeds), [expected])


def test_the_sparse_mixer_routes_as_in_transformers():
    from transformers.models.phimoe.modeling_phimoe import sparsemixer

    logits = torch.tensor(floats(6, EXPERTS)) * 0.03 + 1  # Close enough to share.
    shares, chosen = sparsemixer(logits, jitter_eps=0.01, training=False)
    assert shares.min() < 0.6 and shares.max() == 1
    eye = np.tile(np.eye(EXPERTS, dtype=np.float32), (EXPERTS, 1, 1))
    inputs = [floats(6, EXPERTS) * 0, logits.numpy(), eye, None, eye, eye[0]]
    (actual,) = run_bridge(*build("MoE", inputs, {"k": 2, "use_sparse_mixer": 1}))
    assert_same(actual, torch.zeros(6, EXPERTS).scatter(1, chosen, shares).numpy())


@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize("block_size", [0, 32])
@pytest.mark.parametrize("bits", [4, 8])
def test_quantised_experts(bits, block_size, has_zero_points):
    attributes = GPT_OSS | {"expert_weight_bits": bits, "block_size": block_size or None}
    inputs = quantised_inputs((bits, bits), block_size, has_zero_points)
    check("QMoE", inputs, attributes, constant=range(2, 14))


@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize("block_size", [0, 16, 64])
def test_quantised_experts_with_int8_tokens(block_size, has_zero_points):
    attributes = SWIGLU | {"accuracy_level": 4, "block_size": block_size or None}
    inputs = quantised_inputs((4, 4), block_size, has_zero_points)
    check("QMoE", inputs, attributes, constant=range(2, 14))


def test_two_bit_layers_beside_four_bit_ones():
    """onnxruntime's two-bit kernel is approximate, so it gets the same values in four bits."""
    narrow, wide = quantised_inputs((4, 2)), quantised_inputs((4, 2))
    values = np.stack([(narrow[5] >> shift & 3) + 6 for shift in (0, 2, 4, 6)], 3)
    wide[5] = (values[..., ::2] | values[..., 1::2] << 4).reshape(EXPERTS, HIDDEN, -1)
    attributes = SWIGLU | {"block_size": 32}
    expected = run_onnxruntime(*build("QMoE", wide, attributes))
    model, feeds = build("QMoE", narrow, attributes | {"fc2_expert_weight_bits": 2})
    assert_same(run_bridge(model, feeds), expected)


@pytest.mark.parametrize("normalize", [0, 1])
def test_shares_from_a_second_router(normalize):
    attributes = SWIGLU | {"block_size": 32, "normalize_routing_weights": normalize}
    check("QMoE", [*quantised_inputs(), np.abs(floats(6, EXPERTS, seed=9))], attributes)


def test_quantised_experts_honour_unnormalised_routing():
    """onnxruntime's CPU kernel normalises whatever the attribute says."""
    attributes = SWIGLU | {"block_size": 32}
    (normalised,) = run_onnxruntime(*build("QMoE", quantised_inputs(), attributes))
    total = torch.tensor(LOGITS).softmax(1).topk(2).values.sum(1).reshape(2, 3, 1).numpy()
    model, feeds = build("QMoE", quantised_inputs(), attributes | {"normalize_routing_weights": 0})
    assert_same(run_bridge(model, feeds), [normalised * total])


@pytest.mark.exhaustive
@pytest.mark.parametrize("bits", [4, 8])
def test_weights_that_the_builder_packed_for_cuda(bits):
    import_builder()
    from quantization import CudaQuantizer

    rows = [
        each.astype(np.float16) if is_float(each) else each
        for each in quantised_inputs((bits, bits))
    ]
    tiled = list(rows)
    for index in (2, 5):
        _, outputs, width = rows[index].shape
        sizes = (outputs, width * 8 // bits)
        parts = [CudaQuantizer.prepack_matmulnbits_weight(w, *sizes, bits, 80) for w in rows[index]]
        tiled[index] = np.stack(parts).view(np.uint8).reshape(EXPERTS, sizes[1], -1)
    attributes = SWIGLU | {"block_size": 32, "expert_weight_bits": bits}
    expected = run_bridge(*build("QMoE", rows, attributes, constant=range(2, 8)))
    model, feeds = build("QMoE", tiled, attributes, constant=range(2, 8))
    assert_same(run_bridge(model, feeds), expected)
    exported = bridge.export(bridge.convert(model))
    assert_same(run_onnxruntime(exported, feeds), expected, Tolerance(rtol=1e-2, atol=2e-2))


def is_float(array):
    return array is not None and array.dtype == np.float32


def test_gated_add():
    check("GatedAdd", [(2, 3, 4), (2, 3, 4), (2, 3, 1)])
    x, gate, weight = floats(2, 4), floats(2, 3, seed=1), floats(3, 1, seed=2)
    expected = x + x / (1 + np.exp(-gate @ weight))
    assert_same(run_bridge(*build("GatedAdd", [x, x, gate, weight])), [expected])


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "weights"),
    [
        ("MoE", float_inputs(), GPT_OSS, 4),
        ("QMoE", quantised_inputs(), GPT_OSS | {"block_size": 32}, 2),
    ],
)
def test_abilities(op_type, inputs, attributes, weights):
    model, feeds = build(op_type, inputs, attributes, constant=range(2, 8))
    assert_trains_optimizes_and_exports(model, feeds, weights, run_onnxruntime)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "capture",
    [
        lambda module, args: torch.export.export(module, args).module(),
        lambda module, args: torch.jit.trace(module, args, check_trace=False),
        lambda module, args: torch.compile(module, backend="eager"),
        lambda module, args: bridge.optimize(module),
    ],
    ids=["export", "trace", "compile", "optimize"],
)
def test_captured_experts_follow_a_new_routing(capture):
    model, feeds = build("MoE", float_inputs(), SWIGLU, constant=range(2, 6))
    args = (torch.tensor(X), torch.arange(float(EXPERTS)).repeat(6, 1))
    captured = capture(bridge.convert(model), args)
    for _ in range(3):
        captured(*args)
    assert_same([y.detach().numpy() for y in call(captured, feeds)], run_onnxruntime(model, feeds))


@pytest.mark.parametrize("attributes", [{"quant_type": "fp4"}, {"weights_prepacked": 1}], ids=str)
def test_refusals(attributes):
    with pytest.raises(UnsupportedError, match=f"the_node.*{next(iter(attributes))}"):
        bridge.convert(build("QMoE", quantised_inputs(), SWIGLU | attributes)[0])
