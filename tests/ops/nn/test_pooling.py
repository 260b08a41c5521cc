import numpy as np
import pytest

import onnx2torch_bridge as bridge
from tests.helpers import (
    assert_matches_onnxruntime,
    assert_same,
    floats,
    ints,
    node_model,
    run_bridge,
    run_onnxruntime,
)
from tests.ops import window_spec

WINDOW = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [2, 0, 1, 1]}
VERSIONS = {"MaxPool": (7, 8, 10, 11, 12), "AveragePool": (7, 10, 11, 19), "LpPool": (7, 11, 18)}


@pytest.mark.parametrize(("op_type", "opset"), [(o, v) for o in VERSIONS for v in VERSIONS[o]])
def test_old_versions(op_type, opset):
    assert_matches_onnxruntime(*node_model(op_type, [floats(2, 3, 6, 5)], WINDOW, opset=opset))


def test_average_pool_1_leaves_out_the_padding():
    x = floats(2, 3, 6, 5)
    model, feeds = node_model("AveragePool", [x], WINDOW, opset=1)
    assert_same(run_bridge(model, feeds), window_spec.average_pool(WINDOW, x))


@pytest.mark.parametrize("p", [{}, {"p": 3.0}, {"p": 1.5}])
def test_the_exponent_was_a_float_at_opset_1(p):
    x = floats(2, 3, 6, 5)
    pooled = run_bridge(*node_model("LpPool", [x], WINDOW | p, opset=1))
    assert_same(pooled, window_spec.lp_pool(WINDOW | p, x))
    whole = run_bridge(*node_model("GlobalLpPool", [x], p, opset=1))
    assert_same(whole, window_spec.lp_pool({"kernel_shape": [6, 5]} | p, x))


@pytest.mark.parametrize("op_type", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
@pytest.mark.parametrize("shape", [(2, 3, 5), (2, 3, 4, 5), (1, 2, 3, 1, 2), (0, 3, 4, 5)])
def test_global_pools(op_type, shape):
    assert_matches_onnxruntime(*node_model(op_type, [floats(*shape)]))


@pytest.mark.parametrize("op_type", VERSIONS)
@pytest.mark.parametrize("attributes", [WINDOW, {"kernel_shape": [2, 2]}])
def test_an_empty_batch(op_type, attributes):
    outputs = 2 if op_type == "MaxPool" else 1
    x = floats(0, 3, 6, 5)
    assert_matches_onnxruntime(*node_model(op_type, [x], attributes, outputs=outputs))


@pytest.mark.parametrize("op_type", VERSIONS)
def test_ceil_mode_keeps_one_window_on_an_input_smaller_than_the_kernel(op_type):
    attributes = {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}
    assert_matches_onnxruntime(*node_model(op_type, [floats(1, 2, 2, 5)], attributes))


@pytest.mark.parametrize("op_type", VERSIONS)
@pytest.mark.parametrize("ceil_mode", [0, 1])
def test_an_input_too_small_for_a_window_gives_an_empty_result(op_type, ceil_mode):
    attributes = {"kernel_shape": [4, 2], "strides": [2, 2], "ceil_mode": ceil_mode}
    x, outputs = floats(1, 2, 2, 5), 2 if op_type == "MaxPool" else 1
    assert_matches_onnxruntime(*node_model(op_type, [x], attributes, outputs=outputs))


def test_same_windows_that_need_less_than_the_input_are_centred():
    attributes = {"kernel_shape": [1], "strides": [3], "auto_pad": "SAME_UPPER"}
    model, feeds = node_model("MaxPool", [floats(1, 1, 6)], attributes, outputs=2)
    assert run_bridge(model, feeds)[1].tolist() == [[[1, 4]]]
    assert_matches_onnxruntime(model, feeds)


def test_a_window_of_padding_alone_has_no_index():
    attributes = {"kernel_shape": [2], "pads": [2, 2]}
    x = np.ones((1, 1, 1), np.float32)
    y, indices = run_bridge(*node_model("MaxPool", [x], attributes, outputs=2))
    assert (y.tolist(), indices.tolist()) == ([[[-np.inf, 1, 1, -np.inf]]], [[[-1, 0, 0, -1]]])


@pytest.mark.parametrize("pads", [{}, {"pads": [0, 0]}])
@pytest.mark.parametrize("dilation", [1, 2])
def test_what_ceil_mode_adds_is_not_counted_as_padding(pads, dilation):
    """onnx.reference counts it. But it is no pad, and onnxruntime and torch leave it out."""
    attributes = {"kernel_shape": [3], "strides": [2], "dilations": [dilation], **pads}
    attributes |= {"ceil_mode": 1, "count_include_pad": 1}
    model, feeds = node_model("AveragePool", [np.ones((1, 1, 8), np.float32)], attributes)
    assert (run_bridge(model, feeds)[0] == 1).all()
    assert_matches_onnxruntime(model, feeds)


@pytest.mark.parametrize(("dtype", "lowest"), [("float32", -np.inf), ("int8", -128), ("uint8", 0)])
def test_padding_never_wins_a_max_pool(dtype, lowest):
    attributes = {"kernel_shape": [2], "dilations": [2], "pads": [2, 1]}
    x = np.full((1, 2, 3), lowest, dtype)
    y, indices = run_bridge(*node_model("MaxPool", [x], attributes, outputs=2))
    assert_same(y, np.full((1, 2, 4), lowest, dtype))
    assert indices.tolist() == [[[0, 1, 0, 1], [3, 4, 3, 4]]]


@pytest.mark.parametrize(
    ("op_type", "attributes", "message"),
    [
        ("MaxPool", {}, "kernel_shape"),
        ("MaxPool", {"kernel_shape": [0, 2]}, "positive"),
        ("MaxPool", {"kernel_shape": [2, 2, 2]}, "rank 4"),
        ("MaxPool", WINDOW | {"storage_order": 2}, "storage_order"),
        ("AveragePool", WINDOW | {"strides": [0, 1]}, "strides"),
        ("LpPool", WINDOW | {"p": 0}, "p is 0"),
    ],
)
def test_malformed_nodes_are_refused(op_type, attributes, message):
    with pytest.raises(bridge.BridgeError, match=message):
        run_bridge(*node_model(op_type, [floats(1, 2, 4, 4)], attributes))


@pytest.mark.parametrize(
    ("sizes", "attributes", "with_shape"),
    [
        ([8], {"kernel_shape": [2], "strides": [2]}, False),
        ([5, 7], {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}, False),
        ([5, 7], {"kernel_shape": [2, 2], "strides": [2, 2]}, True),
        ([3, 4, 3], {"kernel_shape": [2, 2, 2]}, False),
    ],
)
@pytest.mark.parametrize("opset", [9, 22])
def test_max_unpool_puts_the_maxima_back(sizes, attributes, with_shape, opset):
    x = floats(2, 3, *sizes)
    y, indices = run_onnxruntime(*node_model("MaxPool", [x], attributes, outputs=2))
    expected = np.zeros_like(x)
    expected.flat[indices] = x.flat[indices]
    inputs = [y, indices, ints(*x.shape)][: 2 + with_shape]
    assert_same(run_bridge(*node_model("MaxUnpool", inputs, attributes, opset=opset)), [expected])


def test_max_unpool_keeps_the_later_of_two_values():
    inputs = [floats(1, 1, 3), ints(1, 1, 0).reshape(1, 1, 3)]
    assert_matches_onnxruntime(*node_model("MaxUnpool", inputs, {"kernel_shape": [2]}))


@pytest.mark.parametrize("index", [-1, 4])
def test_max_unpool_refuses_an_index_outside_the_output(index):
    inputs = [floats(1, 1, 3), ints(0, 1, index).reshape(1, 1, 3)]
    with pytest.raises(bridge.BridgeError, match="out of bounds"):
        run_bridge(*node_model("MaxUnpool", inputs, {"kernel_shape": [2]}))


def col2im(image, block, attributes, values):
    blocks = window_spec.lp_pool(attributes | {"kernel_shape": block}, floats(1, 1, *image))[0].size
    columns = values(2, 3 * np.prod(block), blocks)
    return node_model("Col2Im", [columns, ints(*image), ints(*block)], attributes, constant=(2,))


@pytest.mark.parametrize(
    ("image", "block", "attributes"),
    [
        ([7], [3], {"pads": [2, 1], "strides": [2]}),
        ([5, 6], [2, 3], {"pads": [0, 2, 1, 0], "strides": [2, 1], "dilations": [1, 2]}),
        ([3, 4, 5], [2, 2, 2], {"strides": [1, 2, 3]}),
    ],
)
def test_col2im(image, block, attributes):
    assert_matches_onnxruntime(*col2im(image, block, attributes, floats))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "uint16", "uint64", "int64", "complex64"])
