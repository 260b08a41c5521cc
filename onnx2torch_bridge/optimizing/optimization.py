"""optimize(): flatten, rewrite, and cut into segments."""

from functools import cache
from typing import Any

import torch

from ..conversion import converting
from ..errors import InputError
from ..module.converted import ConvertedModule
from .driver import release_results, rewritten
from .flattening import Flattener
from .module import OptimizedModule
from .options import Options
from .replay.program import Program

_DTYPES = (None, torch.float32, torch.bfloat16, torch.float16)


def optimize(
    model: ConvertedModule, *, compile: bool = False, dtype: torch.dtype | None = None
) -> OptimizedModule:
    """Makes a faster copy of a converted model, for inference on the device that it is on.

    Args:
        model: What `convert` returned, perhaps trained or edited since. It is never changed.
        compile: Whether to compile for the first shapes that the copy is called with. On the CPU
            that takes a C++ compiler, and up to a minute a shape.
        dtype: torch.bfloat16 or torch.float16, to run convolutions and matrix products in that
            type. Inputs and outputs keep their declared types.
    """
    _check(model, dtype)
    options = Options(compile, None if dtype == torch.float32 else dtype)
    _let_glibc_keep_memory()
    with converting(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        flattener = Flattener(lambda body: Program(rewritten(body, options), options))
        graph = rewritten(flattener.flatten(model), options)
        release_results(graph)
        return OptimizedModule(model, Program(graph, options))


@cache
def _let_glibc_keep_memory() -> None:
    """glibc reuses blocks up to the size of the largest that was ever freed, to at most 32 MB.

    Larger ones go back to the system, and each call then pays for their page faults again.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


def _check(model: Any, dtype: Any) -> None:
    if not isinstance(model, ConvertedModule):
        raise InputError(f"optimize takes what convert returns, not a {type(model).__name__}.")
    if dtype not in _DTYPES:
        raise InputError(f"dtype must be torch.bfloat16, float16 or float32, not {dtype!r}.")
