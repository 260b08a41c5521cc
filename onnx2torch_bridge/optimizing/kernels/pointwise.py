"""Elementwise steps that can write over their input, or run inside the layer before them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from ..backends.onednn import PostOp
from ..replay.recording import is_for_compiler, is_known_ahead
from .base import Kernel

# By oneDNN's names: the function, and the one that works in place.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "relu": (torch.relu, torch.relu_),
    "sigmoid": (torch.sigmoid, torch.sigmoid_),
    "tanh": (torch.tanh, torch.tanh_),
    "hardtanh": (torch.clamp, torch.clamp_),
    "leaky_relu": (F.leaky_relu, F.leaky_relu_),
    "hardswish": (F.hardswish, partial(F.hardswish, inplace=True)),
    "hardsigmoid": (F.hardsigmoid, partial(F.hardsigmoid, inplace=True)),
    "swish": (F.silu, partial(F.silu, inplace=True)),
    "gelu": (F.gelu, F.gelu),
}


def may_overwrite(tensor: Tensor) -> bool:
    """For a tensor that nothing else reads. A compiler plans its own memory."""
    return not (is_known_ahead(tensor) or is_for_compiler())


@dataclass(frozen=True)
class Activation(Kernel):
    name: str
    scalars: tuple[float, ...] = ()
    approximate: str = ""
    in_place: bool = False
    elementwise = fresh = True

    def __call__(self, x: Tensor) -> Tensor:
        return self.apply(x, self.in_place)

    def apply(self, x: Tensor, in_place: bool) -> Tensor:
        function = _ACTIVATIONS[self.name][in_place and may_overwrite(x)]
        if self.approximate:
            return function(x, approximate=self.approximate)
        return function(x, *self.scalars)

    @property
    def post_op(self) -> PostOp:
        return self.name, self.scalars, self.approximate


@dataclass(frozen=True)
class Overwriting(Kernel):
    """Arithmetic that puts its result in its first operand, where it fits."""

    plain: Callable[[Tensor, Tensor], Tensor]
    method: str
    elementwise = fresh = True

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        is_alike = a.dtype == b.dtype and a.is_floating_point() and a.device == b.device
        if not (is_alike and spreads_over(b.shape, a.shape) and may_overwrite(a)):
            return self.plain(a, b)
        result: Tensor = getattr(a, self.method)(b)
        return result


def spreads_over(small: Sequence[int], large: Sequence[int]) -> bool:
    """Whether broadcasting the two gives the shape of the second."""
    sizes = zip(reversed(small), reversed(large), strict=False)
    return len(small) <= len(large) and all(size in (1, goal) for size, goal in sizes)
