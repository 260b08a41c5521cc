"""Constants that exceed the float type to which a module is cast."""

import numpy as np
import pytest
import torch

import onnx2torch_bridge as bridge
from tests.helpers import floats, node_model, run_onnxruntime
from tests.ops.structure_cases import parsed

MASKS = {
    "scalar": "mask = Constant<value = float {-3.4e38}>()",
    "weight": "mask = Identity(table)",
    "filled": "shape = Shape(x) mask = ConstantOfShape<value = float[1] {-3.4e38}>(shape)",
    "padded": "pads = Constant<value_ints = [-1, 1]>() mask = Pad(x, pads, lowest)",
    "clipped": "endless = Log(x) mask = Clip(endless, lowest)",
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", MASKS)
def test_a_mask_times_zero_is_zero(name, dtype):
    model = parsed(f"""g (float[n] x) => (float[n] y)
        <float lowest = {{-3.4e38}}, float[2] table = {{0, -3.4e38}}>
        {{ {MASKS[name]} y = Mul(mask, x) }}""")
    y = bridge.convert(model).to(dtype)(torch.zeros(2, dtype=dtype))
    assert (y.dtype, y.tolist()) == (dtype, [0, 0])


def test_a_batch_norm_with_large_variances_survives_half_and_export():
    statistics = [floats(2), floats(2, seed=1), floats(2, seed=2), np.float32([4e6, 9e6])]
    x = floats(1, 2, 3, 3) * 2000
    model, feeds = node_model(
        "BatchNormalization", [x, *statistics], constant=(1, 2, 3, 4), opset=11
    )
    (expected,) = run_onnxruntime(model, feeds)
    module = bridge.convert(model).half()
    results = [
        module(torch.from_numpy(x).half()).detach().numpy(),
        *run_onnxruntime(bridge.export(module), {"in0": x.astype(np.float16)}),
    ]
    for actual in results:
        assert actual.dtype == np.float16
        np.testing.assert_allclose(actual, expected, atol=5e-3)


def half_precision_results(module, x):
    exported = run_onnxruntime(bridge.export(module), {"x": x.numpy()})
    return module(x).detach().numpy(), *exported


@pytest.mark.parametrize("detour", [lambda module: module, torch.nn.Module.float])
def test_half_keeps_the_float32_parts_of_a_float16_file(detour):
    model = parsed("""g (float16[n, 2] x) => (float16[n, 2] y) <float offset = {1e-6}> {
        wide = Cast<to = 1>(x) squares = Mul(wide, wide) total = ReduceSum(squares)
        padded = Add(total, offset) norm = Sqrt(padded) unit = Div(wide, norm)
        y = Cast<to = 10>(unit)
    }""")
    module = detour(bridge.convert(model)).half()
    for y in half_precision_results(module, torch.tensor([[300.0, 400.0]]).half()):
        np.testing.assert_allclose(y, [[0.6, 0.8]], atol=1e-3)


@pytest.mark.parametrize("step", ["Clip", "Max", "Add"])
def test_an_epsilon_stays_above_zero(step):
    model = parsed(f"""g (float[n, 2] x) => (float[n, 2] y) <float least = {{1e-12}}> {{
        norm = ReduceL2(x) safe = {step}(norm, least) y = Div(x, safe)
    }}""")
    for y in half_precision_results(bridge.convert(model).half(), torch.zeros(1, 2).half()):
        assert y.tolist() == [[0, 0]]


def test_a_narrower_input_is_computed_in_the_model_s_type():
    module = bridge.convert(parsed("g (float[n] x) => (float[n] y) { y = Mul(x, x) }"))
    for run in (module, bridge.optimize(module)):
        assert run(torch.tensor([1000.0]).half()).tolist() == [1e6]
