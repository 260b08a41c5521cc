"""Converted parts keep their operators, whatever code surrounds them or is put into them."""

import json
from collections import Counter
from functools import cache
from io import BytesIO
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx.helper import make_node
from peft import LoraConfig, get_peft_model
from torch import nn

import onnx2torch_bridge as bridge
from onnx2torch_bridge.compare import Tolerance
from onnx2torch_bridge.errors import ExportError
from onnx2torch_bridge.passes.provenance import ROLES
from tests.helpers import TIGHT, assert_same, floats, ints, make_model, run_onnxruntime

DECODER = Path(__file__).parents[1] / "saved/format-1/decoder-int4/model.onnx"
UINT8 = onnx.TensorProto.UINT8


class Around(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


def converted(nodes, shape, outputs, weights, opset=17):
    """Its one input, x, has this shape, in which a string is a free size."""
    model = make_model(nodes, {}, outputs, weights, opset=opset)
    model.graph.input.append(onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape))
    return bridge.convert(model)


def operators(model):
    return Counter(node.op_type for node in model.graph.node)


def assert_runs_alike(exported, module, *shapes, tolerance=TIGHT):
    for seed, shape in enumerate(shapes):
        x = floats(*shape, seed=seed)
        with torch.no_grad():
            results = module.eval()(torch.tensor(x))
        expected = [each.numpy() for each in torch.utils._pytree.tree_leaves(results)]
        actual = run_onnxruntime(exported, {exported.graph.input[0].name: x})
        assert_same(actual, expected, tolerance)


def integers(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 100, shape).astype(np.uint8)


def quantised():
    """A QDQ convolution, then QLinearConv, then MatMulInteger."""
    scaled = ["scale", "zero"]
    nodes = [
        make_node("QuantizeLinear", ["x", *scaled], ["q"]),
        make_node("DequantizeLinear", ["q", *scaled], ["dq"]),
        make_node("DequantizeLinear", ["w1", *scaled], ["dw"]),
        make_node("Conv", ["dq", "dw"], ["c"], pads=[0, 0, 1, 1]),
        make_node("QuantizeLinear", ["c", *scaled], ["cq"]),
        make_node("QLinearConv", ["cq", *scaled, "w2", *scaled, *scaled], ["d"]),
        make_node("MatMulInteger", ["d", "w3", "zero", "zero"], ["m"]),
        make_node("Cast", ["m"], ["y"], to=onnx.TensorProto.FLOAT),
    ]
    weights = {"w1": integers(4, 3, 2, 2), "w2": integers(4, 4, 1, 1), "w3": integers(6, 5)}
    weights |= {"scale": np.float32(1 / 32), "zero": np.uint8(50)}
    return converted(nodes, ["batch", 3, "height", 6], ["y"], weights, opset=13)


def recurrent():
    nodes = [make_node("LSTM", ["x", "w", "r"], ["y", "h"], hidden_size=5)]
    weights = {"w": floats(1, 20, 3), "r": floats(1, 20, 5)}
    return converted(nodes, ["steps", "batch", 3], ["y", "h"], weights)


def detector():
    nodes = [
        make_node("MatMul", ["x", "to_boxes"], ["boxes"]),
        make_node("MatMul", ["x", "to_scores"], ["column"]),
        make_node("Transpose", ["column"], ["scores"], perm=[0, 2, 1]),
        make_node("NonMaxSuppression", ["boxes", "scores", "most", "overlap", "least"], ["kept"]),
        make_node("Gather", ["kept", "last"], ["rows"], axis=1),
        make_node("Gather", ["boxes", "rows"], ["chosen"], axis=1),
        make_node("Squeeze", ["chosen", "first"], ["found"]),
    ]
    weights = {"to_boxes": floats(3, 4), "to_scores": floats(3, 1), "most": ints(50)}
    weights |= {"overlap": np.float32([0.5]), "least": np.float32([0])}
    weights |= {"last": np.int64(2), "first": ints(0)}
    return converted(nodes, [1, "anchors", 3], ["found"], weights)


