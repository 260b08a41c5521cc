"""optimize() on models with 8-bit weights and activations."""

import pickle

import numpy as np
import pytest
import torch
from onnx import TensorProto
from onnx.helper import make_node

import onnx2torch_bridge as bridge
from onnx2torch_bridge.optimizing.backends import fbgemm, onednn, quantized_operators
from onnx2torch_bridge.optimizing.kernels.int8_layers import Int8Layer
from onnx2torch_bridge.optimizing.kernels.quantized_values import Grid, Quantize
from onnx2torch_bridge.optimizing.rewrites import dynamic_int8, static_int8
from tests.helpers import floats, ints, make_model, run_bridge, run_onnxruntime
from tests.optimizing.support import CALLS, run, step_names

HAS_VNNI = quantized_operators.has_exact_int8()

MICROSOFT = "com.microsoft"
BYTES = [np.uint8, np.int8]
WEIGHTS = {
    "symmetric": (np.int8, False, False),
    "per channel": (np.int8, True, False),
    "int8 with zero points": (np.int8, True, True),
    "uint8 with a zero point": (np.uint8, False, True),
    "uint8 with zero points": (np.uint8, True, True),
}


@pytest.fixture(autouse=True)
def int8_rewrites_on_any_processor(monkeypatch):
    for rewrite in (dynamic_int8, static_int8):
        monkeypatch.setattr(rewrite, "has_exact_int8", lambda: True)


def random_bytes(*shape, dtype, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max + 1, shape).astype(dtype)


def weights(name, shape, kind="per channel", axis=0):
    dtype, per_channel, shifted = WEIGHTS[kind]
    sides = (shape[axis],) if per_channel else ()
    values = random_bytes(*shape, dtype=dtype, seed=sum(name.encode()))
    if not (HAS_VNNI or shifted):  # Sums of such pairs fit 16 bits, so oneDNN is exact.
        values //= 2
    zeros = np.array(random_bytes(*sides, dtype=dtype, seed=1) * shifted)
    if per_channel and shifted:  # The widest differences, of either sign.
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        zeros[:2] = low, high
        np.moveaxis(values, axis, 0)[0], np.moveaxis(values, axis, 0)[1, 0] = high, low
    scales = (1 + abs(floats(*sides))) / np.float32(200 * np.sqrt(values.size / shape[axis]))
    return {name: values, f"{name}_s": scales.astype(np.float32), f"{name}_z": zeros}


def grid(name, scale, zero, dtype=np.uint8):
    zero = zero - 128 if dtype == np.int8 else zero
    return {f"{name}_s": np.float32(scale), f"{name}_z": dtype(zero)}


def scaled(name):
    return [name, f"{name}_s", f"{name}_z"]


def rounded(name, on=None):
    """From `name` to `name`_r, through the grid of that name."""
    parameters = scaled(on or name)[1:]
    return [
        make_node("QuantizeLinear", [name, *parameters], [f"{name}_q"]),
        make_node("DequantizeLinear", [f"{name}_q", *parameters], [f"{name}_r"]),
    ]


