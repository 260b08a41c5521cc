"""Normalisations. Statistics of half-precision inputs are taken in float32."""

from math import prod

import torch
from torch import Tensor
from torch.nn import functional

from ..base import BRIDGE, Fixed, Op, check_choice, op
from ..dtypes import FLOAT, STANDARD_FLOATS, torch_dtype
from ..precision import widened


def moments(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The mean and the population variance. torch.var_mean warns about empty tensors."""
    mean = x.mean(axes, keepdim=True)
    return mean, (x - mean).square().mean(axes, keepdim=True)


def inverse_rms(x: Tensor, axes: tuple[int, ...], epsilon: float) -> Tensor:
    return torch.rsqrt(widened(x).square().mean(axes, keepdim=True) + epsilon)


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.to(x.dtype).reshape(-1, *(1,) * (x.ndim - 2))


def group_norm(
    x: Tensor, groups: int, scale: Tensor | None, bias: Tensor | None, epsilon: float
) -> Tensor:
    """On three axes, which keeps it from the kernel that `loses_digits_with_channels_last`."""
    if groups == x.shape[1] and _is_one_pixel(x):
        x = _less_own_mean(x)
    rows = x.flatten(2) if x.ndim > 3 else x
    return torch.group_norm(rows, groups, scale, bias, epsilon).reshape(x.shape)


def _less_own_mean(x: Tensor) -> Tensor:
    """For groups of one element. torch would scale by 1 / sqrt(epsilon) before it subtracts."""
    return x - x


@op
class BatchNormalization(Op):
    """Follows `training_mode`, not Module.train(). The running variance is the population's."""

    epsilon: float = 1e-5
    momentum: float = 0.9
    training_mode: int = 0
    outputs: int = 1

    def __post_init__(self) -> None:
        if self.outputs > 1 and not self.training_mode:
            raise ValueError("the running statistics are outputs only with training_mode=1")

    def forward(
        self, x: Tensor, scale: Tensor, b: Tensor, input_mean: Fixed, input_var: Fixed
    ) -> Tensor | tuple[Tensor, ...]:
        wide = widened(x)
        if self.training_mode:
            mean, var = moments(wide, (0, *range(2, x.ndim)))
        else:
            mean, var = _per_channel(input_mean, wide), _per_channel(input_var, wide)
        gain = _per_channel(scale, wide) * torch.rsqrt(var + self.epsilon)
        y = torch.addcmul(_per_channel(b, wide), wide - mean, gain).to(x.dtype)
        if self.outputs == 1:
            return y
        running = [
            (old * self.momentum + new.flatten() * (1 - self.momentum)).to(old.dtype)
            for old, new in ((input_mean, mean), (input_var, var))
        ]
        return (y, *running)[: self.outputs]


@op
class InstanceNormalization(Op):
    epsilon: float = 1e-5

    per_sample = True

    def forward(self, input: Tensor, scale: Tensor, b: Tensor) -> Tensor:
        # torch's instance_norm refuses a single element per channel.
        return group_norm(input, input.shape[1], scale, b, self.epsilon)


def _is_known(condition: bool) -> bool:
    """False while compiling, if it is about a size that only the data decides."""
    if not torch.compiler.is_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # Loads sympy.

    return guard_or_false(condition)


def _is_one_pixel(x: Tensor) -> bool:
    return x.ndim > 2 and _is_known(prod(x.shape[2:]) == 1)


@op(domain=BRIDGE)
class NormPad(Op):
    """Stands before a stock layer that refuses an empty batch or a single pixel.

    It adds a row of zeros to the one, and centres and doubles the other. All else passes as it is.
    """

    def forward(self, x: Tensor) -> Tensor:
        if _is_known(x.shape[0] == 0):
            x = torch.cat([x, x.new_zeros(1, *x.shape[1:])])
        return torch.cat([_less_own_mean(x)] * 2, -1) if _is_one_pixel(x) else x


@op(domain=BRIDGE)
class NormCrop(Op):
    """Takes from the layer's result `y` what NormPad added to `x`."""

    def forward(self, y: Tensor, x: Tensor) -> Tensor:
        if _is_known(x.shape[0] == 0):
            y = y[:0]
        return y[..., :1].contiguous() if _is_one_pixel(x) else y


class _Stashing(Op):
    """Standardises in the precision `stash_type`, then scales in the input's."""

    epsilon: float = 1e-5
    stash_type: int = FLOAT

    def __post_init__(self) -> None:
        check_choice("stash_type", self.stash_type, *sorted(STANDARD_FLOATS))

    def stashed(self, x: Tensor) -> Tensor:
        # torch's kernels accumulate in float32, or better, of their own accord.
        return x if self.stash_type == FLOAT else x.to(torch_dtype(self.stash_type))


@op
class GroupNormalization(_Stashing):
    num_groups: int

    per_sample = True

    def forward(self, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        if self.stash_type == FLOAT:
            return group_norm(x, self.num_groups, scale, bias, self.epsilon)
        y = group_norm(self.stashed(x), self.num_groups, None, None, self.epsilon)
        return torch.addcmul(_per_channel(bias, x), y.to(x.dtype), _per_channel(scale, x))


def _trailing_axes(x: Tensor, axis: int) -> tuple[int, ...]:
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"axis {axis} is out of range for an input of rank {x.ndim}")
    return tuple(range(axis % x.ndim, x.ndim))


@op
class LayerNormalization(_Stashing):
    """Unlike torch's, the scale and bias may broadcast against the whole input."""

    axis: int = -1
    outputs: int = 1

    fresh = True

    def forward(
        self, x: Tensor, scale: Tensor, b: Tensor | None = None
    ) -> Tensor | tuple[Tensor, ...]:
        axes, stashed = _trailing_axes(x, self.axis), self.stashed(x)
        shape = x.shape[self.axis :]
        if stashed is x and scale.shape == shape and (b is None or b.shape == shape):
            y = functional.layer_norm(x, shape, scale, b, self.epsilon)
        else:
            y = functional.layer_norm(stashed, shape, eps=self.epsilon).to(x.dtype)
            y = y * scale if b is None else torch.addcmul(b, y, scale)
        if self.outputs == 1:
            return y
        mean, var = moments(widened(stashed), axes)
        dtype = torch_dtype(self.stash_type)
        return (y, mean.to(dtype), torch.rsqrt(var + self.epsilon).to(dtype))[: self.outputs]


@op
class RMSNormalization(_Stashing):
    """The result has the scale's type."""

    axis: int = -1

    fresh = True

    def forward(self, x: Tensor, scale: Tensor) -> Tensor:
        shape, stashed = x.shape[_trailing_axes(x, self.axis)[0] :], self.stashed(x)
        if stashed.dtype == scale.dtype and scale.shape == shape:
            return functional.rms_norm(stashed, shape, scale, self.epsilon)
        y = functional.rms_norm(widened(stashed), shape, eps=self.epsilon)
        return y.to(scale.dtype) * scale


@op
class SimplifiedLayerNormalization(RMSNormalization):
    """onnxruntime's RMSNormalization, which can also give the inverse root mean square."""

    outputs: int = 1

    def forward(self, x: Tensor, scale: Tensor) -> Tensor | tuple[Tensor, ...]:  # type: ignore[override]
        y = super().forward(x, scale)
        if self.outputs == 1:
            return y
        inverse = inverse_rms(self.stashed(x), _trailing_axes(x, self.axis), self.epsilon)
        return y, inverse.to(torch_dtype(self.stash_type))


@op
class LpNormalization(Op):
    """A vector of zeros stays zero. Unlike in torch's normalize, tiny ones get a norm of 1."""

    axis: int = -1
    p: int = 2

    def __post_init__(self) -> None:
        check_choice("p", self.p, 1, 2)

    def forward(self, input: Tensor) -> Tensor:
        wide = widened(input)
        norm: Tensor = torch.linalg.vector_norm(wide, self.p, self.axis, keepdim=True)
        return (wide / norm.masked_fill(norm == 0, 1)).to(input.dtype)


@op
class MeanVarianceNormalization(Op):
    """`epsilon` is added after the square root. No axes means all of them."""

    axes: tuple[int, ...] = (0, 2, 3)
    epsilon: float = 1e-9

    def forward(self, x: Tensor) -> Tensor:
        wide = widened(x)
        mean, var = moments(wide, self.axes or tuple(range(x.ndim)))
        return ((wide - mean) / (var.sqrt() + self.epsilon)).to(x.dtype)


@op
class LRN(Op):
    """An even window reaches further up the channels, where torch's reaches further down."""

    alpha: float = 1e-4
    beta: float = 0.75
    bias: float = 1.0
    size: int

    def __post_init__(self) -> None:
        if self.size < 1:
            raise ValueError(f"size is {self.size}, but must be positive")

    def forward(self, x: Tensor) -> Tensor:
        wide = widened(x)
        pads = (0, 0) * (x.ndim - 2) + ((self.size - 1) // 2, self.size // 2)
        sums = functional.pad(wide.square(), pads).unfold(1, self.size, 1).sum(-1)
        return (wide * (sums * (self.alpha / self.size) + self.bias).pow(-self.beta)).to(x.dtype)
