from itertools import product

import numpy as np
import pytest
import torch

import onnx2torch_bridge as bridge
from onnx2torch_bridge.ops.math.linear_algebra import integer_matmul
from tests.helpers import assert_same, floats, node_model
from tests.ops.math_support import INTEGERS, check, element_types, full_range, run, values

MICROSOFT = "com.microsoft"


@pytest.mark.parametrize(
    ("left", "right"),
    [((3,), (3,)), ((3,), (2, 3, 4)), ((2, 3), (3,)), ((2, 1, 2, 3), (4, 3, 2))],
)
def test_matmul(left, right):
    for index, dtype in enumerate(element_types("MatMul")):
        check("MatMul", values(left, dtype), values(right, dtype, 1), constant=[1][: index % 2])


def test_matmul_of_no_terms_is_zero():
    for dtype in element_types("MatMul"):
        actual = run("MatMul", values((2, 0), dtype), values((0, 3), dtype))
        assert_same(actual, np.zeros((2, 3), dtype))


@pytest.mark.parametrize("result", [np.int32, np.uint32, np.int64, np.uint64])
def test_integer_products_are_exact(result):
    for left, right in product(INTEGERS, repeat=2):
        a, b = full_range((3, 50), left), full_range((50, 2), right, 1)
        expected = a.astype(result) @ b.astype(result)
        dtype = torch.from_numpy(expected).dtype
        assert_same(
            integer_matmul(torch.from_numpy(a), torch.from_numpy(b), dtype).numpy(), expected
        )


def test_long_integer_products_are_exact():
    x = torch.full((2**21 + 2**10 + 1,), 2**16 - 1, dtype=torch.int32)
    assert integer_matmul(x, x, torch.int64).item() == len(x) * (2**16 - 1) ** 2


@pytest.mark.parametrize("bias", [None, (), (4,), (2, 1), (2, 4)])
def test_gemm(bias):
    c = None if bias is None else floats(*bias, seed=2)
    for index, (left, right, alpha) in enumerate(product((0, 1), (0, 1), (1.0, -0.5))):
        a, b = floats(*(2, 3)[:: 1 - 2 * left]), floats(*(3, 4)[:: 1 - 2 * right], seed=1)
        attributes = {"transA": left, "transB": right, "alpha": alpha, "beta": alpha**2}
        check("Gemm", a, b, c, constant=[1, 2][: index % 3], **attributes)


def test_gemm_types():
    for dtype in element_types("Gemm"):
        inputs = values((2, 3), dtype), values((3, 4), dtype, 1), values((4,), dtype, 2)
        check("Gemm", *inputs, alpha=2.0, beta=3.0)
        check("Gemm", *inputs, alpha=0.5, beta=0.25)
    a, b = full_range((2, 3), np.int64), full_range((3, 2), np.int64, 1)
    assert_same(run("Gemm", a, b, b[0], alpha=-2.0), -2 * a @ b + b[0])


@pytest.mark.parametrize("constant", [(), (1, 2)])
@pytest.mark.parametrize("shape", [(3,), (3, 3), (2, 3, 3)])
def test_gemm_at_any_rank(shape, constant):
    a, b, c = floats(*shape), floats(3, 4, seed=1), floats(4, seed=2)
    assert_same(run("Gemm", a, b, c, constant=constant), a @ b + c)
    swapped = a.mT if a.ndim > 1 else a
    assert_same(run("Gemm", a, b, c, constant=constant, transA=1, beta=2.0), swapped @ b + 2 * c)
    assert_same(run("Gemm", a, b, c * np.nan, constant=constant, beta=0.0), a @ b)