def classifier():
    nodes = [
        make_node("Gemm", ["x", "w", "b"], ["z"], transB=1),
        make_node("Softmax", ["z"], ["y"]),
    ]
    return converted(nodes, ["n", 4], ["y"], {"w": floats(7, 4), "b": floats(7)}, opset=11)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.other = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        return x + self.other(self.conv(x).erf())


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 4, 1), nn.Linear(4, 5)
        self.layers = nn.Sequential(Residual(), Residual())

    def forward(self, x):
        return self.head(self.layers(self.stem(x)).flatten(2).mean(2))


@cache
def network_file():
    torch.manual_seed(0)
    file, axes = BytesIO(), {"x": {0: "batch", 2: "height"}}
    options = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": axes}
    torch.onnx.export(
        Network(), (torch.ones(2, 3, 4, 4),), file, dynamo=False, opset_version=13, **options
    )
    return onnx.load_from_string(file.getvalue())


def test_quantised_operators_inside_a_wrapper():
    inner = quantised()
    net = Around(lambda self, x: self.inner(x * 2).flatten(1).amax(1), inner=inner)
    axes = {"x": {0: "n", 2: "rows"}}
    exported = bridge.export(net, args=torch.randn(1, 3, 4, 6), dynamic_axes=axes, check=True)
    assert operators(exported) >= operators(bridge.export(inner))
    assert not operators(exported).keys() & {"Round", "Clip"}
    assert str(bridge.inspect(exported).signature).endswith("float32[n])")
    assert_runs_alike(exported, net, (3, 3, 7, 6), (1, 3, 1, 6))
    assert "forward" not in vars(inner)


def test_an_lstm_that_is_called_twice_is_stored_once():
    def twice(self, x):
        return self.head(self.lstm(x)[0] + self.lstm(x.flip(0))[1])

    net = Around(twice, lstm=recurrent(), head=nn.Linear(5, 2))
    axes = {"x": {0: "steps", 1: "batch"}}
    exported = bridge.export(net, args=torch.randn(4, 2, 3), dynamic_axes=axes)
    assert operators(exported)["LSTM"] == 2
    shapes = Counter(tuple(each.dims) for each in exported.graph.initializer)
    assert shapes[1, 20, 3] == shapes[1, 20, 5] == 1
    assert_runs_alike(exported, net, (9, 1, 3), (1, 5, 3))


def test_preprocessing_a_detector_and_a_classifier_make_one_file():
    def pipeline(self, x):
        boxes = self.detector((x - self.mean)[None])
        scores = self.classifier(boxes.abs().sqrt() + torch.ones(boxes.shape[0], 1))
        return torch.cat([boxes, scores], 1), self.classifier(boxes[scores[:, 0] > 0.1])

    mean = nn.Buffer(torch.tensor([0.1, 0.2, 0.3]))
    net = Around(pipeline, mean=mean, detector=detector(), classifier=classifier())
    exported = bridge.export(net, args=torch.tensor(floats(9, 3)), dynamic_axes={"x": {0: "n"}})
    assert operators(exported)["NonMaxSuppression"] == 1
    assert_runs_alike(exported, net, (30, 3), (2, 3), (1, 3), (0, 3))
    roles = json.loads({each.key: each.value for each in exported.graph.metadata_props}[ROLES])
    trained = {name for name, role in roles.items() if role == "parameter"}
    assert trained == set(dict(net.named_parameters()))
    assert roles["mean"] == "buffer"


@pytest.mark.exhaustive
def test_a_count_that_depends_on_data_is_not_built_in():
    net = Around(lambda self, x: sum(list(self.detector(x))), detector=detector())
    with pytest.raises(ExportError, match="Axis 0 of a result of 'detector' can vary"):
        bridge.export(net, args=torch.tensor(floats(1, 9, 3)))


def mean_box_if_more_than(count):
    def mean_box(self, x):
        boxes = self.detector(x)
        return boxes.mean(0) if boxes.shape[0] > count else torch.zeros(4)

    return Around(mean_box, detector=detector())


def test_a_branch_for_an_empty_result_is_refused():
    with pytest.raises(ExportError, match="another branch when a result of 'detector' is empty"):
        bridge.export(mean_box_if_more_than(0), args=torch.tensor(floats(1, 9, 3)))


