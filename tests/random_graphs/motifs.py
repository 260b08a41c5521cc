"""The patterns that fusions, layer rules and rewrites look for. Each maps one value to another."""

from math import pi, prod, sqrt

import numpy as np
from onnx import TensorProto

from tests.random_graphs.builder import FREE_WIDTH

MOTIFS = {}
"""Each motif, and the ranks that it takes."""
_HIDDEN = (-np.inf, np.finfo(np.float32).min, -1e9, -1e4)


def motif(*ranks):
    def register(function):
        MOTIFS[function] = ranks or (2, 3, 4, 5)
        return function

    return register


def with_known_size(g, x, axis):
    """x, or a summary of it, whose size on this axis is a number."""
    if isinstance(x.shape[axis], int):
        return x
    if x.shape[axis] != "channels":
        x = g.ReduceMean(x, [axis])
    shape = [1] * x.rank
    shape[axis] = FREE_WIDTH
    return g.Mul(x, g.weight(*shape, offset=1))


def along(g, x, axis, **options):
    """A weight that varies along one axis of x, or nearly."""
    axis = g.near(axis, *range(x.rank)) % x.rank
    shape = (x.shape[axis], *(1,) * (x.rank - 1 - axis))
    padded = (1,) * (x.rank - len(shape)) + shape
    return g.weight(*g.near(shape, padded, (), (1,), x.shape, (1, *padded)[-5:]), **options)


@motif()
def activation(g, x):
    name, attributes = g.pick(
        *((name, {}) for name in ("Relu", "Relu", "Relu", "Sigmoid", "Tanh", "HardSwish")),
        *((name, {}) for name in ("Softplus", "Softsign", "Mish", "Selu", "Elu", "HardSigmoid")),
        ("LeakyRelu", {"alpha": g.pick(0.01, 0.2, -0.5, 2.0)}),
        (g.pick("Elu", "Selu", "Celu", "ThresholdedRelu"), {"alpha": 0.7}),
        ("HardSigmoid", {"alpha": g.near(1 / 6, 0.17), "beta": g.near(0.5, 0.4)}),
        (g.pick("Softmax", "LogSoftmax"), {"axis": g.pick(-1, 0, 1)}),
        ("Gelu", {"approximate": g.pick("none", "tanh")}) if g.opset >= 20 else ("Erf", {}),
    )
    return g.add(name, x, **attributes)


@motif()
def clip_or_prelu(g, x):
    if g.chance(0.6):
        return g.Clip(x, *g.pick((0.0, 6.0), (-1.0, 1.0), (0.0, None), (None, 0.5), (1.0, -1.0)))
    x = with_known_size(g, x, 1)
    shape = g.pick((1,), (), (x.shape[1], *(1,) * (x.rank - 2)))
    return g.PRelu(x, g.weight(*shape, role="slope"))


@motif()
def gate(g, x):
    other = g.Neg(x) if g.chance(g.sloppiness) else x
    match g.pick("swish", "hardswish", "relu6", "relu6"):
        case "swish":
            return g.Mul(other, g.Sigmoid(x))
        case "hardswish":
            return g.Mul(other, g.HardSigmoid(x, alpha=g.near(1 / 6, 0.2)))
    y = g.Clip(g.Add(x, 3.0), 0.0, g.near(6.0, 5.0))
    is_inside = g.chance(0.5)
    y = g.Mul(other, y) if is_inside else y
    y = g.Div(y, 6.0) if g.chance(0.5) else g.Mul(y, 1 / 6)
    return y if is_inside else g.Mul(other, y)


@motif()
def gelu(g, x):
    if g.chance(0.5):
        curve = g.Erf(g.Div(x, sqrt(2)) if g.chance(0.5) else g.Mul(x, sqrt(0.5)))
    else:
        cube = g.Pow(x, g.near(3.0, 2.0)) if g.chance(0.5) else g.Mul(g.Mul(x, x), x)
        curve = g.Tanh(g.Mul(g.Add(x, g.Mul(cube, 0.044715)), sqrt(2 / pi)))
    other = g.Abs(x) if g.chance(g.sloppiness) else x
    if g.chance(0.5):
        return g.Mul(g.Mul(other, g.Add(curve, 1.0)), 0.5)
    return g.Mul(g.Mul(other, 0.5), g.Add(curve, 1.0))


