import numpy as np
import pytest
import torch
from onnx import TensorProto, numpy_helper

import onnx2torch_bridge as bridge
from onnx2torch_bridge.ops.tensor import creation as filling
from onnx2torch_bridge.ops.tensor import shapes
from tests.helpers import assert_same, ints, node_model, run_reference
from tests.ops.structure_cases import CLASSIC, NARROW, check, counting, parsed, run

HIGHEST, LOWEST = 2**63 - 1, -(2**63)


def _random_tensor(rng, least_rank=0):
    rank = rng.integers(least_rank, 5)
    return counting(*rng.choice([0, 1, 2, 3, 4, 5], rank, p=[0.05, 0.15, 0.2, 0.2, 0.2, 0.2]))


def _check_both(op_type, inputs, attributes=None):
    expected = check(op_type, inputs, attributes)
    assert_same(run_reference(*node_model(op_type, inputs, attributes)), expected)


def test_flatten_at_random():
    rng = np.random.default_rng(0)
    for _ in range(40):
        x = _random_tensor(rng)
        # The reference cannot infer the second size of an empty matrix.
        compare = _check_both if x.size else check
        compare("Flatten", [x], {"axis": int(rng.integers(-x.ndim, x.ndim + 1))})


def test_reshape_at_random():
    rng = np.random.default_rng(1)
    for _ in range(60):
        x, allowzero = _random_tensor(rng), int(rng.integers(2))
        shape = rng.permutation([*x.shape, 1]) if allowzero else ints(*x.shape, 1)
        if len(shape) > 2 and x.size and rng.integers(2):
            shape = ints(*shape[:-3], shape[-3] * shape[-2], shape[-1])
        if not allowzero:
            for axis in range(min(x.ndim, len(shape))):
                if shape[axis] == x.shape[axis] and rng.integers(2):
                    shape[axis] = 0
        if x.size and rng.integers(2):
            shape[rng.integers(len(shape))] = -1
        _check_both("Reshape", [x, shape], {"allowzero": allowzero})


@pytest.mark.filterwarnings("error")
def test_slice_at_random():
    rng = np.random.default_rng(2)
    bounds = [*range(-7, 8), HIGHEST, LOWEST, LOWEST + 1, 10**9, -(10**9)]
    for _ in range(120):
        x = _random_tensor(rng, least_rank=1)
        axes = rng.permutation(x.ndim)[: rng.integers(1, min(x.ndim, 2) + 1)]
        starts, ends = rng.choice(bounds, (2, len(axes)))
        steps = rng.choice([1, 1, 2, 3, -1, -1, -2, -3, 9], len(axes))
        # Going backwards, onnxruntime alone reads the highest end as the lowest.
        ends[(steps < 0) & (ends == HIGHEST)] = 10**9
        # And the reference alone takes nothing from a start before the first element.
        before_first = (steps < 0) & (starts < -np.take(x.shape, axes))
        axes -= x.ndim * rng.integers(2, size=len(axes))
        (check if before_first.any() else _check_both)("Slice", [x, starts, ends, axes, steps])