@pytest.mark.parametrize("opset", [1, 6])
def test_gemm_with_broadcast(opset):
    a, b, c = floats(2, 3), floats(3, 4, seed=1), floats(4, seed=2)
    assert_same(run("Gemm", a, b, c, opset=opset, broadcast=1), a @ b + c)
    model, _ = node_model("Gemm", [a, b, c], {"broadcast": 1}, opset=opset, constant=(1, 2))
    assert [type(child) for child in bridge.convert(model).children()] == [torch.nn.Linear]


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *[(name, {}) for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")],
        *[(name, {"alpha": 0.3}) for name in ("Elu", "LeakyRelu", "ThresholdedRelu")],
        ("HardSigmoid", {"alpha": 0.3, "beta": 0.4}),
        ("Selu", {"alpha": 0.3, "gamma": 2.0}),
        ("ScaledTanh", {"alpha": 0.3, "beta": 2.0}),
        ("ParametricSoftplus", {"alpha": 0.3, "beta": 2.0}),
    ],
)
def test_fused_gemm(activation, parameters):
    attributes = {f"activation_{name}": value for name, value in parameters.items()}
    inputs = floats(2, 3), floats(4, 3, seed=1), floats(4, seed=2)
    check("FusedGemm", *inputs, domain=MICROSOFT, activation=activation, transB=1, **attributes)


def test_fused_matmul():
    for flags in product((0, 1), repeat=4):
        attributes = dict(
            zip(["transA", "transB", "transBatchA", "transBatchB"], flags, strict=True)
        )
        a, b = floats(3, 3, 3, 3), floats(3, 3, 3, 3, seed=1)
        check("FusedMatMul", a, b, domain=MICROSOFT, alpha=0.5, **attributes)
    check("FusedMatMul", floats(3), floats(2, 3), domain=MICROSOFT, transA=1, transB=1)


def test_scaled_halves_do_not_overflow_on_the_way():
    x = np.float16([[256, 256]])
    assert run("FusedMatMul", x, x, domain=MICROSOFT, transB=1, alpha=0.125) == 16384


@pytest.mark.parametrize("transB", [0, 1])
@pytest.mark.parametrize(("rows", "selections"), [(5, 2), (0, 2), (5, 0)])
def test_grouped_matmul(transB, rows, selections):
    x, weights, bias = floats(rows, 3), floats(4, 3, 2, seed=1), floats(4, 2, seed=2)
    groups = np.random.default_rng(0).integers(0, 4, (rows, selections), np.int32)
    expected = np.einsum("mk,mskn->msn", x, weights[groups])
    given = weights.mT if transB else weights
    assert_same(run("GroupedMatMul", x, given, groups, transB=transB), expected)
    actual = run("GroupedMatMul", x, given, groups, bias, transB=transB, constant=(1, 3))
    assert_same(actual, expected + bias[groups])


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij, jk -> ki", [(2, 3), (3, 4)]),
        ("bA,aB", [(2, 3), (4, 5)]),
        ("i...i", [(3, 2, 3)]),
        ("ij->", [(2, 3)]),
        ("i,j->", [(2,), (3,)]),
        ("...ii,i...j->j...", [(2, 1, 3, 3), (3, 1, 4, 2)]),
        ("ij,jk,kl,l", [(2, 3), (3, 4), (4, 2), (2,)]),
        ("i,i,i->i", [(3,), (1,), (3,)]),
        (",i", [(), (3,)]),
        ("ij,jk", [(2, 0), (0, 3)]),
    ],
)
def test_einsum(equation, shapes):
    inputs = [floats(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    assert_same(run("Einsum", *inputs, equation=equation), np.einsum(equation, *inputs))
    for dtype in (np.int8, np.uint16, np.int64, np.uint64):
        inputs = [np.asarray(full_range(s, dtype, seed)) for seed, s in enumerate(shapes)]
        assert_same(run("Einsum", *inputs, equation=equation), np.einsum(equation, *inputs))


def test_det():
    for dtype in element_types("Det"):
        check("Det", values((2, 3, 3), dtype))
    check("Det", floats(1, 1))
    check("Det", floats(0, 2, 2))


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("Einsum", {"equation": "i1,..j"}),
        ("FusedGemm", {"activation": "Softmax", "domain": MICROSOFT}),
        ("FusedGemm", {"activation": "Relu", "activation_alpha": 1.0, "domain": MICROSOFT}),
    ],
)
def test_refusals(op_type, attributes):
    with pytest.raises(bridge.BridgeError, match="Cannot translate"):
        run(op_type, floats(2, 2), floats(2, 2), **attributes)