@pytest.mark.exhaustive
def test_fixed_sizes_stay_numbers_for_the_code_that_follows():
    net = Around(lambda self, x: torch.stack(list(self.model(x).squeeze())), model=classifier())
    exported = bridge.export(net, args=torch.ones(1, 4), opset=13, check=True)
    assert exported.opset_import[0].version == 13
    assert str(bridge.inspect(exported).signature).endswith("float32[7])")


@pytest.mark.exhaustive
def test_a_weight_that_both_sides_use_is_stored_once():
    def tied(self, x):
        return self.model(x) @ next(each for each in self.parameters() if each.ndim == 2)

    net = Around(tied, model=classifier())
    exported = bridge.export(net, args=torch.ones(2, 4), check=True)
    assert sorted(sorted(each.dims) for each in exported.graph.initializer if each.dims)[-2:] == [
        [4, 7],
        [7],
    ]
    assert sum(len(each.dims) == 2 for each in exported.graph.initializer) == 1


def replace_block(model):
    model.layers[0] = nn.Sequential(nn.Conv2d(4, 4, 1), Around(lambda self, x: x.sin()))


def wrap_block(model):
    model.layers[1] = Around(
        lambda self, x: self.block(x.cos()) * x.shape[2], block=model.layers[1]
    )


def hook_everything(model):
    model.layers[0].register_forward_pre_hook(lambda block, args: (args[0].tanh(),))
    model.layers[1].conv.register_forward_hook(lambda layer, args, y: y.mul_(2))
    model.layers.register_forward_hook(lambda layers, args, y: y + 1)


def overwrite_input(model):
    model.layers[1].conv = Around(lambda self, x: x.mul_(3).sin())


@pytest.mark.parametrize(
    "edit",
    [
        hook_everything,
        *(
            pytest.param(edit, marks=pytest.mark.exhaustive)
            for edit in (replace_block, wrap_block, overwrite_input)
        ),
    ],
)
def test_other_code_inside_a_converted_model(edit):
    model = bridge.convert(network_file())
    edit(model)
    exported = bridge.export(model, args=torch.randn(1, 3, 4, 4))
    assert exported.opset_import[0].version == 13
    assert (
        str(bridge.inspect(exported).signature)
        == "(x: float32[batch, 3, height, 4]) -> (y: float32[batch, 5])"
    )
    assert "/layers/layers.1/Erf" in {node.name for node in exported.graph.node}
    assert_runs_alike(exported, model, (3, 3, 7, 4), (1, 3, 1, 4))


def test_a_free_size_that_inserted_code_fixes_is_refused():
    model = bridge.convert(network_file())
    model.layers[0] = Around(lambda self, x: x / int(x.shape[0]))
    with pytest.raises(ExportError, match=r"Axis 0 of an input of 'layers\.0' can vary"):
        bridge.export(model, args=torch.randn(2, 3, 4, 4))


@pytest.mark.exhaustive
def test_a_size_that_may_be_free_is_checked_when_the_file_runs():
    pairs = converted([make_node("Reshape", ["x", "to"], ["y"])], ["n"], ["y"], {"to": ints(-1, 2)})
    net = Around(lambda self, x: sum(list(self.pairs(x))), pairs=pairs)
    exported = bridge.export(net, args=torch.ones(6), dynamic_axes={"x": {0: "n"}})
    assert_runs_alike(exported, net, (6,))
    with pytest.raises(Exception, match="Reshape"):
        run_onnxruntime(exported, {"x": floats(8)})


@pytest.mark.exhaustive
def test_blocks_on_their_own():
    layers = bridge.convert(network_file()).layers
    for block in (layers, layers[1]):
        options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n", 3: "width"}}}
        exported = bridge.export(block, args=torch.randn(2, 4, 3, 3), **options)
        assert "/layers/layers.1/Erf" in {node.name for node in exported.graph.node}
        assert_runs_alike(exported, block, (1, 4, 3, 8))


