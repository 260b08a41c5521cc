import ml_dtypes
import numpy as np
import pytest
import torch

import onnx2torch_bridge as bridge
from onnx2torch_bridge.compare import Tolerance
from onnx2torch_bridge.ops.quantized import integer_products
from tests.helpers import (
    TIGHT,
    assert_matches_onnxruntime,
    assert_same,
    floats,
    node_model,
    run_bridge,
    run_onnxruntime,
)

EXACT = Tolerance(0, 0)
MICROSOFT = "com.microsoft"
U8, S8 = np.uint8, np.int8
PAIRS = [(U8, U8), (U8, S8), (S8, S8)]


class Draw:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def levels(self, dtype, *shape):
        info = ml_dtypes.iinfo(dtype)
        return np.asarray(self.rng.integers(info.min, info.max + 1, shape)).astype(dtype)

    def weights(self, dtype, *shape):
        """Seven bits, since onnxruntime saturates on more where the CPU lacks VNNI."""
        return np.asarray(self.levels(dtype, *shape) // 2, dtype)

    def scale(self, *shape, size=0.02):
        return np.asarray(self.rng.uniform(size / 2, size, shape), np.float32)

    def tensor(self, dtype, *shape):
        return [self.levels(dtype, *shape), self.scale(), self.levels(dtype)]

    def output(self, dtype, size):
        return [self.scale(size=size), dtype(120 if dtype == U8 else -7)]


@pytest.fixture
def draw():
    return Draw()


@pytest.fixture(params=["usual", "short products", "float64"])
def each_kernel(request, monkeypatch):
    if request.param != "usual":
        monkeypatch.setattr(integer_products, "_int8_kernel_is_exact", lambda: False)
    if request.param == "float64":
        monkeypatch.setattr(integer_products, "_suits_short_products", lambda x: False)


def check(op_type, inputs, attributes=None, tolerance=EXACT, domain=MICROSOFT, **options):
    """With the weights constant, and with them arriving at run time."""
    for constant in range(1, len(inputs)), ():
        model = node_model(op_type, inputs, attributes, constant=constant, domain=domain, **options)
        assert_matches_onnxruntime(*model, tolerance)


@pytest.mark.usefixtures("each_kernel")
@pytest.mark.parametrize(("left", "right"), [*PAIRS, (S8, U8)])
@pytest.mark.parametrize(
    "shapes",
    [
        ((5, 7), (7, 3), (), ()),
        ((5, 7), (7, 3), (5,), (3,)),
        ((2, 5, 7), (7, 3), (2, 5, 1), (1,)),
        ((2, 5, 7), (2, 7, 3), (2, 5, 1), (2, 1, 3)),
        ((7,), (7, 3), (1,), (3,)),
        ((5, 7), (7,), (), ()),
        ((5, 1), (1, 3), (), ()),
        ((1, 7), (7, 1), (), ()),
        ((0, 7), (7, 3), (), ()),
        ((5, 0), (0, 3), (), ()),
    ],
    ids=str,
)
def test_matmul_integer(draw, shapes, left, right):
    inputs = [draw.levels(t, *s) for t, s in zip((left, right) * 2, shapes, strict=True)]
    a, b, p, q = (each.astype(np.int32) for each in inputs)
    expected = (a - (p[:, None] if p.ndim == 1 and p.size > 1 else p)) @ (b - q)
    assert_same(run_bridge(*node_model("MatMulInteger", inputs)), [expected])


@pytest.mark.usefixtures("each_kernel")
@pytest.mark.parametrize("depth", [258, 259, 4001])
def test_the_largest_sums_are_exact_even_under_autocast(depth):
    x, w = np.full((1, 2 * depth, 1), 255, U8), np.full((2, depth, 1), 255, U8)
    for op_type, inputs, attributes in [
        ("MatMulInteger", [w[:, :, 0], w[:, :, 0].T.copy()], {}),
        ("ConvInteger", [w, w], {}),
        ("ConvInteger", [x, w], {"group": 2}),
    ]:
        for lowered in False, True:
            with torch.autocast("cpu", enabled=lowered):
                [y] = run_bridge(*node_model(op_type, inputs, attributes))
            assert set(y.flat) == {depth * 255**2}


@pytest.mark.parametrize(("left", "right"), PAIRS)
@pytest.mark.parametrize("columns", [(), (24,)])
class TestProducts:
    @pytest.fixture
    def b(self, draw, right, columns):
        return [draw.weights(right, 40, 24), draw.scale(*columns), draw.weights(right, *columns)]

    def test_qlinear_matmul(self, draw, left, b):
        check("QLinearMatMul", draw.tensor(left, 2, 30, 40) + b + draw.output(left, 0.5), domain="")

    @pytest.mark.parametrize("transposed", [0, 1])
    def test_qgemm(self, draw, left, b, transposed):
        a, c = draw.tensor(left, 30, 40), draw.levels(np.int16, 24).astype(np.int32)
        if transposed:
            a[0], b[0] = a[0].T.copy(), b[0].T.copy()
        attributes = {"alpha": 0.7, "transA": transposed, "transB": transposed}
        check("QGemm", [*a, *b, c, *draw.output(left, 0.5)], attributes)
        check("QGemm", [*a, *b], attributes)

    def test_to_float(self, draw, left, b):
        a, bias = draw.tensor(left, 2, 30, 40), floats(24)
        check("MatMulIntegerToFloat", [a[0], b[0], a[1], b[1], a[2], b[2], bias], None, TIGHT)
        check("DynamicQuantizeMatMul", [floats(2, 30, 40), *b, bias], None, TIGHT)


def test_qlinear_matmul_of_float8():
    a, b, zero = (
        np.array(values, ml_dtypes.float8_e4m3fn)
        for values in ([[1.5, 2]], [[2, 448], [-1, 448]], 0)
    )
    one = np.float32(1)
    [y] = run_bridge(*node_model("QLinearMatMul", [a, one / 2, zero, b, one, zero, one, zero]))
    assert y.astype(float).tolist() == [[0.5, 448]]


@pytest.mark.usefixtures("each_kernel")
@pytest.mark.parametrize(("left", "right"), PAIRS)
@pytest.mark.parametrize(
    ("sizes", "kernel", "attributes"),
    [
        ((9, 8), (3, 3), {"pads": [1, 0, 2, 1], "strides": [2, 1]}),
        ((9, 8), (3, 2), {"auto_pad": "SAME_LOWER", "strides": [2, 2], "group": 4}),
        ((9, 8), (1, 1), {}),
        ((3, 3), (3, 3), {}),
        ((11,), (3,), {"dilations": [2], "pads": [2, 2]}),
        ((4, 5, 4), (2, 3, 2), {"auto_pad": "SAME_UPPER"}),
    ],
)
def test_convolutions(draw, sizes, kernel, attributes, left, right):
    x = draw.tensor(left, 2, 4, *sizes)
    weight = draw.weights(right, 8, 4 // attributes.get("group", 1), *kernel)
    w, bias = [weight, draw.scale(8), draw.weights(right)], draw.levels(S8, 8).astype(np.int32)
    check("QLinearConv", [*x, *w, *draw.output(left, 0.3), bias], attributes, domain="")
    check("ConvInteger", [x[0], w[0], x[2], w[2]], attributes, domain="")
    x[0] = np.moveaxis(x[0], 1, -1).copy()
    check("QLinearConv", [*x, *w, *draw.output(left, 0.3)], {**attributes, "channels_last": 1})


@pytest.mark.usefixtures("each_kernel")
def test_a_zero_point_for_each_filter(draw):
    x, w, zeros = draw.levels(U8, 1, 2, 5), draw.levels(U8, 3, 2, 2), draw.levels(U8, 3)
    [y] = run_bridge(*node_model("ConvInteger", [x, w, None, zeros]))
    for i in range(3):
        alone = node_model("ConvInteger", [x, w[i : i + 1], None, zeros[i]])
        assert_same([y[:, i : i + 1]], run_onnxruntime(*alone))


@pytest.mark.parametrize("dtype", [U8, S8])
class TestQLinearFamily:
    @pytest.mark.parametrize("op_type", ["QLinearAdd", "QLinearMul"])
    @pytest.mark.parametrize("shapes", [((64, 64), (64, 64)), ((9, 1, 8), (7, 8)), ((50,), ())])
    def test_arithmetic(self, draw, dtype, op_type, shapes):
        a, b = (draw.tensor(dtype, *shape) for shape in shapes)
        check(op_type, a + b + draw.output(dtype, 0.06))
        # onnxruntime does not load the node without its zero points.
        without, explicit = (
            node_model(op_type, [*a[:2], zero, *b[:2], zero, a[1] * 4, zero], domain=MICROSOFT)
            for zero in (None, dtype(0))
        )
        assert_same(run_bridge(*without), run_onnxruntime(*explicit))

    @pytest.mark.parametrize(
        ("op_type", "attributes"),
        [
            ("QLinearSigmoid", {}),
            ("QLinearLeakyRelu", {"alpha": 0.2}),
            ("QLinearGlobalAveragePool", {}),
            ("QLinearGlobalAveragePool", {"channels_last": 1}),
            ("QLinearAveragePool", {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1]}),
            (
                "QLinearAveragePool",
                {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, "channels_last": 1},
            ),
            (
                "QLinearAveragePool",
                {"kernel_shape": [2, 2], "auto_pad": "SAME_LOWER", "count_include_pad": 1},
            ),
        ],
    )
    def test_one_input(self, draw, dtype, op_type, attributes):
        check(op_type, draw.tensor(dtype, 2, 6, 8, 5) + draw.output(dtype, 0.02), attributes)

    @pytest.mark.parametrize("op_type", ["QLinearAdd", "QLinearMul"])
    def test_ties_in_arithmetic(self, draw, dtype, op_type):
        a, b = ([draw.levels(dtype, 9000), np.float32(0.1), dtype(zero)] for zero in (101, 7))
        check(op_type, [*a, *b, np.float32(0.2), dtype(33)])

    @pytest.mark.parametrize("count_include_pad", [0, 1])
    @pytest.mark.parametrize("size", [2, 3])
    def test_ties_and_overhang_in_pooling(self, draw, dtype, size, count_include_pad):
        grid = [np.float32(0.1), dtype(101)]
        attributes = {"kernel_shape": [size] * 2, "strides": [2, 2], "ceil_mode": 1}
        attributes["count_include_pad"] = count_include_pad
        check("QLinearAveragePool", [draw.levels(dtype, 2, 9, 15, 16), *grid, *grid], attributes)

    @pytest.mark.parametrize("opset", [12, 13])
    def test_softmax(self, draw, dtype, opset):
        y = [np.float32(1 / 256), dtype(np.iinfo(dtype).min)]
        check("QLinearSoftmax", draw.tensor(dtype, 5, 3, 4) + y, {"axis": 1, "opset": opset})

    def test_concat_and_where(self, draw, dtype):
        a, b, y = draw.tensor(dtype, 9, 8), draw.tensor(dtype, 1, 8), draw.output(dtype, 0.03)
        check("QLinearConcat", y + a + b, {"axis": -2})
        check("QLinearWhere", [floats(9, 8) > 0, *a, *b, *y])

    def test_reduce_mean(self, dtype):
        inputs = [dtype([[2, 4], [10, 20]]), np.float32(1), dtype(2), np.float32(0.5), dtype(1)]
        attributes = {"axes": [-1], "keepdims": 0}
        y = run_bridge(*node_model("QLinearReduceMean", inputs, attributes, domain=MICROSOFT))
        assert_same(y, [dtype([3, 27])])


@pytest.mark.parametrize("depth", [64, 40])
@pytest.mark.parametrize(
    ("bits", "zeros", "grouped"),
    [
        *((bits, zeros, False) for bits in (2, 4, 8) for zeros in (None, "packed")),
        (4, "float", False),
        (4, None, True),
    ],
)
def test_matmul_n_bits(draw, bits, zeros, grouped, depth):
    blocks = -(-depth // 16)
    zero_points = {"packed": draw.levels(U8, 6, -(-blocks * bits // 8)), "float": floats(6, blocks)}
    groups = draw.rng.integers(0, blocks, blocks * 16, np.int32) if grouped else None
    b = [draw.levels(U8, 6, blocks, 2 * bits), draw.scale(6, blocks), zero_points.get(zeros)]
    attributes = {"K": depth, "N": 6, "bits": bits, "block_size": 16}
    check("MatMulNBits", [floats(2, 3, depth), *b, groups, floats(6)], attributes, TIGHT)


@pytest.mark.parametrize("level", range(5))
def test_accuracy_levels(draw, level):
    a = floats(3, 90)
    a[0, :32] = 0
    inputs = [a, draw.levels(U8, 6, 3, 16), draw.scale(6, 3)]
    attributes = {"K": 90, "N": 6, "block_size": 32, "accuracy_level": level}
    options = {"constant": [1, 2], "domain": MICROSOFT, "dynamic": True}
    model, feeds = node_model("MatMulNBits", inputs, attributes, **options)
    assert_matches_onnxruntime(model, feeds)
    module, x = bridge.convert(model), torch.tensor(a, requires_grad=True)
    module(x).sum().backward()
    assert torch.allclose(x.grad[0], module(torch.eye(90)).sum(1), atol=1e-6)


def test_an_empty_packed_weight_leaves_the_bias():
    inputs = [floats(3, 16), np.zeros((0, 1, 8), U8), floats(0), None, None, floats(2)]
    check("MatMulNBits", inputs, {"K": 16, "N": 2, "block_size": 16})


def test_g_idx_picks_the_zero_point_too():
    """Worked by hand, since onnxruntime ignores packed zero points beside g_idx."""
    b, scales, zeros = np.full((1, 2, 8), 0x55, U8), np.float32([[1, 10]]), U8([[0x21]])
    inputs = [np.eye(32, dtype=np.float32), b, scales, zeros, np.int32([1, 0] * 16)]
    attributes = {"K": 32, "N": 1, "block_size": 16}
    [y] = run_bridge(*node_model("MatMulNBits", inputs, attributes, domain=MICROSOFT))
    assert y[:, 0].tolist() == [(5 - 2) * 10, (5 - 1) * 1] * 16


def test_a_large_packed_weight_stays_packed_and_passes_gradients(draw):
    inputs = [floats(2, 1024), draw.levels(U8, 1030, 32, 16), draw.scale(1030 * 32)]
    attributes = {"K": 1024, "N": 1030, "block_size": 32}
    model, feeds = node_model("MatMulNBits", inputs, attributes, constant=[1, 2], domain=MICROSOFT)
    module, x = bridge.convert(model), torch.tensor(inputs[0], requires_grad=True)
    y = module(x)
    assert_same([y.detach().numpy()], run_onnxruntime(model, feeds))
    y.sum().backward()
    assert torch.allclose((x * x.grad).sum(), y.sum(), rtol=1e-3)
    assert not list(module.parameters())
    assert sum(b.nbytes for b in module.buffers()) == inputs[1].nbytes + inputs[2].nbytes


@pytest.mark.parametrize("wrong", [{"bits": 3}, {"block_size": 24}, {"weight_prepacked": 1}])
def test_matmul_n_bits_refusals(draw, wrong):
    inputs = [floats(1, 16), draw.levels(U8, 1, 1, 8), draw.scale(1)]
    attributes = {"K": 16, "N": 1, "block_size": 16, **wrong}
    with pytest.raises(bridge.BridgeError, match=next(iter(wrong))):
        bridge.convert(node_model("MatMulNBits", inputs, attributes, domain=MICROSOFT)[0])


def check_gather(data, scales, zeros, **attributes):
    inputs = [data, np.array([[0, -1, 17], [3, 99, -99]]), scales, zeros]
    options = {"constant": [0, 2, 3], "domain": MICROSOFT}
    model = node_model("GatherBlockQuantized", inputs, {"block_size": 16, **attributes}, **options)
    assert_matches_onnxruntime(*model, EXACT)


@pytest.mark.parametrize("has_zeros", [False, True])
class TestGatherBlockQuantized:
    @pytest.mark.parametrize("bits", [2, 4, 8])
    def test_bytes(self, draw, bits, has_zeros):
        zeros = draw.levels(U8, 20, -(-3 * bits // 8)) if has_zeros else None
        check_gather(draw.levels(U8, 20, 6 * bits), draw.scale(20, 3), zeros, bits=bits)

    @pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
    @pytest.mark.parametrize("axis", [0, -1])
    def test_nibbles(self, draw, dtype, axis, has_zeros):
        zeros = draw.levels(dtype, 20, 3) if has_zeros else None
        check_gather(draw.levels(dtype, 20, 40), draw.scale(20, 3), zeros, gather_axis=axis)


@pytest.mark.parametrize(("block_size", "shape"), [(16, (20, 2)), (0, (20, 1)), (0, (1, 1))])
def test_gather_of_float8(draw, block_size, shape):
    data = floats(20, 32).astype(ml_dtypes.float8_e4m3fn)
    check_gather(data, draw.scale(*shape), None, block_size=block_size)


@pytest.mark.parametrize("columns", [(), (24,)])
@pytest.mark.parametrize("unidirectional", [0, 1])
def test_qattention(draw, unidirectional, columns):
    x, x_scale, x_zero = draw.tensor(U8, 2, 5, 8)
    w, w_scale, w_zero = draw.weights(S8, 8, 24), draw.scale(*columns), draw.weights(S8, *columns)
    inputs = [x, w, floats(24), x_scale, w_scale, np.int32([5, 3]), x_zero, w_zero]
    attributes = {"num_heads": 2, "unidirectional": unidirectional}
    check("QAttention", inputs, attributes, TIGHT)
    past = floats(2, 2, 2, 3, 4)
    check("QAttention", [*inputs[:5], None, None, None, past], attributes, TIGHT, outputs=2)


@pytest.mark.parametrize("columns", [(), (16,)])
@pytest.mark.parametrize("lengths", [None, np.int32([2, 3]), np.int32([5, 1])])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_dynamic_quantize_lstm(draw, direction, lengths, columns):
    count = 2 if direction == "bidirectional" else 1
    w, r = draw.weights(S8, count, 6, 16), draw.weights(S8, count, 4, 16)
    state = [floats(count, 2, 4, seed=seed) / 4 for seed in (1, 2)]
    inputs = [floats(5, 2, 6), w, r, floats(count, 32), lengths, *state, floats(count, 12)]
    for _ in "WR":
        inputs += [draw.scale(count, *columns), np.zeros((count, *columns), S8)]
    attributes = {"direction": direction, "hidden_size": 4}
    check("DynamicQuantizeLSTM", inputs, attributes, TIGHT, outputs=3)
