"""The optimized module's own copies of a model's weights."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx

from .backends.private import forget_former_targets

_LENT = "is_lent_by_model"
_LEAST_GIVEN_BACK = 1 << 16
"""Bytes. Fewer are not worth the call."""
_give_back: ContextVar[Callable[[], None] | None] = ContextVar("give_back", default=None)


@contextmanager
def sparing_memory(give_back: Callable[[], None]) -> Iterator[None]:
    """For a model whose weights are mapped. `give_back` is called as they are copied and packed."""
    token = _give_back.set(give_back)
    try:
        yield
    finally:
        _give_back.reset(token)


def own_copy(weight: Tensor) -> Tensor:
    if _give_back.get() is None:
        return weight.detach().clone()
    # Weights that stay in their file may be transposed views of it.
    copy = weight.detach().clone(memory_format=torch.contiguous_format)
    if copy.nbytes >= _LEAST_GIVEN_BACK:
        _tidy()
    return copy


def repack(region: fx.Graph, nodes: Iterable[Any], pack: Callable[[Any], Any]) -> None:
    """Gives each node `pack` of its kernel, if any, and frees the plain weights before the next."""
    for node in nodes:
        if packed := pack(node.target):
            node.target = packed
            forget_former_targets(region)
            _tidy()


def _tidy() -> None:
    if give_back := _give_back.get():
        give_back()


def lend(weight: Tensor) -> Tensor:
    """The model's own memory, for a layer whose weight `copy_lent_weights` is sure to copy."""
    alias = weight.detach()
    setattr(alias, _LENT, True)
    return alias


def is_lent(value: object) -> bool:
    return isinstance(value, Tensor) and hasattr(value, _LENT)