@motif()
def log_softmax(g, x):
    axis = g.pick(-1, 1)
    shifted = g.Sub(x, g.ReduceMax(x, [g.near(axis, 0)]))
    return g.Sub(shifted, g.Log(g.ReduceSum(g.Exp(shifted), [g.near(axis, 0)])))


@motif()
def scaled_sum(g, x):
    return g.Sub(x, g.Mul(g.ReduceSum(x, [g.pick(-1, 0, 1)]), g.pick(0.25, -0.1, 2.0)))


def _mean(g, x, axes):
    return g.ReduceMean(x, g.near(axes, [0], [-2], [x.rank - 1]))


@motif()
def decomposed_norm(g, x):
    axes, style = g.pick([-1], [-1], [-2, -1]), g.pick("rms", "torch", "torch", "tensorflow")
    mean = None if style == "rms" else _mean(g, x, axes)
    centred = x if mean is None else g.Sub(x, mean)
    square = g.Pow(centred, g.near(2.0, 4.0)) if g.chance(0.5) else g.Mul(centred, centred)
    root = g.Sqrt(g.Add(_mean(g, square, axes), g.pick(1e-5, 1e-3, 1e-12)))

    def weight(**options):
        if len(axes) == 2 and g.chance(0.7):
            return g.weight(*x.shape[-2:], **options)
        return along(g, x, -1, **options)

    if style == "tensorflow":
        gain = g.Mul(g.Reciprocal(root), weight(offset=1))
        return g.Add(g.Mul(x, gain), g.Sub(weight(role="bias"), g.Mul(mean, gain)))
    dividend = g.near(centred, x)
    y = g.Div(dividend, root) if g.chance(0.6) else g.Mul(dividend, g.Div(1.0, root))
    y = g.Mul(y, weight(offset=1)) if g.chance(0.8) else y
    return g.Add(y, weight(role="bias")) if g.chance(0.6) else y


@motif()
def layer_norm(g, x):
    count = g.pick(1, 1, 2)
    for axis in range(-count, 0):
        x = with_known_size(g, x, axis)
    scale = g.weight(*x.shape[-count:], offset=1)
    attributes = {"axis": g.pick(-count, x.rank - count), "epsilon": g.pick(1e-5, 1e-2)}
    if g.opset >= 23 and g.chance(0.5):
        return g.RMSNormalization(x, scale, **attributes)
    bias = g.weight(*x.shape[-count:], role="bias") if g.chance(0.7) else None
    return g.LayerNormalization(x, scale, bias, **attributes)


@motif()
def batch_norm(g, x):
    x = with_known_size(g, x, 1)
    channels = x.shape[1]
    weights = [g.weight(channels, role=role) for role in ("weight", "bias", "running_mean")]
    variance = g.constant(g.numbers.uniform(0.2, 2, channels), "running_var")
    return g.BatchNormalization(x, *weights, variance, epsilon=g.pick(1e-5, 0.1))


@motif()
def decomposed_batch_norm(g, x):
    axis = g.pick(1, -1)
    x = with_known_size(g, x, axis)
    shape = (x.shape[axis], *(1,) * (x.rank - 2 if axis == 1 else 0))
    variance = g.constant(g.numbers.uniform(0.2, 2, shape), "moving_variance")
    mean, scale, bias = (along(g, x, axis, role=role) for role in ("moving_mean", "gamma", "beta"))
    inverse = g.Reciprocal(g.Sqrt(g.Add(variance, 1e-3)))
    if g.chance(0.5):
        return g.Add(g.Mul(g.Mul(g.Sub(x, mean), inverse), scale), bias)
    gain = g.Mul(inverse, scale)
    return g.Add(g.Mul(x, gain), g.Sub(bias, g.Mul(mean, gain)))


