"""The models that are timed, and their inputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from torch import nn

import onnx2torch_bridge as bridge
from model_zoo.downloads import Store, Unavailable
from model_zoo.oracle import Feeds
from model_zoo.suite import RECIPES, Recipe, built_folder
from onnx2torch_bridge.validation.data_sets import read_data_set
from onnx2torch_bridge.validation.sessions import open_session

from . import networks
from .contestants import Subject
from .decoding import decoding
from .judging import Question
from .records import Outcome

SHARED = Path(__file__).parents[2] / "shared"
SIZES = ("small", "large")

Resize = Callable[[Feeds], Feeds]
"""Makes inputs from those of the model's first data set."""


@dataclass(frozen=True)
class Model:
    name: str
    folder: Callable[[], Path]
    inputs: Mapping[str, Resize]
    """By a label. The first is the small one, and the second, if any, the large one."""
    network: Callable[[], nn.Module] | None = None
    quantised: bool = False
    decodes: bool = False
    trains: bool = False
    exports: bool = False
    mostly_3x3: bool = False
    timed: bool = True
    """If not, it counts only towards coverage."""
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
        session = open_session(file)
        if not self.decodes:
            return Question(feeds, session.run(None, feeds), self.quantised)
        names = [each.name.replace("present", "past_key_values") for each in session.get_outputs()]
        carried = {name: index for index, name in enumerate(names) if name in feeds}
        step = decoding(session, feeds, carried)
        return Question(feeds, step(), self.quantised, carried, [step(), step()])


def recorded_inputs(file: Path) -> Feeds:
    """Those of the first data set, in the graph's order."""
    signature = bridge.inspect(file).signature
    inputs = read_data_set(file.parent / "test_data_set_0", signature).inputs
    return {name: inputs[name].copy() for name in signature.inputs}


def shared_folder(relative: str) -> Path:
    if not (SHARED / relative).exists():
        raise Unavailable(f"needs ../shared/{relative}")
    return SHARED / relative


def made_folder(name: str, recipe: Recipe | None = None) -> Path:
    return built_folder(name, recipe or RECIPES[name][0], Store())


def _batch(size: int, feeds: Feeds) -> Feeds:
    return {name: np.resize(array, (size, *array.shape[1:])) for name, array in feeds.items()}


def _batches(*sizes: int) -> dict[str, Resize]:
    return {f"batch {size}": partial(_batch, size) for size in sizes}


def _tokens(rows: int, length: int, feeds: Feeds) -> Feeds:
    ids = np.random.default_rng(0).integers(1000, 30000, (rows, length))
    made = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    return {name: made.get(name, np.zeros_like(ids)) for name in feeds}


def _phonemes(count: int, feeds: Feeds) -> Feeds:
    ids = np.resize(feeds["input"], (1, count))
    return {**feeds, "input": ids, "input_lengths": np.array([count])}


def _streams(count: int, feeds: Feeds) -> Feeds:
    return feeds | {
        "input": feeds["input"].repeat(count, 0),
        "state": feeds["state"].repeat(count, 1),
    }


def _page(down: int, across: int, feeds: Feeds) -> Feeds:
    return {name: np.tile(image, (down, across)) for name, image in feeds.items()}


def _decode_step(cached: int, feeds: Feeds) -> Feeds:
    random = np.random.default_rng(0)
    made = {
        "input_ids": feeds["input_ids"][:, :1],
        "attention_mask": np.ones((1, cached + 1), np.int64),
    }
    return {
        name: made[name]
        if name in made
        else random.standard_normal((*array.shape[:2], cached, array.shape[3]), np.float32)
        for name, array in feeds.items()
    }


def _classifier(name: str, architecture: str, large: int = 8, **traits: bool) -> Model:
    network = partial(networks.classifier, architecture)
    folder = partial(made_folder, name, partial(networks.classifier_recipe, network))
    return Model(name, folder, _batches(1, large), network, **traits)


def _made(name: str, inputs: Mapping[str, Resize], **traits: bool) -> Model:
    return Model(name, partial(made_folder, name), inputs, None, **traits)


def _shared(relative: str, inputs: Mapping[str, Resize], **traits: bool) -> Model:
    return Model(Path(relative).name, partial(shared_folder, relative), inputs, None, **traits)


_SENTENCES = {"16 tokens": partial(_tokens, 1, 16), "8x128 tokens": partial(_tokens, 8, 128)}
_RECORDED: dict[str, Resize] = {"as recorded": dict}
_ALL = (
    _classifier("resnet18", "resnet18", trains=True),
    _classifier("resnet50", "resnet50", exports=True),
    _classifier("mobilenet-v2", "mobilenet_v2", trains=True),
    _classifier("vgg16", "vgg16", large=4, mostly_3x3=True),
    _classifier("vit-s", "vit_small_patch16_224", large=4),
    Model(
        "minilm",
        partial(made_folder, "minilm"),
        _SENTENCES,
        networks.MiniLM,
        trains=True,
        exports=True,
    ),
    _made("minilm-int8", _SENTENCES, quantised=True),
    _made("resnet18-qdq", _batches(1, 8), quantised=True),
    _shared("models/ppocr-v4-rec", _batches(1, 8)),
    _shared(
        "models/ppocr-v4-det", {"96x192": partial(_page, 1, 1), "576x768": partial(_page, 6, 4)}
    ),
    _shared("zoo/super-resolution-10", _batches(1), mostly_3x3=True),
    _made("piper", {f"{count} phonemes": partial(_phonemes, count) for count in (15, 100)}),
    _shared("models/silero-vad", {f"batch {count}": partial(_streams, count) for count in (1, 32)}),
    Model(
        "lstm",
        partial(made_folder, "lstm", networks.tagger_recipe),
        _batches(1, 16),
        networks.Tagger,
        trains=True,
    ),
    _made(
        "smollm2",
        {f"a token, from {n} on": partial(_decode_step, n) for n in (16, 512)},
        decodes=True,
    ),
    _classifier("efficientnet-b0", "efficientnet_b0", held_out=True),
    _classifier("convnext-t", "convnext_tiny", large=4, held_out=True),
    _classifier("squeezenet", "squeezenet1_1", held_out=True),
    _made("whisper-encoder", _batches(1), held_out=True),
    _shared("models/magika", _batches(1, 16), held_out=True),
    *(
        _shared(relative, _RECORDED, timed=False)
        for relative in ("zoo/mnist-12", "models/ppocr-v2-cls", "models/ultraface-320")
    ),
    _shared("models/shufflenet-v2-int8", _RECORDED, timed=False, quantised=True),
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
    _made("resnet18-qoperator", _RECORDED, timed=False, quantised=True),
)
MODELS = {model.name: model for model in _ALL}
