import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from onnx import TensorProto, helper

import onnx2torch_bridge as bridge
from tests.helpers import assert_same, floats, node_model, run_bridge
from tests.ops.math_support import element_types, run

COUNT = 40000
NOISE = 5 / COUNT**0.5
"""Five standard errors, for values of unit spread."""

HALF = np.full(64, 0.5, np.float32)
DRAWS = {
    "RandomNormal": ([], {"shape": [64]}),
    "RandomUniform": ([], {"shape": [64]}),
    "RandomNormalLike": ([HALF], {}),
    "RandomUniformLike": ([HALF], {}),
    "Bernoulli": ([HALF], {}),
    "Multinomial": ([HALF[None]], {"sample_size": 64}),
    "Dropout": ([HALF, np.float32(0.5), np.True_], {}),
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def drawer(op_type, seed=None):
    """A module whose inputs are all constant."""
    inputs, attributes = DRAWS[op_type]
    seed = seed if seed is None or op_type == "Dropout" else seed / 8
    model, _ = node_model(op_type, inputs, {**attributes, "seed": seed}, constant=range(3))
    return bridge.convert(model)


@pytest.mark.parametrize("op_type", DRAWS)
def test_without_a_seed_torch_decides(op_type):
    module = drawer(op_type)
    torch.manual_seed(1)
    one, two = module(), module()
    torch.manual_seed(1)
    assert torch.equal(module(), one)
    assert not torch.equal(one, two)


@pytest.mark.parametrize("op_type", DRAWS)
def test_a_seed_gives_a_stream_of_its_own(op_type):
    module, twin, other = drawer(op_type, 0), drawer(op_type, 0), drawer(op_type, 1)
    state = torch.get_rng_state()
    one, two = module(), module()
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(twin(), one)
    assert not torch.equal(one, two)
    assert not torch.equal(other(), one)
    copies = [copy.deepcopy(copy.deepcopy(module)), pickle.loads(pickle.dumps(module))]
    three = module()
    assert all(torch.equal(each(), three) for each in copies)


def test_threads_share_one_stream():
    module, twin = drawer("RandomUniform", 1), drawer("RandomUniform", 1)
    with ThreadPoolExecutor(4) as pool:
        drawn = list(pool.map(lambda _: module().tolist(), range(40)))
    assert sorted(drawn) == sorted(twin().tolist() for _ in range(40))


@pytest.mark.parametrize("dtype", element_types("RandomNormal"), ids=str)
@pytest.mark.parametrize("like", [False, True])
def test_distributions(dtype, like):
    def draw(op_type, **attributes):
        if like:
            drawn = run(f"{op_type}Like", np.zeros(COUNT, dtype), **attributes)
        else:
            code = helper.np_dtype_to_tensor_dtype(dtype)
            drawn = run(op_type, shape=[COUNT], dtype=code, **attributes)
        assert (drawn.dtype, drawn.shape) == (dtype, (COUNT,))
        return drawn.astype(np.float64)

    normal = (draw("RandomNormal", mean=3.0, scale=2.0) - 3) / 2
    moments = [normal.mean(), normal.std(), (normal**4).mean() / 10]
    assert moments == pytest.approx([0, 1, 0.3], abs=NOISE)
    uniform = draw("RandomUniform", low=-1.0, high=3.0)
    assert -1 <= uniform.min() < uniform.max() < 3
    assert np.histogram(uniform, 4, (-1, 3))[0] / COUNT == pytest.approx([0.25] * 4, abs=NOISE / 2)


@pytest.mark.parametrize("x", [np.zeros((2, 0), np.int8), np.array(["a"], object), np.True_])
def test_like_takes_only_the_shape(x):
    drawn = run("RandomUniformLike", x, dtype=TensorProto.DOUBLE)
    assert (drawn.dtype, drawn.shape) == (np.float64, x.shape)
    with pytest.raises(bridge.BridgeError, match="dtype"):
        run("RandomUniformLike", x)


def test_draws_follow_the_module():
    assert drawer("RandomNormal").double()().dtype == torch.float64
    assert drawer("RandomNormal").to("meta")().is_meta


def test_bernoulli():
    chances = np.tile(np.float32([0, 0.1, 0.7, 1]), (COUNT, 1))
    for dtype in element_types("Bernoulli", constraint=1):
        drawn = run("Bernoulli", chances, dtype=helper.np_dtype_to_tensor_dtype(dtype))
        shares = drawn.astype(np.float64).mean(0)
        assert drawn.dtype == dtype
        assert shares == pytest.approx(chances[0], abs=NOISE / 2)
        assert (shares[0], shares[-1]) == (0, 1)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_multinomial(dtype):
    logits = np.float32([[np.log(1), np.log(3), -np.inf], [500, 500, 500]])
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    drawn = run("Multinomial", logits, sample_size=COUNT, dtype=code)
    shares = np.array([np.bincount(row, minlength=3) / COUNT for row in drawn])
    assert drawn.dtype == dtype
    assert shares == pytest.approx(np.array([[0.25, 0.75, 0], [1 / 3] * 3]), abs=NOISE / 2)


@pytest.mark.parametrize("constant", [(), (1,), (2,), (1, 2)])
@pytest.mark.parametrize("dtype", [np.float16, np.float64, ml_dtypes.float8_e5m2])
def test_dropout(constant, dtype):
    x = np.full(COUNT, 1.5, dtype)

    def drop(ratio, training):
        inputs = [x, np.float32(ratio), training]
        return run_bridge(*node_model("Dropout", inputs, outputs=2, constant=constant, opset=22))

    y, mask = drop(0.25, np.True_)
    assert mask.mean() == pytest.approx(0.75, abs=NOISE / 2)
    assert_same(y, (mask * 2.0).astype(dtype))
    assert_same(drop(0, np.True_), [x, np.ones(COUNT, bool)])
    assert_same(drop(1, np.False_), [x, np.ones(COUNT, bool)])


@pytest.mark.parametrize(
    ("rest", "options", "is_stock"),
    [
        ([np.float32(0.25)], {}, True),
        ([np.float32(0.25), np.False_], {}, True),
        ([], {"attributes": {"ratio": 0.25}, "opset": 7}, True),
        ([], {"attributes": {"ratio": 0.25, "is_test": 1}, "opset": 6}, True),
        ([np.float32(0.25)], {"attributes": {"seed": 3}}, False),
    ],
)
def test_dropout_follows_train_and_eval(rest, options, is_stock):
    x = torch.ones(COUNT)
    module = bridge.convert(
        node_model("Dropout", [x.numpy(), *rest], constant=(1, 2), **options)[0]
    )
    assert [type(child) is torch.nn.Dropout for child in module.children()] == [is_stock]
    assert torch.equal(module(x), x)
    assert (module.train()(x) == 0).float().mean().item() == pytest.approx(0.25, abs=NOISE / 2)


def test_old_dropout_drops_unless_is_test_and_has_a_float_mask():
    x = floats(COUNT, dtype=np.float64)
    y, mask = run_bridge(*node_model("Dropout", [x], {"ratio": 0.75}, outputs=2, opset=6))
    assert mask.mean() == pytest.approx(0.25, abs=NOISE / 2)
    assert_same(y, x * mask * 4)
    for opset, dtype in [(7, np.float64), (10, bool)]:
        results = run_bridge(*node_model("Dropout", [x], outputs=2, opset=opset))
        assert_same(results, [x, np.ones(COUNT, dtype)])


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "culprit"),
    [
        ("RandomNormal", [], {"shape": [1], "dtype": TensorProto.INT32}, "dtype"),
        ("Multinomial", [HALF[None]], {"dtype": TensorProto.FLOAT}, "dtype"),
        ("Multinomial", [HALF[None]], {"sample_size": 0}, "sample_size"),
        ("Dropout", [HALF, np.float32(1), np.True_], {"constant": (1, 2)}, "ratio"),
    ],
)
def test_refusals(op_type, inputs, attributes, culprit):
    with pytest.raises(bridge.BridgeError, match=culprit):
        run(op_type, *inputs, **attributes)
