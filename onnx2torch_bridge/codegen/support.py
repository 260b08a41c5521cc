"""What a generated package needs besides operators. It is shipped as they are."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor, nn

from ..errors import InputError
from ..module.calling import is_same_kind
from ..module.casting import careful
from ..reading.signature import fits


class CarefulModule(nn.Module):
    """Under `half()` and the like, mask constants stay finite and float8 weights stay float8."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(careful(self, fn), recurse)  # type: ignore[no-untyped-call]
        return self


def tie(model: nn.Module, path: str, source: str) -> None:
    """Makes the weight at `path` the very one at `source`."""
    (owner, _, name), (home, _, original) = path.rpartition("."), source.rpartition(".")
    setattr(model.get_submodule(owner), name, getattr(model.get_submodule(home), original))


def retype(tensor: Tensor, dtype: torch.dtype) -> None:
    """Casts one parameter or buffer in place."""
    tensor.data = tensor.data.to(dtype)


def checked(
    value: Any, name: str, dtype: torch.dtype, shape: Sequence[int | str | None] | None = None
) -> Tensor:
    """Refuses an input of another kind, rank or fixed size. Narrow integers are widened."""
    if not isinstance(value, Tensor):
        raise InputError(f"Input {name} must be a tensor, but is a {type(value).__name__}.")
    if value.dtype != dtype and not is_same_kind(value.dtype, dtype):
        raise InputError(f"Input {name} must be {dtype}, but is {value.dtype}.")
    checked_shape(value, name, shape)
    could_wrap = not dtype.is_floating_point and dtype.itemsize > value.dtype.itemsize
    return value.to(dtype) if could_wrap else value


def checked_strings(value: Any, name: str, shape: Sequence[int | str | None] | None = None) -> Any:
    """Strings are numpy arrays of str objects."""
    array = np.asarray(value, dtype=object)
    if not all(isinstance(text, str | bytes) for text in array.flat):
        raise InputError(f"Input {name} must hold strings.")
    checked_shape(array, name, shape)
    texts = [text.decode() if isinstance(text, bytes) else str(text) for text in array.flat]
    return np.array(texts, dtype=object).reshape(array.shape)


def checked_list(value: Any, name: str, check: Callable[..., Any], *expected: Any) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise InputError(f"Input {name} must be a list, but is a {type(value).__name__}.")
    return [check(item, name, *expected) for item in value]


def checked_shape(value: Any, name: str, shape: Sequence[int | str | None] | None) -> Any:
    if not fits(shape, value.shape):
        raise InputError(f"Input {name} must have shape {shape}, but has {tuple(value.shape)}.")
    return value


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
