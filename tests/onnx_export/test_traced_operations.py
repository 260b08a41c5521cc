"""PyTorch operations by element type and shape: exported, run as ONNX, and converted back."""

from contextlib import suppress
from functools import cache
from math import inf

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel
from torch import nn
from torch.linalg import matrix_norm, vector_norm
from torchvision.ops import roi_pool

import onnx2torch_bridge as bridge
from onnx2torch_bridge.compare import Tolerance
from tests.helpers import TIGHT, assert_same, run_bridge, run_onnxruntime, run_reference

FLOATS = (torch.float16, torch.float32, torch.float64)
TYPES = (*FLOATS, torch.int32, torch.int64)
TOLERANCES = {"float16": Tolerance(2e-3, 1e-3), "float64": Tolerance(1e-12, 1e-14)}
SHAPES = {"scalar": (), "vector": (5,), "images": (2, 4, 4, 6)}
"""The images' batch is symbolic, and is 3 when the export runs."""


def boxes(x):
    return x.new_tensor([[0, 0, 0, 3, 3], [1, 1, 0, 9, 5], [1, 2, 2, 2, 2]])


# x holds zeros and both signs, and y is positive.
ANY_SHAPE = {
    "reciprocal": lambda x, y: y.reciprocal(),
    "cube": lambda x, y: x**3,
    "root": lambda x, y: y**0.5,
    "power": lambda x, y: x**y,
    "power_of_two": lambda x, y: 2**y,
    "sqrt": lambda x, y: y.sqrt(),
    "square": lambda x, y: x.square(),
    "equal": lambda x, y: x == y,
    "not_equal": lambda x, y: x != y,
    "less": lambda x, y: x < y,
    "less_or_equal": lambda x, y: x <= y,
    "greater": lambda x, y: x > y,
    "at_least_a_fraction": lambda x, y: x >= 1.5,
    "and": lambda x, y: x.logical_and(y - 1),
    "or": lambda x, y: x.logical_or(y - 1),
    "xor": lambda x, y: x.logical_xor(y - 1),
    "not": lambda x, y: x.logical_not(),
    "broadcast_to": lambda x, y: x.broadcast_to(3, *x.shape),
    "squeeze_a_long_axis": lambda x, y: x.squeeze(-1),
    "squeeze_a_short_axis": lambda x, y: x[None].squeeze(0),
    "range": lambda x, y: x.amax(-1) - x.amin(),
    "stable_sort": lambda x, y: y.sort(stable=True, descending=True).indices,
    "log_softmax_as_double": lambda x, y: x.log_softmax(-1, dtype=torch.float64),
}
ANY_SHAPE_OF_FLOATS = {
    "hard_sigmoid": lambda x, y: F.hardsigmoid(x),
    "hard_swish": lambda x, y: F.hardswish(x),
    "log_softmax": lambda x, y: x.log_softmax(-1),
    "norm": lambda x, y: vector_norm(x, dim=-1),
    "norm_keeping_all_axes": lambda x, y: vector_norm(x, keepdim=True),
}
IMAGES = {
    "depth_to_space": lambda x, y: F.pixel_shuffle(x, 2),
    "space_to_depth": lambda x, y: F.pixel_unshuffle(x, 2),
    "depth_to_space_unbatched": lambda x, y: F.pixel_shuffle(x[0], 2),
    "space_to_depth_unbatched": lambda x, y: F.pixel_unshuffle(x[0], 2),
    "shape": lambda x, y: torch.tensor(x.shape),
    "squeeze_all": lambda x, y: x[:1, :, :1].squeeze(),
    "squeeze_some": lambda x, y: x[:, :1].squeeze((1, 2)),
    "compare_broadcast": lambda x, y: x > y[:, :1],
}
IMAGES_OF_FLOATS = {
    "softmax_as_double": lambda x, y: x.softmax(1, dtype=torch.float64),
    **{f"norm_{p}": lambda x, y, p=p: vector_norm(x, p, (1, 2)) for p in (0, 1, inf, -inf)},
    "norm_3_of_large_values": lambda x, y: vector_norm(x * 64, 3),
    "frobenius_norm": lambda x, y: matrix_norm(x),
    "matrix_norm_1": lambda x, y: matrix_norm(x[0], 1),
    "matrix_norm_-inf": lambda x, y: matrix_norm(x[0], -inf, (2, 0), keepdim=True),
    "normalize": lambda x, y: F.normalize(x),
    "roi_pool": lambda x, y: roi_pool(x, boxes(x), (2, 2)),
    "roi_pool_scaled": lambda x, y: roi_pool(x, boxes(x), (2, 3), 0.5),
}
DRAWS = 20_000
# With their mean, standard deviation and bounds.
RANDOM = {
    "rand": (lambda x: torch.rand(DRAWS, dtype=x.dtype), 0.5, 12**-0.5, 0, 1),
    "rand_like": (lambda x: torch.rand_like(x.new_zeros(DRAWS)), 0.5, 12**-0.5, 0, 1),
    "uniform": (lambda x: x.new_empty(DRAWS).uniform_(2, 8), 5, 3**0.5, 2, 8),
    "randn": (lambda x: torch.randn(DRAWS, dtype=x.dtype), 0, 1, -inf, inf),
    "randn_like": (lambda x: torch.randn_like(x.new_zeros(DRAWS)), 0, 1, -inf, inf),
    "normal": (lambda x: x.new_empty(DRAWS).normal_(2, 5), 2, 5, -inf, inf),
}
RANDOM_OF_ANY_TYPE = {
    "randint": (lambda x: torch.randint(-3, 4, (DRAWS,), dtype=x.dtype), 0, 2, -3, 3),
}


