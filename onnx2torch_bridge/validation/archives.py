"""Unpacks a .tar.gz that nobody vouches for."""

import gzip
import tarfile
import zlib
from pathlib import Path, PureWindowsPath

from ..errors import brief
from .errors import DataSetError

MAX_UNPACKED_BYTES = 8 * 2**30
MAX_MEMBERS = 50_000
_LARGEST_READ = 2**20


def unpack(archive: Path, target: Path) -> None:
    try:
        with _BoundedStream(archive) as stream, tarfile.TarFile(fileobj=stream) as members:
            total = 0
            for count, member in enumerate(members, 1):
                total += abs(member.size)
                check_size(total)
                if count > MAX_MEMBERS:
                    raise ValueError(f"it unpacks to over {MAX_MEMBERS} files")
                name = PureWindowsPath(member.name)  # Splits at both kinds of slash.
                if name.anchor or ".." in name.parts or not (member.isfile() or member.isdir()):
                    raise ValueError(f"{member.name!r} is not a plain file or folder inside it")
                members.extract(member, target, filter="data")
            # tarfile can take damage for the end of the archive, so read on to gzip's checksum.
            while stream.read(_LARGEST_READ):
                pass
    except (tarfile.TarError, zlib.error, EOFError, OSError, ValueError, RecursionError) as error:
        raise DataSetError(f"Cannot unpack {str(archive)!r}: {brief(error)}.") from error


def check_size(unpacked_bytes: int) -> None:
    if unpacked_bytes > MAX_UNPACKED_BYTES:
        raise ValueError(f"it unpacks to over {MAX_UNPACKED_BYTES / 2**30:g} GiB")


class _BoundedStream(gzip.GzipFile):
    """Bounds headers too, which tarfile reads whole and no member's size counts."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= _LARGEST_READ:
            raise ValueError("a header is too large")
        check_size(self.tell())
        return super().read(size)