def assert_near(actual, expected, step):
    """A value beside a tie may round the other way, by one `step` of the result, but few do."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert np.array_equal(np.isnan(ours), np.isnan(theirs))
        errors = np.nan_to_num(abs(ours.astype(float) - theirs), posinf=np.inf)
        assert errors.max(initial=0) <= step * 1.001 + 2e-5
        assert (errors > 2e-5).sum() <= 0.01 * errors.size


def optimized(model, feeds, step=0.0, oracle=run_onnxruntime if HAS_VNNI else run_bridge):
    """Checks every path, that of other processors too, and returns the names of the steps.

    Without VNNI, onnxruntime's sums saturate.
    """
    fast = bridge.optimize(bridge.convert(model))
    layers = [s.function for s in fast.program.steps() if isinstance(s.function, Int8Layer)]
    is_small = all(layer.weight.int().abs().max() <= 64 for layer in layers)
    is_exact = HAS_VNNI or (is_small and onednn.has_kernels(torch.float32))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quantized_operators, "has_exact_int8", lambda: is_exact)
        for call in range(CALLS):
            given = {name: np.roll(array, call) for name, array in feeds.items()}
            expected = oracle(model, given)
            assert_near(run(fast, given), expected, step)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quantized_operators, "has_exact_int8", lambda: False)
        assert_near(run(pickle.loads(pickle.dumps(fast)), given), expected, step)
    return step_names(fast)


def dynamic_product(name, zero="x_z", scale="x_s"):
    return [
        make_node("MatMulInteger", ["x_q", name, zero, f"{name}_z"], [f"{name}_i"]),
        make_node("Cast", [f"{name}_i"], [f"{name}_f"], to=TensorProto.FLOAT),
        make_node("Mul", [scale, f"{name}_s"], [f"{name}_m"]),
        make_node("Mul", [f"{name}_f", f"{name}_m"], [f"{name}_y"]),
    ]


MEASURE = make_node("DynamicQuantizeLinear", ["x"], ["x_q", "x_s", "x_z"])


@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize("activation", ["Relu", "Gelu"])
def test_dynamic_product_with_its_epilogue(kind, activation):
    nodes = [
        MEASURE,
        *dynamic_product("w"),
        make_node("Add", ["b", "w_y"], ["sum"]),
        make_node(activation, ["sum"], ["y"]),
    ]
    feeds, constants = {"x": floats(2, 5, 37)}, weights("w", (37, 19), kind, 1) | {"b": floats(19)}
    assert optimized(make_model(nodes, feeds, ["y"], constants), feeds) == ["DynamicLinear"]


@pytest.mark.parametrize(
    "x",
    [
        floats(8),
        floats(1, 8),
        floats(0, 8),
        np.zeros((2, 8), np.float32),
        abs(floats(3, 8)) + 1,
        -abs(floats(3, 8)) - 1,
        np.float32([[-127.5, 127.5, 1, 2, 3, 4, 5, 6]]) / 64,
    ],
    ids=["vector", "row", "empty", "zeros", "positive", "negative", "peak rounds to 256"],
)
def test_dynamic_product_of_unusual_inputs(x):
    constants = weights("w", (8, 3), axis=1)
    model = make_model([MEASURE, *dynamic_product("w")], {"x": x}, ["w_y"], constants)
    assert optimized(model, {"x": x}, oracle=run_bridge) == ["DynamicLinear"]


@pytest.mark.parametrize("outputs", [["z"], ["y", "z"]])
def test_second_dynamic_product_spares_an_input_that_is_still_needed(outputs):
    nodes = [
        make_node("DynamicQuantizeMatMul", [x, *scaled(w)], [y], domain=MICROSOFT)
        for x, w, y in ("xwy", "yvz")
    ]
    feeds, constants = (
        {"x": floats(3, 9)},
        weights("w", (9, 7), axis=1) | weights("v", (7, 4), axis=1),
    )
    assert optimized(make_model(nodes, feeds, outputs, constants), feeds) == ["DynamicLinear"] * 2


def test_dynamic_products_of_one_input_merge():
    nodes = [MEASURE, *dynamic_product("q"), *dynamic_product("k"), *dynamic_product("v")]
    constants = weights("q", (16, 8), axis=1) | weights("k", (16, 3), "symmetric", 1)
    constants |= weights("v", (16, 5), "uint8 with zero points", 1)
    feeds = {"x": floats(4, 16)}
    names = optimized(make_model(nodes, feeds, ["q_y", "k_y", "v_y"], constants), feeds)
    assert names.count("DynamicLinear") == 2


@pytest.mark.parametrize("other", [{"zero": "g_z"}, {"scale": "g_s"}, {"zero": ""}])
def test_product_with_other_parameters_is_not_dynamic(other):
    feeds, constants = {"x": floats(4, 16)}, weights("w", (16, 8), axis=1) | grid("g", 0.01, 9)
    model = make_model([MEASURE, *dynamic_product("w", **other)], feeds, ["w_y"], constants)
    assert "MatMulInteger" in optimized(model, feeds)


@pytest.mark.parametrize("kind", ["per channel", "uint8 with a zero point"])
def test_microsoft_dynamic_products(kind):
    inputs = ["x_q", "v", "x_s", "v_s", "x_z", "v_z", "b"]
    nodes = [
        make_node("DynamicQuantizeMatMul", ["x", *scaled("w"), "b"], ["y"], domain=MICROSOFT),
        MEASURE,
        make_node("MatMulIntegerToFloat", inputs, ["z"], domain=MICROSOFT),
    ]
    constants = weights("w", (9, 7), kind, 1) | weights("v", (9, 7), kind, 1) | {"b": floats(7)}
    feeds = {"x": floats(3, 9)}
    names = optimized(make_model(nodes, feeds, ["y", "z"], constants), feeds)
    assert names == ["DynamicLinear", "SplitColumns", "getitem", "getitem"]


WINDOWS = {
    "padded": ((2, 6, 9, 7), (10, 6, 3, 3), {"pads": [1, 1, 1, 1]}),
    "uneven": ((1, 3, 9, 8), (5, 3, 3, 2), {"pads": [0, 1, 2, 0], "strides": [2, 1]}),
    "same": ((1, 3, 8, 8), (5, 3, 3, 3), {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
    "groups": ((1, 6, 9, 7), (9, 2, 3, 3), {"group": 3, "dilations": [2, 1]}),
    "depthwise": ((2, 19, 6, 5), (19, 1, 3, 3), {"group": 19, "pads": [1, 1, 1, 1]}),
    "one channel": ((1, 1, 12, 9), (4, 1, 3, 3), {}),
    "one pixel": ((3, 8, 1, 1), (70, 8, 1, 1), {}),
    "one strided column": ((2, 1, 8, 7), (16, 1, 2, 5), {"strides": [1, 3]}),
    "strided column of groups": ((2, 3, 7, 8), (6, 1, 2, 7), {"strides": [1, 2], "group": 3}),
    "windows of padding": ((1, 128, 1), (70, 64, 1), {"pads": [3, 3], "strides": [2], "group": 2}),
    "signal": ((2, 4, 31), (6, 4, 5), {"pads": [2, 2], "strides": [2]}),
    "empty": ((0, 4, 5, 5), (6, 4, 3, 3), {}),
}


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize(
    ("kind", "dtype", "zero"),
    [
        ("per channel", np.uint8, 0),
        ("symmetric", np.int8, 100),
        ("uint8 with zero points", np.uint8, 131),
    ],
)
def test_qlinear_convolution(window, kind, dtype, zero):
    shape, kernel, attributes = WINDOWS[window]
    constants = weights("w", kernel, kind) | grid("x", 0.0213, zero, dtype)
    constants |= grid("y", 0.0471, 120, dtype) | {"b": np.int32(floats(kernel[0]) * 999)}
    inputs = [*scaled("x"), *scaled("w"), "y_s", "y_z", "b"]
    feeds = {"x": random_bytes(*shape, dtype=dtype)}
    model = make_model(
        [make_node("QLinearConv", inputs, ["y"], **attributes)], feeds, ["y"], constants
    )
    # onnxruntime takes only one zero point for the weights.
    assert "Int8Convolution" in optimized(model, feeds, step=1, oracle=run_bridge)


def qdq_layer(op_type, kernel, kind="per channel", axis=0, dtype=np.uint8, **attributes):
    """From x to y, which is not rounded."""
    constants = weights("w", kernel, kind, axis) | grid("x", 0.0213, 117, dtype)
    nodes = [*rounded("x"), make_node("DequantizeLinear", scaled("w"), ["w_r"], axis=axis)]
    inputs = ["x_r", "w_r"]
    if op_type != "MatMul":
        outputs = kernel[1] if op_type == "Gemm" and not attributes.get("transB") else kernel[0]
        constants |= {"b": np.int32(floats(outputs) * 999), "b_s": np.float32(3e-4)}
        nodes.append(make_node("DequantizeLinear", ["b", "b_s"], ["b_r"]))
        inputs.append("b_r")
    return [*nodes, make_node(op_type, inputs, ["y"], **attributes)], constants


@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize(
    ("op_type", "shape", "kernel", "axis", "attributes"),
    [
        ("Conv", (2, 6, 9, 7), (10, 3, 3, 3), 0, {"pads": [1, 1, 1, 1], "group": 2}),
        ("Gemm", (5, 21), (13, 21), 0, {"transB": 1}),
        ("Gemm", (5, 21), (21, 13), 1, {}),
        ("MatMul", (2, 5, 21), (21, 13), 1, {}),
    ],
)
def test_qdq_layer_that_gives_floats(kind, op_type, shape, kernel, axis, attributes):
    nodes, constants = qdq_layer(op_type, kernel, kind, axis, **attributes)
    feeds = {"x": floats(*shape)}
    names = optimized(make_model(nodes, feeds, ["y"], constants), feeds)
    assert names == ["Quantize", "Int8Convolution" if op_type == "Conv" else "Int8Linear"]


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("activation", ["Relu", "HardSwish", "Clip", "Tanh"])
def test_qdq_convolution_with_an_activation(dtype, activation):
    nodes, constants = qdq_layer("Conv", (8, 4, 3, 3), dtype=dtype)
    bounds = {"low": np.float32(-0.3), "high": np.float32(0.7)} if activation == "Clip" else {}
    nodes += [make_node(activation, ["y", *bounds], ["z"]), *rounded("z")]
    feeds = {"x": floats(2, 4, 9, 9)}
    model = make_model(nodes, feeds, ["z_r"], constants | bounds | grid("z", 0.0071, 90, dtype))
    rest = ["Activation", "Quantize"] if activation == "Tanh" else []
    assert optimized(model, feeds, 0.0071) == ["Quantize", "Int8Convolution", *rest, "Dequantize"]


@pytest.mark.parametrize("dtype", BYTES)
def test_weights_that_the_file_holds_as_floats(dtype):
    nodes = [*rounded("x"), *rounded("w"), make_node("Conv", ["x_r", "w_r", "b"], ["y"])]
    constants = {"w": floats(5, 4, 3, 3) / 6, "b": floats(5)}
    constants |= grid("w", 0.003, 128, dtype) | grid("x", 0.02, 100)
    feeds = {"x": floats(1, 4, 6, 6)}
    names = optimized(make_model(nodes, feeds, ["y"], constants), feeds)
    assert names == ["Quantize", "Int8Convolution"]


@pytest.mark.parametrize(
    ("op_type", "shape", "kernel", "axis", "attributes"),
    [
        ("Conv", (1, 4, 5, 5), (4, 4, 3, 3), 1, {}),
        ("Conv", (1, 4, 3, 3, 3), (4, 4, 2, 2, 2), 0, {}),
        ("MatMul", (3, 6), (6, 6), 0, {}),
        ("Gemm", (6, 6), (6, 6), 1, {"transA": 1}),
        ("Gemm", (6, 6), (6, 6), 1, {"alpha": 2.0}),
        ("Gemm", (6, 6), (6, 6), 1, {"beta": 0.5}),
    ],
)
def test_qdq_layers_that_stay_float(op_type, shape, kernel, axis, attributes):
    nodes, constants = qdq_layer(op_type, kernel, axis=axis, **attributes)
    feeds = {"x": floats(*shape)}
    assert "Dequantize" in optimized(make_model(nodes, feeds, ["y"], constants), feeds)


@pytest.mark.parametrize(
    "parameters",
    [
        {"x_s": np.float32([0.1, 0.02, 0.3]), "x_z": np.uint8([1, 128, 200])},
        {"x_s": np.float32(0.001), "x_z": np.int16(5)},
    ],
)
def test_other_grids_stay_plain(parameters):
    feeds = {"x": floats(2, 3, 4)}
    model = make_model(rounded("x"), feeds, ["x_r"], parameters)
    assert optimized(model, feeds) == ["FakeQuantize"]


@pytest.mark.parametrize("dtype", BYTES)
def test_quantizing_breaks_ties_to_even_and_saturates(dtype):
    feeds = {"x": np.float32([*np.arange(-300, 300) / 4, np.inf, -np.inf, 1e30])}
    model = make_model(rounded("x"), feeds, ["x_q", "x_r"], grid("x", 0.5, 101, dtype))
    assert "Quantize" in optimized(model, feeds)


@pytest.mark.parametrize("size", [5, 47], ids=["through floats", "on oneDNN"])
@pytest.mark.parametrize("zero", [0, 77])
def test_residual_block_stays_8_bit(size, zero):
    nodes, constants = qdq_layer("Conv", (19, 19, 3, 3), pads=[1, 1, 1, 1])
    nodes += [
        *rounded("y"),
        make_node("Add", ["y_r", "x_r"], ["sum"]),
        make_node("Relu", ["sum"], ["z"]),
        *rounded("z"),
        make_node("MaxPool", ["z_r"], ["p"], kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]),
        *rounded("p", on="z"),
    ]
    feeds, constants = {"x": floats(1, 19, size, size)}, constants | grid("y", 0.0117, 140)
    model = make_model(nodes, feeds, ["p_r", "y_r", "x_r"], constants | grid("z", 0.0191, zero))
    names = [name for name in optimized(model, feeds, 0.0213) if name != "Dequantize"]
    clamp = ["QuantizedClamp"] if zero else []
    assert names == ["Quantize", "Int8Convolution", "QuantizedAdd", *clamp, "QuantizedMaxPool"]


@pytest.mark.parametrize(
    "attributes", [{}, {"ceil_mode": 1}, {"dilations": [2, 1]}, {"pads": [0, 1, 1, 0]}]
)
def test_pools_of_quantised_values(attributes):
    pool = make_node("MaxPool", ["x_r"], ["y"], kernel_shape=[2, 3], strides=[2, 2], **attributes)
    feeds, constants = {"x": floats(2, 70, 7, 8)}, grid("x", 0.0213, 99) | grid("y", 0.0171, 3)
    model = make_model([*rounded("x"), pool, *rounded("y")], feeds, ["y_r"], constants)
    assert optimized(model, feeds).count("Quantize") == 1


def test_channel_shuffle_moves_quantised_values():
    nodes = [
        *rounded("a"),
        *rounded("b"),
        make_node("Concat", ["a_r", "b_r"], ["both"], axis=1),
        make_node("Reshape", ["both", "shape"], ["halves"]),
        make_node("Transpose", ["halves"], ["y"], perm=[0, 2, 1, 3]),
        *rounded("y", on="a"),
    ]
    feeds = {"a": floats(2, 3, 50), "b": floats(2, 3, 50, seed=1)}
    constants = grid("a", 0.0213, 99) | grid("b", 0.0371, 150) | {"shape": ints(2, 2, 3, 50)}
    names = optimized(make_model(nodes, feeds, ["y_r"], constants), feeds)
    assert names[2:] == ["Requantize", "Concat", "Reshape", "Transpose", "Dequantize"]


@pytest.mark.parametrize("dtype", BYTES)
def test_chain_of_qoperators(dtype):
    product = [*scaled("x"), *scaled("w"), "h_s", "h_z"]
    gemm = [*scaled("g"), *scaled("v"), "b"]
    nodes = [
        make_node("QLinearMatMul", product, ["h"]),
        make_node(
            "QLinearAdd", [*scaled("h"), *scaled("c"), "g_s", "g_z"], ["g"], domain=MICROSOFT
        ),
        make_node("QGemm", [*gemm, "h_s", "h_z"], ["y"], domain=MICROSOFT, transB=1),
        make_node("QGemm", gemm, ["z"], domain=MICROSOFT, transB=1),
    ]
    constants = weights("w", (12, 9), axis=1) | weights("v", (7, 9))
    constants |= {"c": random_bytes(9, dtype=dtype), "b": np.int32(floats(7) * 999)}
    for name, scale, zero in [
        ("x", 0.0213, 9),
        ("h", 0.0371, 99),
        ("c", 0.01, 50),
        ("g", 0.0417, 80),
    ]:
        constants |= grid(name, scale, zero, dtype)
    feeds = {"x": random_bytes(5, 12, dtype=dtype)}
    names = optimized(make_model(nodes, feeds, ["y", "z"], constants), feeds)
    assert names.count("SwapSignedness") == (2 if dtype == np.int8 else 0)
    assert (names.count("Int8Linear"), names.count("QuantizedAdd")) == (3, 1)


def test_largest_products_do_not_saturate():
    constants = {"w": np.full((32, 64, 3, 3), -128, np.int8), "w_s": np.float32(2**-20)}
    constants |= {"w_z": np.int8(0)} | grid("x", 1, 0)
    nodes = [make_node("DequantizeLinear", scaled(name), [f"{name}_r"]) for name in ("x", "w")] + [
        make_node("Conv", ["x_r", "w_r"], ["y"])
    ]
    feeds = {"x": np.full((1, 64, 5, 5), 255, np.uint8)}
    assert optimized(make_model(nodes, feeds, ["y"], constants), feeds) == ["Int8Convolution"]


def test_half_precision_model_stays_plain():
    nodes, constants = qdq_layer("MatMul", (8, 4), axis=1)
    model = bridge.convert(make_model(nodes, {"x": floats(3, 8)}, ["y"], constants)).half()
    x = torch.from_numpy(floats(3, 8)).half()
    torch.testing.assert_close(bridge.optimize(model)(x), model(x))


@pytest.mark.parametrize("kind", ["uint8 with a zero point", "per channel"])
def test_table_with_one_scale_stays_quantised(kind):
    nodes = [
        make_node("DequantizeLinear", scaled("w"), ["table"], axis=0),
        make_node("Gather", ["table", "ids"], ["y"]),
    ]
    feeds = {"ids": ints(3, -1, 0, 3).reshape(2, 2)}
    names = optimized(make_model(nodes, feeds, ["y"], weights("w", (9, 5), kind)), feeds)
    assert names == (["Gather"] if kind == "per channel" else ["Gather", "Dequantize"])


def test_rows_that_depend_only_on_sizes_do_not_bar_replay():
    nodes = [
        make_node("Shape", ["x"], ["sizes"]),
        make_node("Gather", ["w", "sizes"], ["rows"]),
        make_node("DequantizeLinear", ["rows", "w_s", "w_z"], ["floats"]),
        make_node("Add", ["x", "floats"], ["y"]),
    ]
    feeds, constants = {"x": floats(2, 5)}, weights("w", (9, 5), "uint8 with a zero point")
    assert "Dequantize" in optimized(
        make_model(nodes, feeds, ["y"], constants, dynamic=True), feeds
    )


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("zero", [0, 101, 128])
def test_nan_is_quantised_as_in_the_model(dtype, zero):
    feeds = {"x": np.float32([np.nan, np.inf, -np.inf, 1] * 9)}
    model = make_model(rounded("x"), feeds, ["x_q", "x_r"], grid("x", 0.5, zero, dtype))
    assert "Quantize" in optimized(model, feeds, oracle=run_bridge)


@pytest.mark.parametrize("place", ["x", "b", "w_s"])
@pytest.mark.parametrize("activation", ["Relu", "Gelu"])
def test_nan_survives_a_dynamic_product(place, activation):
    nodes = [MEASURE, *dynamic_product("w"), make_node("Add", ["w_y", "b"], ["sum"])]
    nodes.append(make_node(activation, ["sum"], ["y"]))
    feeds, constants = {"x": floats(4, 16)}, weights("w", (16, 8), axis=1) | {"b": floats(8)}
    (feeds | constants)[place].flat[3] = np.nan
    model = make_model(nodes, feeds, ["y"], constants)
    assert np.isnan(run_bridge(model, feeds)[0]).any()
    optimized(model, feeds, oracle=run_bridge)


def test_a_shift_that_rounds_stays_out_of_a_dynamic_product():
    nodes = [MEASURE, *dynamic_product("w")]
    nodes += [make_node("Add", ["w_y", "up"], ["a"]), make_node("Add", ["a", "down"], ["y"])]
    up = np.full(8, 12582912, np.float32)
    feeds, constants = {"x": floats(4, 16) * 9}, weights("w", (16, 8), axis=1)
    model = make_model(nodes, feeds, ["y"], constants | {"up": up, "down": -up})
    assert "DynamicLinear" in optimized(model, feeds)


def test_every_nan_is_quantised_alike():
    nans = torch.tensor([0x7FC00000, -1], dtype=torch.int32).view(torch.float32)
    assert Quantize(Grid(0.1, 0))(nans).tolist() == [0, 0]


@pytest.fixture
def without_vnni(monkeypatch):
    monkeypatch.setattr(dynamic_int8, "has_exact_int8", lambda: False)


@pytest.mark.skipif(not fbgemm.has_int8_product(), reason="FBGEMM is for x86")
@pytest.mark.usefixtures("without_vnni")
@pytest.mark.parametrize("extreme", [64, -64, 65, -128])
@pytest.mark.parametrize("shape", [(37,), (0, 37), (1, 37), (2, 70, 37)])
def test_dynamic_product_never_saturates(extreme, shape):
    nodes = [MEASURE, *dynamic_product("w"), make_node("Add", ["b", "w_y"], ["sum"])]
    nodes.append(make_node("Gelu", ["sum"], ["y"]))
    constants = weights("w", (37, 19), axis=1) | {"b": floats(19)}
    constants["w"] = constants["w"].clip(-64, 64)
    constants["w"][:, 0], constants["w_s"][0] = extreme, 1e-4 * np.sign(extreme)
    feeds = {"x": floats(*shape).clip(max=0.5)}
    names = optimized(make_model(nodes, feeds, ["y"], constants), feeds, oracle=run_bridge)
    is_small = abs(extreme) == 64
    assert names == (["SmallDynamicLinear"] if is_small else ["RoundDynamically", "Linear"])


@pytest.mark.usefixtures("without_vnni")
@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize("first", [1.0, np.nan])
def test_dynamic_products_without_vnni(kind, first):
    nodes = [MEASURE, *dynamic_product("q"), *dynamic_product("k")]
    constants = weights("q", (16, 8), kind, 1) | weights("k", (16, 3), kind, 1)
    feeds = {"x": floats(4, 16)}
    feeds["x"][0, 0] = first
    names = optimized(make_model(nodes, feeds, ["q_y", "k_y"], constants), feeds, oracle=run_bridge)
    assert sum(name.endswith("Linear") for name in names) == 1


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize(
    ("kind", "first"), [("uint8 with a zero point", 1.0), ("int8 with zero points", np.nan)]
)
def test_dynamic_convolution(window, kind, first):
    shape, kernel, attributes = WINDOWS[window]
    constants = weights("w", kernel, kind)
    if constants["w_s"].ndim:
        constants["w_s"] = constants["w_s"].reshape(-1, *[1] * (len(kernel) - 2))
    convolution = make_node("ConvInteger", ["x_q", "w", "x_z", "w_z"], ["w_i"], **attributes)
    nodes = [MEASURE, convolution, *dynamic_product("w")[1:], make_node("Relu", ["w_y"], ["y"])]
    feeds = {"x": floats(*shape)}
    model = make_model(nodes, feeds, ["y"], constants)
    is_rewritten = "RoundDynamically" in optimized(model, feeds, oracle=run_bridge)
    assert is_rewritten == (window != "windows of padding")
    feeds["x"].flat[:1] = first
    optimized(model, feeds, oracle=run_bridge)
