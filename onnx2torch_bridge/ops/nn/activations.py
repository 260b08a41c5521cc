"""Activation functions, gated ones and the softmax family included."""

from math import isclose, pi, sqrt

import torch
from torch import Tensor
from torch.nn import functional as F

from ..base import MICROSOFT, Elementwise, Op, check_choice, op
from ..math.elementwise import Unary
from ..math.unsigned import SIGNED
from ..precision import on_reals, widened
from ..torch_calls import torch_call


class Activation(Unary):
    """One without attributes."""


HardSwish = torch_call(Activation, "HardSwish", F.hardswish)
Mish = torch_call(Activation, "Mish", F.mish)
Relu = torch_call(Activation, "Relu", torch.relu)
Sigmoid = torch_call(Activation, "Sigmoid", torch.sigmoid)
Softsign = torch_call(Activation, "Softsign", F.softsign)
Tanh = torch_call(Activation, "Tanh", torch.tanh)


def _softplus(input: Tensor) -> Tensor:
    # Above the threshold torch returns the input, which from 20 is not exact in float64.
    return F.softplus(input, threshold=40)


Softplus = torch_call(Activation, "Softplus", _softplus)


@op
class Celu(Elementwise):
    alpha: float = 1.0

    def __post_init__(self) -> None:
        if self.alpha == 0:
            raise ValueError("alpha is 0, and Celu divides by it")

    def forward(self, input: Tensor) -> Tensor:
        return torch.celu(input, self.alpha)


@op
class Elu(Elementwise):
    alpha: float = 1.0

    def forward(self, input: Tensor) -> Tensor:
        return F.elu(input, self.alpha)


@op
class Selu(Elementwise):
    alpha: float = 1.67326319
    gamma: float = 1.05070102

    def forward(self, input: Tensor) -> Tensor:
        return F.elu(input, self.alpha) * self.gamma


@op
class LeakyRelu(Elementwise):
    alpha: float = 0.01

    def forward(self, input: Tensor) -> Tensor:
        return F.leaky_relu(input, self.alpha)


@op
class PRelu(Elementwise):
    """The slope broadcasts from the last axis, where torch's lies along the channels."""

    fresh = False

    def forward(self, input: Tensor, slope: Tensor) -> Tensor:
        if input.dtype in SIGNED:
            return input
        if (
            input.dtype == slope.dtype
            and input.is_floating_point()
            and _is_by_channel(slope, input)
        ):
            return torch.prelu(input, slope.reshape(-1))
        return torch.where(input < 0, input * slope, input)


def _is_by_channel(slope: Tensor, input: Tensor) -> bool:
    channels = slope.ndim - input.ndim + 1
    return channels <= 1 and all(
        size == 1 for axis, size in enumerate(slope.shape) if axis != channels
    )


@op
class ThresholdedRelu(Elementwise):
    alpha: float = 1.0

    def forward(self, input: Tensor) -> Tensor:
        return torch.where(input > self.alpha, input, 0)


@op
class HardSigmoid(Elementwise):
    alpha: float = 0.2
    beta: float = 0.5

    def __post_init__(self) -> None:
        self._is_torchs = self.beta == 0.5 and isclose(self.alpha, 1 / 6, rel_tol=1e-7)

    def forward(self, input: Tensor) -> Tensor:
        if self._is_torchs:
            return F.hardsigmoid(input)
        return (input * self.alpha + self.beta).clamp(0, 1)


@op
class Shrink(Elementwise):
    bias: float = 0.0
    lambd: float = 0.5

    def forward(self, input: Tensor) -> Tensor:
        return on_reals(self._shrunk, input)

    def _shrunk(self, x: Tensor) -> Tensor:
        above = torch.where(x > self.lambd, x - self.bias, 0)
        return torch.where(x < -self.lambd, x + self.bias, above)


