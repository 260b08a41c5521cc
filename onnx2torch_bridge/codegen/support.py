"""What a generated package needs besides operators. It is shipped as they are."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from torch import Tensor, nn

from ..module.casting import careful, target_dtype
from ..module.input_checks import widened_input


class CarefulModule(nn.Module):
    """Under `half()` and the like, mask constants stay finite and float8 weights stay float8."""

    _version = 2
    """Tells a converted module that this state_dict is not in an older format."""
    _cast_to: torch.dtype | None = None
    _mixes_precision = False
    """Whether the model is a 16-bit one, whose float32 parts stay so under `half()`."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._cast_to = target_dtype(fn) or self._cast_to
        super()._apply(careful(self, fn), recurse)  # type: ignore[no-untyped-call]
        return self

    def _widened(self, value: Tensor, declared: torch.dtype) -> Tensor:
        dtype = self._cast_to or declared
        if self._mixes_precision and dtype.itemsize == 2 and declared == torch.float32:
            dtype = declared
        return widened_input(value, dtype, () if self._mixes_precision else self.parameters())


def tie(model: nn.Module, path: str, source: str) -> None:
    """Makes the weight or layer at `path` the very one at `source`."""
    (owner, _, name), (home, _, original) = path.rpartition("."), source.rpartition(".")
    setattr(model.get_submodule(owner), name, getattr(model.get_submodule(home), original))


def retype(tensor: Tensor, dtype: torch.dtype) -> None:
    """Casts one parameter or buffer in place."""
    tensor.data = tensor.data.to(dtype)


def with_buffers(layer: nn.Module, *names: str) -> nn.Module:
    """Makes buffers of these parameters, so that they never train."""
    for name in names:
        data = getattr(layer, name).data
        delattr(layer, name)
        layer.register_buffer(name, data)
    return layer


class TensorFile:
    """A safetensors file. Its metadata lists tied names, and types that it holds as bytes."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def tensors(self, *names: str) -> dict[str, Tensor]:
        """These, or else all."""
        with safe_open(self.path, "pt") as file:
            notes = json.loads((file.metadata() or {}).get("notes", "{}"))
            found = {name: file.get_tensor(name) for name in names or file.keys()}
        for name, dtype in notes.get("bytes", {}).items():
            if name in found:
                found[name] = found[name].view(getattr(torch, dtype)).squeeze(-1)
        tied = notes.get("tied", {}).items()
        return found | {name: found[first] for name, first in tied if first in found}

    def tensor(self, name: str) -> Tensor:
        # A copy does not change when the file is written again.
        return self.tensors(name)[name].clone()

    def numbers(self, name: str) -> tuple[Any, ...]:
        return tuple(self.tensor(name).tolist())

    def data(self, name: str) -> bytes:
        return self.tensor(name).numpy().tobytes()

    def text(self, name: str) -> Any:
        """A string, or a tuple of them."""
        value = json.loads(self.data(name))
        return tuple(value) if isinstance(value, list) else value
