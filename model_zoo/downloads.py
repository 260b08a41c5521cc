"""Fetches the zoo's archives, and holds them to their checksums."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path

from .catalogue import Archive

REPOSITORY = "onnxmodelzoo/legacy_models"
PROBE_SECONDS = 5
LOCAL_COPY = Path(__file__).parents[2] / "shared" / "zoo"
"""Beside the repository. What it holds is not downloaded."""


class Unavailable(Exception):
    """A model cannot be fetched or made here, which says nothing about the converter."""


def default_cache() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home) / "onnx2torch-bridge"


@dataclass
class Store:
    cache: Path = field(default_factory=default_cache)
    mirror: Path | None = None
    """A copy of the zoo, read in place of the hub and never changed."""
    endpoint: str | None = None
    """The hub's address, if not the one that huggingface_hub is set to."""
    _hub_failure: str | None = field(default=None, init=False)

    def fetch(self, archive: Archive) -> Path:
        """The archive, or a folder that holds it unpacked."""
        cached = self.cache / "archives" / archive.path
        if _is_intact(cached, archive):
            return cached
        cached.unlink(missing_ok=True)
        if found := _find_in(self.mirror or LOCAL_COPY, archive):
            return found
        if self.mirror is not None:
            fault = "wrong checksum" if (self.mirror / archive.path).exists() else "no such file"
            raise Unavailable(f"{fault} in the mirror")
        self._download(archive)
        if not _is_intact(cached, archive):
            cached.unlink(missing_ok=True)
            raise Unavailable("the download had a wrong checksum, and was discarded")
        return cached

    def _download(self, archive: Archive) -> None:
        from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

        if self._hub_failure:
            raise Unavailable(self._hub_failure)
        try:
            # A download retries for minutes when there is no network, so ask once, briefly.
            url = hf_hub_url(REPOSITORY, archive.path, endpoint=self.endpoint)
            get_hf_file_metadata(url, timeout=PROBE_SECONDS, endpoint=self.endpoint)
            hf_hub_download(
                REPOSITORY, archive.path, local_dir=self.cache / "archives", endpoint=self.endpoint
            )
        except Exception as error:  # Their base class depends on huggingface_hub's HTTP client.
            status = getattr(getattr(error, "response", None), "status_code", None)
            reason = (
                f"the hub answers {status}" if status else f"no download: {type(error).__name__}"
            )
            if status != 404:  # The other files would fare the same.
                self._hub_failure = reason
            raise Unavailable(reason) from error


def _find_in(copy: Path, archive: Archive) -> Path | None:
    """At its path in the zoo's repository, or at the top by its name."""
    for file in (copy / archive.path, copy / f"{archive.name}.tar.gz"):
        if _is_intact(file, archive):
            return file
    unpacked = copy / archive.name
    return unpacked if unpacked.is_dir() else None


def _is_intact(file: Path, archive: Archive) -> bool:
    if not file.is_file() or file.stat().st_size != archive.size:
        return False
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest() == archive.sha256
