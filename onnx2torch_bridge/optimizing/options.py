"""What the caller of optimize() asked for."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Options:
    compile: bool = False
    dtype: torch.dtype | None = None
    """The type in which float32 layers are to run."""
