"""Real converted models, trained and handed to the packages that people use on their own."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from onnx.helper import make_node
from safetensors.torch import load_file, load_model, save_file, save_model
from torch import nn
from torch.utils._pytree import tree_leaves

import onnx2torch_bridge as bridge
from tests.helpers import MINILM, PIPER, floats, hub_file, ints, make_model, shared

IDS = torch.tensor([[101, 7592, 2088, 2003, 2307, 102], [101, 1037, 4937, 102, 0, 0]])
TOKENS = (IDS, (IDS > 0).long(), torch.zeros_like(IDS))


@pytest.fixture
def minilm():
    return bridge.convert(hub_file(MINILM))


def cosine(a, b):
    return torch.cosine_similarity(a.float(), b.float(), -1).min()


def assert_trains(model, inputs):
    """Every parameter gets a gradient, and a step changes the outputs and leaves them finite."""

    def outputs():
        return torch.cat([y.flatten() for y in tree_leaves(model(*inputs)) if y.requires_grad])

    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    before = outputs()
    (before * torch.randn_like(before)).mean().backward()
    assert [name for name, p in model.named_parameters() if p.grad is None] == []
    optimizer.step()
    assert all(p.isfinite().all() for p in model.parameters())
    after = outputs()
    assert after.isfinite().all()
    assert not torch.equal(after, before)


def test_minilm_has_the_parameters_of_the_original(minilm):
    # BertModel's 22,713,216, less the pooler that the file leaves out.
    assert sum(p.numel() for p in minilm.parameters()) == 22_713_216 - 385 * 384
    assert_trains(minilm.train(), TOKENS)


def test_the_scales_of_a_quantised_minilm_do_not_train():
    model = bridge.convert(hub_file(MINILM.replace("model.", "model_quantized.")))
    names = [name for name, _ in model.named_parameters()]
    assert len(names) == 62
    assert all(name.endswith(("bias", "LayerNorm.weight")) for name in names)


@pytest.mark.exhaustive
def test_piper_trains():
    model = bridge.convert(hub_file(PIPER))
    phonemes = torch.tensor([[1, 20, 59, 24, 27, 2]])
    assert_trains(model, (phonemes, torch.tensor([6]), torch.tensor([0.0, 1, 0])))


@pytest.mark.parametrize(
    ("name", "shape", "count"),
    [
        ("zoo/mnist-12", (1, 1, 28, 28), 6),
        ("models/ultraface-320", (1, 3, 240, 320), 139),  # Not its anchors.
        ("models/ppocr-v2-cls", (2, 3, 48, 64), 143),
        ("models/ppocr-v4-det", (2, 3, 64, 64), 123),
        ("models/ppocr-v4-rec", (2, 3, 48, 64), 110),
    ],
)
def test_image_models_train(name, shape, count):
    model = bridge.convert(shared(f"{name}/model.onnx"))
    assert len(list(model.parameters())) == count
    assert_trains(model.train(), [torch.rand(shape)])


def test_magika_trains():
    model = bridge.convert(shared("models/magika/model.onnx"))
    assert len(list(model.parameters())) == 10
    assert_trains(model, [torch.randint(256, (2, 2048), dtype=torch.int32)])


@pytest.mark.parametrize("name", ["silero-vad", "silero-vad-opset18"])
def test_silero_trains_at_both_rates_but_not_its_fourier_basis(name):
    model = bridge.convert(shared(f"models/{name}/model.onnx"))
    assert len(list(model.parameters())) == 28
    for rate, samples in ((16000, 576), (8000, 288)):
        inputs = {"input": torch.randn(2, samples), "state": torch.randn(2, 2, 128)}
        sum(y.sum() for y in model(**inputs, sr=torch.tensor(rate))).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


def test_lora_changes_query_and_value_and_nothing_else(minilm):
    from peft import LoraConfig, get_peft_model

    before = copy.deepcopy(minilm.state_dict())
    config = LoraConfig(r=4, target_modules=["query", "value"], init_lora_weights=False)
    adapted = get_peft_model(minilm, config)
    assert adapted.get_nb_trainable_parameters()[0] == 12 * 2 * 4 * 384
    expected = adapted(*TOKENS)
    merged = adapted.merge_and_unload()
    changed = [k for k, v in merged.state_dict().items() if not torch.equal(v, before[k])]
    assert sorted(name.split(".")[-2] for name in changed) == ["query"] * 6 + ["value"] * 6
    again = bridge.convert(bridge.export(merged, check=True))
    torch.testing.assert_close(again(*TOKENS), expected, rtol=1e-3, atol=1e-4)


def test_torchao_quantises_every_linear(minilm):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    plain = copy.deepcopy(minilm)
    quantize_(minilm, Int8WeightOnlyConfig())
    weights = [each.weight for each in minilm.modules() if isinstance(each, nn.Linear)]
    assert [type(weight).__module__.split(".")[0] for weight in weights] == ["torchao"] * 36
    layers = [each for each in plain.modules() if isinstance(each, nn.Linear)]
    for layer, weight in zip(layers, weights, strict=True):
        layer.weight.data = weight.dequantize()
    torch.testing.assert_close(minilm(*TOKENS), plain(*TOKENS), rtol=1e-3, atol=1e-4)


def test_grad_cam_gives_the_map_of_the_original_network():
    import timm
    from captum.attr import LayerGradCam

    hub_file("hf://timm/resnet18.a1_in1k/model.safetensors")
    original = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    image = torch.rand(1, 3, 96, 96)
    converted = bridge.convert(bridge.export(original, args=image))
    for path in ("layer4", "layer3.1", "layer3.0.act2"):
        ours, theirs = (
            LayerGradCam(net, net.get_submodule(path)).attribute(image, target=3)
            for net in (converted, original)
        )
        assert theirs.std() > 0
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


def test_torchinfo_counts_parameters_and_shows_blocks(minilm):
    from torchinfo import summary

    table = summary(minilm, input_data=TOKENS, depth=3, verbose=0)
    assert table.total_params == sum(p.numel() for p in minilm.parameters())
    shapes = {row.module: row.output_size for row in table.summary_list}
    assert shapes[minilm.encoder.layer[0].intermediate] == [2, 6, 1536]
    assert bridge.export(minilm).opset_import[0].version == 11


def test_safetensors(minilm, tmp_path):
    expected = minilm(*TOKENS)
    save_file(minilm.state_dict(), tmp_path / "weights")
    for parameter in minilm.parameters():
        nn.init.zeros_(parameter)
    minilm.load_state_dict(load_file(tmp_path / "weights"))
    assert torch.equal(minilm(*TOKENS), expected)


def test_safetensors_with_tied_weights(tmp_path):
    nodes = [
        make_node("Gather", ["embed.weight", "ids"], ["hidden"]),
        make_node("Transpose", ["embed.weight"], ["columns"]),
        make_node("MatMul", ["hidden", "columns"], ["scores"]),
    ]
    first, second = (
        bridge.convert(make_model(nodes, {"ids": ints(1, 2)}, ["scores"], {"embed.weight": table}))
        for table in (floats(5, 3), floats(5, 3, seed=1))
    )
    save_model(first, tmp_path / "weights")
    assert len(load_file(tmp_path / "weights")) == 1
    load_model(second, tmp_path / "weights")
    assert len(list(second.parameters())) == 1
    assert torch.equal(second(torch.tensor([0, 4])), first(torch.tensor([0, 4])))


def test_autocast(minilm):
    weight, direction = minilm.encoder.layer[0].output.dense.weight, torch.randn(2, 6, 384)
    seen, results = [], []
    minilm.encoder.layer[0].output.dense.register_forward_hook(lambda *a: seen.append(a[2].dtype))
    for enabled in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled):
            y = minilm(*TOKENS)
        results.append((y, torch.autograd.grad((y * direction).sum(), weight)[0].flatten()))
    assert seen == [torch.float32, torch.bfloat16]
    assert all(cosine(*pair) > 0.99 for pair in zip(*results, strict=True))


@pytest.mark.exhaustive
def test_two_processes_give_the_gradients_of_one(tmp_path):
    command = [sys.executable, "-m", "tests.models.two_processes", hub_file(MINILM), tmp_path]
    root = Path(__file__).parents[2]
    ranks = [subprocess.Popen([*command, str(rank)], cwd=root) for rank in range(2)]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
