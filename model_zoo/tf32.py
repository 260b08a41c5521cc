"""python -m model_zoo.tf32 FOLDER...: how far TF32 moves real models' outputs, without a GPU.

Operands of float32 matrix products, convolutions and attention are rounded to TF32's 10 bits of
mantissa, and sums stay in float32. Each folder holds a model with its data sets.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from onnx2torch_bridge.conversion import convert
from onnx2torch_bridge.reading.arrays import run_on_arrays
from onnx2torch_bridge.validation.data_sets import read_data_set
from onnx2torch_bridge.validation.model_folders import open_layout
from onnx2torch_bridge.validation.tf32 import TF32_TOLERANCE

# The positions of the operands that are multiplied.
_OPERANDS = {
    **dict.fromkeys(("mm", "bmm", "convolution"), (0, 1)),
    **dict.fromkeys(("addmm", "addmm_", "baddbmm", "baddbmm_"), (1, 2)),
}
_DROPPED_BITS = 23 - 10


def to_tf32(tensor: Tensor) -> Tensor:
    if tensor.dtype != torch.float32:
        return tensor
    bits = tensor.view(torch.int32) + (1 << _DROPPED_BITS - 1)
    return (bits & -(1 << _DROPPED_BITS)).view(torch.float32)


class _Rounding(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        positions = _OPERANDS.get(func.overloadpacket.__name__, ())
        args = [to_tf32(each) if index in positions else each for index, each in enumerate(args)]
        return func(*args, **kwargs or {})


@contextmanager
def simulated_tf32() -> Iterator[None]:
    """Fused kernels are off, so that attention and recurrent layers show their products."""
    no_fusion = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    with no_fusion, sdpa_kernel(SDPBackend.MATH), _Rounding():  # type: ignore[no-untyped-call]
        yield


def needed_atol(folder: Path) -> float:
    """The least atol at which the rounded outputs match the exact ones, at TF32's rtol."""
    needed, cpu = 0.0, torch.device("cpu")
    with open_layout(folder) as layout:
        module = convert(layout.model)
        for path in layout.data_sets:
            inputs = read_data_set(path, module.signature).inputs
            exact = run_on_arrays(module, module.signature, inputs, cpu)
            with simulated_tf32():
                rounded = run_on_arrays(module, module.signature, inputs, cpu)
            for actual, expected in zip(rounded, exact, strict=True):
                if actual.shape != expected.shape:
                    return np.inf
                sizes = np.abs(expected.astype(float))
                excess = np.abs(actual.astype(float) - expected) - TF32_TOLERANCE.rtol * sizes
                needed = max(needed, excess.max(initial=0) / (sizes.max(initial=0) or 1))
    return needed


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(f"{Path(name).name:24} {needed_atol(Path(name)):.1e}", flush=True)
