"""Makes the classes of operators that are one torch call."""

from collections.abc import Callable
from typing import ClassVar, TypeVar, cast

from torch import Tensor

from .base import Op, op


class Row(Op):
    """Subclasses say how `function` is applied; `row` supplies it."""

    function: ClassVar[Callable[..., Tensor]]


Kind = TypeVar("Kind", bound=type[Row])


def row(kind: Kind, name: str, function: Callable[..., Tensor]) -> Kind:
    """Assign the result to `name` in the module that defines `kind`: pickle looks for it there."""
    members = {"function": staticmethod(function), "__module__": kind.__module__}
    return op(cast(Kind, type(name, (kind,), members)))
