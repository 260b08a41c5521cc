"""torch.fx.symbolic_trace and torch.jit.trace. A trace is right at other sizes, or raises."""

import warnings

import onnx
import pytest
import torch
from torch import fx

import onnx2torch_bridge as bridge
from onnx2torch_bridge.reading.arrays import torch_inputs
from tests.helpers import shared_folders
from tests.ops.structure_cases import parsed

pytestmark = pytest.mark.filterwarnings("ignore")

STEPS = {
    "same_conv": 'y = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w)',
    "same_transposed": 'y = ConvTranspose<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w)',
    "same_pool": 'y = MaxPool<auto_pad = "SAME_LOWER", kernel_shape = [3, 3], strides = [2, 2]>(x)',
    "ceil_pool": "y = AveragePool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1, "
    "pads = [0, 1, 2, 0]>(x)",
    "resize_scales": 'y = Resize<mode = "linear", coordinate_transformation_mode = "asymmetric">'
    '(x, "", scales)',
    "resize_nearest": 'y = Resize(x, "", scales)',
    "resize_sizes": 's = Shape(x) t = Mul(s, twice) y = Resize<mode = "cubic">(x, "", "", t)',
    "float_sizes": "s = Shape(x) f = Cast<to = 1>(s) g = Mul(f, scales) t = Cast<to = 7>(g) "
    "y = ConstantOfShape(t)",
    "split": "z, y = Split<axis = 3, num_outputs = 2>(x)",
    "backwards": "y = Slice(x, last, lowest, last, last)",
    "flatten": "f = Flatten<axis = 3>(x) y = Softmax(f)",
    "reflect": 'y = Pad<mode = "reflect">(x, pads)',
    "space_to_depth": "y = SpaceToDepth<blocksize = 2>(x)",
    "mean": "m = ReduceMean(x, last) y = Sub(x, m)",
    "range": "s = Shape(x) n = Gather(s, three) y = Range(zero, n, three)",
    "attention": "t = Transpose<perm = [0, 1, 3, 2]>(x) p = MatMul(x, t) a = Softmax(p) "
    "y = MatMul(a, x)",
    "branch": "s = ReduceSum<keepdims = 0>(x) c = Greater(s, middle) y = If(c) <"
    "then_branch = a () => (p) { p = Neg(x) }, else_branch = b () => (q) { q = Abs(x) }>",
}
FOLLOW_ANY_SIZE = ("flatten", "mean", "attention", "range")


def model_of(name):
    return bridge.convert(
        parsed(f"""g (float[n, 1, h, w] x) => (y) <
        float[1, 1, 3, 3] w = {{1, 2, 3, 4, 5, 6, 7, 8, 9}}, float[4] scales = {{1, 1, 1.5, 0.7}},
        int64[4] twice = {{1, 1, 2, 2}}, int64[1] last = {{-1}}, int64[1] lowest = {{-99}},
        int64[8] pads = {{0, 0, 1, 2, 0, 0, 2, 1}}, int64 zero = {{0}}, int64 three = {{3}},
        float middle = {{45}}> {{ {STEPS[name]} }}""")
    )


@pytest.mark.parametrize("name", STEPS)
def test_a_trace_at_another_size(name):
    model, example = model_of(name), torch.rand(1, 1, 8, 8)
    symbolic, traced = fx.symbolic_trace(model), torch.jit.trace(model, example)
    torch.testing.assert_close(traced(example), model(example))
    for shape in [(1, 1, 9, 9), (2, 1, 8, 8), (1, 1, 12, 16), (3, 1, 6, 11), (1, 1, 10, 4)]:
        x = torch.rand(shape)
        try:
            expected = model(x)
        except bridge.BridgeError:
            continue
        torch.testing.assert_close(symbolic(x), expected)
        try:
            actual = traced(x)
        except (RuntimeError, torch.jit.Error):
            assert name not in FOLLOW_ANY_SIZE
        else:
            torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    "folder",
    [
        *shared_folders("zoo", "cases"),
        *(
            pytest.param(*each.values, id=each.id, marks=[*each.marks, pytest.mark.exhaustive])
            for each in shared_folders("models")
        ),
    ],
)
def test_real_models_trace(folder):
    model = bridge.convert(folder / "model.onnx")
    tensors = map(onnx.load_tensor, sorted(folder.glob("test_data_set_0/input_*.pb")))
    arrays = [onnx.numpy_helper.to_array(tensor) for tensor in tensors]
    inputs = tuple(torch_inputs(model.signature, arrays, torch.device("cpu")).values())
    expected = model(*inputs)
    torch.testing.assert_close(fx.symbolic_trace(model)(*inputs), expected)
    with warnings.catch_warnings(action="ignore"):
        traced = torch.jit.trace(model, inputs)
    torch.testing.assert_close(traced(*inputs), expected, rtol=1e-3, atol=1e-4)


def test_wrappers_are_leaves():
    graph = fx.symbolic_trace(model_of("same_pool")).graph
    assert [node.target for node in graph.nodes] == ["x", "max_pool", "output"]
