"""Networks written in torch, with seeded random weights, and the recipes that export them."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import nn

from model_zoo.oracle import Feeds
from model_zoo.recipes.vision import export_traced, photographs


def classifier(name: str) -> nn.Module:
    """One of torchvision's or timm's. Untrained, its signal would die out, and any answer would
    pass; so its gains and biases are drawn, and BatchNorm gets the statistics of real pictures."""
    import timm
    from torchvision import models

    torch.manual_seed(0)
    network: nn.Module = (
        models.get_model(name) if name in models.list_models() else timm.create_model(name)
    )
    network.eval()
    for path, weight in network.named_parameters():
        if weight.squeeze().ndim == 1:
            nn.init.uniform_(weight, *((-0.1, 0.1) if path.endswith("bias") else (0.3, 0.7)))
    norms = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]
    for layer in norms:
        layer.train().momentum = 1.0
        nn.init.uniform_(layer.bias, 0.2, 0.8)
    if norms:
        with torch.no_grad():
            network(torch.from_numpy(photographs(224, 224)))
    return network.eval()


def classifier_recipe(network: Callable[[], nn.Module], model: Path) -> list[Feeds]:
    images = photographs(224, 224)
    export_traced(network(), images, model, ["logits"], {"image": {0: "batch"}})
    return [{"image": images}]


def dynamic_int8_recipe(network: Callable[[], nn.Module], model: Path) -> list[Feeds]:
    """Each convolution becomes DynamicQuantizeLinear and ConvInteger."""
    from onnxruntime.quantization import QuantType, quantize_dynamic

    with tempfile.TemporaryDirectory() as scratch:
        in_float = Path(scratch, "model.onnx")
        feeds = classifier_recipe(network, in_float)
        quantize_dynamic(in_float, model, weight_type=QuantType.QUInt8)
    return feeds


class Recogniser(nn.Module):
    """A CRNN, which reads a line of text 32 pixels high: convolutions, then LSTMs along it."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.features = nn.Sequential()
        for before, after, pool in ((3, 32, 2), (32, 64, 2), (64, 128, (2, 1)), (128, 128, (4, 1))):
            convolution = nn.Conv2d(before, after, 3, padding=1)
            nn.init.kaiming_normal_(convolution.weight)  # So that the picture reaches the output.
            self.features.extend([convolution, nn.ReLU(), nn.MaxPool2d(pool)])
        self.lstm = nn.LSTM(128, 256, num_layers=2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(512, 97)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        columns = self.features(image).flatten(1, 2).transpose(1, 2)
        scores: torch.Tensor = self.head(self.lstm(columns)[0])
        return scores


def recogniser_recipe(model: Path) -> list[Feeds]:
    line = photographs(32, 320)[:1]
    export_traced(Recogniser().eval(), line, model, ["scores"], {"image": {3: "width"}})
    return [{"image": line}]


class Tagger(nn.Module):
    """A two-layer bidirectional LSTM that labels each frame of a spectrogram."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.lstm = nn.LSTM(80, 256, num_layers=2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(512, 32)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = self.head(self.lstm(image)[0])
        return scores


def tagger_recipe(model: Path) -> list[Feeds]:
    frames = np.random.default_rng(0).standard_normal((2, 100, 80), np.float32)
    export_traced(Tagger().eval(), frames[:1], model, ["scores"], {"image": {0: "batch"}})
    return [{"image": frames}]


class MiniLM(nn.Module):
    """The network that the published file was exported from, with its weights."""

    def __init__(self) -> None:
        from transformers import BertModel

        super().__init__()
        self.encoder = BertModel.from_pretrained(
            "sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False
        )

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, types: torch.Tensor) -> torch.Tensor:
        encoded = self.encoder(input_ids=ids, attention_mask=mask, token_type_ids=types)
        states: torch.Tensor = encoded.last_hidden_state
        return states
