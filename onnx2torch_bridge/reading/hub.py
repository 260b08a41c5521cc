"""Files on the Hugging Face hub."""

import posixpath
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import InvalidModelError, brief


@dataclass(frozen=True)
class HubFile:
    repository: str
    path: str
    revision: str | None

    @classmethod
    def at(cls, address: str) -> "HubFile | None":
        """Reads hf://org/repo/path or hf://org/repo@revision/path; None for any other name."""
        # pathlib folds the two slashes into one.
        if not address.startswith("hf:/"):
            return None
        parts = address.removeprefix("hf:").lstrip("/").split("/", 2)
        if len(parts) < 3 or not all(parts):
            raise InvalidModelError(f"{address!r} is not of the form hf://org/repo/path.onnx.")
        name, _, revision = parts[1].partition("@")
        return cls(f"{parts[0]}/{name}", parts[2], revision or None)

    def beside(self, location: str) -> "HubFile":
        return replace(self, path=posixpath.join(posixpath.dirname(self.path), location))

    def fetch(self) -> Path:
        import huggingface_hub

        try:
            return Path(
                huggingface_hub.hf_hub_download(self.repository, self.path, revision=self.revision)
            )
        except Exception as error:  # Its errors share no base class with its HTTP client's.
            raise InvalidModelError(
                f"Cannot download {self.path!r} from {self.repository!r}: {brief(error)}"
            ) from error
