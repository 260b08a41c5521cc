"""Reshapes and Splits follow an edit of a layer, and are the file's own until there is one."""

import copy
import importlib
import io
import random

import numpy as np
import onnx
import pytest
import torch
from onnx.helper import make_node
from torch import nn

import onnx2torch_bridge as bridge
from onnx2torch_bridge.errors import BridgeError, ExportError
from onnx2torch_bridge.reading.signature import fits
from tests.helpers import floats, ints, make_model, run_onnxruntime

X = torch.from_numpy(floats(2, 3, 16, 16))


def converted(original, x=X, *, dynamo=False, any_batch=False):
    if dynamo:
        shapes = ({0: "batch"},) if any_batch else None
        program = torch.onnx.export(original.eval(), (x,), dynamic_shapes=shapes, verbose=False)
        return bridge.convert(program.model_proto)
    file, axes = io.BytesIO(), {"x": {0: "batch"}} if any_batch else None
    torch.onnx.export(
        original.eval(), (x,), file, dynamo=False, input_names=["x"], dynamic_axes=axes
    )
    return bridge.convert(file.getvalue())


def replace(layers, *models):
    for model in models:
        for path, layer in layers.items():
            model.set_submodule(path, copy.deepcopy(layer))


def declared(proto):
    sizes = proto.graph.output[0].type.tensor_type.shape.dim
    return tuple(size.dim_param or size.dim_value or None for size in sizes)


def assert_ships_like(model, original, x=X):
    expected = original(x)
    torch.testing.assert_close(model(x), expected)
    (kind,) = model.signature.outputs.values()
    assert fits(kind.shape, expected.shape) and None not in kind.shape
    proto = bridge.export(model)
    assert fits(declared(proto), expected.shape) and None not in declared(proto)
    (result,) = run_onnxruntime(proto, {proto.graph.input[0].name: x.numpy()})
    np.testing.assert_allclose(result, expected.detach(), rtol=1e-4, atol=1e-5)
    return proto


class Detector(nn.Module):
    """Two levels, each with bins for a box's sides and with class scores, as in YOLOv8."""

    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList(nn.Conv2d(width, 8, 3, 2, 1) for width in (3, 8))
        self.boxes = nn.ModuleList(nn.Conv2d(8, 16, 1) for _ in range(2))
        self.classes = nn.ModuleList(nn.Conv2d(8, 6, 1) for _ in range(2))

    def forward(self, x):
        batch, levels = x.shape[0], []
        for stage, boxes, classes in zip(self.stages, self.boxes, self.classes, strict=True):
            x = stage(x).relu()
            width = 16 + classes.out_channels
            levels.append(torch.cat([boxes(x), classes(x)], 1).view(batch, width, -1))
        bins, scores = torch.cat(levels, 2).split([16, width - 16], 1)
        sides = bins.view(batch, 4, 4, 80).softmax(2)[:, :, 0]
        return torch.cat([sides, scores.sigmoid()], 1)


class AnchoredDetector(nn.Module):
    """Three anchors a cell, as in YOLOv5."""

    def __init__(self):
        super().__init__()
        self.head = nn.Conv2d(3, 3 * 11, 4, 4)

    def forward(self, x):
        width = self.head.out_channels // 3
        cells = self.head(x).view(x.shape[0], 3, width, 4, 4).permute(0, 1, 3, 4, 2).sigmoid()
        centre, size, scores = cells.split([2, 2, width - 4], 4)
        return torch.cat([centre * 2, size**2, scores], 4).view(x.shape[0], -1, width)


@pytest.mark.parametrize(
    ("dynamo", "any_batch"), [(False, False), (False, True), (True, True)], ids=str
)
def test_a_detector_takes_another_number_of_classes(dynamo, any_batch):
    original = Detector()
    model = converted(original, dynamo=dynamo, any_batch=any_batch)
    for count in (1, 28):  # With 28, the file's Reshape would fit and scramble.
        replace({f"classes.{i}": nn.Conv2d(8, count, 1) for i in range(2)}, model, original)
        assert_ships_like(model, original)


