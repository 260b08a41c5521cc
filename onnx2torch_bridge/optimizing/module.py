"""The module that optimize() returns."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..errors import RUN_FAILURES, UnsupportedError
from ..module.calling import bind_arguments
from ..module.converted import ConvertedModule
from .replay.listing import blame
from .replay.program import Program


class OptimizedModule(nn.Module):
    """An inference copy of a converted model. It is called as that is, and has no parameters."""

    def __init__(self, model: ConvertedModule, program: Program) -> None:
        super().__init__()
        self.program = program
        self.signature = replace(model.signature, shape_rule=None)
        self.onnx_info = model.onnx_info
        types = self.signature.inputs | self.signature.optional_inputs
        self._inputs = [replace(each, type=types.get(each.name)) for each in model._inputs()]
        tensors = [*model.parameters(), *model.buffers()]
        self._like = next(filter(Tensor.is_floating_point, tensors), torch.empty(0)).new_empty(0)
        self._device_type = self._like.device.type if not self._like.is_meta else "cpu"
        for key, hook in model._forward_pre_hooks.items():
            with_kwargs = key in model._forward_pre_hooks_with_kwargs
            self.register_forward_pre_hook(hook, with_kwargs=with_kwargs)
        for key, hook in model._forward_hooks.items():
            self.register_forward_hook(hook, with_kwargs=key in model._forward_hooks_with_kwargs)
        self.training = False

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_autocast_enabled(self._device_type):
            with torch.autocast(self._device_type, enabled=False):
                return self.forward(*args, **kwargs)
        values = bind_arguments(self._inputs, args, kwargs)
        try:
            with torch.set_grad_enabled(False):
                return self._modules["program"](*values)  # type: ignore[misc]
        except RUN_FAILURES as error:
            blame(error)
            raise

    def __reduce__(self) -> Any:
        # Pickle calls this function before it looks up any class that the state names.
        return blank_module, (_versions(),), vars(self)

    def train(self, mode: bool = True) -> Self:
        """Does nothing, so that this can be a frozen part of a module that is trained."""
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        changed = fn(self._like)
        if (changed.device, changed.dtype) != (self._like.device, self._like.dtype):
            raise UnsupportedError(
                "An optimized module cannot be moved or cast, since its weights are packed for "
                "one device and type. Move or cast the model first, and then optimize it."
            )
        return self


def blank_module(versions: str) -> OptimizedModule:
    """Pickles name this function, so it must keep its name and its place."""
    if versions != _versions():
        raise UnsupportedError(
            f"This optimized module was pickled by {versions!r}, and this is {_versions()!r}. "
            "Such a pickle is only a cache: load the converted model, and optimize it again."
        )
    return OptimizedModule.__new__(OptimizedModule)


@cache
def _versions() -> str:
    """The package's is a digest of its source, which also tells commits of one release apart."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
    return f"onnx2torch_bridge {digest[:12]} with torch {torch.__version__}"
