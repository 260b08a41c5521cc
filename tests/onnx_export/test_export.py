"""A converted module writes itself back to ONNX."""

from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from onnx.helper import make_function, make_node, make_opsetid
from torch import nn

import onnx2torch_bridge as bridge
from onnx2torch_bridge.compare import Tolerance
from onnx2torch_bridge.errors import ExportError
from tests.helpers import (
    TIGHT,
    assert_same,
    floats,
    ints,
    make_model,
    node_model,
    run_bridge,
    run_onnxruntime,
)
from tests.lowering.test_host import RESHAPES, model_of

X, W, B = floats(2, 4), floats(4, 300, seed=1), floats(300, seed=2)
IMAGE = floats(2, 4, 6, 7)


def dense(opset=13):
    nodes = [
        make_node("MatMul", ["x:0", "w"], ["h"], "/fc/MatMul"),
        make_node("Add", ["h", "b"], ["y/z"], "/fc/Add"),
    ]
    model = make_model(nodes, {"x:0": X}, [], {"w": W, "b": B}, opset=opset)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    model.graph.output.append(onnx.helper.make_tensor_value_info("y/z", 1, ["rows", 300]))
    return model


def operators(model):
    return Counter(node.op_type for node in model.graph.node)


def check(module, feeds, tolerance=TIGHT, **options):
    """Exports the module, and compares it in onnxruntime."""
    exported = bridge.export(module, **options)
    onnx.checker.check_model(exported, full_check=True)
    with torch.no_grad():
        results = module(*map(torch.from_numpy, feeds.values()))
    results = results if isinstance(results, tuple) else (results,)
    assert_same(run_onnxruntime(exported, feeds), [r.numpy() for r in results], tolerance)
    return exported


def test_the_interface_and_the_metadata_survive():
    model = dense()
    model.doc_string, model.model_version, model.producer_name = "Adds up.", 3, "someone"
    onnx.helper.set_model_props(model, {"labels": "cat,dog"})
    exported = check(bridge.convert(model), {"x:0": floats(5, 4)})
    for field in ("doc_string", "model_version", "producer_name", "metadata_props", "opset_import"):
        assert getattr(exported, field) == getattr(model, field)
    assert exported.graph.input == model.graph.input and exported.graph.output == model.graph.output
    assert operators(exported) == {"MatMul": 1, "Add": 1}
    assert list(bridge.convert(exported).state_dict()) == ["fc.weight", "fc.bias"]


def test_the_weights_are_written_as_they_are_now():
    module = bridge.convert(dense()).train()
    module(torch.from_numpy(X)).square().sum().backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    exported = check(module, {"x:0": X})
    assert not np.allclose(run_onnxruntime(exported, {"x:0": X})[0], X @ W + B)
    assert module.training


def test_tied_weights_are_written_once():
    nodes = [
        make_node("Gather", ["table", "x"], ["e"]),
        make_node("Transpose", ["table"], ["t"]),
        make_node("MatMul", ["e", "t"], ["y"]),
    ]
    feeds = {"x": ints(0, -1)}
    exported = check(bridge.convert(make_model(nodes, feeds, ["y"], {"table": W})), feeds)
    assert operators(exported) == {"Gather": 1, "Transpose": 1, "MatMul": 1}
    assert len(exported.graph.initializer) == 1


def test_inputs_and_weights_as_outputs_and_an_output_listed_twice():
    model = dense()
    weight = onnx.helper.make_tensor_value_info("b", 1, B.shape)
    model.graph.output.extend([model.graph.input[0], weight, model.graph.output[0]])
    exported = check(bridge.convert(model), {"x:0": X})
    assert [value.name for value in exported.graph.output] == ["y/z", "x:0", "b", "y/z"]


def test_a_new_head_changes_the_declared_output():
    module = bridge.convert(dense())
    module.fc = nn.Sequential(module.fc, nn.GELU(), nn.Dropout(), nn.Linear(300, 5)).eval()
    exported = check(module, {"x:0": X})
    assert str(bridge.inspect(exported).signature.outputs["y/z"]) == "float32[rows, 5]"
    assert exported.graph.output[0].type.tensor_type.shape.dim[1].dim_value == 5


