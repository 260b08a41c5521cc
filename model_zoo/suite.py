"""Every model that can be checked, and the choice among them."""

import difflib
import logging
import tempfile
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from onnx2torch_bridge.atomic import drafting_folder
from onnx2torch_bridge.errors import InputError
from onnx2torch_bridge.validation.report import Report
from onnx2torch_bridge.validation.verification import verify

from . import light
from .case import Case
from .catalogue import Archive, archives
from .criteria import (
    Criterion,
    kokoro_in_parts,
    same_outputs,
    same_tokens,
)
from .downloads import Store, Unavailable
from .oracle import Feeds, record_data_sets
from .recipes import classical, kokoro, language, merged, minilm, speech, vision

Recipe = Callable[[Path], list[Feeds]]
"""Writes a model to the path, and returns inputs for it."""

DEFAULT = ("small", "pretrained", "light")
RECIPES: dict[str, tuple[Recipe, Criterion, str]] = {
    "minilm": (minilm.published, same_outputs, "text pretrained"),
    "minilm-fused": (minilm.fused, same_outputs, "text"),
    "minilm-float16": (minilm.float16, same_outputs, "text"),
    "minilm-int4": (minilm.int4, same_outputs, "text quantised"),
    "minilm-int8": (minilm.int8, same_outputs, "text quantised pretrained"),
    "resnet18-qdq": (vision.resnet18_qdq, same_outputs, "vision quantised"),
    "resnet18-qoperator": (vision.resnet18_qoperator, same_outputs, "vision quantised"),
    "mask-rcnn-torchvision": (vision.mask_rcnn, same_outputs, "vision"),
    "ssdlite": (vision.ssdlite, same_outputs, "vision"),
    "smollm2": (language.smollm2, same_tokens, "text decoder"),
    "smollm2-int4": (language.smollm2_int4, same_outputs, "text decoder quantised"),
    "merged-decoder": (merged.merged_decoder, same_tokens, "text decoder"),
    "whisper-encoder": (speech.whisper_encoder, same_outputs, "speech"),
    "piper": (speech.piper, same_outputs, "speech pretrained"),
    "kokoro": (
        partial(kokoro.cut, kokoro.FLOAT),
        partial(kokoro_in_parts, kokoro.FLOAT),
        "speech",
    ),
    "kokoro-int8": (
        partial(kokoro.cut, kokoro.INT8),
        partial(kokoro_in_parts, kokoro.INT8),
        "speech quantised",
    ),
    "forest": (classical.forest, same_outputs, "scikit-learn"),
    "tfidf": (classical.tfidf, same_outputs, "scikit-learn"),
}


def all_cases() -> list[Case]:
    return [
        *(Case(each.name, each.tags, partial(_check_archive, each)) for each in archives()),
        *(
            Case(
                f"light-{name.replace('_', '-')}", frozenset({"light"}), partial(_check_light, name)
            )
            for name in light.NAMES
        ),
        *(
            Case(name, frozenset({"recipes", *tags.split()}), partial(_check_recipe, name))
            for name, (_, _, tags) in RECIPES.items()
        ),
    ]


def select(words: Sequence[str]) -> list[Case]:
    """Each word is a name, a tag, an archive, or a folder that is searched for models."""
    cases = all_cases()
    chosen: dict[str, Case] = {}
    for word in words:
        found = [case for case in cases if word.lower() in (case.name, *case.tags)]
        if not found and Path(word).exists():
            found = [Case(str(p), frozenset(), partial(_check_path, p)) for p in _paths(Path(word))]
        if not found:
            known = {each for case in cases for each in (case.name, *case.tags)}
            near = difflib.get_close_matches(word.lower(), known)
            hint = f"Did you mean {' or '.join(near)}?" if near else "See --list."
            raise InputError(f"{word!r} is not a name, a tag or a folder with models. {hint}")
        chosen.update((case.name, case) for case in found)
    return list(chosen.values())


def _paths(root: Path) -> list[Path]:
    if root.is_file():
        return [root]
    return sorted({file.parent for file in root.rglob("*.onnx")} | set(root.rglob("*.tar.gz")))


def _check_path(path: Path, store: Store, device: str) -> Report:
    return verify(path, device=device)


def _check_archive(archive: Archive, store: Store, device: str) -> Report:
    return verify(store.fetch(archive), device=device)


def _check_light(name: str, store: Store, device: str) -> Report:
    with tempfile.TemporaryDirectory() as scratch:
        _make(partial(light.build, name), Path(scratch))
        return verify(scratch, device=device)


def _check_recipe(name: str, store: Store, device: str) -> Report:
    recipe, criterion, _ = RECIPES[name]
    return criterion(built_folder(name, recipe, store), device)


def built_folder(name: str, recipe: Recipe, store: Store) -> Path:
    """The recipe's model and data sets in the cache, built if they are not there."""
    folder = store.cache / name
    if not folder.exists():
        with drafting_folder(folder) as draft:
            _make(recipe, draft)
    return folder


def _make(recipe: Recipe, folder: Path) -> None:
    model = folder / "model.onnx"
    logging.disable(logging.WARNING)  # The tools log, and warn, about every other node.
    try:
        with warnings.catch_warnings(action="ignore"):
            record_data_sets(model, recipe(model))
    except ModuleNotFoundError as error:
        raise Unavailable(f"needs {error.name}: pip install -e '.[zoo]'") from error
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        raise Unavailable(f"no download: {type(error).__name__}") from error
    finally:
        logging.disable(logging.NOTSET)