@motif(3, 4, 5)
def group_norm(g, x):
    x = with_known_size(g, to_channels_first(g, x) if g.chance(0.3) else x, 1)
    # On a single pixel, onnxruntime's own result is off by 1e-7 * x / sqrt(epsilon).
    has_pixels = any(isinstance(size, int) and size > 1 for size in x.shape[2:])
    x = g.Add(x, 300.0) if has_pixels and g.chance(0.4) else x
    epsilon = 1e-5 if has_pixels else 0.1
    channels = x.shape[1]
    groups = g.pick(*(count for count in (1, 2, channels) if channels % count == 0))
    style = g.pick("instance", "reshaped", "group" if g.opset >= 21 else "instance")
    if style == "reshaped":
        rows = g.Reshape(x, [0, groups, -1])
        weights = np.full(groups, g.near(1.0, 2.0)), np.zeros(groups)
        y = g.InstanceNormalization(rows, *weights, epsilon=epsilon)
        y = g.Reshape(y, g.Shape(x), shapes=[x.shape])
        return g.Add(g.Mul(y, along(g, x, 1, offset=1)), along(g, x, 1, role="bias"))
    weights = g.weight(channels, offset=1), g.weight(channels, role="bias")
    if style == "instance":
        return g.InstanceNormalization(x, *weights, epsilon=epsilon)
    return g.GroupNormalization(x, *weights, num_groups=groups, epsilon=epsilon, shapes=[x.shape])


@motif()
def affine(g, x):
    for _ in range(g.pick(1, 2)):
        name = g.pick("Add", "Sub", "Mul", "Div")
        if g.chance(0.4):
            x = g.add(name, x, g.pick(0.5, -2.0, 3.0, 1.0 if name == "Div" else 0.0))
        else:
            x = g.add(name, x, along(g, x, g.pick(1, -1), scale=0.2, offset=1.5))
    return x


@motif()
def rounding_by_addition(g, x):
    shift = g.pick(12582912.0, 300.0, 4096.0)
    return g.Sub(g.Add(x, shift), shift)


@motif()
def linear(g, x, width=None):
    x = with_known_size(g, x, -1)
    depth, width = x.shape[-1], width or g.pick(1, 4, 6, x.shape[-1], x.shape[-1])
    if x.rank == 2 and g.chance(0.6):
        is_swapped = g.chance(0.6)
        shape = (width, depth) if is_swapped else (depth, width)
        bias = g.weight(*g.near((width,), (1, width), (), (1,)), role="bias")
        factors = {"alpha": g.near(1.0, 0.5), "beta": g.near(1.0, 2.0)}
        return g.Gemm(x, g.weight(*shape, scale=0.5), bias, transB=int(is_swapped), **factors)
    if g.chance(0.2):
        y = g.MatMul(x, g.Transpose(g.weight(width, depth, scale=0.5)))
    else:
        y = g.MatMul(x, g.weight(depth, width, scale=0.5))
    return g.Add(y, along(g, y, -1, role="bias")) if g.chance(0.7) else y


@motif()
def sibling_products(g, x):
    x = with_known_size(g, x, -1)
    first, second = (linear(g, x, 4) for _ in range(2))
    first = g.pick(activation, gate, affine)(g, first)
    return g.add(g.pick("Mul", "Add"), first, activation(g, second) if g.chance(0.3) else second)


