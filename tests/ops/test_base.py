"""Setting an operator's attribute changes the module, its copy and its export alike."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import onnx2torch_bridge as bridge
from onnx2torch_bridge.ops.base import Op
from onnx2torch_bridge.ops.tensor.creation import ConstantOfShape
from tests.helpers import assert_same, floats, node_model, run_onnxruntime

IMAGE = floats(1, 2, 6, 6)
TABLE = {"keys_int64s": [1, 2], "values_floats": [0.5, 1.5], "default_float": 9.0}


def wrapper_of(module, op_type):
    return next(each for each in module.modules() if type(each).__name__ == op_type)


@pytest.mark.parametrize(
    ("op_type", "x", "attributes", "name", "value"),
    [
        ("MaxPool", IMAGE, {"kernel_shape": [2, 2]}, "strides", [2, 2]),
        ("AveragePool", IMAGE, {"kernel_shape": [2, 2]}, "pads", (1, 0, 0, 1)),
        ("LpPool", IMAGE, {"kernel_shape": [2, 2]}, "kernel_shape", (3, 1)),
        ("HardSigmoid", IMAGE, {"alpha": 0.3}, "alpha", 0.4),
        ("Einsum", IMAGE, {"equation": "abcd->abdc"}, "equation", "abcd->bacd"),
        ("LabelEncoder", np.arange(4), TABLE, "keys_int64s", (3, 0)),
    ],
)
def test_a_changed_attribute_takes_effect(op_type, x, attributes, name, value, tmp_path):
    options = {"dynamic": True}
    if op_type == "LabelEncoder":
        options |= {"domain": "ai.onnx.ml", "domains": {"ai.onnx.ml": 4}}
    module = bridge.convert(node_model(op_type, [x], attributes, **options)[0])
    setattr(wrapper_of(module, op_type), name, value)
    changed, feeds = node_model(op_type, [x], {**attributes, name: value}, **options)
    expected = run_onnxruntime(changed, feeds)
    for each in (module, copy.deepcopy(module)):
        assert_same([each(torch.from_numpy(x)).numpy()], expected)
    bridge.export(module, tmp_path / "m.onnx")
    assert_same(run_onnxruntime(tmp_path / "m.onnx", feeds), expected)


def test_an_invalid_value_changes_nothing():
    module = bridge.convert(node_model("LpPool", [IMAGE], {"kernel_shape": [2, 2]})[0])
    pool, before = wrapper_of(module, "LpPool"), module(torch.from_numpy(IMAGE))
    with pytest.raises(ValueError, match="strides"):
        pool.strides = (0, 1)
    assert pool.strides is None
    assert torch.equal(module(torch.from_numpy(IMAGE)), before)


def test_device_type_hooks_and_added_members_stay():
    operator, calls = ConstantOfShape(value=torch.ones(1)).to("meta", torch.float64).eval(), []
    operator.register_forward_hook(lambda *_: calls.append(1))
    operator.note = "mine"
    operator.value = torch.full((1,), 2.0)
    result = operator((2,))
    assert (result.device.type, result.dtype) == ("meta", torch.float64)
    assert (calls, operator.note, operator.training) == ([1], "mine", False)
    assert not operator.state_dict()


def test_a_custom_operator_keeps_what_it_has_learned():
    class Gain(Op):
        power: int = 1

        def __post_init__(self):
            self.power = abs(self.power)
            self.weight = nn.Parameter(torch.ones(2))
            if self.power == 1:
                self.is_linear = True

    operator = Gain()
    weight = operator.weight
    operator.power = -2
    assert operator.power == 2
    assert operator.weight is weight
    assert not hasattr(operator, "is_linear")
