"""Files on the Hugging Face hub."""

import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download


def hub_file(repository: str, name: str) -> Path:
    return Path(hf_hub_download(repository, name))


def copy_from_hub(repository: str, name: str, target: Path) -> None:
    shutil.copyfile(hub_file(repository, name), target)
