"""The container behind each step of a dotted path."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from ..errors import UnsupportedError

RUNNING: ContextVar[tuple["Scope", Callable[..., Any]] | None] = ContextVar("scope", default=None)
"""The scope that its model is calling, and what that call computes."""


class Numbered(nn.Module):
    """Numbered children can be indexed, like a list."""

    def _numbers(self) -> list[int]:
        return sorted(int(name) for name in self._modules if name.isdigit())

    def _key(self, index: int) -> str:
        # Numbers keep their meaning where the file leaves gaps, as for a layer that was fused away.
        numbers = self._numbers()
        number = index + numbers[-1] + 1 if index < 0 and numbers else index
        if number not in numbers:
            raise IndexError(f"there is no child {index}; the numbered ones are {numbers}")
        return str(number)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        return self._modules[self._key(index)]

    def __setitem__(self, index: int, module: nn.Module) -> None:
        setattr(self, self._key(index), module)

    def __iter__(self) -> Iterator[Any]:
        return (self._modules[str(number)] for number in self._numbers())

    def __len__(self) -> int:
        return len(self._numbers())

    def __bool__(self) -> bool:
        return True


def _watching(register: Callable[..., RemovableHandle]) -> Any:
    def watch(self: "Scope", *args: Any, **kwargs: Any) -> RemovableHandle:
        if self not in self._watched:
            self._watched.append(self)
        return register(self, *args, **kwargs)

    return watch


class Scope(Numbered):
    """Groups layers as the original model did.

    The graph calls the layers directly. Only while a scope has hooks does its model go through
    it (see scoped_calls.py), and `watched`, which the model shares, lists the scopes that may.
    """

    def __init__(self, watched: list["Scope"] | None = None) -> None:
        super().__init__()
        self._watched = [] if watched is None else watched

    register_forward_hook = _watching(nn.Module.register_forward_hook)
    register_forward_pre_hook = _watching(nn.Module.register_forward_pre_hook)
    register_backward_hook = _watching(nn.Module.register_backward_hook)
    register_full_backward_hook = _watching(nn.Module.register_full_backward_hook)
    register_full_backward_pre_hook = _watching(nn.Module.register_full_backward_pre_hook)

    def forward(self, *inputs: Any) -> Any:
        running = RUNNING.get()
        if running is None or running[0] is not self:
            raise UnsupportedError(
                f"This group of layers ({', '.join(self._modules)}) runs only as a part of its "
                "model. Call one of its layers, or cut it out with convert(inputs=, outputs=)."
            )
        return running[1](*inputs)
