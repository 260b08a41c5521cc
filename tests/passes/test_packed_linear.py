"""MatMulNBits is a layer at its scope's path, which peft takes for an nn.Linear."""

import copy
import io

import numpy as np
import pytest
import torch
from onnx import helper
from peft import LoraConfig, get_peft_model
from torch import nn

import onnx2torch_bridge as bridge
from tests.codegen.test_packages import check
from tests.helpers import assert_same, floats, make_model, run_onnxruntime
from tests.passes.test_stock_layers import operators

X = torch.from_numpy(floats(3, 32))


def quantised_model():
    """One layer as onnxruntime-genai names it, and one as its quantiser leaves torch's."""
    random, weights = np.random.default_rng(0), {"block.out.bias": floats(32)}
    first, second = "block.qkv_proj.MatMul.weight", "onnx::MatMul_7"
    for name in (first, second):
        weights[f"{name}_Q4"] = random.integers(0, 256, (32, 2, 8), np.uint8)
        weights[f"{name}_scales"] = random.random(64, np.float32) / 10
    weights["zeros"] = random.integers(0, 256, 32, np.uint8)
    options = {"domain": "com.microsoft", "K": 32, "N": 32, "block_size": 16, "bits": 4}
    nodes = [
        helper.make_node("MatMulNBits", inputs, [output], f"/block/{scope}/MatMul_Q4", **options)
        for scope, inputs, output in [
            ("qkv_proj", ["x", f"{first}_Q4", f"{first}_scales"], "a"),
            ("out", ["a", f"{second}_Q4", f"{second}_scales", "zeros"], "b"),
        ]
    ]
    nodes.append(helper.make_node("Add", ["block.out.bias", "b"], ["y"], "/block/out/Add"))
    return make_model(nodes, {"x": X.numpy()}, ["y"], weights, domains={"com.microsoft": 1})


def test_it_is_one_layer_and_goes_back_as_it_came():
    file, stored = quantised_model(), io.BytesIO()
    torch.save(bridge.convert(file), stored)
    assert b"ops.quantized" not in stored.getvalue()
    module = torch.load(io.BytesIO(stored.getvalue()), weights_only=False)
    assert (module.block.qkv_proj.in_features, module.block.out.bias.shape) == (32, (32,))
    expected, exported = run_onnxruntime(file, {"x": X.numpy()}), bridge.export(module)
    assert operators(exported) == operators(file)
    assert_same(run_onnxruntime(exported, {"x": X.numpy()}), expected)
    assert bridge.convert(exported).state_dict().keys() == module.state_dict().keys()
    compiled = torch.compile(module, backend="eager", fullgraph=True)
    for model in (module, bridge.optimize(module), torch.fx.symbolic_trace(module), compiled):
        np.testing.assert_allclose(model(X).detach(), expected[0], rtol=1e-4, atol=1e-4)


def test_source_builds_it(tmp_path):
    check(bridge.convert(quantised_model()), tmp_path, X)


def with_lora(model):
    torch.manual_seed(0)
    config = LoraConfig(r=2, target_modules=["qkv_proj", "out"], init_lora_weights=False)
    return get_peft_model(model, config)


def test_lora_trains_as_on_the_decoded_weights():
    packed = bridge.convert(quantised_model())
    decoded = copy.deepcopy(packed)
    for name, layer in packed.block.named_children():
        setattr(decoded.block, name, linear := nn.Linear(32, 32))
        linear.bias.data = layer(torch.zeros(32)).detach()
        linear.weight.data = (layer(torch.eye(32)) - linear.bias).detach().T
    gradients = []
    for model in map(with_lora, (packed, decoded)):
        model(X).square().mean().backward()
        gradients.append({n: p.grad for n, p in model.named_parameters() if p.requires_grad})
    assert len(gradients[0]) == 4
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_is_refused(safe_merge):
    model = with_lora(bridge.convert(quantised_model()))
    before = model(X)
    with pytest.raises(AttributeError, match="cannot be merged"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert torch.equal(model(X), before)
