"""Files on the Hugging Face hub, and in its cache."""

import os
import posixpath
import re
from dataclasses import dataclass, replace
from pathlib import Path

from ..atomic import real_path
from ..errors import InvalidModelError, brief

_SHARED_BLOB = re.compile(r"([0-9a-f]{2})/\1[0-9a-f]{62}")


@dataclass(frozen=True)
class HubFile:
    repository: str
    repository_type: str
    path: str
    revision: str | None

    @classmethod
    def at(cls, address: str) -> "HubFile | None":
        """Reads an hf:// address; None for any other name."""
        # pathlib folds the two slashes into one, and on Windows turns them round.
        if not (match := re.fullmatch(r"hf:[/\\]+(.*)", address, re.DOTALL)):
            return None
        from huggingface_hub import parse_hf_uri

        wrong = f"{address!r} is not of the form hf://org/repo/path.onnx"
        try:
            uri = parse_hf_uri("hf://" + match[1].replace("\\", "/"))
        except ValueError as error:
            raise InvalidModelError(f"{wrong}: {brief(error)}") from error
        if not uri.path_in_repo or uri.type == "bucket":
            raise InvalidModelError(f"{wrong}: it names no file in a repository.")
        return cls(uri.id, uri.type, uri.path_in_repo, uri.revision)

    def beside(self, location: str) -> "HubFile":
        return replace(self, path=posixpath.join(posixpath.dirname(self.path), location))

    def fetch(self) -> Path:
        from huggingface_hub import hf_hub_download

        try:
            file = hf_hub_download(
                self.repository, self.path, repo_type=self.repository_type, revision=self.revision
            )
        except Exception as error:  # Its errors share no base class with its HTTP client's.
            raise InvalidModelError(
                f"Cannot download {self.path!r} from {self.repository!r}: {brief(error)}"
            ) from error
        return Path(file)


def is_snapshot_link(path: Path) -> bool:
    """Whether this is a snapshot's link to one of its own repository's blobs.

    The cache has REPO/snapshots/REVISION/NAME link to REPO/blobs/ID. That is a file, or a second
    link into the store that all repositories share, at blobs/ab/abcd... beside REPO.
    """
    if not os.path.islink(path):
        return False
    folder = real_path(path.parent)
    blob = Path(os.path.normpath(folder / path.readlink()))
    repository, content = blob.parent.parent, real_path(path)
    if blob.parent.name != "blobs" or not folder.is_relative_to(repository / "snapshots"):
        return False
    store = repository.parent / "blobs"
    if content.is_relative_to(store):
        return bool(_SHARED_BLOB.fullmatch(content.relative_to(store).as_posix()))
    return content == blob


def follow_links(path: Path) -> Path:
    """The file that links lead to. A snapshot's link counts as one: its blob has no neighbours."""
    while path.exists() and path.is_symlink() and not is_snapshot_link(path):
        path = real_path(path.parent) / path.readlink()
    return real_path(path.parent) / path.name
