"""Arithmetic, element by element."""

from functools import reduce
from typing import Annotated, Any

import torch
from torch import Tensor

from ..base import MICROSOFT, Elementwise, Slot, check_choice, op
from ..precision import on_reals, saturated, widened
from ..torch_calls import TorchCall, torch_call
from . import unsigned
from .unsigned import SIGNED, in_order, on_bits, to_bits

Scalar = Annotated[Tensor | float, Slot.INDEX]
"""A number when the value has rank 0 and is already on the host, else a tensor."""


class Unary(TorchCall):
    def forward(self, input: Tensor) -> Tensor:
        return type(self).function(input)


Acos = torch_call(Unary, "Acos", torch.acos)
Acosh = torch_call(Unary, "Acosh", torch.acosh)
Asin = torch_call(Unary, "Asin", torch.asin)
Asinh = torch_call(Unary, "Asinh", torch.asinh)
Atan = torch_call(Unary, "Atan", torch.atan)
Atanh = torch_call(Unary, "Atanh", torch.atanh)
Ceil = torch_call(Unary, "Ceil", torch.ceil, blocks_gradients=True)
Cos = torch_call(Unary, "Cos", torch.cos)
Cosh = torch_call(Unary, "Cosh", torch.cosh)
Exp = torch_call(Unary, "Exp", torch.exp)
Expm1 = torch_call(Unary, "Expm1", torch.expm1)
Floor = torch_call(Unary, "Floor", torch.floor, blocks_gradients=True)
Log = torch_call(Unary, "Log", torch.log)
Log1p = torch_call(Unary, "Log1p", torch.log1p)
Neg = torch_call(Unary, "Neg", torch.neg)
Not = torch_call(Unary, "Not", torch.logical_not)
Reciprocal = torch_call(Unary, "Reciprocal", torch.reciprocal)
Round = torch_call(Unary, "Round", torch.round, blocks_gradients=True)
Sin = torch_call(Unary, "Sin", torch.sin)
Sinh = torch_call(Unary, "Sinh", torch.sinh)
Sqrt = torch_call(Unary, "Sqrt", torch.sqrt)
Tan = torch_call(Unary, "Tan", torch.tan)


class Binary(TorchCall):
    """Gives the same bits whether integers are signed or not."""

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        if a.dtype in SIGNED:
            return on_bits(type(self).function, a, b)
        return type(self).function(a, b)


Add = torch_call(Binary, "Add", torch.add)
Sub = torch_call(Binary, "Sub", torch.sub)
Mul = torch_call(Binary, "Mul", torch.mul)
And = torch_call(Binary, "And", torch.logical_and)
Or = torch_call(Binary, "Or", torch.logical_or)
Xor = torch_call(Binary, "Xor", torch.logical_xor)
BitwiseAnd = torch_call(Binary, "BitwiseAnd", torch.bitwise_and)
BitwiseOr = torch_call(Binary, "BitwiseOr", torch.bitwise_or)
BitwiseXor = torch_call(Binary, "BitwiseXor", torch.bitwise_xor)


class Extreme(TorchCall):
    fresh = False

    def forward(self, *inputs: Tensor) -> Tensor:
        function = type(self).function
        if inputs[0].dtype in SIGNED:
            return in_order(lambda *ordered: reduce(function, ordered), *inputs)
        return reduce(function, inputs)


Max = torch_call(Extreme, "Max", torch.maximum)
Min = torch_call(Extreme, "Min", torch.minimum)


@op
class Sum(Elementwise):
    fresh = False

    def forward(self, *inputs: Tensor) -> Tensor:
        return reduce(torch.add, inputs)


@op
class Mean(Elementwise):
    def forward(self, *inputs: Tensor) -> Tensor:
        total: Tensor = reduce(torch.add, [widened(input) for input in inputs])
        return (total / len(inputs)).to(inputs[0].dtype)