@pytest.mark.parametrize("any_batch", [False, True])
def test_anchors_keep_their_number(any_batch):
    original = AnchoredDetector()
    model = converted(original, any_batch=any_batch)
    replace({"head": nn.Conv2d(3, 3 * 7, 4, 4)}, model, original)
    assert_ships_like(model, original)


class Shuffler(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 12, 3, 2, 1), nn.Conv2d(6, 6, 1)
        self.fc = nn.Linear(12 * 8 * 8, 4)

    def forward(self, x):
        width, side = self.first.out_channels // 2, 16 // self.first.stride[0]
        kept, changed = self.first(x).split(width, 1)
        x = torch.cat([kept, self.second(changed)], 1).view(2, 2, width, side, side)
        return self.fc(x.transpose(1, 2).reshape(-1, self.fc.in_features))


def test_widths_and_strides_are_followed_and_exported_as_numbers(tmp_path, monkeypatch):
    original = Shuffler()
    model = converted(original)
    layers = {"first": nn.Conv2d(3, 8, 3, 4, 1), "second": nn.Conv2d(4, 4, 1)}
    replace(layers | {"fc": nn.Linear(8 * 4 * 4, 9)}, model, original)
    proto = assert_ships_like(model, original)
    assert "Shape" not in {node.op_type for node in proto.graph.node}
    torch.testing.assert_close(bridge.optimize(model)(X), original(X))
    torch.testing.assert_close(torch.export.export(model, (X,)).module()(X), original(X))
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(X), original(X))
    bridge.to_source(model, tmp_path / "edited_shuffler")
    monkeypatch.syspath_prepend(tmp_path)
    torch.testing.assert_close(importlib.import_module("edited_shuffler").load()(X), original(X))


@pytest.mark.exhaustive
@pytest.mark.parametrize("dynamo", [False, True])
def test_yolov8_takes_another_number_of_classes(dynamo, tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    tasks = pytest.importorskip("ultralytics.nn.tasks", reason="needs ultralytics")
    original = tasks.DetectionModel("yolov8n.yaml", verbose=False).eval().fuse(verbose=False)
    head, x = original.model[22], torch.rand(1, 3, 64, 64)
    head.export, head.format = True, "onnx"
    original(x)  # It makes its anchors.
    model = converted(original, x, dynamo=dynamo)
    for level, own in zip(model.model[22].cv3, head.cv3, strict=True):
        level[2] = own[2] = nn.Conv2d(level[2].in_channels, 5, 1)
    head.nc, head.no = 5, 69
    assert_ships_like(model, original, x)


def test_torch_pruning_gives_what_it_gives_on_the_original():
    pruning = pytest.importorskip("torch_pruning", reason="needs torch-pruning")
    resnet = pytest.importorskip("torchvision.models.resnet")
    original = resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1], num_classes=5).eval()
    for name, layer in list(original.named_modules()):
        if isinstance(layer, nn.BatchNorm2d):  # The exporter would fold it, and change the norms.
            original.set_submodule(name, nn.Identity())
    model = converted(original, dynamo=True, any_batch=True)
    for each in (model, original):
        importance = pruning.importance.GroupMagnitudeImportance()
        pruning.pruner.BasePruner(
            each, X, importance, pruning_ratio=0.5, ignored_layers=[each.fc]
        ).step()
    assert model.fc.in_features == 256
    assert_ships_like(model, original)


def after_convolution(nodes, weights, x=None, **options):
    x = floats(2, 3, 4, 4) if x is None else x
    convolution = make_node("Conv", ["x", "w"], ["h"], name="conv")
    weights = {"w": floats(8, 3, 1, 1), **weights}
    return make_model([convolution, *nodes], {"x": x}, ["y"], weights, **options)


def test_open_sizes_are_taken_and_refused_as_the_file_does():
    reshape = make_node("Reshape", ["h", "shape"], ["y"], name="view")
    model = bridge.convert(after_convolution([reshape], {"shape": ints(-1, 128)}, dynamic=True))
    assert model(torch.ones(2, 3, 4, 4)).shape == (2, 128)
    assert model(torch.ones(1, 3, 8, 8)).shape == (4, 128)
    assert model(torch.ones(0, 3, 4, 4)).shape == (0, 128)
    with pytest.raises(BridgeError, match="view"):
        model(torch.ones(1, 3, 5, 5))