@pytest.mark.exhaustive
def test_a_hook_on_a_convolution_with_uneven_padding():
    nodes = [make_node("Conv", ["x", "w"], ["y"], auto_pad="SAME_UPPER", strides=[2, 2])]
    model = converted(nodes, ["n", 3, "h", "w"], ["y"], {"w": floats(4, 3, 3, 3)})
    conv = next(each for each in model.modules() if isinstance(each, nn.Conv2d))
    conv.register_forward_hook(lambda layer, args, y: y.sin())
    exported = bridge.export(model, args=torch.randn(2, 3, 8, 8))
    assert_runs_alike(exported, model, (1, 3, 7, 10), (3, 3, 4, 5))


@pytest.mark.exhaustive
def test_a_half_model_inside_a_float32_wrapper():
    net = Around(lambda self, x: self.model(x.half()).float(), model=classifier().half())
    exported = bridge.export(net, args=torch.randn(2, 4), dynamic_axes={"x": {0: "n"}})
    assert_runs_alike(exported, net, (5, 4), tolerance=Tolerance(5e-3, 2e-3))


def test_renaming_needs_no_tracing():
    names = {"input_names": ["q"], "output_names": ["z"]}
    exported = bridge.export(classifier(), **names, check=True)
    assert str(bridge.inspect(exported).signature) == "(q: float32[n, 4]) -> (z: float32[n, 7])"
    exported = bridge.export(classifier(), **names, dynamic_axes={"q": {0: "rows"}})
    assert "float32[rows, 7]" in str(bridge.inspect(exported).signature)
    with pytest.raises(ExportError, match="Axis 1 of 'q' cannot vary"):
        bridge.export(classifier(), **names, dynamic_axes={"q": {1: "columns"}})
    with pytest.raises(ExportError, match="must differ"):
        bridge.export(classifier(), input_names=["y"])


@pytest.mark.parametrize(
    ("make", "kept", "shapes"),
    [
        (
            quantised,
            {"QuantizeLinear", "QLinearConv", "MatMulInteger"},
            [(2, 3, 4, 6), (3, 3, 4, 6)],
        ),
        pytest.param(recurrent, {"LSTM"}, [(4, 2, 3), (7, 2, 3)], marks=pytest.mark.exhaustive),
    ],
    ids=["quantised", "recurrent"],
)
def test_torch_s_own_exporter_keeps_operators_too(make, kept, shapes):
    net = Around(lambda self, x: self.inner(x * 2), inner=make()).eval()
    free = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.onnx.export(net, (torch.randn(shapes[0]),), dynamic_shapes=free, verbose=False)
    found = operators(program.model_proto).keys()
    assert found >= kept
    assert not found & {"Round", "Scan", "Loop"}
    assert_runs_alike(program.model_proto, net, *shapes)


def test_lora_on_a_4_bit_decoder():
    model = bridge.convert(DECODER)
    original = bridge.export(model)

    def inputs(batch, length, past):
        torch.manual_seed(length)
        ids, mask = torch.randint(9, (batch, length)), torch.ones(batch, past + length).long()
        return ids, mask, *torch.randn(4, batch, 1, past, 16)

    adapted = get_peft_model(model, LoraConfig(r=2, target_modules=["qkv_proj"])).train()
    before = adapted(*inputs(2, 3, 0))[0]
    before.square().mean().backward()
    torch.optim.Adam(adapted.parameters(), 0.05).step()
    assert not torch.allclose(adapted(*inputs(2, 3, 0))[0], before, atol=1e-3)
    exported = bridge.export(adapted, args=inputs(1, 3, 0))
    assert operators(exported) >= operators(original)
    assert bridge.inspect(exported).signature.inputs == model.signature.inputs
    assert bridge.inspect(exported).signature.output_names == model.signature.output_names

    def packed(file):
        return sorted(each.raw_data for each in file.graph.initializer if each.data_type == UINT8)

    assert packed(exported) == packed(original) != []
    for given in (inputs(3, 5, 0), inputs(2, 1, 4)):
        feeds = dict(zip(model.signature.inputs, (each.numpy() for each in given), strict=True))
        expected = [each.detach().numpy() for each in adapted.eval()(*given)]
        assert_same(run_onnxruntime(exported, feeds), expected, Tolerance(1e-3, 1e-3))
