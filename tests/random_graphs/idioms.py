"""More motifs: layers as tf2onnx and jax2onnx write them."""

from math import prod

import numpy as np
from onnx import TensorProto

from tests.random_graphs.motifs import along, motif, with_known_size


def _mean(g, x, axes):
    sizes = [x.shape[axis] for axis in axes]
    if all(isinstance(size, int) for size in sizes) and g.chance(0.4):
        return g.Div(g.ReduceSum(x, g.near(axes, [0])), float(prod(sizes)))
    return g.ReduceMean(x, g.near(axes, [0], [-1]))


def _standardised(g, x, axes, weight):
    mean = _mean(g, x, axes)
    if g.chance(0.5):
        centred = g.Sub(x, mean)
        variance = _mean(g, g.Mul(centred, centred), axes)
    else:
        variance = g.Max(g.Sub(_mean(g, g.Mul(x, x), axes), g.Mul(mean, mean)), g.near(0.0, 0.5))
    root = g.Sqrt(g.Add(variance, g.pick(1e-3, 0.1)))
    if g.chance(0.2):
        return g.Div(g.Sub(x, mean), root)
    gain = g.Mul(g.Reciprocal(root), weight(role="gamma", offset=1))
    if g.chance(0.5):
        return g.Add(g.Mul(g.Sub(x, mean), gain), weight(role="beta"))
    return g.Add(g.Mul(x, gain), g.Add(g.Mul(g.Neg(mean), gain), weight(role="beta")))


@motif()
def norm_from_moments(g, x):
    axis = g.pick(-1, -1, 1)
    x = with_known_size(g, x, axis)
    return _standardised(g, x, [axis], lambda **options: along(g, x, axis, **options))


@motif(3, 4)
def group_norm_from_moments(g, x):
    x = with_known_size(g, x, -1)
    channels, rank = x.shape[-1], x.rank
    groups = g.pick(*(count for count in (1, 2, channels) if channels % count == 0))
    parts = (groups, channels // groups)
    grouped = g.Reshape(x, [*[0] * (rank - 1), *parts])

    def weight(**options):
        return g.weight(*g.near((*(1,) * (rank - 1), *parts), parts[1:]), **options)

    y = _standardised(g, grouped, [*range(1, rank - 1), rank], weight)
    return g.Reshape(y, g.Shape(x), shapes=[x.shape])


@motif(2, 3)
def layer_norm_by_batch_statistics(g, x):
    x = with_known_size(g, x, -1)
    rows = g.Reshape(x, [1, -1, x.shape[-1], 1])
    mean = g.ReduceMean(rows, [0, 2, 3])
    squares = g.ReduceSumSquare(g.Sub(rows, mean), [0, 2, 3], keepdims=0)
    variance = g.Div(squares, g.constant(g.near(1.0, 2.0) * x.shape[-1]))
    count, mean = g.Shape(squares), g.Squeeze(mean, [0, 2, 3])
    fills = (g.Expand(fill, count, shapes=[mean.shape]) for fill in (g.near(1.0, 2.0), 0.0))
    y = g.BatchNormalization(rows, *fills, mean, variance, epsilon=1e-3)
    y = g.Reshape(y, g.Shape(x), shapes=[x.shape])
    return g.Add(g.Mul(y, along(g, x, -1, role="gamma")), along(g, x, -1, role="beta"))


@motif(3, 4)
def dense_between_reshapes(g, x):
    x = with_known_size(g, x, -1)
    rows, weight = g.Reshape(x, [-1, x.shape[-1]]), g.weight(x.shape[-1], 4, role="kernel")
    y = g.Gemm(rows, weight, beta=0.0) if g.chance(0.5) else g.MatMul(rows, weight)
    last = g.pick([4], [4], [2, 2], [1, 4], [4, 1])
    sizes = g.Concat(g.Shape(x, end=-1), last, axis=0)
    y = g.Reshape(y, sizes, shapes=[(*x.shape[:-1], *last)])
    return g.Add(y, g.weight(*g.near(last, last[-1:], ()), role="bias"))


@motif(3)
def signal_as_an_image(g, x):
    x = with_known_size(g, x, -1)
    image = g.Transpose(g.Unsqueeze(x, [1]), perm=[0, 3, 1, 2])
    weight = g.weight(4, x.shape[-1], 1, 3, role="kernel", scale=0.5)
    y = g.Conv(image, weight, pads=[0, 1, 0, g.near(1, 2)], strides=[1, g.pick(1, 2)])
    y = g.Squeeze(y, [2])
    y = g.Add(y, along(g, y, 1, role="bias"))
    return g.Transpose(y, perm=[0, *range(2, y.rank), 1])


def _select(g, condition, chosen, other):
    if g.chance(0.5):
        return g.Where(condition, chosen, other)
    gates = (g.Cast(each, to=TensorProto.FLOAT) for each in (condition, g.Not(condition)))
    return g.Add(*(g.Mul(gate, value) for gate, value in zip(gates, (chosen, other), strict=True)))


@motif(4)
def attention_by_einsum(g, x):
    """x is (batch, length, heads, width)."""
    q, k, v = (g.Mul(x, g.weight(x.shape[-1], offset=1)) for _ in range(3))
    if not q.rank == k.rank == v.rank == 4:
        return q
    batch, length, heads, _ = q.shape
    shapes = [(batch, heads, length, length)]
    scaled = g.Mul(q, g.constant(0.5))
    equation = g.near("aecd,abcd->acbe", "aecd,abcd->aceb")
    scores = g.Einsum(k, scaled, equation=equation, shapes=shapes)
    if g.chance(0.8):
        shape = [g.pick(size, 1) for size in (batch, 1, length, length)]
        mask = g.input(shape, lambda r, shape: r.random(shape) < 0.6, TensorProto.BOOL)
        scores = _select(g, mask, scores, g.pick(-1e9, float(np.finfo(np.float32).min), -1e4))
    weights = g.Softmax(scores, axis=g.near(-1, -2))
    return g.Einsum(weights, v, equation="acbe,aecd->abcd", shapes=[q.shape])


@motif(2, 3)
def embedding_that_wraps_indices(g, x):
    x = with_known_size(g, x, -1)
    ids = g.input(x.shape[:-1], lambda r, shape: r.integers(-5, 5, shape), TensorProto.INT64)
    wrapped = g.Where(g.Less(ids, g.near(0, -1)), g.Add(ids, g.near(5, 4)), ids)
    return g.Add(x, g.Gather(g.weight(5, x.shape[-1], role="embeddings"), wrapped))