class ScaledTanh(Elementwise):
    """No operator of the standard, but FusedGemm can name it."""

    alpha: float
    beta: float

    def forward(self, input: Tensor) -> Tensor:
        return torch.tanh(input * self.beta) * self.alpha


class ParametricSoftplus(Elementwise):
    """No operator of the standard, but FusedGemm can name it."""

    alpha: float
    beta: float

    def forward(self, input: Tensor) -> Tensor:
        return _softplus(input * self.beta) * self.alpha


def swish(input: Tensor, alpha: float) -> Tensor:
    return F.silu(input) if alpha == 1 else input * torch.sigmoid(input * alpha)


@op
class Swish(Elementwise):
    alpha: float = 1.0

    def forward(self, input: Tensor) -> Tensor:
        return swish(input, self.alpha)


@op(domain=MICROSOFT)
class QuickGelu(Swish):
    alpha: float = 1.702


@op
class SwiGLU(Elementwise):
    alpha: float = 1.0

    def forward(self, gate: Tensor, value: Tensor) -> Tensor:
        return swish(gate, self.alpha) * value


class _WithGelu(Elementwise):
    approximate: str = "none"

    def __post_init__(self) -> None:
        check_choice("approximate", self.approximate, "none", "tanh")


@op
class Gelu(_WithGelu):
    def forward(self, input: Tensor) -> Tensor:
        return F.gelu(input, approximate=self.approximate)


@op
class GeGLU(_WithGelu):
    def forward(self, gate: Tensor, value: Tensor) -> Tensor:
        x = widened(gate)
        # Torch's kernel adds 1 to a number near -1 when the gate is negative, and `value` would
        # scale up that rounding. These forms of the same functions have no such sum.
        if self.approximate == "tanh":
            share = torch.sigmoid(sqrt(8 / pi) * (x + 0.044715 * x.pow(3)))
        else:
            share = 0.5 * torch.erfc(x * -sqrt(0.5))
        return (x * share * value).to(gate.dtype)


@op(domain=MICROSOFT, name="Gelu")
class MicrosoftGelu(Elementwise):
    def forward(self, input: Tensor) -> Tensor:
        return F.gelu(input)


@op(domain=MICROSOFT)
class BiasGelu(Elementwise):
    def forward(self, input: Tensor, bias: Tensor) -> Tensor:
        return F.gelu(input + bias)


@op(domain=MICROSOFT)
class FastGelu(Elementwise):
    def forward(self, input: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.gelu(input if bias is None else input + bias, approximate="tanh")


@op(domain=MICROSOFT)
class BiasSplitGelu(Op):
    """The second half of the last axis gates the first."""

    def forward(self, input: Tensor, bias: Tensor) -> Tensor:
        halves: Tensor = (input + bias).unflatten(-1, (2, -1))
        value, gate = halves.unbind(-2)
        return value * F.gelu(gate)


@op
class Softmax(Op):
    axis: int = -1

    fresh = True

    def forward(self, input: Tensor) -> Tensor:
        return input.softmax(self.axis)


def log_softmax(input: Tensor, axis: int) -> Tensor:
    """At float32 or better. Torch's own rounds the log of a probability near 1 to 0."""
    x = widened(input)
    if x.shape[axis] == 0:
        return x
    peak, place = x.max(axis, keepdim=True)
    shifted: Tensor = x - peak
    others = shifted.exp().scatter(axis, place, 0).sum(axis, keepdim=True)
    return shifted - others.log1p()


@op
class LogSoftmax(Op):
    axis: int = -1

    def forward(self, input: Tensor) -> Tensor:
        return log_softmax(input, self.axis).to(input.dtype)


@op
class Hardmax(Op):
    """1 at the first largest value along the axis, and 0 elsewhere."""

    axis: int = -1

    def forward(self, input: Tensor) -> Tensor:
        zeros = torch.zeros_like(input)
        if input.shape[self.axis] == 0:
            return zeros
        return zeros.scatter(self.axis, input.argmax(self.axis, keepdim=True), 1)
