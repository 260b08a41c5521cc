"""Made-up inputs."""

import numpy as np
import onnx
import pytest

from onnx2torch_bridge.errors import InputError
from onnx2torch_bridge.passes.interface import declared_signature
from onnx2torch_bridge.passes.samples import candidates
from onnx2torch_bridge.validation.reference import read_flat
from onnx2torch_bridge.validation.verification import verify
from tests.data_sets import parsed


def made_up(inputs, body="y = Constant<value_int=0>()", **options):
    graph = read_flat(parsed(inputs, body)).graph
    return next(candidates(declared_signature(graph), graph, **options))


def shapes(feeds):
    return {name: list(value.shape) for name, value in feeds.items()}


@pytest.mark.parametrize(
    ("dims", "expected"),
    [
        ({}, {"a": [2, 64], "b": [2, 3, 64], "state": [4, 2, 8]}),
        ({"batch": 5, "t": 7}, {"a": [5, 7], "b": [5, 3, 64], "state": [4, 5, 8]}),
        ({"a": (3, 9), "b": (3, 3, 1)}, {"a": [3, 9], "b": [3, 3, 1], "state": [4, 3, 8]}),
    ],
)
def test_sizes(dims, expected):
    inputs = "float[n, t] a, float[?, 3, ?] b, float[4, ?, 8] state"
    assert shapes(made_up(inputs, dims=dims)) == expected


def test_given_inputs_are_cast_and_settle_the_symbols_of_the_rest():
    feeds = made_up(
        "int64[n, t] ids, int64[n, t] mask, int64[n] lengths", given={"ids": [[1.0] * 5]}
    )
    assert feeds["ids"].dtype == np.int64
    assert feeds["mask"].tolist() == [[1] * 5]
    assert feeds["lengths"].tolist() == [5]


def test_a_decoder_gets_positions_and_a_mask_that_covers_its_cache():
    inputs = "int64[n, seq] position_ids, int64[n, total_seq] mask, float[n, past_seq, 4] cache"
    feeds = made_up(inputs, dims={"seq": 3, "past_seq": 2})
    assert shapes(feeds) == {"position_ids": [2, 3], "mask": [2, 5], "cache": [2, 2, 4]}
    assert feeds["position_ids"][1].tolist() == [0, 1, 2]
    assert shapes(made_up(inputs))["cache"] == [2, 0, 4]


def test_indices_cover_the_smallest_table_that_they_feed():
    body = """
        large = Constant<value_floats=[1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]>()
        small = Constant<value=float[5] {1, 2, 3, 4, 5}>()
        wide = Cast<to=7>(ids) a = Gather(large, wide) b = Gather(small, wide) y = Add(a, b)"""
    assert set(made_up("int32[200] ids", body)["ids"]) == set(range(5))


def test_a_scalar_takes_a_value_that_it_is_compared_with():
    body = "k = Constant<value_int=16000>() y = Equal(rate, k)"
    assert made_up("int64 rate", body)["rate"] == 16000
    assert set(made_up("int64[99] rate", body)["rate"]) == {0, 1}


def test_the_seed_decides_the_values():
    first, again, other = (made_up("float[9] x", seed=seed)["x"] for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).all()


def test_other_sizes_are_tried_until_the_model_accepts_one():
    model = parsed("float[n, t] x", "s = Constant<value_ints=[1, 7, -1]>() y = Reshape(x, s)")
    report = verify(model)
    assert report.matches and "x [2, 224]" in report.notes[0]
    with pytest.raises(
        InputError, match=r"--dim.*x \[2, 5\]: onnxruntime failed.*Reshape"
    ) as caught:
        verify(model, dims={"t": 5})
    assert ".cc" not in str(caught.value) and ".h:" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"tt": 3}}, "no open size 'tt'"),
        ({"dims": {"t": -1}}, "negative"),
        ({"dims": {"x": (1, 2, 3)}}, r"not \[1, 2, 3\]"),
        ({"dims": {"t": 10**17}}, "too large"),
        ({"given": {"z": 1}}, "no input 'z'"),
        ({"given": {"x": [1.0]}}, "has the shape"),
        ({"seed": -1}, "negative"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        made_up("float[n, t] x", **options)


def test_an_input_of_unknown_rank_needs_a_shape():
    model = parsed("float[2] x", "y = Relu(x)")
    model.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("x", 1, None))
    with pytest.raises(InputError, match="No value can be made up"):
        verify(model)
    assert verify(model, dims={"x": (2, 3)}).matches
