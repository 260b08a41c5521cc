"""ai.onnx.preview.training: optimiser steps, and the gradient of part of a graph."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..base import BRIDGE, Op, check_choice, first, op
from ..precision import with_float64

TRAINING = "ai.onnx.preview.training"


def _by_variable(inputs: tuple[Tensor, ...], kinds: int) -> Iterator[tuple[Tensor, ...]]:
    """The inputs list all the variables, then all their gradients, and so on."""
    count, extra = divmod(len(inputs), kinds)
    if extra or not count:
        raise ValueError(f"each variable needs {kinds} inputs, but there are {len(inputs)} in all")
    return (inputs[index::count] for index in range(count))


def _by_kind(updates: Iterable[tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
    # A double rate must not widen a float variable of rank 0; the last result never sees the rate.
    cast = [[value.to(update[-1].dtype) for value in update] for update in updates]
    return tuple(value for kind in zip(*cast, strict=True) for value in kind)


@op(domain=TRAINING)
class Adagrad(Op):
    decay_factor: float = 0.0
    epsilon: float = 1e-6
    norm_coefficient: float = 0.0

    def forward(self, R: Tensor, T: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        rate = R / (1 + T.to(R.dtype) * self.decay_factor)
        return _by_kind(self._step(rate, *group) for group in _by_variable(inputs, 3))

    def _step(self, rate: Tensor, x: Tensor, g: Tensor, h: Tensor) -> tuple[Tensor, ...]:
        g = g + self.norm_coefficient * x
        h = h + g * g
        return x - rate * g / (h.sqrt() + self.epsilon), h


@op(domain=TRAINING)
class Adam(Op):
    """Unlike torch.optim.Adam, it adds `epsilon` before the bias correction."""

    alpha: float = 0.9
    beta: float = 0.999
    epsilon: float = 1e-6
    norm_coefficient: float = 0.0
    norm_coefficient_post: float = 0.0

    def forward(self, R: Tensor, T: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        rate = R * with_float64(self._correction, T, R.dtype)
        return _by_kind(self._step(rate, *group) for group in _by_variable(inputs, 4))

    def _correction(self, T: Tensor, dtype: torch.dtype) -> Tensor:
        steps = T.clamp(min=1).double()  # 1 - beta**T cancels in float32.
        correction = (1 - self.beta**steps).sqrt() / (1 - self.alpha**steps)
        return torch.where(T > 0, correction, 1).to(dtype)

    def _step(self, rate: Tensor, x: Tensor, g: Tensor, v: Tensor, h: Tensor) -> tuple[Tensor, ...]:
        g = g + self.norm_coefficient * x
        v = self.alpha * v + (1 - self.alpha) * g
        h = self.beta * h + (1 - self.beta) * g * g
        x = x - rate * v / (h.sqrt() + self.epsilon)
        return (1 - self.norm_coefficient_post) * x, v, h


@op(domain=TRAINING)
class Momentum(Op):
    alpha: float
    beta: float
    mode: str
    norm_coefficient: float

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, "standard", "nesterov")

    def forward(self, R: Tensor, T: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        return _by_kind(self._step(R, T, *group) for group in _by_variable(inputs, 3))

    def _step(self, rate: Tensor, t: Tensor, x: Tensor, g: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        g = g + self.norm_coefficient * x
        v = self.alpha * v + torch.where(t > 0, self.beta * g, g)
        return x - rate * (g + self.alpha * v if self.mode == "nesterov" else v), v


@op(domain=BRIDGE)
class Gradient(Op):
    """The gradient of the sum of `body`'s result, with respect to the first `outputs` inputs.

    ONNX's Gradient names the part of the graph to differentiate. A pass makes that part the body.
    """

    body: nn.Module
    outputs: int = 1

    def forward(self, *inputs: Any) -> Tensor | tuple[Tensor, ...]:
        def total(*variables: Tensor) -> Any:
            return self.body(*variables, *inputs[self.outputs :])[0].sum()

        positions = tuple(range(self.outputs))
        gradients = torch.func.grad(total, positions)(*inputs[: self.outputs])
        return first(self.outputs, *gradients)  # type: ignore[no-any-return]
