"""A file as users really save it gives the same result as a clean one."""

import os
import pickle

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from onnx import TensorProto, helper

import onnx2torch_bridge as bridge
from tests.helpers import assert_same, floats, make_model, run_bridge

X, W, G = floats(2, 64), floats(64, 80, seed=1), floats(80, seed=2)
EXPECTED = np.maximum(X @ W, 0) * G


def clean(x="x", w="w", g="g", h="h", y="y", names=("", "", "")):
    nodes = [
        helper.make_node("MatMul", [x, w], [h], names[0]),
        helper.make_node("Relu", [h], ["rectified"], names[1]),
        helper.make_node("Mul", ["rectified", g], [y], names[2]),
    ]
    return make_model(nodes, {x: X}, [y], {w: W, g: G})


def check(source, **options):
    module = bridge.convert(source, **options)
    assert_same(module(torch.from_numpy(X)).detach().numpy(), EXPECTED)
    return module


NAMES = [
    *("a.b.c", "/a//b/", "a'b\"c", "a\nb", "重み", "１２", "class", "self", "None", "graph"),  # noqa: RUF001
    *("training", "forward", "signature", "_modules", "__class__", "torch", "getattr", "input"),
    *(
        "0",
        "007",
        ".",
        " ",
        "x" * 5000,
        "a/" * 500,
        "linear",
        "linear.weight",
        "linear.weight.bias",
    ),
    *("code.weight", "__import__('os').abort()", "x):\n import os; os.abort()\ndef f(x", "*args"),
]


@pytest.mark.parametrize("name", NAMES, ids=range(len(NAMES)))
def test_any_name_in_any_place(name):
    for place in ("w", "g", "h", "y"):
        check(clean(**{place: name}))
    check(clean(names=(name, f"{name}/{name}", f"/{name}/{name}/{name}")))
    module = pickle.loads(pickle.dumps(check(clean(x=name, names=(name, name, name)))))
    keyword = "self_" if name == "self" else name
    assert_same(run_bridge(clean(x=name), {name: X}), [EXPECTED])
    assert_same(module(**{keyword: torch.from_numpy(X)}).detach().numpy(), EXPECTED)


def test_input_names_that_look_alike_stay_apart():
    names = ["input", "input_", "input_1", "input.1", "input/1", "sub", "input_2"]
    feeds = {name: floats(2, seed=seed) for seed, name in enumerate(names)}
    nodes = [helper.make_node("Sub", [name, "sub"], [f"out {name}"]) for name in names]
    model = make_model(nodes, feeds, [node.output[0] for node in nodes])
    assert_same(run_bridge(model, feeds), [feeds[name] - feeds["sub"] for name in names])


def test_inputs_and_weights_as_outputs_and_an_output_listed_twice():
    model = clean()
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in ("x", "w", "y"))
    assert_same(run_bridge(model, [X]), [EXPECTED, X, W, EXPECTED])


def unsorted(model):
    model.graph.node.reverse()


def weights_listed_as_inputs(model):
    model.graph.input.insert(0, helper.make_tensor_value_info("w", TensorProto.FLOAT, W.shape))


def negative_dimension(model):
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1


def stale_value_info(model):
    for name in ("h", "w", "gone"):
        model.graph.value_info.append(helper.make_tensor_value_info(name, TensorProto.INT8, [1]))


def unused_domains(model):
    model.opset_import.extend(
        [helper.make_opsetid("com.acme", 7), helper.make_opsetid("ai.onnx.ml", 99)]
    )


def default_domain_spelled_out(model):
    for holder in (model.opset_import[0], *model.graph.node):
        holder.domain = "ai.onnx"


def typed_fields(model):
    for tensor, array in zip(model.graph.initializer, (W, G), strict=True):
        tensor.CopyFrom(helper.make_tensor(tensor.name, TensorProto.FLOAT, array.shape, array))


@pytest.mark.parametrize(
    "untidy",
    [
        *(unsorted, weights_listed_as_inputs, negative_dimension, stale_value_info),
        *(unused_domains, default_domain_spelled_out, typed_fields),
    ],
)
def test_untidy_graphs(untidy):
    model = clean()
    untidy(model)
    for source in (model, model.SerializeToString(), ir.from_proto(model)):
        module = check(source)
        assert list(module.signature.inputs) == ["x"] and len(list(module.parameters())) == 2


@pytest.mark.parametrize("name", ["M.ONNX", "model", "model.json", "modèle à moi.bin"])
@pytest.mark.parametrize("form", ["protobuf", "json", "textproto", "onnxtxt"])
@pytest.mark.filterwarnings("ignore:The onnxtxt format")
def test_any_form_under_any_name(form, name, tmp_path):
    onnx.save(clean(), tmp_path / name, format=form)
    check(tmp_path / name)


def test_text_saved_by_a_windows_editor(tmp_path):
    text = onnx.serialization.registry.get("json").serialize_proto(clean())
    (tmp_path / "m.json").write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"))
    check(tmp_path / "m.json")


def test_a_read_only_folder(tmp_path):
    onnx.save(clean(), tmp_path / "m.onnx", save_as_external_data=True, location="data")
    for path in (*tmp_path.iterdir(), tmp_path):
        path.chmod(0o555)
    try:
        check(tmp_path / "m.onnx", mmap=True)
        assert sorted(os.listdir(tmp_path)) == ["data", "m.onnx"]
    finally:
        tmp_path.chmod(0o755)
