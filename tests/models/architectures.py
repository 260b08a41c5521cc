"""Small instances of well-known architectures, and their exports by both of torch's exporters."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import timm
import torch
import transformers
from torch import nn
from torchvision import models


@dataclass(frozen=True)
class Architecture:
    build: Callable[[], nn.Module]
    block: str
    """The path of a block that keeps the shape of its first input."""
    is_text: bool = False
    size: int = 32

    def inputs(self, batch=2):
        generator = torch.Generator().manual_seed(batch)
        if not self.is_text:
            return (torch.randn(batch, 3, self.size, self.size, generator=generator),)
        ids = torch.randint(3, 50, (batch, 7), generator=generator)
        return ids, (torch.arange(7) < torch.arange(7, 7 - batch, -1)[:, None]).long()


class Hidden(nn.Module):
    """Gives a transformers model plain inputs and one result."""

    def __init__(self, family, **config):
        super().__init__()
        config = transformers.AutoConfig.for_model(family, **config)
        self.model = transformers.AutoModel.from_config(config, attn_implementation="eager")


class Text(Hidden):
    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask).last_hidden_state


class Image(Hidden):
    def forward(self, pixels):
        return self.model(pixels).last_hidden_state


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 8)
        self.lstm = nn.LSTM(8, 4, 2, batch_first=True, bidirectional=True)
        self.mix = nn.Sequential(nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 8))
        self.gru = nn.GRU(8, 6, batch_first=True)

    def forward(self, ids, mask):
        words, _ = self.lstm(self.embedding(ids) * mask[..., None])
        return self.gru(self.mix(words))[0]


SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}
WORDS = {"vocab_size": 50, "use_cache": False, "bos_token_id": 1, "eos_token_id": 2}

ARCHITECTURES = {
    "resnet": Architecture(
        lambda: timm.models.ResNet(
            timm.models.resnet.Bottleneck, (2, 1, 1, 1), num_classes=5, channels=(8, 8, 16, 16)
        ),
        "layer1.1",
    ),
    "resnet18": Architecture(
        lambda: models.ResNet(models.resnet.BasicBlock, [2, 1, 1, 1], num_classes=5), "layer1.1"
    ),
    "mobilenet_v2": Architecture(
        lambda: models.MobileNetV2(5, 0.25, [[1, 16, 1, 1], [6, 24, 2, 2]]), "features.3"
    ),
    "mobilenet_v3": Architecture(
        lambda: models.mobilenet_v3_small(num_classes=5, width_mult=0.25), "features.5"
    ),
    "squeezenet": Architecture(lambda: models.squeezenet1_1(num_classes=5), "features.4", size=48),
    "torchvision_vit": Architecture(
        lambda: models.VisionTransformer(32, 8, 2, 2, 16, 24, num_classes=5),
        "encoder.layers.encoder_layer_1",
    ),
    "efficientnet": Architecture(
        lambda: timm.create_model("test_efficientnet", num_classes=5), "blocks.0.0"
    ),
    "convnext": Architecture(
        lambda: timm.models.ConvNeXt(depths=(1, 2, 1, 1), dims=(8, 8, 16, 16), num_classes=5),
        "stages.1.blocks.1",
    ),
    "timm_vit": Architecture(
        lambda: timm.models.VisionTransformer(32, 8, 3, 5, embed_dim=16, depth=2, num_heads=2),
        "blocks.1",
    ),
    "bert": Architecture(lambda: Text("bert", **SMALL, **WORDS), "model.encoder.layer.1", True),
    "gpt2": Architecture(
        lambda: Text("gpt2", n_embd=16, n_layer=2, n_head=2, n_positions=16, **WORDS),
        "model.h.1",
        True,
    ),
    "llama": Architecture(
        lambda: Text("llama", num_key_value_heads=1, **SMALL, **WORDS), "model.layers.1.mlp", True
    ),
    "tagger": Architecture(Tagger, "mix", True),
    "dinov2": Architecture(
        lambda: Image("dinov2", image_size=32, patch_size=8, **SMALL), "model.encoder.layer.1"
    ),
}


def original(name):
    """With no two weights equal, as after training: exporters merge those that are."""
    torch.manual_seed(0)
    model = ARCHITECTURES[name].build().eval()
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                noise = torch.rand_like(tensor) if "var" in key else torch.randn_like(tensor)
                tensor += 0.05 * noise
    return model


def exported(name, dynamo, path):
    """With a free batch size, and a free length for text."""
    architecture = ARCHITECTURES[name]
    args = architecture.inputs()
    names = ["ids", "mask"] if architecture.is_text else ["x"]
    axes = {0: "batch", 1: "length"} if architecture.is_text else {0: "batch"}
    free = (
        {"dynamic_shapes": [dict.fromkeys(axes, torch.export.Dim.DYNAMIC)] * len(args)}
        if dynamo
        else {"dynamic_axes": dict.fromkeys(names, axes), "opset_version": 17}
    )
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            original(name),
            args,
            path,
            input_names=names,
            dynamo=dynamo,
            external_data=False,
            verbose=False,
            **free,
        )
    return path
