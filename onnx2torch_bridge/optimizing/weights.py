"""The optimized module's own copies of a model's weights."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx

from .backends.private import forget_former_targets

_LENT = "is_lent_by_model"
_after_copy: ContextVar[Callable[[], None] | None] = ContextVar("after_copy", default=None)


def own_copy(weight: Tensor) -> Tensor:
    if (after_copy := _after_copy.get()) is None:
        return weight.detach().clone()
    # Weights that stay in their file may be transposed views of it.
    copy = weight.detach().clone(memory_format=torch.contiguous_format)
    after_copy()
    return copy


@contextmanager
def copying_from_files(after_copy: Callable[[], None]) -> Iterator[None]:
    """For a model whose weights are mapped. `after_copy` can let go of the pages that were read."""
    token = _after_copy.set(after_copy)
    try:
        yield
    finally:
        _after_copy.reset(token)


def repack(region: fx.Graph, nodes: Iterable[Any], pack: Callable[[Any], Any]) -> None:
    """Gives each node `pack` of its kernel, if any, and frees the plain weights before the next."""
    forget_former_targets(region)
    for node in nodes:
        if packed := pack(node.target):
            node.target = packed
            forget_former_targets(region)


def lend(weight: Tensor) -> Tensor:
    """The model's own memory, for a layer whose weight `copy_lent_weights` is sure to copy."""
    alias = weight.detach()
    setattr(alias, _LENT, True)
    return alias


def is_lent(value: object) -> bool:
    return isinstance(value, Tensor) and hasattr(value, _LENT)