@op(domain=MICROSOFT)
class BiasAdd(Elementwise):
    def forward(self, input: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
        return input + bias + skip


@op
class Abs(Elementwise):
    fresh = False

    def forward(self, input: Tensor) -> Tensor:
        return input if input.dtype in SIGNED else input.abs()


@op
class Sign(Elementwise):
    """Unlike torch.sign, it keeps NaN."""

    blocks_gradients = True

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype in SIGNED:
            return (to_bits(input) != 0).to(input.dtype)
        sign = input.sign()
        return sign.masked_fill(input.isnan(), torch.nan) if input.is_floating_point() else sign


@op
class Erf(Elementwise):
    def forward(self, input: Tensor) -> Tensor:
        if input.is_floating_point():
            return input.erf()
        return on_reals(torch.erf, input)  # Opset 9 took integers.


@op
class BitwiseNot(Elementwise):
    def forward(self, input: Tensor) -> Tensor:
        return on_bits(torch.bitwise_not, input)


@op
class BitShift(Elementwise):
    direction: str

    def __post_init__(self) -> None:
        check_choice("direction", self.direction, "LEFT", "RIGHT")

    def forward(self, input: Tensor, count: Tensor) -> Tensor:
        if self.direction == "LEFT":
            return on_bits(torch.bitwise_left_shift, input, count)
        return unsigned.shift_right(input, count) if input.dtype in SIGNED else input >> count


@op
class Div(Elementwise):
    """Rounds integers toward zero."""

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        if a.is_floating_point():
            return torch.div(a, b)
        if a.dtype in SIGNED:
            return unsigned.divide(a, b)
        quotient = torch.div(a, _without_minus_one(b), rounding_mode="trunc")
        return torch.where(b == -1, -quotient, quotient) if b.dtype.is_signed else quotient


def _without_minus_one(divisor: Tensor) -> Tensor:
    """Puts 1 in its place: dividing the lowest integer by -1 kills the process on x86."""
    if divisor.is_floating_point() or not divisor.dtype.is_signed:
        return divisor
    return divisor.masked_fill(divisor == -1, 1)


@op
class Mod(Elementwise):
    """The remainder has the sign of `b`, or with `fmod` that of `a`."""

    fmod: int = 0

    def __post_init__(self) -> None:
        check_choice("fmod", self.fmod, 0, 1)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        if a.dtype in SIGNED:
            return unsigned.remainder(a, b)
        b = _without_minus_one(b)
        if self.fmod:
            return torch.fmod(a, b)
        rest = torch.remainder(a, b)
        return rest.copysign(b) if a.is_floating_point() else rest  # Zeros have that sign too.


@op
class Pow(Elementwise):
    """The result has the type of the base, whatever the exponent's."""

    def forward(self, base: Tensor, exponent: Tensor) -> Tensor:
        if base.dtype == exponent.dtype:
            return torch.pow(base, exponent)
        if base.is_floating_point() or exponent.is_floating_point():
            return on_reals(_power_in_wider_type, base, exponent)
        return torch.pow(base.long(), exponent.long()).to(base.dtype)


def _power_in_wider_type(base: Tensor, exponent: Tensor) -> Tensor:
    common = torch.promote_types(base.dtype, exponent.dtype)
    return torch.pow(base.to(common), exponent.to(common))


@op
class Clip(Elementwise):
    """Where `min` is above `max`, every result is `max`."""

    fresh = False

    def forward(
        self, input: Tensor, min: Scalar | None = None, max: Scalar | None = None
    ) -> Tensor:
        dtype = input.dtype
        low, high = _bound(min, dtype), _bound(max, dtype)
        result = unsigned.to_ordered(input)
        if low is None or high is None or isinstance(low, Tensor) or isinstance(high, Tensor):
            result = result if low is None else result.clamp_min(low)
            result = result if high is None else result.clamp_max(high)
        else:
            result = result.clamp(low, high)
        return unsigned.from_ordered(result, dtype)


def _bound(bound: Scalar | None, dtype: torch.dtype) -> Any:
    """A bound as torch.clamp takes it, for `to_ordered` values of this type."""
    if bound is None:
        return None
    if isinstance(bound, Tensor):
        return unsigned.to_ordered(bound.reshape(()))
    if not dtype.is_floating_point:
        if isinstance(bound, float):  # Before opset 11 bounds were floats, whatever the data.
            bound = int(min(max(bound, torch.iinfo(dtype).min), torch.iinfo(dtype).max))
        return bound + torch.iinfo(SIGNED[dtype]).min if dtype in SIGNED else bound
    return saturated(bound, dtype)
