"""The table of expansions, and what each needs of whoever builds the operators."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor, nn

from ...ops.registry import import_families
from ..origin import Origin


class NoOperators(Exception):
    """No operators are sure to compute what the layer does. It is raised before any is added."""


class Operators(ABC):
    """Builds operators at their newest meaning, in place of one call of a layer."""

    has_shapes: bool
    """Whether sizes can be computed with, and a layer's input be taken for a batch unseen."""

    def __init__(self, origin: Origin | None) -> None:
        self.source = origin.op_type if origin else ""
        """The operator that the file had here. It only chooses among forms that mean the same."""
        self.rank = origin.inputs[0][1] if origin and origin.inputs else None
        """That of the layer's input."""

    @abstractmethod
    def add(self, op_type: str, *inputs: Any, domain: str = "", **attributes: Any) -> Any:
        """An input may be a tuple of ints or of floats, or a float of the first input's type.

        Attributes that are None are left out. With `outputs`, the result is a tuple.
        """

    @abstractmethod
    def weight(self, *tensors: Tensor | None, made_by: Callable[..., Tensor] | None = None) -> Any:
        """One of the layer's tensors as an input, or what a function makes of several."""

    def require(self, condition: object) -> None:
        if not condition:
            raise NoOperators

    def require_rank(self, rank: int) -> None:
        """torch's layers take one sample too, and ONNX's operators only a batch."""
        self.require(self.rank == rank or (self.rank is None and self.has_shapes))


Expansion = Callable[..., Any]
"""Takes Operators, the layer and its arguments, and gives what the layer would."""

_EXPANSIONS: dict[type[nn.Module], Expansion] = {}


def expands(*classes: type[nn.Module]) -> Callable[[Expansion], Expansion]:
    def register(expansion: Expansion) -> Expansion:
        _EXPANSIONS.update(dict.fromkeys(classes, expansion))
        return expansion

    return register


@cache
def _expansions() -> dict[type[nn.Module], Expansion]:
    import_families(__file__, __package__)
    return _EXPANSIONS


def expansion_of(layer: nn.Module) -> Expansion | None:
    """A subclass has none, since it may compute anything."""
    return _expansions().get(type(layer))
