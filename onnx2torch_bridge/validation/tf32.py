"""Torch's flags that trade float32's precision for speed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..compare import Tolerance

TF32_TOLERANCE = Tolerance(rtol=1e-2, atol=5e-2)
"""`python -m model_zoo.tf32` measures what this has to allow."""


def _cuda_flags() -> dict[str, Any]:
    backends: Any = torch.backends
    return {
        "matrix products": backends.cuda.matmul,
        "convolutions": backends.cudnn.conv,
        "recurrent layers": backends.cudnn.rnn,
    }


def allowed_tf32(device: torch.device) -> list[str]:
    """The kinds of operator that may use TF32 on this device, under the present flags."""
    flags = _cuda_flags() if device.type == "cuda" else {}
    return [kind for kind, flag in flags.items() if flag.fp32_precision == "tf32"]


@contextmanager
def full_float32() -> Iterator[None]:
    cpu: Any = torch.backends.mkldnn
    flags = [*_cuda_flags().values(), cpu.matmul, cpu.conv, cpu.rnn]
    before = [flag.fp32_precision for flag in flags]
    try:
        for flag in flags:
            flag.fp32_precision = "ieee"
        yield
    finally:
        for flag, precision in zip(flags, before, strict=True):
            # A flag that is not set reads as its backend's, and must go on following it.
            flag.fp32_precision = "none"
            if flag.fp32_precision != precision:
                flag.fp32_precision = precision
