"""Attributes drawn at random, judged by onnxruntime, onnx.reference and the spec.

Where the two oracles agree, we must agree with them. Each has faults, and refuses some valid
nodes, so where they differ the spec decides, as window_spec.py works it out.
"""

import warnings

import numpy as np
import pytest

from onnx2torch_bridge.compare import compare
from tests.helpers import TIGHT, node_model, run_bridge, run_onnxruntime, run_reference
from tests.ops import window_spec

DRAWS = 150


def numbers(rng, low, high, count):
    return rng.integers(low, high + 1, count).tolist()


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def draw_window(rng):
    """The attributes, and sizes of input that at least one window fits."""
    rank = int(rng.choice([1, 2, 3], p=[0.4, 0.45, 0.15]))
    widest = 5 - rank
    attributes = {"kernel_shape": numbers(rng, 1, widest, rank)}
    if rng.random() < 0.7:
        attributes["strides"] = numbers(rng, 1, 3, rank)
    if rng.random() < 0.4:
        attributes["dilations"] = numbers(rng, 1, widest - 1 + rank // 3, rank)
    kernel = np.array(attributes["kernel_shape"])
    extents = (kernel - 1) * attributes.get("dilations", 1) + 1
    smallest = extents
    match rng.choice(["none", "even", "uneven", "uneven", "VALID", "SAME_UPPER", "SAME_LOWER"]):
        case "even" | "uneven" as kind:
            begins, ends = rng.integers(0, extents + (rng.random() < 0.2), (2, rank))
            ends = begins if kind == "even" else ends
            attributes["pads"] = [*begins.tolist(), *ends.tolist()]
            smallest = np.maximum(extents - begins - ends, 1)
        case "VALID" | "SAME_UPPER" | "SAME_LOWER" as kind:
            attributes["auto_pad"] = str(kind)
            smallest = extents if kind == "VALID" else 1
    return attributes, (smallest + rng.integers(0, 7 - rank, rank)).tolist()


def draw_weights(rng, attributes, transposed):
    groups, per_group, filters = numbers(rng, 1, 2, 3)
    if groups > 1:
        attributes["group"] = groups
    kernel = attributes.pop("kernel_shape") if rng.random() < 0.3 else attributes["kernel_shape"]
    shape = (groups * per_group, filters) if transposed else (groups * filters, per_group)
    bias = normal(rng, groups * filters) if rng.random() < 0.6 else None
    return groups * per_group, normal(rng, *shape, *kernel), bias


def draw_conv(rng):
    attributes, sizes = draw_window(rng)
    channels, w, b = draw_weights(rng, attributes, transposed=False)
    return attributes, [normal(rng, rng.integers(1, 3), channels, *sizes), w, b]


def draw_conv_transpose(rng):
    attributes, sizes = draw_window(rng)
    sizes = np.minimum(sizes, 6 - len(sizes))
    strides, dilations = (np.array(attributes.get(name, 1)) for name in ("strides", "dilations"))
    full = (sizes - 1) * strides + (np.array(attributes["kernel_shape"]) - 1) * dilations + 1
    if rng.random() < 0.4:
        limits = np.maximum(strides, dilations)
        attributes["output_padding"] = rng.integers(0, limits, len(sizes)).tolist()
    if rng.random() < 0.3:
        attributes["output_shape"] = np.maximum(full + numbers(rng, -3, 2, len(sizes)), 1).tolist()
    elif (np.reshape(attributes.get("pads", [0, 0]), (2, -1)).sum(0) >= full).any():
        return draw_conv_transpose(rng)
    channels, w, b = draw_weights(rng, attributes, transposed=True)
    return attributes, [normal(rng, rng.integers(1, 3), channels, *sizes), w, b]


def draw_pool(rng, **choices):
    attributes, sizes = draw_window(rng)
    attributes |= {name: int(rng.choice(values)) for name, values in choices.items()}
    attributes["ceil_mode"] = int(rng.random() < 0.4)
    x = normal(rng, *numbers(rng, 1, 2, 2), *sizes)
    if not window_spec.every_window_has_data(attributes, x):
        return draw_pool(rng, **choices)
    return attributes, [x]


def draw_max_pool(rng):
    attributes, (x,) = draw_pool(rng, storage_order=(0, 1))
    match rng.choice(["float", "negative", "infinite", "int8", "uint8"]):
        case "negative":
            x = -abs(x)
        case "infinite":
            x[x < 0.7] = -np.inf
        case "int8" | "uint8" as dtype:
            x = (np.maximum(x * 20, 0) + np.iinfo(dtype).min).astype(dtype)
    return attributes, [x]


def draw_pad(rng):
    mode = str(rng.choice(["constant", "reflect", "edge", "wrap"]))
    rank = int(rng.integers(1, 7))
    dtype = rng.choice(["float32", "float32", "float64", "int32", "int64", "uint8"])
    data = abs(normal(rng, *numbers(rng, 1, 4 if rank < 5 else 2, rank)) * 30).astype(dtype)
    axes = rng.permutation(rank)[: rng.integers(1, rank + 1)] if rng.random() < 0.4 else None
    sizes = np.array(data.shape if axes is None else np.take(data.shape, axes))
    pads = rng.integers(0, sizes * (3 if rng.random() < 0.3 else 1), (2, len(sizes)))
    pads[:, rng.random(len(sizes)) < 0.4] = 0
    if rng.random() < 0.4:
        cropped = rng.random(pads.shape) < 0.4
        pads = np.where(cropped, -rng.integers(0, (sizes + 1) // 2, pads.shape), pads)
    if axes is not None:
        axes = axes - rank * rng.integers(0, 2, len(axes))
    value = np.array(rng.integers(1, 9), dtype) if rng.random() < 0.5 else None
    return {"mode": mode}, [data, pads.reshape(-1), value, axes]


OPERATORS = {
    "Conv": (draw_conv, window_spec.conv),
    "ConvTranspose": (draw_conv_transpose, window_spec.conv_transpose),
    "MaxPool": (draw_max_pool, window_spec.max_pool),
    "AveragePool": (lambda rng: draw_pool(rng, count_include_pad=(0, 1)), window_spec.average_pool),
    "LpPool": (lambda rng: draw_pool(rng, p=(1, 2, 3)), window_spec.lp_pool),
    "Pad": (draw_pad, window_spec.pad),
}


def draw(op_type, seed):
    rng = np.random.default_rng(seed)
    draw_node, work_out = OPERATORS[op_type]
    attributes, inputs = draw_node(rng)
    while inputs[-1] is None:
        inputs.pop()
    outputs = int(rng.integers(1, 3)) if op_type == "MaxPool" else 1
    model, feeds = node_model(
        op_type,
        inputs,
        attributes,
        outputs=outputs,
        constant=(1, 2, 3) if rng.random() < 0.6 else (),
        dynamic=rng.random() < 0.5,
        opset=22,
    )
    return model, feeds, work_out(attributes, *inputs)[:outputs]


def answer(oracle, model, feeds):
    try:
        with warnings.catch_warnings(action="ignore"):
            return oracle(model, feeds)
    except Exception:  # An oracle that cannot run the node has no say.
        return None


def agree(a, b):
    return a is not None and b is not None and compare(a, b, TIGHT).matches


def is_dilated_same_pool(node):
    """onnxruntime pads these as if undilated, and onnx.reference has other faults in SAME_LOWER.

    Now and then the two happen to give the same answer, which the spec rules out.
    """
    given = {attribute.name: attribute for attribute in node.attribute}
    is_lower = "auto_pad" in given and given["auto_pad"].s == b"SAME_LOWER"
    return node.op_type == "MaxPool" and is_lower and "dilations" in given


@pytest.mark.parametrize("op_type", OPERATORS)
def test_random_attributes(op_type):
    confirmed = 0
    for seed in range(DRAWS):
        model, feeds, by_spec = draw(op_type, seed)
        ours = run_bridge(model, feeds)
        runtime, reference = (answer(o, model, feeds) for o in (run_onnxruntime, run_reference))
        is_settled = agree(runtime, reference) and not is_dilated_same_pool(model.graph.node[0])
        expected = runtime if is_settled else by_spec
        assert agree(ours, expected), f"seed {seed}: {model.graph.node[0]}"
        confirmed += agree(ours, runtime) or agree(ours, reference)
    # Or else the spec's formulas would be judging alone.
    assert confirmed > 0.8 * DRAWS
