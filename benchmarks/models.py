"""The models that are timed, and their inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

import onnx2torch_bridge as bridge
from model_zoo.downloads import Store, Unavailable
from model_zoo.oracle import Feeds
from model_zoo.suite import RECIPES, Recipe, built_folder
from onnx2torch_bridge.validation.data_sets import read_data_set

from . import inputs, networks
from .contestants import Subject
from .inputs import Resize, Traffic
from .judging import QUANTISED_COSINE, WAVEFORM_COSINE, Question, open_reference
from .records import Outcome

SHARED = Path(__file__).parents[2] / "shared"
SIZES = ("small", "large")


@dataclass(frozen=True)
class Model:
    name: str
    folder: Callable[[], Path]
    inputs: Mapping[str, Resize]
    """By a label. The first is the small one, and the second, if any, the large one."""
    network: Callable[[], nn.Module] | None = None
    traffic: Sequence[Traffic] = ()
    least_cosine: float | None = None
    decodes: bool = False
    trains: bool = False
    exports: bool = False
    compiles: bool = False
    starts: bool = False
    """Whether its conversion and its first answer are timed."""
    mostly_3x3: bool = False
    small_calls: bool = False
    """Whether onnxruntime answers its small input in about 3 ms or less."""
    timed: bool = True
    """Whether it is timed on repeated sizes."""
    held_out: bool = False
    """Never used in tuning, so it shows what a user's own model can expect."""

    def subject(self) -> Subject:
        try:
            return Subject(self.folder() / "model.onnx", self.network)
        except Unavailable as reason:
            raise Outcome("not run", str(reason)) from reason

    def label(self, size: str) -> str | None:
        return dict(zip(SIZES, self.inputs, strict=False)).get(size)

    def question(self, label: str) -> Question:
        file = self.subject().file
        feeds = self.inputs[label](recorded_inputs(file))
        return Question(feeds, open_reference(file).run(None, feeds), self.least_cosine)


def recorded_inputs(file: Path) -> Feeds:
    """Those of the first data set, in the graph's order."""
    signature = bridge.inspect(file).signature
    recorded = read_data_set(file.parent / "test_data_set_0", signature).inputs
    return {name: recorded[name].copy() for name in signature.inputs}


def shared_folder(relative: str) -> Path:
    if not (SHARED / relative).exists():
        raise Unavailable(f"needs ../shared/{relative}")
    return SHARED / relative


def made_folder(name: str, recipe: Recipe | None = None) -> Path:
    return built_folder(name, recipe or RECIPES[name][0], Store())


def _batches(*sizes: int) -> dict[str, Resize]:
    return {f"batch {size:,}": partial(inputs.batch, size) for size in sizes}


def _classifier(name: str, architecture: str, large: int = 8, **traits: Any) -> Model:
    network = partial(networks.classifier, architecture)
    recipe = partial(networks.classifier_recipe, network)
    return _made(name, _batches(1, large), recipe, network=network, **traits)


def _made(
    name: str, sizes: Mapping[str, Resize], recipe: Recipe | None = None, **traits: Any
) -> Model:
    return Model(name, partial(made_folder, name, recipe), sizes, **traits)


def _shared(relative: str, sizes: Mapping[str, Resize], **traits: Any) -> Model:
    return Model(Path(relative).name, partial(shared_folder, relative), sizes, **traits)


_TEXTS = {
    "16 tokens": partial(inputs.tokens, 1, 16),
    "8x128 tokens": partial(inputs.tokens, 8, 128),
}
_RECORDED: dict[str, Resize] = {"as recorded": dict}
_ALL = (
    _made(
        "minilm",
        _TEXTS,
        network=networks.MiniLM,
        traffic=[inputs.SENTENCES],
        trains=True,
        exports=True,
        starts=True,
    ),
    _made(
        "minilm-int8",
        _TEXTS,
        traffic=[inputs.SENTENCES],
        least_cosine=QUANTISED_COSINE,
        starts=True,
    ),
    _made(
        "piper",
        {f"{count} phonemes": partial(inputs.phonemes, count) for count in (15, 100)},
        traffic=[inputs.UTTERANCES],
        least_cosine=WAVEFORM_COSINE,
        starts=True,
    ),
    _shared("models/ppocr-v4-rec", _batches(1, 8), traffic=[inputs.text_lines(48)], starts=True),
    _shared(
        "models/ppocr-v4-det",
        {f"{h}x{w}": partial(inputs.picture, h, w) for h, w in ((96, 192), (576, 768))},
        traffic=[inputs.PAGES],
    ),
    _made(
        "crnn", _RECORDED, networks.recogniser_recipe, traffic=[inputs.text_lines(32)], timed=False
    ),
    _made("smollm2", _RECORDED, traffic=inputs.DECODING, decodes=True, starts=True),
    _made(
        "smollm2-int4",
        _RECORDED,
        traffic=inputs.DECODING,
        decodes=True,
        least_cosine=QUANTISED_COSINE,
    ),
    _classifier("resnet18", "resnet18", trains=True),
    _classifier("resnet50", "resnet50", exports=True, starts=True),
    _classifier("mobilenet-v2", "mobilenet_v2", trains=True, starts=True, small_calls=True),
    _classifier("vgg16", "vgg16", large=4, mostly_3x3=True, compiles=True),
    _classifier("vit-s", "vit_small_patch16_224", large=4, starts=True),
    _made("resnet18-qdq", _batches(1, 8), least_cosine=QUANTISED_COSINE),
    _made(
        "resnet18-dynamic-int8",
        _batches(1),
        partial(networks.dynamic_int8_recipe, partial(networks.classifier, "resnet18")),
        least_cosine=QUANTISED_COSINE,
    ),
    _shared("zoo/super-resolution-10", _batches(1), mostly_3x3=True, compiles=True),
    _made("lstm", _batches(1, 16), networks.tagger_recipe, network=networks.Tagger, trains=True),
    _shared(
        "models/silero-vad",
        {f"batch {count}": partial(inputs.streams, count) for count in (1, 32)},
        starts=True,
        small_calls=True,
    ),
    _shared("models/ppocr-v2-cls", _batches(1), small_calls=True),
    _shared("exporters/lightgbm-categorical", _batches(4, 10_000), small_calls=True),
    _shared("exporters/xgboost-regressor", _batches(4, 10_000), small_calls=True),
    _classifier("efficientnet-b0", "efficientnet_b0", held_out=True, compiles=True),
    _classifier("convnext-t", "convnext_tiny", large=4, held_out=True, starts=True),
    _classifier("squeezenet", "squeezenet1_1", held_out=True, compiles=True, small_calls=True),
    _made("whisper-encoder", _batches(1), held_out=True),
    _shared("models/magika", _batches(1, 16), held_out=True, small_calls=True),
    *(
        _shared(relative, _RECORDED, timed=False)
        for relative in ("zoo/mnist-12", "models/ultraface-320")
    ),
    _shared("models/shufflenet-v2-int8", _RECORDED, timed=False, least_cosine=QUANTISED_COSINE),
    *(
        _made(name, _RECORDED, timed=False)
        for name in (
            "minilm-fused",
            "minilm-int4",
            "ssdlite",
            "mask-rcnn-torchvision",
            "merged-decoder",
        )
    ),
    _made("resnet18-qoperator", _RECORDED, timed=False, least_cosine=QUANTISED_COSINE),
)
MODELS = {model.name: model for model in _ALL}
