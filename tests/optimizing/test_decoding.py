"""optimize() on the parts of language models: cached attention, norms and 4-bit products."""

import pickle

import numpy as np
import pytest
import torch
from onnx.helper import make_node

import onnx2torch_bridge as bridge
from onnx2torch_bridge.compare import Tolerance
from onnx2torch_bridge.errors import NodeError, UnsupportedError
from onnx2torch_bridge.optimizing.backends.onednn import is_x86
from onnx2torch_bridge.optimizing.kernels import block_products
from tests.helpers import assert_same, floats, make_model, node_model, run_bridge, run_onnxruntime
from tests.optimizing.support import CALLS, assert_optimizes, run, segments, step_names

MICROSOFT = "com.microsoft"
HEADS, GROUPS, WIDTH, POSITIONS = 4, 2, 32, 12
on_x86 = pytest.mark.skipif(not is_x86(), reason="these kernels are chosen only on x86")


def tables(pairs=WIDTH // 2):
    angles = floats(POSITIONS, pairs)
    return {"cos": np.cos(angles), "sin": np.sin(angles)}


def attention(sources, rotary=True, **attributes):
    inputs = [*sources, "past_k", "past_v", "last", "total", *(["cos", "sin"] if rotary else [])]
    counts = {"num_heads": HEADS, "kv_num_heads": GROUPS, "do_rotary": int(rotary)}
    outputs = ["y", "k", "v"]
    return make_node(
        "GroupQueryAttention", inputs, outputs, domain=MICROSOFT, **counts, **attributes
    )


def cache(lengths, held, total):
    shape = (len(lengths), GROUPS, held, WIDTH)
    sizes = {"last": np.int32(lengths) - 1, "total": np.array(total, np.int32)}
    return {"past_k": floats(*shape, seed=1), "past_v": floats(*shape, seed=2)} | sizes


STEPS = {
    "a token": ([6], 5, 6, 1),
    "a token each": ([6, 6], 5, 6, 1),
    "the first token": ([1], 0, 1, 1),
    "the last position": ([POSITIONS], POSITIONS - 1, POSITIONS, 1),
    "ragged": ([6, 4], 5, 6, 1),
    "all short": ([4, 4], 5, 6, 1),
    "a cache with room": ([6], 9, 6, 1),
    "a prompt": ([4], 0, 4, 4),
    "a chunk": ([7], 4, 7, 3),
}


@pytest.mark.parametrize("is_packed", [True, False])
@pytest.mark.parametrize(
    ("attributes", "pairs"),
    [
        ({}, 16),
        ({"rotary_interleaved": 1, "scale": 0.3}, 16),
        ({"rotary": False}, 16),
        ({"local_window_size": 5}, 16),
        ({"local_window_size": 6}, 16),
        ({"softcap": 2.0}, 16),
        ({}, 8),
    ],
)
def test_cached_attention(is_packed, attributes, pairs):
    def feeds(lengths, held, total, added):
        heads = {"q": HEADS + 2 * GROUPS} if is_packed else {"q": HEADS, "a": GROUPS, "b": GROUPS}
        new = {n: floats(len(lengths), added, h * WIDTH, seed=ord(n)) for n, h in heads.items()}
        return new | cache(lengths, held, total)

    node = attention(["q", "", ""] if is_packed else ["q", "a", "b"], **attributes)
    model = make_model([node], feeds(*STEPS["a token"]), node.output, tables(pairs), dynamic=True)
    plain = bridge.convert(model)
    fast = bridge.optimize(plain)
    assert ("AttendToCache" in step_names(fast)) == ("softcap" not in attributes)
    for step in [*STEPS.values()] * CALLS:
        assert_same(run(fast, feeds(*step)), run(plain, feeds(*step)))


@pytest.mark.parametrize("extreme", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("head", [0, HEADS, HEADS + GROUPS], ids=["query", "key", "value"])
def test_nan_in_a_new_token_goes_where_it_does_in_the_model(head, extreme):
    feeds = {"q": floats(1, 1, 8 * WIDTH)} | cache([3], 2, 3)
    feeds["q"][..., head * WIDTH] = extreme
    model = make_model([attention(["q", "", ""])], feeds, ["y", "k", "v"], tables())
    fast = bridge.optimize(bridge.convert(model))
    for _ in range(CALLS):
        assert_same(run(fast, feeds), run_bridge(model, feeds))


def test_position_past_the_tables_is_refused():
    feeds = {"q": floats(1, 1, 8 * WIDTH)} | cache([POSITIONS + 1], POSITIONS, POSITIONS + 1)
    model = make_model([attention(["q", "", ""])], feeds, ["y", "k", "v"], tables())
    with pytest.raises(NodeError, match="GroupQueryAttention"):
        run(bridge.optimize(bridge.convert(model)), feeds)


@on_x86
def test_decoder_layer_over_a_prompt_and_its_tokens():
    size = 320
    shapes = {"in": (size, 8 * WIDTH), "out": (HEADS * WIDTH, size), "down": (150, size)}
    shapes |= {"gate": (size, 150), "up": (size, 150)}
    weights = {name: floats(*shape, seed=len(name)) / 16 for name, shape in shapes.items()}
    nodes = [
        make_node("SimplifiedLayerNormalization", ["x", "gain"], ["normal"]),
        make_node("MatMul", ["normal", "in"], ["product"]),
        make_node("Add", ["product", "bias"], ["q"]),
        attention(["q", "", ""]),
        make_node("MatMul", ["y", "out"], ["mixed"]),
        make_node("Add", ["x", "mixed"], ["h"]),
        make_node("MatMul", ["h", "gate"], ["g"]),
        make_node("MatMul", ["h", "up"], ["u"]),
        make_node("Sigmoid", ["g"], ["s"]),
        make_node("Mul", ["g", "s"], ["swish"]),
        make_node("Mul", ["swish", "u"], ["gated"]),
        make_node("MatMul", ["gated", "down"], ["z"]),
    ]
    weights |= tables() | {"gain": floats(size), "bias": floats(8 * WIDTH)}
    feeds = {"x": floats(1, 3, size)} | cache([3], 0, 3)
    model = make_model(nodes, feeds, ["z", "k", "v"], weights, dynamic=True)
    fast = bridge.optimize(bridge.convert(model))
    assert step_names(fast).count("TokenLinear") == 4
    total = 3
    for added in (1, 1, 2, 1, 1):
        expected = run_onnxruntime(model, feeds)
        for _ in range(CALLS):
            assert_same(run(fast, feeds), expected, Tolerance())
        total, fast = total + added, pickle.loads(pickle.dumps(fast))
        feeds = {"x": floats(1, added, size, seed=total)} | cache([total], 0, total)
        feeds |= {"past_k": expected[1], "past_v": expected[2]}


@pytest.mark.parametrize("size", [1.0, 1e-3, 0.0])
@pytest.mark.parametrize("axis", [-1, -2])
def test_root_mean_square_norm(size, axis):
    x = floats(2, 3, 17) * np.float32(size)
    inputs = [x, floats(*x.shape[axis:], seed=1)]
    model, feeds = node_model("RMSNormalization", inputs, {"axis": axis}, constant=[1], opset=23)
    assert ("RootMeanSquareNorm" in step_names(assert_optimizes(model, feeds))) == (axis == -1)


def block_product(name, outputs, depth, *, bits=4, block=32, zeros=None, bias=False, level=0):
    random, blocks = np.random.default_rng(ord(name)), -(-depth // block)
    weights = {
        f"{name}_w": random.integers(0, 256, (outputs, blocks, block * bits // 8), np.uint8),
        f"{name}_s": floats(outputs, blocks, seed=3) / 2 ** (bits + 2),
    }
    if zeros == np.uint8:
        weights[f"{name}_z"] = random.integers(0, 256, (outputs, -(-blocks * bits // 8)), np.uint8)
    elif zeros:
        weights[f"{name}_z"] = floats(outputs, blocks, seed=4) + 7
    if bias:
        weights[f"{name}_b"] = floats(outputs, seed=5)
    inputs = ["x", *(f"{name}_{part}" if f"{name}_{part}" in weights else "" for part in "wszgb")]
    sizes = {"K": depth, "N": outputs, "bits": bits, "block_size": block, "accuracy_level": level}
    return make_node("MatMulNBits", inputs, [name], domain=MICROSOFT, **sizes), weights


@on_x86
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"block": 16, "zeros": np.uint8, "bias": True},
        {"zeros": np.float32, "level": 4},
        {"bits": 8, "zeros": np.uint8},
        {"bits": 8},
    ],
)
def test_exact_block_products(options, monkeypatch):
    monkeypatch.setattr(block_products, "_WEIGHTS_IN_A_SLICE", 64 * 96)
    first, some = block_product("a", 70, 96, **options)
    second, more = block_product("b", 12, 96, **options)
    for shape in [(96,), (1, 1, 96), (3, 96), (2, 5, 96), (0, 96)]:
        feeds = {"x": floats(*shape)}
        fast = assert_optimizes(make_model([first, second], feeds, ["a", "b"], some | more), feeds)
        assert step_names(fast).count("ExactBlockProduct") == 1


@on_x86
@pytest.mark.parametrize("options", [{}, {"block": 128, "zeros": np.uint8, "bias": True}])
@pytest.mark.parametrize("rows", [1, 7])
def test_rounded_block_product_is_as_near_the_exact_one_as_onnxruntime(options, rows):
    feeds = {"x": floats(1, rows, 384)}
    exact, model = (
        make_model([node], feeds, ["a"], weights)
        for node, weights in (block_product("a", 208, 384, level=n, **options) for n in (0, 4))
    )
    fast, truth = bridge.optimize(bridge.convert(model)), run_onnxruntime(exact, feeds)[0]
    assert step_names(fast) == ["RoundedBlockProduct"]
    allowed = np.linalg.norm(run_bridge(model, feeds)[0] - truth)
    for _ in range(CALLS):
        assert np.linalg.norm(run(fast, feeds)[0] - truth) < allowed


@on_x86
def test_rounded_block_product_is_packed_in_parts_and_for_one_processor(monkeypatch):
    node, weights = block_product("a", 208, 64, level=4)
    feeds = {"x": floats(2, 64)}
    model = bridge.convert(make_model([node], feeds, ["a"], weights))
    whole = bridge.optimize(model)
    monkeypatch.setattr(block_products, "_WEIGHTS_PACKED_AT_ONCE", 1)
    stored = pickle.dumps(bridge.optimize(model))
    assert np.array_equal(run(pickle.loads(stored), feeds)[0], run(whole, feeds)[0])
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "another")
    with pytest.raises(UnsupportedError, match="optimize it again"):
        pickle.loads(stored)


@pytest.mark.parametrize(("outputs", "depth", "bits"), [(7, 64, 4), (8, 40, 4), (8, 64, 2)])
def test_block_products_that_stay_plain(outputs, depth, bits):
    node, weights = block_product("a", outputs, depth, bits=bits)
    feeds = {"x": floats(2, depth)}
    fast = assert_optimizes(make_model([node], feeds, ["a"], weights), feeds)
    assert step_names(fast) == ["MatMulNBits"]


def test_cache_of_fixed_size_is_one_shape():
    steps = [{"q": floats(1, 1, 8 * WIDTH)} | cache([length], 9, 9) for length in range(2, 7)]
    model = make_model([attention(["q", "", ""])], steps[0], ["y", "k", "v"], tables())
    plain = bridge.convert(model)
    fast = bridge.optimize(plain)
    for feeds in steps:
        assert_same(run(fast, feeds), run(plain, feeds))
    assert len(segments(fast)[-1].shortcuts) == 1


def test_what_fills_the_cache_stays_float32():
    size = 2**17 // (8 * WIDTH)
    nodes = [make_node("MatMul", ["x", "in"], ["q"]), attention(["q", "", ""])]
    weights = tables() | {"in": floats(size, 8 * WIDTH) / size**0.5}
    feeds = {"x": floats(1, 1, size)} | cache([6], 5, 6)
    plain = bridge.convert(make_model(nodes, feeds, ["y", "k", "v"], weights))
    assert_same(run(bridge.optimize(plain, dtype=torch.bfloat16), feeds), run(plain, feeds))
