"""Writes a file or a folder so that it appears whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .errors import ExportError


def check_target(path: Path, *, is_folder: bool = False, overwrite: bool = False) -> None:
    """Call this before long work, too. `overwrite` allows a folder that has files in it."""
    place = real_path(path)
    if place.is_symlink():
        problem = "its links form a loop"
    elif is_folder and path.exists() and not path.is_dir():
        problem = "it is a file, not a folder"
    elif is_folder and path.exists() and not overwrite and any(path.iterdir()):
        problem = "it is not an empty folder"
    elif not is_folder and path.exists() and not path.is_file():
        problem = "it is not a plain file"
    elif not is_folder and not place.parent.is_dir():
        problem = f"there is no folder {str(place.parent)!r}"
    else:
        return
    raise ExportError(f"Cannot write {str(path)!r}: {problem}.")


def real_path(path: str | os.PathLike[str]) -> Path:
    """Unlike Path.resolve, this raises nothing on a loop of links."""
    return Path(os.path.realpath(path))


@contextmanager
def reporting_failure(target: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ExportError(f"Cannot write {str(target)!r}: {error.strerror or error}.") from error


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Gives a path to write to, which then replaces `path`, or the file that `path` links to."""
    with reporting_failure(path):
        check_target(path)
        place = real_path(path)
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=place.parent) as scratch:
            yield Path(scratch, place.name)
            replace(Path(scratch, place.name), place)


def replace(new: Path, old: Path) -> None:
    """Renaming never touches the old file's bytes, so whatever is mapped from it stays valid."""
    if old.exists():
        shutil.copymode(old, new)
    os.replace(new, old)


@contextmanager
def drafting_folder(path: Path, *, overwrite: bool = False) -> Iterator[Path]:
    """Gives an empty folder, whose files then replace those of the same names under `path`."""
    with reporting_failure(path), ExitStack() as undo:
        check_target(path, is_folder=True, overwrite=overwrite)
        place = real_path(path)
        # A folder that exists is kept: it may be a mount point, or someone's working directory.
        home = place if place.exists() else place.parent
        _make_folder(home, undo)
        scratch = Path(tempfile.mkdtemp(prefix=".draft-", dir=home))
        new, old = scratch / "new", scratch / "old"
        # Only if empty: should undoing fail, the old files are still in there.
        undo.callback(_remove_if_empty, scratch)
        _make_folder(old, undo)
        new.mkdir()
        undo.callback(shutil.rmtree, new)
        yield new
        if home == place:
            for index, file in enumerate(sorted(filter(Path.is_file, new.rglob("*")))):
                _swap_in(file, place / file.relative_to(new), old / str(index), undo)
        else:
            new.rename(place)
        undo.pop_all()
        shutil.rmtree(scratch)


def _make_folder(folder: Path, undo: ExitStack) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent, undo)
        folder.mkdir()
        undo.callback(_remove_if_empty, folder)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _swap_in(file: Path, target: Path, backup: Path, undo: ExitStack) -> None:
    _make_folder(target.parent, undo)
    if target.is_dir():
        raise ExportError(f"Cannot write {str(target)!r}: there is a folder of that name.")
    if os.path.lexists(target):
        # Python would take the old file's bytecode for a new one of the same size and second.
        stamp = max(file.stat().st_mtime, int(target.lstat().st_mtime) + 1)
        os.utime(file, (stamp, stamp))
        target.rename(backup)
        undo.callback(backup.rename, target)
    file.rename(target)
    undo.callback(target.unlink)
