"""Pretrained models, as their owners would export them."""

import timm
import torch
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM, PreTrainedModel


class FirstOutput(nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.wrapped, self.names = model, names

    def forward(self, *inputs):
        return self.wrapped(**dict(zip(self.names, inputs, strict=True)))[0]


def _text():
    ids = torch.randint(1000, 9000, (2, 12))
    return {
        "input_ids": ids,
        "attention_mask": (torch.arange(12) < torch.tensor([[12], [9]])).long(),
    }


PRETRAINED = {
    "resnet18": (
        "timm/resnet18.a1_in1k",
        lambda name: timm.create_model(f"hf-hub:{name}", pretrained=True),
        lambda: {"x": torch.randn(2, 3, 128, 128)},
    ),
    "distilbert": ("distilbert/distilbert-base-uncased", AutoModel.from_pretrained, _text),
    "distilgpt2": (
        "distilbert/distilgpt2",
        lambda name: AutoModelForCausalLM.from_pretrained(name, use_cache=False),
        _text,
    ),
    "dinov2": (
        "facebook/dinov2-small",
        AutoModel.from_pretrained,
        lambda: {"pixel_values": torch.randn(1, 3, 112, 112)},
    ),
    "whisper": (
        "openai/whisper-tiny",
        lambda name: AutoModel.from_pretrained(name).encoder,
        lambda: {"input_features": torch.randn(1, 80, 3000)},
    ),
}


def exported(model, inputs, path, dynamo):
    """With a free length for text: at a fixed one, exporters keep only the positions in use."""
    is_text, names = "input_ids" in inputs, list(inputs)
    if isinstance(model, PreTrainedModel):
        model = FirstOutput(model, names).eval()
    free = {}
    if is_text and dynamo:
        free = {"dynamic_shapes": (({1: torch.export.Dim.DYNAMIC},) * len(names),)}
    elif is_text:
        free = {"dynamic_axes": {name: {1: "length"} for name in names}}
    torch.onnx.export(
        model, tuple(inputs.values()), path, input_names=names, dynamo=dynamo, verbose=False, **free
    )
    return path