def operations(dtype):
    """By the name of its output, each operation and the shape that it is given."""
    floats = dtype in FLOATS
    everywhere = ANY_SHAPE | (ANY_SHAPE_OF_FLOATS if floats else {})
    table = {f"{name}-{shape}": (f, shape) for name, f in everywhere.items() for shape in SHAPES}
    images = IMAGES | (IMAGES_OF_FLOATS if floats else {})
    return table | {name: (f, "images") for name, f in images.items()}


def draws(dtype):
    return RANDOM_OF_ANY_TYPE | (RANDOM if dtype in FLOATS else {})


def inputs(dtype, batch):
    random, made = np.random.default_rng(batch), {}
    for name, shape in SHAPES.items():
        shape = (batch, *shape[1:]) if name == "images" else shape
        x = random.normal(0, 3, shape) * (random.random(shape) > 0.2 if shape else 1)
        made[f"x_{name}"] = torch.tensor(x).to(dtype)
        made[f"y_{name}"] = torch.tensor(random.integers(1, 4, shape)).to(dtype)
    return made


class Everything(nn.Module):
    """Tracing is slow, so each type has one module."""

    def forward(self, *tensors):
        pairs = dict(zip(SHAPES, zip(tensors[::2], tensors[1::2], strict=True), strict=True))
        x = tensors[0]
        results = [f(*pairs[shape]) for f, shape in operations(x.dtype).values()]
        return *results, *(draw(x) for draw, *_ in draws(x.dtype).values())


def only(model, name):
    """The part that makes one output, so that a missing kernel costs just that."""
    part = model.clone()
    kept = [value for value in part.graph.outputs if value.name == name]
    part.graph.outputs.clear()
    part.graph.outputs.extend(kept)
    return ir.to_proto(RemoveUnusedNodesPass()(part).model)


@cache
def results(dtype):
    """By name: PyTorch's result, an oracle's for the export, and the converted export's."""
    example, given = inputs(dtype, 2), inputs(dtype, 3)
    names = [*operations(dtype), *draws(dtype)]
    model = bridge.export(
        Everything(),
        args=tuple(example.values()),
        input_names=list(example),
        output_names=names,
        dynamic_axes={name: {0: "batch"} for name in ("x_images", "y_images")},
    )
    onnx.checker.check_model(model, full_check=True)
    feeds = {name: tensor.numpy() for name, tensor in given.items()}
    try:
        judged = run_onnxruntime(model, feeds)
    except NoKernel:
        whole = ir.from_proto(model)
        judged = [judge(only(whole, name), feeds) for name in names]
    expected = [tensor.numpy() for tensor in Everything()(*given.values())]
    columns = zip(expected, judged, run_bridge(model, feeds), strict=True)
    return dict(zip(names, columns, strict=True))


def judge(model, feeds):
    with suppress(NoKernel):
        return run_onnxruntime(model, feeds)[0]
    if any(node.op_type == "MaxRoiPool" for node in model.graph.node):
        return None  # Neither oracle has it for float64.
    return run_reference(model, feeds)[0]


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_operations(dtype, subtests):
    table = results(dtype)
    for name in operations(dtype):
        with subtests.test(name):
            expected, judged, converted = table[name]
            tolerance = TOLERANCES.get(expected.dtype.name, TIGHT)
            assert_same(converted, expected, tolerance)
            if not (dtype is torch.float64 and name.startswith("roi_pool")):
                assert_same(judged, expected, tolerance)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_random_operations(dtype, subtests):
    table = results(dtype)
    for name, (_, mean, deviation, low, high) in draws(dtype).items():
        with subtests.test(name):
            expected, *others = table[name]
            for values in others:
                assert (values.dtype, values.shape) == (expected.dtype, expected.shape)
                values = values.astype(np.float64)
                # Seven standard errors.
                assert values.mean() == pytest.approx(mean, abs=0.05 * deviation)
                assert values.std() == pytest.approx(deviation, rel=0.04)
                assert low <= values.min() and values.max() <= high
