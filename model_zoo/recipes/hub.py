"""Files on the Hugging Face hub."""

import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download


def hub_file(repository: str, name: str) -> Path:
    return Path(hf_hub_download(repository, name))


def hub_checkpoint(repository: str) -> str:
    """A folder for transformers to load, whose own errors do not tell a failed download apart."""
    files = ["model.safetensors", "*config.json", "tokenizer.json"]
    return snapshot_download(repository, allow_patterns=files)


def copy_from_hub(repository: str, name: str, target: Path) -> None:
    shutil.copyfile(hub_file(repository, name), target)
