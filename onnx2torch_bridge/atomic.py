"""Writes a file or a folder so that it appears whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import ExportError


def check_target(path: Path, *, is_folder: bool = False) -> None:
    """Call this before long work, too."""
    if not path.parent.is_dir():
        problem = f"there is no folder {str(path.parent)!r}"
    elif is_folder and path.exists() and (not path.is_dir() or any(path.iterdir())):
        problem = "it exists, and is not an empty folder"
    elif not is_folder and path.exists() and not path.is_file():
        problem = "it is not a plain file"
    else:
        return
    raise ExportError(f"Cannot write {str(path)!r}: {problem}.")


@contextmanager
def drafting(path: Path, *, is_folder: bool = False) -> Iterator[Path]:
    """Gives a path of the same name to write to. An old file is replaced, but no folder's files."""
    check_target(path, is_folder=is_folder)
    place = Path(os.path.abspath(path))
    try:
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=place.parent) as scratch:
            draft = Path(scratch, place.name)
            yield draft
            if place.exists():
                shutil.copymode(place, draft)
            os.replace(draft, place)
    except OSError as error:
        raise ExportError(f"Cannot write {str(path)!r}: {error.strerror or error}.") from error