@pytest.mark.parametrize(
    ("start", "end", "step", "expected"),
    [(1, 9, HIGHEST, [2]), (-1, LOWEST, LOWEST, [4]), (-1, HIGHEST, -1, []), (-9, -9, -1, [1])],
)
def test_slice_clamps_as_the_spec_says(start, end, step, expected):
    (result,) = run("Slice", [counting(4), ints(start), ints(end), None, ints(step)])
    assert result.tolist() == expected


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "options"),
    [
        ("Slice", [counting(3, 4)], {"starts": [1], "ends": [-1], "axes": [1]}, {"opset": 9}),
        ("Squeeze", [counting(1, 3, 1)], {"axes": [-1]}, {"opset": 11}),
        ("Squeeze", [counting(1, 3, 1)], {}, {}),
        ("Unsqueeze", [counting(3)], {"axes": [2, 0]}, {"opset": 9}),
        ("Split", [counting(2, 5)], {"axis": -1, "split": [2, 3]}, {"opset": 11, "outputs": 2}),
        ("Split", [counting(6, 0)], {}, {"opset": 13, "outputs": 3}),
        ("Split", [counting(7)], {"num_outputs": 3}, {"outputs": 3}),
        ("Split", [counting(7), ints(7)], {}, {}),
        ("Concat", [counting(1, 0), counting(2, 2)], {"axis": 1}, {"dynamic": True}),
        ("Expand", [counting(), ints()], {}, {}),
        ("Expand", [counting(2, 1, 3), ints(0, 1)], {}, {}),
        ("Expand", [counting(0), ints(2, 1)], {}, {}),
        ("Tile", [counting(2, 3), ints(0, 2)], {}, {}),
        ("Tile", [counting(), ints()], {}, {}),
        ("DepthToSpace", [counting(2, 18, 2, 3)], {"blocksize": 3}, {"opset": 9}),
        ("DepthToSpace", [counting(0, 4, 2, 3)], {"blocksize": 2, "mode": "CRD"}, {}),
        ("SpaceToDepth", [counting(2, 2, 3, 6)], {"blocksize": 3}, {"opset": 9}),
        ("EyeLike", [counting(3, 4)], {"k": -1, "dtype": TensorProto.INT64}, {}),
        ("EyeLike", [counting(3, 0)], {"k": 5}, {}),
        ("ConstantOfShape", [ints()], {}, {}),
        ("ConstantOfShape", [ints(2, 0)], {}, {}),
        ("OneHot", [counting(2, 2) - 3.5, np.float32([3.2]), counting(2)], {"axis": 1}, {}),
        ("OneHot", [ints(-1, 2, 3), np.int64(3), counting(2)], {"axis": 0}, {"opset": 9}),
    ],
)
def test_matches_onnxruntime(op_type, inputs, attributes, options):
    check(op_type, inputs, attributes, **options)


def test_forms_that_onnxruntime_cannot_load():
    x = counting(2, 3)
    assert_same(run("Concat", [x, x], opset=1), [np.hstack([x, x])])
    assert_same(run("Reshape", [x], {"shape": [0, 1, -1]}, opset=1), [x[:, None]])
    parts = run("Split", [x, np.float32([1, 2])], {"axis": 1}, opset=1, outputs=2)
    assert_same(parts, [x[:, :1], x[:, 1:]])
    for constant in ((), (1, 2)):
        tiled = run("Tile", [x, np.float32(2), np.float32(1)], opset=1, constant=constant)
        assert_same(tiled, [np.tile(x, (1, 2))])


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_depth_to_space_undoes_space_to_depth(mode):
    x, attributes = counting(2, 3, 4, 6), {"blocksize": 2, "mode": mode}
    assert_same(
        check("DepthToSpace", run("SpaceToDepth", [x], attributes, opset=28), attributes), [x]
    )


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.int64, np.float32, np.float64])
def test_range(dtype):
    cases = [(1, 9, 3), (9, 1, -2), (5, 1, 1), (1, 5, -1), (2, 2, 1)]
    if np.issubdtype(dtype, np.floating):
        cases += [(0, 1, 0.1), (0, 0.3, 0.1), (0.1, 0.7, 0.2), (1, -1, -0.3)]
    for numbers in cases:
        check("Range", list(np.array(numbers, dtype)))


def test_range_is_exact_beyond_doubles():
    (result,) = run("Range", list(ints(2**60 + 1, 2**60 + 6, 2)))
    assert result.tolist() == [2**60 + 1, 2**60 + 3, 2**60 + 5]


def test_constant_of_shape_makes_every_type():
    values = [np.ones(1, t) for t in (*CLASSIC[:-3], *NARROW)] + [np.uint64([2**64 - 1])]
    for value in values:
        for constant in ((), (0,)):
            attributes = {"value": numpy_helper.from_array(value)}
            made = run("ConstantOfShape", [ints(3)], attributes, opset=25, constant=constant)
            assert_same(made, [value.repeat(3)])


