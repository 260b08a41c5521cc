"""Files that the release with format 1 wrote, each after a step of training. Never rewrite them."""

import copy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import onnx2torch_bridge as bridge

SAVED = Path(__file__).parents[1] / "saved" / "format-1"
pytestmark = pytest.mark.parametrize(
    "name", ["lstm", "keras", "decoder-fp32", "decoder-int4", "computed-constants"]
)


def assert_is_trained(model, name):
    inputs = load_file(SAVED / name / "example.safetensors")
    expected, results = inputs.pop("expected"), model(**inputs)
    first = results[0] if isinstance(results, tuple) else results
    torch.testing.assert_close(first, expected, rtol=1e-4, atol=1e-5)


def old_state(name):
    return load_file(SAVED / name / "state.safetensors")


def test_a_state_dict_loads_strictly(name):
    model = bridge.convert(SAVED / name / "model.onnx")
    with pytest.raises(AssertionError):
        assert_is_trained(model, name)
    model.load_state_dict(old_state(name))
    assert_is_trained(model, name)
    other = bridge.convert(SAVED / name / "model.onnx")
    other.load_state_dict(dict(model.state_dict()))  # Without its version, as in safetensors.
    assert_is_trained(other, name)


def test_a_state_dict_loads_inside_another_module(name):
    outer = nn.ModuleDict({"inner": copy.deepcopy(bridge.convert(SAVED / name / "model.onnx"))})
    outer.load_state_dict({f"inner.{key}": value for key, value in old_state(name).items()})
    assert_is_trained(outer["inner"], name)


def test_missing_and_stray_keys_are_still_reported(name):
    model, state = bridge.convert(SAVED / name / "model.onnx"), old_state(name)
    with pytest.raises(RuntimeError, match=r"Unexpected.*stray"):
        model.load_state_dict(state | {"stray": torch.ones(1)})
    del state[max(state, key=lambda key: state[key].numel())]
    with pytest.raises(RuntimeError, match="Missing"):
        model.load_state_dict(state)


def test_a_saved_module_keeps_its_keys_and_gains_blocks(name):
    model = torch.load(SAVED / name / "module.pt", weights_only=False)
    assert model.state_dict().keys() == old_state(name).keys()
    for each in (model, copy.deepcopy(model), bridge.convert(bridge.export(model))):
        assert_is_trained(each, name)
    if name.startswith("decoder"):
        seen = []
        model.model.layers[0].mlp.register_forward_hook(lambda *call: seen.append(call))
        assert_is_trained(model, name)
        ((block, inputs, output),) = seen
        assert torch.equal(block.forward(*inputs), output)
