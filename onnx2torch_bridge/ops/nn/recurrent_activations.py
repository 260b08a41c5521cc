"""The activations that RNN, GRU and LSTM name in their attributes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

# Each function, and the defaults of the alpha and beta that it takes. None is no default.
_FUNCTIONS: dict[str, tuple[Callable[..., Tensor], tuple[float | None, ...]]] = {
    "relu": (torch.relu, ()),
    "tanh": (torch.tanh, ()),
    "sigmoid": (torch.sigmoid, ()),
    "softsign": (F.softsign, ()),
    "softplus": (F.softplus, ()),
    "elu": (F.elu, (1.0,)),
    "leakyrelu": (F.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: torch.where(x >= alpha, x, 0), (1.0,)),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: alpha * torch.tanh(beta * x), (None, None)),
    "hardsigmoid": (lambda x, alpha, beta: (alpha * x + beta).clamp(0, 1), (0.2, 0.5)),
}


@dataclass(frozen=True)
class Activation:
    name: str
    arguments: tuple[float, ...] = ()

    def __call__(self, x: Tensor, clip: float | None = None) -> Tensor:
        return _FUNCTIONS[self.name][0](
            x if clip is None else x.clamp(-clip, clip), *self.arguments
        )


def read_activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> tuple[Activation, ...]:
    """Only the functions that take an alpha or a beta use one up."""
    supplies = (iter(alphas), iter(betas))
    return tuple(_activation(name, supplies) for name in names)


def _activation(name: str, supplies: Sequence[Iterator[float]]) -> Activation:
    if name.lower() not in _FUNCTIONS:
        raise ValueError(f"the activation {name!r} is not one of {', '.join(_FUNCTIONS)}")
    arguments = []
    for supply, default in zip(supplies, _FUNCTIONS[name.lower()][1], strict=False):
        if (argument := next(supply, default)) is None:
            raise ValueError(f"the activation {name!r} needs activation_alpha and activation_beta")
        arguments.append(argument)
    return Activation(name.lower(), tuple(arguments))