def test_made_floats_follow_the_module_and_masks_stay_finite():
    mask = filling.ConstantOfShape(value=torch.tensor([-3.4e38])).half()((2,))
    assert mask.dtype == torch.float16 and mask.tolist() == [-65504.0] * 2
    assert filling.Range(input_types=(1, 1, 1)).double()(0.0, 2.0, 1.0).dtype == torch.float64
    assert filling.Range().half()(0, 2, 1).dtype == torch.int64


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "outputs"),
    [
        ("Flatten", [counting(2, 3)], {"axis": 3}, 1),
        ("Squeeze", [counting(2, 3), ints(0)], {}, 1),
        ("Unsqueeze", [counting(2), ints(0, 0)], {}, 1),
        ("Slice", [counting(2), ints(0), ints(1), ints(1)], {}, 1),
        ("Slice", [counting(2), ints(0), ints(1), ints(0), ints(0)], {}, 1),
        ("Split", [counting(5)], {}, 2),
        ("Split", [counting(6)], {"num_outputs": 3}, 2),
        ("Split", [counting(6), ints(2, 2, 2)], {}, 2),
        ("Concat", [counting(1, 2), counting(2, 2), counting(2, 0)], {"axis": 1}, 1),
        ("Tile", [counting(2), ints(2, 2)], {}, 1),
        ("Expand", [counting(2), ints(3)], {}, 1),
        ("DepthToSpace", [counting(1, 4, 1, 1)], {"blocksize": 2, "mode": "RCD"}, 1),
        ("Range", list(ints(0, 3, 0)), {}, 1),
    ],
)
def test_refuses(op_type, inputs, attributes, outputs):
    with pytest.raises(bridge.BridgeError, match="the_node"):
        run(op_type, inputs, attributes, outputs=outputs)


def test_sizes_stay_symbolic():
    model = bridge.convert(
        parsed(f"""g (float[n, m] x) => (float[?, ?] y)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] back = {{-1}},
         int64[1] lowest = {{{LOWEST + 1}}}, int64[1] highest = {{{HIGHEST}}},
         int64[2] two = {{2, 1}}, int64 first = {{0}}, int64 step = {{1}}> {{
            shape = Shape(x)
            width = Slice(shape, one, highest)
            doubled = Concat<axis = 1>(x, x)
            cut = Slice(doubled, zero, width, one)
            reversed = Slice(cut, back, lowest, one, back)
            count = Squeeze(width)
            places = Range(first, count, step)
            spread = Expand(places, shape)
            picked = GatherElements<axis = 1>(reversed, spread)
            y = Tile(picked, two)
        }}""")
    )
    sizes = {0: torch.export.Dim("n", min=2), 1: torch.export.Dim("m", min=2)}
    exported = torch.export.export(model, (torch.rand(3, 4),), dynamic_shapes=(sizes,)).module()
    x = torch.rand(5, 7)
    assert torch.equal(exported(x), x.flip(1).repeat(2, 1))


def test_forward_slices_are_views():
    x = torch.rand(4, 4)
    assert shapes.Slice()(x, (1,), (HIGHEST,), (1,), (2,))._base is x


@pytest.mark.parametrize("flatten", ["Reshape(n, sizes)", "Squeeze(n, height)"])
def test_batch_norm_of_one_image_gets_its_gradient_through_a_transposed_sequence(flatten):
    module = bridge.convert(
        parsed(f"""g (float[1, 2, 1, 3] x) => (float[1, 3, 2] y)
        <float[2] scale = {{1, 1}}, float[2] bias = {{0, 0}}, float[2] mean = {{0, 0}},
         float[2] var = {{1, 1}}, int64[3] sizes = {{1, 2, 3}}, int64[1] height = {{2}}> {{
            n = BatchNormalization(x, scale, bias, mean, var)
            flat = {flatten} y = Transpose<perm = [0, 2, 1]>(flat)
        }}""")
    )
    module(torch.ones(1, 2, 1, 3)).backward(torch.arange(6.0).reshape(1, 3, 2))
    (layer,) = (each for each in module.modules() if isinstance(each, torch.nn.BatchNorm2d))
    assert layer.bias.grad.tolist() == [0 + 2 + 4, 1 + 3 + 5]
