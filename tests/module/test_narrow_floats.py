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
