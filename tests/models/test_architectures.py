"""A converted model against the class that it was exported from, under PyTorch's own tools."""

import copy
import io
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from captum.attr import DeepLift, GuidedBackprop, LayerGradientXActivation
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torchvision.models.feature_extraction import create_feature_extractor

import onnx2torch_bridge as bridge
from tests.helpers import run_onnxruntime
from tests.models.architectures import ARCHITECTURES, exported, original

SLOW_WITH_SCRIPT = ("resnet18", "llama", "mobilenet_v3", "squeezenet")
QUICK_WITH_DYNAMO = ("resnet18", "llama", "gpt2", "dinov2")
CASES = [
    *(
        pytest.param(name, "script", marks=[pytest.mark.exhaustive] * (name in SLOW_WITH_SCRIPT))
        for name in ARCHITECTURES
    ),
    *(
        pytest.param(
            name, "dynamo", marks=[pytest.mark.exhaustive] * (name not in QUICK_WITH_DYNAMO)
        )
        for name in ARCHITECTURES
    ),
]


def assert_close(actual, expected):
    scale = float(expected.detach().abs().max())
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4 * scale)


class Pair:
    def __init__(self, name, file):
        self.architecture = ARCHITECTURES[name]
        self.file, self.path = file, self.architecture.block
        self.theirs, self.ours = original(name), bridge.convert(file)
        self.inputs = self.architecture.inputs(3)

    def copies(self):
        return copy.deepcopy(self.ours), copy.deepcopy(self.theirs)

    def agrees(self, ours, theirs=None):
        assert_close(ours(*self.inputs), (theirs or self.theirs)(*self.inputs))


def seen_by(model, path, inputs):
    seen = []
    with model.get_submodule(path).register_forward_hook(lambda *call: seen.append(call[1:])):
        model(*inputs)
    return seen


def check_blocks_are_the_original_s(pair, exporter):
    theirs = dict(pair.theirs.named_modules(remove_duplicate=False))
    ((given, result),) = seen_by(pair.ours, pair.path, pair.inputs)
    ((first, *_), expected), *_ = seen_by(pair.theirs, pair.path, pair.inputs)
    assert_close(given[0], first)
    assert_close(result, expected)
    block = pair.ours.get_submodule(pair.path)
    assert_close(copy.deepcopy(block)(*given), expected)
    assert_close(torch.compile(block, backend="eager", fullgraph=True)(*given), expected)
    for path, module in pair.ours.named_modules():
        if path and any(module.children()):
            assert path in theirs
            if exporter == "dynamo" and not isinstance(module, nn.ModuleList):
                assert type(module).__name__ in (type(theirs[path]).__name__, "Container")


class Halved(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, *args, **kwargs):
        return self.block(*args, **kwargs) / 2


def check_a_wrapped_block(pair):
    ours, theirs = pair.copies()
    for model in (ours, theirs):
        model.set_submodule(pair.path, Halved(model.get_submodule(pair.path)))
    pair.agrees(ours, theirs)
    pair.agrees(bridge.optimize(ours), theirs)


def check_saving_and_export(pair):
    file = io.BytesIO()
    torch.save(pair.ours, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert repr(loaded) == repr(pair.ours)
    feeds = dict(zip(loaded.signature.inputs, (x.numpy() for x in pair.inputs), strict=True))
    (result,) = run_onnxruntime(bridge.export(loaded), feeds)
    assert_close(torch.from_numpy(result), pair.theirs(*pair.inputs))


def saved_elements_and_gradients(model, inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.append(x.numel()) or x, lambda x: x
    ):
        loss = model(*inputs).square().sum()
    return sum(saved), torch.autograd.grad(loss, list(model.parameters()))


def check_checkpointing(pair):
    ours, _ = pair.copies()
    block = ours.get_submodule(pair.path)
    apply_activation_checkpointing(ours, check_fn=lambda module: module is block)
    fewer, gradients = saved_elements_and_gradients(ours, pair.inputs)
    saved, expected = saved_elements_and_gradients(pair.ours, pair.inputs)
    assert fewer < saved
    torch.testing.assert_close(gradients, expected)


def check_tracers(pair):
    pair.agrees(torch.fx.symbolic_trace(pair.ours))
    features = create_feature_extractor(pair.ours, [pair.path])(*pair.inputs)
    assert_close(features[pair.path], seen_by(pair.theirs, pair.path, pair.inputs)[0][1])
    pair.agrees(torch.jit.trace(pair.ours, pair.architecture.inputs(2)))


def check_attributions(pair):
    (x,) = pair.inputs
    if pair.theirs(x).ndim != 2:
        return
    ours, theirs = pair.copies()
    for module in theirs.modules():
        module.inplace = False
    activations = [path for path, each in theirs.named_modules() if type(each) is nn.ReLU]
    methods = [GuidedBackprop, lambda m: LayerGradientXActivation(m, m.get_submodule(pair.path))]
    # DeepLift refuses an original that uses one activation twice.
    if all(len(seen_by(theirs, path, pair.inputs)) == 1 for path in activations):
        methods.append(DeepLift)
    for method in methods:
        assert_close(*(method(model).attribute(x.clone(), target=1) for model in (ours, theirs)))


# One test a file, since exporting it is most of the work.
@pytest.mark.parametrize(("name", "exporter"), CASES)
def test_it_behaves_like_the_original(name, exporter, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        pair = Pair(name, exported(name, exporter == "dynamo", tmp_path / "model.onnx"))
        torch.compiler.reset()
        pair.agrees(pair.ours)
        check_blocks_are_the_original_s(pair, exporter)
        check_a_wrapped_block(pair)
        check_saving_and_export(pair)
        check_checkpointing(pair)
        check_tracers(pair)
        if not pair.architecture.is_text:
            check_attributions(pair)


@pytest.mark.parametrize(("name", "layer"), [("resnet", "layer1"), ("efficientnet", "blocks.0")])
def test_grad_cam_agrees(name, layer, tmp_path):
    cam = pytest.importorskip("pytorch_grad_cam", reason="needs the package grad-cam")
    pair = Pair(name, exported(name, False, tmp_path / "model.onnx"))
    for method in (cam.GradCAM, cam.LayerCAM):
        maps = []
        for model in pair.copies():
            with method(model, [model.get_submodule(layer)]) as explain:
                maps.append(torch.from_numpy(explain(*pair.inputs, targets=None)))
        assert maps[1].std() > 0
        torch.testing.assert_close(*maps, rtol=0, atol=1e-3)


@pytest.mark.exhaustive
def test_fsdp2_gives_the_original_s_gradients(tmp_path):
    names = ("convnext", "tagger")
    for name in names:
        exported(name, False, tmp_path / f"{name}.onnx")
    command = [sys.executable, "-m", "tests.models.sharded", str(tmp_path)]
    root = Path(__file__).parents[2]
    ranks = [subprocess.Popen([*command, str(rank), *names], cwd=root) for rank in range(2)]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