LAYERS = [
    *(nn.Identity(), nn.ReLU(), nn.Sigmoid(), nn.Tanh(), nn.SiLU(), nn.ELU(2), nn.LeakyReLU(0.3)),
    *(nn.GELU(), nn.GELU("tanh"), nn.Softmax(1), nn.LogSoftmax(-1), nn.Flatten(), nn.Dropout()),
    *(nn.Linear(7, 3), nn.Linear(7, 3, bias=False), nn.LayerNorm([6, 7]), nn.RMSNorm(7, 1e-3)),
    *(nn.BatchNorm2d(4), nn.BatchNorm2d(4, affine=False), nn.InstanceNorm2d(4, affine=True)),
    nn.GroupNorm(2, 4),
    nn.Conv2d(4, 6, (3, 2), stride=2, padding=(2, 1), dilation=(1, 2), groups=2),
    nn.Conv2d(4, 2, (2, 5), padding="same"),
    nn.ConvTranspose2d(4, 2, 3, stride=2, padding=(1, 0), output_padding=1),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("opset", [11, 17, 23])
@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: type(layer).__name__)
def test_stock_layers_write_themselves(layer, opset):
    model, feeds = node_model("Abs", [IMAGE], opset=opset)
    module = bridge.convert(model)
    module.abs = layer.eval()
    with torch.no_grad():
        for tensor in layer.state_dict().values():
            if tensor.is_floating_point():
                tensor.uniform_(0.5, 1.5)
    check(module, feeds)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def look_alike(module):
    module.fc = Doubled(4, 300)


def hook(module):
    module.fc.register_forward_hook(lambda layer, args, result: result + 1)


def graph_edit(module):
    output = module.graph.output_node()
    with module.graph.inserting_before(output):
        output.args = (module.graph.call_function(torch.sin, output.args),)
    module.recompile()


@pytest.mark.parametrize("edit", [look_alike, hook, graph_edit])
def test_any_other_edit_is_traced_and_never_lost(edit):
    module = bridge.convert(dense(opset=18))
    edit(module)
    with pytest.raises(ExportError, match="args="):
        bridge.export(module)
    exported = check(module, {"x:0": floats(7, 4)}, args=torch.from_numpy(X))
    assert exported.opset_import[0].version == 18
    assert [value.name for value in exported.graph.output] == ["y/z"]


@pytest.mark.parametrize(("given", "written"), [(7, 11), (11, 11), (19, 19)])
def test_the_default_opset_is_the_models_own(given, written):
    exported = check(bridge.convert(dense(given)), {"x:0": X})
    assert exported.opset_import[0].version == written


MOVES = {
    "Softmax": ([IMAGE], {"axis": 1}),
    "ReduceSum": ([IMAGE, ints(1, -1)], {"keepdims": 0}),
    "ReduceMean": ([IMAGE, ints(2)], {}),
    "Unsqueeze": ([IMAGE, ints(0, -1)], {}),
    "Resize": ([IMAGE, None, np.float32([1, 1, 2, 1.5])], {"mode": "linear"}),
    "LayerNormalization": ([IMAGE, floats(6, 7), floats(6, 7, seed=3)], {"axis": 2}),
    "Conv": ([IMAGE, floats(3, 4, 2, 3)], {"auto_pad": "SAME_LOWER", "strides": [2, 2]}),
    "ConvTranspose": ([IMAGE, floats(4, 1, 3, 3)], {"output_shape": [12, 14], "strides": [2, 2]}),
    "Split": ([IMAGE], {"axis": 3, "num_outputs": 3}),
}


@pytest.mark.parametrize("opset", [11, 12, 13, 17, 18, 23])
@pytest.mark.parametrize("op_type", MOVES)
def test_another_opset_can_be_asked_for(op_type, opset):
    inputs, attributes = MOVES[op_type]
    outputs = attributes.get("num_outputs", 1)
    model, feeds = node_model(
        op_type, inputs, attributes, constant=[1, 2], outputs=outputs, dynamic=outputs == 1
    )
    exported = check(bridge.convert(model), feeds, opset=opset)
    assert exported.opset_import[0].version == opset
    assert_same(run_onnxruntime(exported, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "lowest"),
    [
        ("Trilu", [X], {}, 14),
        ("ReduceMax", [X, ints(1)], {}, 18),
        ("Pad", [X, ints(0, 1, 0, 1)], {"mode": "wrap"}, 19),
        ("AveragePool", [IMAGE], {"kernel_shape": [2, 2], "dilations": [2, 2]}, 19),
        ("Relu", [ints(1)], {}, 14),
    ],
)
def test_an_opset_too_old_names_the_lowest_that_can(op_type, inputs, attributes, lowest):
    module = bridge.convert(node_model(op_type, inputs, attributes)[0])
    with pytest.raises(
        ExportError, match=f"Opset 11 cannot.*'the_node'.*lowest that can is {lowest}"
    ):
        bridge.export(module, opset=11)


@pytest.mark.parametrize("rank_known", [True, False])
@pytest.mark.parametrize("name", RESHAPES)
def test_sizes_stay_symbolic(name, rank_known):
    model = model_of(RESHAPES[name], rank_known)
    exported = bridge.export(bridge.convert(model))
    for feeds in ({"x": floats(2, 3, 4)}, {"x": floats(5, 1, 7)}):
        assert_same(run_onnxruntime(exported, feeds), run_onnxruntime(model, feeds))