@pytest.mark.parametrize("seed", range(40))
def test_any_reshape_is_the_file_s_until_an_edit(seed):
    chance = random.Random(seed)
    sizes = [1] * chance.randint(1, 5)
    for _ in range(8):
        sizes[chance.randrange(len(sizes))] *= 2
    order = chance.sample(range(4), 4)
    moved = [(2, 8, 4, 4)[axis] for axis in order]
    sizes = [
        0 if moved[axis : axis + 1] == [size] and chance.random() < 0.3 else size
        for axis, size in enumerate(sizes)
    ]
    if chance.random() < 0.5:
        sizes[chance.randrange(len(sizes))] = -1
    nodes = [
        make_node("Transpose", ["h"], ["t"], perm=order),
        make_node("Reshape", ["t", "shape"], ["y"], allowzero=int(0 not in sizes and seed % 2)),
    ]
    proto = after_convolution(nodes, {"shape": ints(*sizes)}, dynamic=seed % 3 == 0)
    model, feeds = bridge.convert(proto), {"x": floats(2, 3, 4, 4)}
    (expected,) = run_onnxruntime(proto, feeds)
    (again,) = run_onnxruntime(bridge.export(model), feeds)
    for actual in (model(torch.from_numpy(feeds["x"])).detach().numpy(), again):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)


def test_sizes_that_never_fitted_still_do_not():
    split = make_node("Split", ["h", "parts"], ["y", "rest"], axis=1, name="cut")
    with pytest.raises(BridgeError, match="cut"):
        bridge.convert(after_convolution([split], {"parts": ints(2, 5)}))(torch.ones(2, 3, 4, 4))


def heads(shape):
    nodes = [
        make_node("MatMul", ["x", "w"], ["h"]),
        make_node("Reshape", ["h", "shape"], ["heads"], name="to_heads"),
        make_node("Transpose", ["heads"], ["keys"], perm=[0, 1, 3, 2]),
        make_node("MatMul", ["heads", "keys"], ["y"]),
    ]
    weights = {"w": floats(4, 16), "shape": ints(*shape)}
    return make_model(nodes, {"x": floats(2, 3, 4)}, ["y"], weights)


def narrow_first_layer(model, layer):
    path = next(name for name, each in model.named_modules() if type(each) is type(layer))
    model.set_submodule(path, layer)


def test_attention_heads_are_not_guessed_at_or_taken_from_the_batch():
    model = bridge.convert(heads((-1, 3, 2, 8)))
    narrow_first_layer(model, nn.Linear(4, 8))
    with pytest.raises(BridgeError, match="to_heads"):
        model(torch.ones(2, 3, 4))
    with pytest.raises(ExportError, match="to_heads"):
        bridge.export(model)


@pytest.mark.parametrize("dynamic", [False, True])
def test_export_names_the_layer_that_no_longer_fits(dynamic, tmp_path):
    second = make_node("Conv", ["h", "v"], ["y"], name="second")
    proto = after_convolution([second], {"v": floats(5, 8, 1, 1)}, dynamic=dynamic)
    proto.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 3
    model = bridge.convert(proto)
    narrow_first_layer(model, nn.Conv2d(3, 6, 1))
    with pytest.raises(ExportError, match="'second'"):
        bridge.export(model, tmp_path / "edited.onnx")
    assert not list(tmp_path.iterdir())


def test_a_model_that_needs_a_size_that_is_not_guessed_still_exports():
    product = make_node("MatMul", ["x", "w"], ["y"])
    proto = make_model([product], {"x": floats(2, 11)}, ["y"], {"w": floats(11, 4)}, dynamic=True)
    model = bridge.convert(proto)
    narrow_first_layer(model, nn.Linear(11, 7))
    assert declared(bridge.export(model)) == (None, 7)
    onnx.checker.check_model(bridge.export(model), full_check=True)
