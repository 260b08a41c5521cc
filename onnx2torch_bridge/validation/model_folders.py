"""Finds the model and its data sets in a folder or archive of the model zoo's layout."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .archives import unpack
from .errors import DataSetError


@dataclass(frozen=True)
class Layout:
    model: Path
    data_sets: list[Path]
    """Folders of .pb files, and .npz files. There may be none."""


@contextmanager
def open_layout(path: Path) -> Iterator[Layout]:
    """`path` is a folder, a .tar.gz of one, or a model, perhaps with data sets beside it."""
    if not path.exists():
        raise DataSetError(f"{str(path)!r} does not exist.")
    if path.is_file() and path.name.lower().endswith((".tar.gz", ".tgz")):
        with tempfile.TemporaryDirectory(prefix="onnx2torch-bridge-") as scratch:
            unpack(path, Path(scratch))
            yield _search(Path(scratch), path)
    elif path.is_dir():
        yield _search(path, path)
    else:
        yield Layout(path, _data_sets(path.parent))


def numbered(folder: Path, pattern: str) -> list[tuple[int, Path]]:
    """The entries whose names match, by the number in the pattern's first group."""
    matches = ((re.fullmatch(pattern, entry.name), entry) for entry in folder.iterdir())
    return sorted((int(match[1]), entry) for match, entry in matches if match)


def _search(folder: Path, shown: Path) -> Layout:
    entries = _visible(folder)
    # Archives wrap their contents in a folder or two.
    while len(entries) == 1 and entries[0].is_dir() and not entries[0].is_symlink():
        folder = entries[0]
        entries = _visible(folder)
    models = [entry for entry in entries if entry.suffix.lower() == ".onnx" and entry.is_file()]
    models = [model for model in models if model.name == "model.onnx"] or models
    if not models:
        raise DataSetError(f"{str(shown)!r} holds no .onnx file.")
    if len(models) > 1:
        names = [model.name for model in models]
        raise DataSetError(f"{str(shown)!r} holds several models, {names}; give the path of one.")
    return Layout(models[0], _data_sets(folder))


def _visible(folder: Path) -> list[Path]:
    # macOS leaves a "._model.onnx" beside each file that it archives.
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))


def _data_sets(folder: Path) -> list[Path]:
    found = numbered(folder, r"test_data_set_(\d+)") + numbered(folder, r"test_data_(\d+)\.npz")
    return [entry for _, entry in found]
