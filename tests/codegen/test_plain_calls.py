"""Operators are written as plain torch where that is exact, and stay operators elsewhere."""

import numpy as np
import onnx.parser
import pytest
import torch
from onnx import helper

import onnx2torch_bridge as bridge
from tests.codegen.support import assert_identical, written
from tests.codegen.test_snapshots import HEADER
from tests.helpers import floats, make_model, node_model

X = floats(2, 3, 4)
INTEGERS = (X * 9).astype(np.int64)
END = 2**63 - 1


def ints(*values):
    return np.array(values, np.int64)


# The operator, the input, its constants, its attributes, and what the source must say.
CASES = [
    ("Add", X, [np.float32(2)], {}, "in0 + 2.0"),
    ("Mul", X, [np.float32(0.1)], {}, "in0 * self."),
    ("Add", X.astype(np.uint32), [np.uint32(1)], {}, "ops.Add("),
    ("Div", X, [np.float32(3)], {}, "in0 / 3.0"),
    ("Div", INTEGERS, [np.int64(2)], {}, "ops.Div("),
    ("Less", INTEGERS, [np.int64(-2)], {}, "in0 < -2"),
    ("Not", X > 0, [], {}, "~in0"),
    ("Sign", X, [], {}, "ops.Sign("),
    ("Cast", X * 9, [], {"to": 7}, "in0.long()"),
    ("Cast", X, [], {"to": 10}, "ops.Cast("),
    ("ReduceMean", X, [ints(1)], {}, "in0.mean(1, keepdim=True)"),
    ("ReduceMean", INTEGERS, [ints(1)], {}, "ops.ReduceMean("),
    ("Reshape", X, [ints(0, -1)], {}, "in0.reshape(in0.size(0), -1)"),
    ("Reshape", X[:1, :1, :1], [ints()], {}, "in0.reshape(())"),
    ("Transpose", X, [], {"perm": [0, 2, 1]}, "in0.transpose(1, 2)"),
    ("Transpose", X, [], {"perm": [2, 0, 1]}, "in0.permute(2, 0, 1)"),
    ("Unsqueeze", X, [ints(4, 0)], {}, "in0.unsqueeze(0).unsqueeze(4)"),
    ("Unsqueeze", X, [ints(-1, 0)], {}, "ops.Unsqueeze("),
    ("Expand", X[:, :1], [ints(1, 5, 4)], {}, "in0.expand(-1, 5, 4)"),
    ("Tile", X, [ints(1, 2, 1)], {}, "in0.repeat(1, 2, 1)"),
    ("Gather", X, [np.int64(-1)], {"axis": -2}, "in0[..., -1, :]"),
    ("Slice", X, [ints(1, 0), ints(END, 3), ints(-1, 1), ints(1, 2)], {}, "in0[:, :3:2, 1:]"),
    ("Slice", X, [ints(0), ints(0), ints(1)], {}, "in0[:, :0]"),
    ("Slice", X, [ints(-1), ints(-END), ints(1), ints(-1)], {}, "ops.Slice("),
]


@pytest.mark.parametrize(("op_type", "x", "constants", "attributes", "text"), CASES)
def test_spelling_and_bits(op_type, x, constants, attributes, text, tmp_path):
    numbers = range(1, len(constants) + 1)
    source, _ = node_model(op_type, [x, *constants], attributes, constant=numbers)
    for tensor in source.graph.initializer:  # Those would be weights, which stay tensors.
        source.graph.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))
    source.graph.ClearField("initializer")
    module = bridge.convert(source)
    model, x = written(module, tmp_path), torch.from_numpy(x)
    assert text in (tmp_path / "model.py").read_text()
    assert_identical(model(x), module(x))
    for dtype in (torch.float64, torch.float16, torch.bfloat16) if x.is_floating_point() else ():
        assert_identical(model.to(dtype)(x.to(dtype)), module.to(dtype)(x.to(dtype)))


def test_nesting_keeps_precedence_and_rounding(tmp_path):
    module = bridge.convert(
        onnx.parser.parse_model(f"""{HEADER}
        g (float[n] a, float[n] b) => (float[n] y) {{
            three = Constant<value = float {{3}}>()
            sum = Add(a, b)
            rest = Sub(b, sum)
            negated = Neg(rest)
            share = Div(three, negated)
            y = Div(a, share)
        }}""")
    )
    a, b = torch.from_numpy(floats(2, 500))
    assert_identical(written(module, tmp_path)(a, b), module(a, b))
    assert "-(b - (a + b))" in (tmp_path / "model.py").read_text()


def test_a_zero_that_is_read_from_a_tensor_keeps_the_size(tmp_path):
    module = bridge.convert(node_model("Reshape", [X, ints(0, -1)])[0])
    assert written(module, tmp_path)(torch.from_numpy(X), torch.tensor([0, -1])).shape == (2, 12)


def test_batch_norm_keeps_its_gradient_before_a_sequence(tmp_path):
    nodes = [
        helper.make_node("BatchNormalization", ["x", "scale", "bias", "mean", "var"], ["image"]),
        helper.make_node("Reshape", ["image", "shape"], ["rows"]),
        helper.make_node("Transpose", ["rows"], ["y"], perm=[0, 2, 1]),
    ]
    weights = {name: floats(4) ** 2 + 1 for name in ("scale", "bias", "mean", "var")}
    x = floats(1, 4, 3, 3)
    module = bridge.convert(make_model(nodes, {"x": x}, ["y"], weights | {"shape": ints(1, 4, 9)}))
    gradients = []
    for each in (written(module, tmp_path), module):
        each(torch.from_numpy(x)).backward(torch.from_numpy(floats(1, 9, 4)))
        gradients.append([parameter.grad for parameter in each.parameters()])
    assert_identical(*gradients)
