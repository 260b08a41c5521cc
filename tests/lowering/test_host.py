"""Shape computations stay on the host, and give what tensors would."""

import itertools

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto

import onnx2torch_bridge as bridge
from onnx2torch_bridge.ops.host import ToHost, ToTensor
from tests.helpers import assert_matches_onnxruntime, floats, make_model

node = onnx.helper.make_node


def model_of(body, rank_known=True):
    """`body` is in ONNX's text syntax, from x to y."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 21]> g (float[a,b,c] x) => (y) {{ {body} }}'
    )
    if not rank_known:
        model.graph.input[0].type.tensor_type.ClearField("shape")
    return model


def kinds(model):
    return {type(module) for module in bridge.convert(model).modules()}


RESHAPES = {
    "gather": """s = Shape(x) i = Constant<value_ints=[2, 0]>() t = Gather(s, i)
        m = Constant<value_ints=[-1]>() u = Concat<axis=0>(t, m) y = Reshape(x, u)""",
    "slice": """s = Shape(x) n = Cast<to=6>(s) a = Constant<value_ints=[1]>()
        b = Constant<value_ints=[9223372036854775807]>() t = Slice(n, a, b) w = Cast<to=7>(t)
        m = Constant<value_ints=[-1]>() u = Concat<axis=0>(m, w) y = Reshape(x, u)""",
    "product": """s = Shape<start=-2>(x) p = ReduceProd(s) m = Constant<value_ints=[-1]>()
        u = Concat<axis=0>(m, p) y = Reshape(x, u)""",
    "size": "n = Size(x) a = Constant<value_ints=[0]>() u = Unsqueeze(n, a) y = Reshape(x, u)",
}


@pytest.mark.parametrize("rank_known", [True, False])
@pytest.mark.parametrize("name", RESHAPES)
def test_reshapes_never_cross_to_tensors(name, rank_known):
    model = model_of(RESHAPES[name], rank_known)
    for shape in [(2, 3, 4), (5, 1, 7)]:
        assert_matches_onnxruntime(model, {"x": floats(*shape)})
    assert not kinds(model) & {ToHost, ToTensor}


def test_the_code_reads_as_written_by_hand():
    code = bridge.convert(model_of(RESHAPES["gather"])).code
    assert "x.shape" in code and "self.reshape(x, (size_1, size, -1))" in code


def test_padding_computed_through_a_matrix_stays_on_the_host():
    model = model_of("""s = Shape(x) p = Concat<axis=0>(s, s) r = Constant<value_ints=[-1, 2]>()
        m = Reshape(p, r) t = Transpose(m) f = Constant<value_ints=[-1]>() pads = Reshape(t, f)
        y = Pad(x, pads)""")
    assert_matches_onnxruntime(model, {"x": floats(1, 2, 3)})
    assert not kinds(model) & {ToHost, ToTensor}


def test_float_steps_round_as_float32():
    model = model_of("""s = Shape(x) f = Cast<to=1>(s) k = Constant<value_float=0.7>() m = Mul(f, k)
        d = Floor(m) n = Cast<to=7>(d) y = ConstantOfShape(n)""")
    assert bridge.convert(model)(torch.zeros(10, 20, 3)).shape == (7, 14, 2)
    assert ToHost not in kinds(model)


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        *(
            (name, {})
            for name in ("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Equal", "Less")
        ),
        ("Mod", {"fmod": 1}),
        ("GreaterOrEqual", {}),
    ],
)
def test_arithmetic_on_sizes_of_either_sign(op_type, attributes):
    nodes = [
        node("Shape", ["x"], ["s"]),
        node("Sub", ["s", "shift"], ["a"]),
        node(op_type, ["a", "b"], ["y"], **attributes),
    ]
    for shift, b in itertools.product([0, 7], [-3, -1, 2]):
        weights = {"shift": np.int64(shift), "b": np.int64(b)}
        feeds = {"x": floats(0, 6, 9, 2)}
        assert_matches_onnxruntime(make_model(nodes, feeds, ["y"], weights, dynamic=True), feeds)


@pytest.mark.parametrize("to", [TensorProto.FLOAT, TensorProto.BOOL, TensorProto.UINT8])
def test_sizes_can_become_data(to):
    model = model_of(f"s = Shape(x) y = Cast<to={to}>(s)")
    assert_matches_onnxruntime(model, {"x": floats(0, 300, 2)})


def test_sizes_are_captured_by_branches():
    model = model_of("""s = Shape(x) i = Constant<value_int=0>() n = Gather(s, i)
        one = Constant<value_int=1>() c = Greater(n, one)
        y = If(c) <then_branch = t () => (p) { p = ConstantOfShape(s) },
                   else_branch = e () => (q) { q = Reshape(x, s) }>""")
    for batch in (1, 2):
        assert_matches_onnxruntime(model, {"x": floats(batch, 2, 3)})
    assert not kinds(model) & {ToHost, ToTensor}


def test_a_stale_shape_changes_nothing():
    model = model_of("r = Relu(x) s = Shape(r) y = ConstantOfShape(s)")
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("r", TensorProto.INT64, [9]))
    assert bridge.convert(model)(torch.zeros(1, 2, 3)).shape == (1, 2, 3)


def test_axes_that_count_up_to_the_rank_stay_on_the_host():
    model = model_of("""s = Shape(x) r = Size(s) one = Constant<value_int=1>()
        axes = Range(one, r, one) y = ReduceSum(x, axes)""")
    assert_matches_onnxruntime(model, {"x": floats(2, 3, 4)})
    assert not kinds(model) & {ToHost, ToTensor}
