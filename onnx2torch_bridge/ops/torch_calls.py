"""Makes the classes of operators that are one torch call."""

from collections.abc import Callable
from typing import ClassVar, TypeVar, cast

from torch import Tensor

from .base import Elementwise, op


class TorchCall(Elementwise):
    """Subclasses say how `function` is applied; `torch_call` supplies it."""

    function: ClassVar[Callable[..., Tensor]]


Kind = TypeVar("Kind", bound=type[TorchCall])


def torch_call(kind: Kind, name: str, function: Callable[..., Tensor], **traits: bool) -> Kind:
    """Assign the result to `name` in the module that defines `kind`: pickle looks for it there."""
    members = {"function": staticmethod(function), "__module__": kind.__module__, **traits}
    return op(cast(Kind, type(name, (kind,), members)))
