"""The container behind each step of a dotted path."""

from collections.abc import Iterator
from typing import Any

from torch import nn


class Scope(nn.Module):
    """Groups layers as the original model did. Numbered children can be indexed, like a list."""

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