@motif(3, 4, 5)
def convolution(g, x, keeps_shape=False):
    x = with_known_size(g, x, 1)
    depth, axes = x.shape[1], x.rank - 2
    width = depth if keeps_shape else g.pick(depth, depth, 1, 4, 8)
    group = g.pick(1, 1, *(n for n in (2, depth) if depth % n == width % n == 0))
    kernel = [g.pick(1, 3, 3) if keeps_shape else g.pick(1, 2, 3, 3)] * axes
    gap = g.pick(1, 1, 1, 2)
    reach = (kernel[0] - 1) * gap
    window = {"dilations": [gap] * axes, "pads": [reach // 2] * axes + [-(-reach // 2)] * axes}
    if not keeps_shape:
        window = g.pick(window, window, {"auto_pad": "SAME_UPPER"}, {"pads": [2] * axes * 2})
        window["strides"] = [g.pick(1, 1, 2) for _ in range(axes)]
    scale = (depth // group * prod(kernel)) ** -0.5
    bias = g.weight(width, role="bias") if g.chance(0.6) else None
    if keeps_shape or g.chance(0.85):
        weight = g.weight(width, depth // group, *kernel, scale=scale)
        shapes = [x.shape] if keeps_shape else None
        return g.Conv(x, weight, bias, group=group, shapes=shapes, **window)
    weight = g.weight(depth, width // group, *kernel, scale=scale)
    pads = [g.pick(0, (kernel[0] - 1) // 2) for _ in range(2 * axes)]
    return g.ConvTranspose(x, weight, bias, group=group, strides=window["strides"], pads=pads)


@motif(3, 4)
def convolution_block(g, x):
    x = y = with_known_size(g, x, 1)
    for _ in range(g.pick(1, 1, 2, 4)):
        y = convolution(g, g.Mul(g.Add(y, 0.5), 2.0) if g.chance(0.2) else y, keeps_shape=True)
        for step in (batch_norm, affine, g.pick(activation, gate, clip_or_prelu)):
            y = step(g, y) if g.chance(0.5) else y
        if y.rank != x.rank:
            break
    y = g.Add(y, x) if g.chance(0.7) else y
    return activation(g, y) if g.chance(0.5) else y


def to_channels_first(g, x):
    return g.Transpose(x, perm=[0, x.rank - 1, *range(1, x.rank - 1)])


@motif(3, 4)
def channels_last_layers(g, x):
    """As Keras writes them: each layer between two Transposes, with its bias apart."""
    rank = x.rank
    for _ in range(g.pick(1, 2, 3)):
        layer = g.pick(convolution, convolution, pool, batch_norm, padding)
        y = layer(g, to_channels_first(g, x))
        x = g.Transpose(y, perm=g.near([0, *range(2, rank), 1], [0, *range(rank - 1, 0, -1)]))
        x = g.Add(x, along(g, x, -1, role="bias")) if g.chance(0.5) else x
        x = g.pick(activation, decomposed_batch_norm, gate)(g, x) if g.chance(0.6) else x
        if x.rank != rank:
            break
    return x


@motif(3, 4, 5)
def pool(g, x):
    axes, name = x.rank - 2, g.pick("MaxPool", "AveragePool", "AveragePool")
    if g.chance(0.2):
        return g.add(f"Global{name}", x)
    size = g.pick(2, 3)
    window = {"pads": [1] * axes + [g.pick(1, size - 2)] * axes, "ceil_mode": g.pick(0, 0, 1)}
    window = g.pick(window, window, {"auto_pad": g.pick("SAME_UPPER", "SAME_LOWER")})
    window |= {"count_include_pad": g.pick(0, 1)} if name == "AveragePool" else {}
    # onnx's shape rule counts a last window that starts in the padding.
    shapes = [(*x.shape[:2], *(None,) * axes)]
    strides = [g.pick(1, 2)] * axes
    return g.add(name, x, kernel_shape=[size] * axes, strides=strides, shapes=shapes, **window)


@motif(3, 4)
def padding(g, x):
    before, after = ([0, 0] + [g.pick(0, 1, 1)] * (x.rank - 2) for _ in range(2))
    mode = g.pick("constant", "constant", "edge")
    x = g.Pad(x, before + after, g.near(None, 1.0), mode=mode)
    return g.pick(convolution, pool)(g, x)


@motif(3, 4)
def resize(g, x):
    mode = g.pick("nearest", "linear")
    return g.Resize(
        *(x, None, [1.0, 1.0] + [g.pick(2.0, 1.5)] * (x.rank - 2)),
        mode=mode,
        nearest_mode=g.pick("floor", "floor", "round_prefer_floor"),
        coordinate_transformation_mode=g.pick("asymmetric", "half_pixel", "pytorch_half_pixel"),
    )


@motif()
def rearrangement(g, x):
    match g.pick("transpose", "flatten", "unsqueeze", "slice", "concat", "dropout", "mean"):
        case "transpose":
            return g.Transpose(x, perm=g.random.sample(range(x.rank), x.rank))
        case "flatten":
            return g.Flatten(x, axis=g.pick(1, 1, x.rank - 1))
        case "unsqueeze" if x.rank < 4:
            return g.Unsqueeze(x, [g.pick(1, -1)])
        case "slice":
            return g.Slice(x, [0], [2], [g.pick(1, -1)])
        case "concat":
            return g.Concat(x, activation(g, x), axis=g.pick(1, -1))
        case "mean" if x.rank > 2:
            return g.ReduceMean(x, list(range(2, x.rank)), keepdims=g.pick(0, 1))
    return g.Dropout(x)


@motif()
def second_reader(g, x):
    """Meets an earlier value, which a step in place or a merged duplicate could have changed."""
    floats = (each for each in g.values if each.element_type == TensorProto.FLOAT)
    earlier = g.pick(x, *(each for each in floats if each.shape == x.shape and None not in x.shape))
    twin = g.Relu(x) if g.chance(0.5) else g.Reshape(x, g.Shape(x), shapes=[x.shape])
    return g.add(g.pick("Add", "Sub", "Mul", "Sum"), g.Add(g.Relu(x), earlier), twin)


@motif()
def embedding(g, x):
    x = with_known_size(g, x, -1)
    table = g.weight(5, x.shape[-1])
    ids = g.input(x.shape[:-1], lambda r, shape: r.integers(-5, 5, shape), TensorProto.INT64)
    y = g.Add(x, g.Gather(table, ids))
    return g.MatMul(y, g.Transpose(table)) if g.chance(0.4) else y


def _mask(g, shape):
    hidden = g.pick(*_HIDDEN)
    shape = [g.pick(size, size, 1) for size in shape][g.pick(0, 0, 1, 2) :]

    def seen(numbers, shape):
        rows = numbers.random((*shape[:-1], 1)) < 0.8
        return (numbers.random(shape) < 0.7) & rows

    match g.pick("added", "chosen", "constant"):
        case "added":
            return g.input(shape, lambda r, shape: np.where(seen(r, shape), 0, hidden))
        case "chosen":
            return g.Where(g.input(shape, seen, TensorProto.BOOL), 0.0, float(hidden))
    sizes = [size if isinstance(size, int) else 1 for size in shape]
    return g.constant(np.where(seen(g.numbers, sizes), 0, float(hidden)))


@motif(3, 4)
def attention(g, x):
    x = with_known_size(g, x, -1)
    if x.rank > 4:
        return x
    q, k, v = (linear(g, x, x.shape[-1]) if g.chance(0.7) else x for _ in range(3))
    if not q.shape == k.shape == v.shape or q.rank != x.rank:
        q = k = v = x
    elif None not in x.shape and g.chance(0.4):  # An infinity may reach just one of the three.
        q, k, v = (y if g.chance(0.4) else g.input(x.shape) for y in (q, k, v))
    has_heads = x.rank == 3 and q.shape[-1] == v.shape[-1] == 4 and g.chance(0.7)
    if has_heads:
        q, k, v = (g.Transpose(g.Reshape(y, [0, 0, 2, 2]), perm=[0, 2, 1, 3]) for y in (q, k, v))
    if g.chance(0.15):  # Queries or keys that broadcast.
        q = g.ReduceMean(q, [g.pick(0, 1)])
    elif g.chance(0.15):
        k = g.ReduceMean(k, [g.pick(0, k.rank - 3)])
    columns = g.Transpose(k, perm=[*range(k.rank - 2), k.rank - 1, k.rank - 2])
    if g.chance(0.4):
        scores = g.MatMul(g.Mul(q, 0.7), g.Mul(columns, 0.7))
    else:
        scores = g.Div(g.MatMul(q, columns), 2.0)
    scores = g.Add(scores, _mask(g, scores.shape)) if g.chance(0.8) else scores
    weights = g.Softmax(scores, axis=g.near(-1, -2, 1))
    if g.chance(0.3):
        weights = g.Where(g.IsNaN(weights), g.near(0.0, 1.0), weights)
    y = g.MatMul(weights, v)
    return g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, 4]) if has_heads else y


@motif(2, 3)
def cached_attention(g, x):
    """One token after a cache of three."""
    x = g.ReduceMean(x, [1]) if x.rank == 3 else g.Unsqueeze(x, [1])
    batch, x = x.shape[0], with_known_size(g, x, -1)
    widths = g.pick((64,), (32, 16, 16))
    sources = [g.MatMul(x, g.weight(x.shape[-1], width, scale=0.5)) for width in widths]
    if batch is None:
        return sources[0]
    if len(widths) == 3 and g.chance(0.5):
        sources = [each if g.chance(0.4) else g.input(each.shape) for each in sources]
    past = [g.input((batch, 1, 3, 16)) for _ in range(2)]
    last = g.input((batch,), lambda _, shape: np.full(shape, 3), TensorProto.INT32)
    angles = g.numbers.standard_normal((6, 8))
    tables = g.pick((), (np.cos(angles), np.sin(angles)))
    y, *present = g.GroupQueryAttention(
        *(*(*sources, None, None)[:3], *past, last, np.int32(4), *tables),
        outputs=3,
        domain="com.microsoft",
        shapes=[(batch, 1, 32), (batch, 1, 4, 16), (batch, 1, 4, 16)],
        num_heads=2,
        kv_num_heads=1,
        do_rotary=int(bool(tables)),
        rotary_interleaved=g.pick(0, 1),
        local_window_size=g.near(-1, 2, 4),
    )
    g.outputs += present
    return y


@motif(3)
def recurrence(g, x):
    x = with_known_size(g, x, -1)
    name, direction = g.pick("LSTM", "LSTM", "GRU", "RNN"), g.pick("forward", "bidirectional")
    direction = g.near(direction, "reverse")
    count, rows = 1 + (direction == "bidirectional"), 3 * {"LSTM": 4, "GRU": 3, "RNN": 1}[name]
    weights = [g.weight(count, rows, depth, scale=0.4) for depth in (x.shape[-1], 3)]
    bias = g.weight(count, 2 * rows, role="bias") if g.chance(0.7) else None
    extra = {"linear_before_reset": g.pick(0, 1, 1)} if name == "GRU" else {}
    y = g.add(name, x, *weights, bias, hidden_size=3, direction=direction, **extra)
    return g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, 3 * count])


@motif(2, 3)
def block_quantized_product(g, x):
    x, width, bits = linear(g, x, 32), g.pick(4, 16), g.pick(4, 4, 8)
    packed = g.numbers.integers(0, 256, (width, 1, 4 * bits), np.uint8)
    scales = g.numbers.uniform(0.5, 1, width) / 2**bits
    sizes = {"K": 32, "N": width, "bits": bits, "block_size": 32}
    shapes = [(*x.shape[:-1], width)]
    return g.MatMulNBits(x, packed, scales, domain="com.microsoft", shapes=shapes, **sizes)


def _quantize_and_back(g, x):
    step, zero = g.pick(0.031, 0.047), np.uint8(g.pick(0, 120, 128))
    return g.DequantizeLinear(g.QuantizeLinear(x, step, zero), g.near(step, 0.04), zero)


@motif(2, 3, 4)
def quantized_layer(g, x):
    is_image = x.rank == 4
    x = with_known_size(g, x, 1 if is_image else -1)
    shape = (4, x.shape[1], 3, 3) if is_image else (x.shape[-1], 4)
    # Within 7 bits, onnxruntime's sums are exact on every processor.
    weight = g.numbers.integers(-63, 64, shape, np.int8)
    if not is_image and g.chance(0.4):
        quantized, step, zero = g.DynamicQuantizeLinear(x, outputs=3)
        sums = g.Cast(g.MatMulInteger(quantized, weight, zero), to=TensorProto.FLOAT)
        y = g.Mul(sums, g.Mul(step, 0.01))
        return g.Add(y, along(g, y, -1, role="bias"))
    steps = g.numbers.uniform(0.004, 0.01, g.pick((), (4,)))
    weight = g.DequantizeLinear(weight, steps, axis=0 if is_image else 1)
    x = _quantize_and_back(g, x)
    y = g.Conv(x, weight, pads=[1] * 4) if is_image else g.MatMul(x, weight)
    return _quantize_and_back(g, g.Relu(y) if g.chance(0.5) else y)