def test_col2im_adds_up_every_type(dtype):
    (overlaps,) = run_onnxruntime(*col2im([4, 4], [2, 3], {}, lambda *s: np.ones(s, np.float32)))
    summed = run_bridge(*col2im([4, 4], [2, 3], {}, lambda *s: np.ones(s, dtype)))
    assert_same(summed, [overlaps.astype(dtype)])


@pytest.mark.parametrize("size", [(6, 6), (6, 15), (1, 3), (16, 2)])
@pytest.mark.parametrize(
    "attributes",
    [{}, {"pads": [1, 0, 0, 2]}, {"pads": [1, 1, 1, 1]}, {"dilations": [1, 2], "strides": [7, 13]}],
)
@pytest.mark.parametrize(
    ("op_type", "extra"),
    [
        ("MaxPool", {}),
        ("MaxPool", {"storage_order": 1}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1}),
        ("LpPool", {}),
    ],
)
def test_a_window_is_kept_if_less_than_a_stride_is_missing(op_type, extra, attributes, size):
    attributes = {"kernel_shape": [7, 7], "strides": [7, 7], **attributes, **extra}
    outputs = 2 if "storage_order" in extra else 1
    model, feeds = node_model(op_type, [floats(2, 2, *size)], attributes, outputs=outputs)
    assert run_bridge(model, feeds)[0].size
    assert_matches_onnxruntime(model, feeds)


@pytest.mark.parametrize("count_include_pad", [0, 1])
def test_a_quantised_pool_keeps_that_window_too(count_include_pad):
    x = np.random.default_rng(0).integers(0, 255, (1, 2, 6, 6), np.uint8)
    inputs = [x, np.float32(0.1), np.uint8(3), np.float32(0.07), np.uint8(5)]
    attributes = {"kernel_shape": [7, 7], "strides": [7, 7], "count_include_pad": count_include_pad}
    assert_matches_onnxruntime(
        *node_model("QLinearAveragePool", inputs, attributes, domain="com.microsoft")
    )
