"""A model's interface: inspect, signature and bind."""

import onnx
import pytest
import torch

import onnx2torch_bridge as bridge
from onnx2torch_bridge.errors import InputError
from tests.helpers import MINILM, hub_file, shared


def parsed(graph):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> g {graph}')


@pytest.fixture(params=[bridge.inspect, bridge.convert], ids=["inspect", "convert"])
def signature_of(request):
    return lambda source: request.param(source).signature


def test_types_read_as_text(signature_of):
    signature = signature_of(shared("models/vespa-dynamic/model.onnx"))
    assert {name: str(kind) for name, kind in signature.inputs.items()} == {
        "query_tensor": "float32[batch, 4]",
        "attribute_tensor": "float32[4, 1]",
        "bias_tensor": "float32[batch, ?]",
    }
    assert list(signature.outputs) == ["output"]


def test_bind_infers_what_the_file_leaves_open(signature_of):
    signature = signature_of(shared("models/vespa-guess-batch/model.onnx"))
    assert signature.bind({"in1": [3], "in2": [3]}) == {"out": (3,)}
    assert signature.bind({"in1": [1], "in2": [5]}) == {"out": (5,)}
    with pytest.raises(InputError, match="Add"):
        signature.bind({"in1": [3], "in2": [4]})


def test_unknown_sizes_match_anything(signature_of):
    signature = signature_of(shared("models/ppocr-v2-cls/model.onnx"))
    assert str(signature.inputs["x"]) == "float32[?, 3, ?, ?]"
    assert list(signature.bind({"x": (5, 3, 48, 192)}).values()) == [(5, 2)]


def test_bind_follows_branches_that_depend_on_data(signature_of):
    signature = signature_of(shared("models/silero-vad/model.onnx"))
    shapes = signature.bind({"input": (3, 576), "state": (2, 3, 128), "sr": ()})
    assert shapes == {"output": (3, 1), "stateN": (2, 3, 128)}


def test_bind_follows_computed_reshapes():
    signature = bridge.inspect(hub_file(MINILM)).signature
    shapes = signature.bind(dict.fromkeys(signature.inputs, (2, 9)))
    assert shapes == {"last_hidden_state": (2, 9, 384)}


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"a": (2, 5), "b": (2,)}, r"'a' must be float32\[n, 4\], but is \[2, 5\]"),
        ({"a": (2,), "b": (2,)}, "'a' must be"),
        ({"a": (2, 4), "b": (3,)}, "size 3 for 'n', which is already 2"),
        ({"a": (2, 4)}, "'b'.*missing"),
        ({"a": (2, 4), "b": (2,), "c": ()}, "no input 'c'"),
    ],
)
def test_bind_refuses_shapes_that_do_not_fit(shapes, message):
    model = parsed("(float[n,4] a, float[n] b) => (y, z) { y = Relu(a) z = Relu(b) }")
    with pytest.raises(InputError, match=message):
        bridge.inspect(model).signature.bind(shapes)


def test_calls_do_not_enforce_symbols():
    model = parsed("(float[n] a, float[n] b) => (y) { y = Concat<axis=0>(a, b) }")
    assert bridge.convert(model)(torch.ones(2), torch.ones(3)).shape == (5,)


def test_a_wrong_declaration_is_corrected(signature_of):
    signature = signature_of(parsed("(float[n,4] x) => (float[1,7] y) { y = Relu(x) }"))
    assert str(signature.outputs["y"]) == "float32[n, 4]"
    assert signature.bind({"x": (6, 4)}) == {"y": (6, 4)}


def test_a_size_that_depends_on_data_is_unknown_whatever_the_file_says(signature_of):
    signature = signature_of(parsed("(float[n,4] x) => (int64[2,100] y) { y = NonZero(x) }"))
    assert signature.bind({"x": (6, 4)}) == {"y": (2, None)}


def test_bind_works_on_a_module_that_has_been_cast():
    module = bridge.convert(shared("zoo/super-resolution-10/model.onnx")).double()
    assert module.signature.bind({"input": (2, 1, 224, 224)}) == {"output": (2, 1, 672, 672)}