def test_arithmetic_on_sizes_survives():
    model = model_of("""s = Shape(x) f = Cast<to=1>(s) k = Constant<value_float=0.7>() m = Mul(f, k)
        d = Floor(m) n = Cast<to=7>(d) three = Constant<value_int=3>() o = Sub(three, s)
        q = Div(o, three) r = Mod<fmod=1>(o, three) a = Abs(q) big = Greater(a, r)
        w = Where(big, n, a) y = ConstantOfShape(w)""")
    exported = bridge.export(bridge.convert(model))
    for feeds in ({"x": floats(10, 20, 3)}, {"x": floats(1, 2, 11)}):
        assert_same(run_onnxruntime(exported, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_a_module_that_was_cast_is_written_in_its_new_type(dtype):
    nodes = [
        make_node("Cast", ["n"], ["f"], to=1),
        make_node("Shape", ["x"], ["s"]),
        make_node("ConstantOfShape", ["s"], ["zeros"]),
        make_node("Sum", ["x", "f", "zeros"], ["h"]),
        make_node("MatMul", ["h", "w"], ["y"]),
    ]
    module = bridge.convert(make_model(nodes, {"x": X, "n": ints(3)}, ["y"], {"w": W}))
    module.to(torch.from_numpy(np.zeros(1, dtype)).dtype)
    check(module, {"x": X.astype(dtype), "n": ints(3)}, Tolerance(rtol=2e-3, atol=1e-3))


def test_a_custom_operator_survives_with_its_function():
    @bridge.register_op("Leak", domain="com.acme")
    class Leak(nn.Module):
        def __init__(self, slope):
            super().__init__()
            self.activation = nn.LeakyReLU(slope)

        def forward(self, x):
            return self.activation(x)

    body = make_node("LeakyRelu", ["a"], ["b"])
    body.attribute.add(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    model, feeds = node_model("Leak", [X], {"slope": 0.5}, domain="com.acme")
    model.functions.append(
        make_function("com.acme", "Leak", ["a"], ["b"], [body], [make_opsetid("", 21)], ["slope"])
    )
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("out0", 1, X.shape))
    assert operators(check(bridge.convert(model), feeds)) == {"Leak": 1}


def test_a_quantised_pair_is_written_as_a_pair():
    nodes = [
        make_node("QuantizeLinear", ["x", "scale", "zero"], ["q"]),
        make_node("DequantizeLinear", ["q", "scale", "zero"], ["y"]),
    ]
    model = make_model(
        nodes, {"x": X}, ["y"], {"scale": np.float32(0.1), "zero": np.uint8(9)}, opset=13
    )
    assert operators(check(bridge.convert(model), {"x": X})) == operators(model)


def test_maps_survive():
    attributes = {"classlabels_int64s": [3, 4, 5, 6]}
    model, feeds = node_model("ZipMap", [X], attributes, domain="ai.onnx.ml")
    scores = onnx.helper.make_map_type_proto(7, onnx.helper.make_tensor_type_proto(1, None))
    model.graph.output[0].type.CopyFrom(onnx.helper.make_sequence_type_proto(scores))
    exported = bridge.export(bridge.convert(model))
    assert exported.graph.output == model.graph.output
    assert_same(run_onnxruntime(exported, feeds), run_bridge(model, feeds))


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [("Clip", {"min": -0.5}), ("Pad", {"pads": [0, 1, 0, 1], "value": 2.0})],
)
def test_old_float_attributes_take_the_type_of_the_data(op_type, attributes):
    model, feeds = node_model(op_type, [X.astype(np.float64)], attributes, opset=9)
    exported = bridge.export(bridge.convert(model), opset=13)
    onnx.checker.check_model(exported, full_check=True)
    assert_same(run_onnxruntime(exported, feeds), run_bridge(model, feeds))


def test_batch_normalization_in_training_mode_whose_statistics_go_unread():
    outputs = ["y", "mean", "variance"]
    node = onnx.helper.make_node("BatchNormalization", [*"xsbmv"], outputs, training_mode=1)
    weights = {name: abs(floats(3, seed=seed)) for seed, name in enumerate("sbmv")}
    feeds = {"x": floats(2, 3, 4)}
    file = make_model([node], feeds, ["y"], weights)
    exported = bridge.export(bridge.convert(file))
    assert_same(run_onnxruntime(exported, feeds), run_onnxruntime(file, feeds))


def test_a_file_that_is_ahead_of_its_opset_gets_the_next_that_fits():
    feeds = {"x": floats(3), "at": np.array([2, 2]), "new": floats(2, seed=1)}
    node = onnx.helper.make_node("ScatterElements", list(feeds), ["y"], reduction="max")
    file = make_model([node], feeds, ["y"], opset=16)
    exported = bridge.export(bridge.convert(file))
    assert [each.version for each in exported.opset_import] == [18]
    assert_same(run_onnxruntime(exported, feeds), run_onnxruntime(file, feeds))
