"""Puts files into a folder: all of them, or none."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..errors import ExportError


def check_writable(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise ExportError(f"{str(folder)!r} is a file, not a folder.")
    if folder.exists() and not overwrite and any(folder.iterdir()):
        raise ExportError(
            f"The folder {str(folder)!r} has files in it. Choose another, or pass overwrite=True."
        )


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, whose files then replace those of the same names in `folder`."""
    with ExitStack() as undo:
        _make(folder, undo)
        # Inside the folder, since renaming works only within a file system.
        work = Path(tempfile.mkdtemp(prefix=".writing-", dir=folder))
        new, old = work / "new", work / "old"
        undo.callback(work.rmdir)
        new.mkdir()
        undo.callback(shutil.rmtree, new)
        _make(old, undo)
        yield new
        for index, file in enumerate(sorted(path for path in new.rglob("*") if path.is_file())):
            _replace(folder / file.relative_to(new), file, old / str(index), undo)
        undo.pop_all()
    shutil.rmtree(work)


def _make(folder: Path, undo: ExitStack) -> None:
    if not folder.is_dir():
        _make(folder.parent, undo)
        folder.mkdir()
        undo.callback(folder.rmdir)


def _replace(target: Path, file: Path, backup: Path, undo: ExitStack) -> None:
    _make(target.parent, undo)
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
