"""The module that optimize() returns."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..errors import UnsupportedError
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
        self._inputs = model._inputs()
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
        except (RuntimeError, ValueError, TypeError, LookupError, ArithmeticError) as error:
            blame(error)
            raise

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
