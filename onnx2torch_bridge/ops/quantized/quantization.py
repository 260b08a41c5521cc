"""Linear quantisation: to small types, back, and both at once for training."""

import torch
from torch import Tensor

from .. import dtypes
from ..base import BRIDGE, MICROSOFT, Fixed, Op, Placed, check_choice, first, op
from ..nn.windows import along
from ..precision import widened, with_float64
from ..tensor.number_formats import INTEGER_RANGES, SMALL_FLOATS, to_dtype, to_narrow
from ..torch_internals import is_transforming


def spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point for the tensor, an axis or blocks, shaped to broadcast with `x`."""
    if parameter.ndim <= 1 and parameter.numel() == 1:
        return parameter.reshape(())
    size = x.shape[axis]
    if block_size and parameter.ndim == x.ndim:
        if parameter.shape[axis] == (size + block_size - 1) // block_size:
            return parameter.repeat_interleave(min(block_size, size), axis).narrow(axis, 0, size)
    elif not block_size and parameter.shape == (size,):
        return along(parameter, axis % x.ndim, x.ndim)
    raise ValueError(
        f"a scale or zero point of shape {list(parameter.shape)} does not fit axis {axis} of "
        f"{list(x.shape)} with block_size {block_size}"
    )


def to_quantized(
    steps: Tensor, zero_point: Tensor | None, element_type: int, saturate: bool = True
) -> Tensor:
    """Rounds a value that is already divided by its scale, shifts it, and saturates it."""
    steps = widened(steps.detach())
    if element_type in SMALL_FLOATS:
        shifted = steps if zero_point is None else steps + zero_point.float()
        return to_narrow(shifted, element_type, saturate)
    if element_type == dtypes.INT32:
        return with_float64(_to_integers, steps, zero_point, element_type)
    return _to_integers(steps, zero_point, element_type)


def _to_integers(steps: Tensor, zero_point: Tensor | None, element_type: int) -> Tensor:
    if element_type == dtypes.INT32:  # Its largest value is no float32.
        steps = steps.double()
    whole = steps.round() if zero_point is None else steps.round() + zero_point.float()
    return whole.clamp(*INTEGER_RANGES[element_type]).to(dtypes.torch_dtype(element_type))


def centred(x: Tensor, zero_point: Tensor | None, dtype: torch.dtype = torch.float32) -> Tensor:
    return x.to(dtype) if zero_point is None else x.to(dtype) - zero_point.to(dtype)


def dequantize(x: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    """In float32, or float64 if the scale is."""
    scale = widened(scale)
    if is_transforming():  # vmap may batch the scale and not `x`.
        return centred(x, zero_point, scale.dtype) * scale
    y = x.to(scale.dtype, copy=True)  # One allocation, where three cost more than the arithmetic.
    return (y if zero_point is None else y.sub_(zero_point.to(y.dtype))).mul_(scale)


def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """uint8 values, a scale and a zero point that span the values of `x`, and zero."""
    values = widened(x.detach())
    low, high = torch.aminmax(values if x.numel() else values.new_zeros(()))
    low = low.clamp(max=0)
    span = high.clamp(min=0) - low
    # CUDA divides by a Python number through its reciprocal, which rounds otherwise.
    scale = torch.where(span == 0, 1.0, span / torch.full_like(span, 255))
    zero_point = to_quantized(-low / scale, None, dtypes.UINT8)
    return to_quantized(values / scale, zero_point, dtypes.UINT8), scale, zero_point


@op
class QuantizeLinear(Op):
    """Divides in the type of the scale, unless `precision` names another."""

    axis: int = 1
    block_size: int = 0
    output_dtype: int = 0
    precision: int = 0
    saturate: int = 1
    input_types: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        _check_block_size(self.block_size)
        check_choice("output_dtype", self.output_dtype, 0, *INTEGER_RANGES, *SMALL_FLOATS)
        check_choice("precision", self.precision, 0, *dtypes.STANDARD_FLOATS)
        declared = self.input_types[2] if len(self.input_types) > 2 else 0
        if declared and self.output_dtype not in (0, declared):
            raise ValueError("output_dtype is not the type of the zero point")
        self.quantized_type = self.output_dtype or declared

    def forward(self, x: Tensor, y_scale: Fixed, y_zero_point: Fixed | None = None) -> Tensor:
        if self._division_dtype(y_scale) == torch.float64:
            return with_float64(self._result, x, y_scale, y_zero_point)
        return self._result(x, y_scale, y_zero_point)

    def _division_dtype(self, scale: Tensor) -> torch.dtype:
        if self.precision:
            return dtypes.NATIVE[self.precision]
        if scale.dtype == torch.int32:
            return torch.float64
        return torch.float32 if scale.itemsize == 1 else scale.dtype

    def _result(self, x: Tensor, y_scale: Tensor, y_zero_point: Tensor | None) -> Tensor:
        return self.quantize(x, y_scale, y_zero_point)

    def quantize(self, x: Tensor, y_scale: Tensor, y_zero_point: Tensor | None = None) -> Tensor:
        steps, zero_point, kind = self.measure(x, y_scale, y_zero_point)
        return to_quantized(steps, zero_point, kind, bool(self.saturate))

    def measure(
        self, x: Tensor, scale: Tensor, zero_point: Tensor | None
    ) -> tuple[Tensor, Tensor | None, int]:
        """`x` in steps of the scale, the zero point that broadcasts with it, and the type."""
        dtype = self._division_dtype(scale)
        scale = spread(to_dtype(scale, dtype), x, self.axis, self.block_size)
        steps = to_dtype(x.detach(), dtype) / scale
        if zero_point is None:
            return steps, None, self.quantized_type or dtypes.UINT8
        kind = self.quantized_type or dtypes.ELEMENT_TYPES[zero_point.dtype]
        return steps, spread(zero_point.float(), x, self.axis, self.block_size), kind


@op
class DequantizeLinear(Placed):
    axis: int = 1
    block_size: int = 0
    output_dtype: int = 0

    def __post_init__(self) -> None:
        _check_block_size(self.block_size)
        check_choice("output_dtype", self.output_dtype, 0, *dtypes.STANDARD_FLOATS)
        self.place(self.output_dtype or dtypes.FLOAT)

    def forward(self, x: Tensor, x_scale: Fixed, x_zero_point: Fixed | None = None) -> Tensor:
        dtype = self.made_dtype if self.output_dtype or x_scale.itemsize == 1 else x_scale.dtype
        scale = spread(widened(x_scale), x, self.axis, self.block_size)
        if x_zero_point is not None:
            x_zero_point = spread(x_zero_point.float(), x, self.axis, self.block_size)
        return dequantize(x, scale, x_zero_point).to(dtype)


@op(domain=MICROSOFT, name="QuantizeLinear")
class MicrosoftQuantizeLinear(QuantizeLinear):
    """Brings 16- and 4-bit types to the opsets that lack them."""


@op(domain=MICROSOFT, name="DequantizeLinear")
class MicrosoftDequantizeLinear(DequantizeLinear):
    """Brings 16- and 4-bit types to the opsets that lack them."""


@op(domain=BRIDGE)
class FakeQuantize(QuantizeLinear):
    """QuantizeLinear, then DequantizeLinear with the same scale and zero point.

    The gradient passes straight through the rounding, and is zero where the value saturates.
    `dequantized_dtype` is the second node's `output_dtype`, and `pair_domain` the domain of both.
    """

    dequantized_dtype: int = 0
    pair_domain: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.dequantize = DequantizeLinear(
            axis=self.axis, block_size=self.block_size, output_dtype=self.dequantized_dtype
        )

    def _result(self, x: Tensor, y_scale: Tensor, y_zero_point: Tensor | None) -> Tensor:
        steps, zero_point, kind = self.measure(x, y_scale, y_zero_point)
        quantized = to_quantized(steps, zero_point, kind, bool(self.saturate))
        y = self.dequantize.forward(quantized, y_scale, y_zero_point)
        if not (torch.is_grad_enabled() and x.is_floating_point()):
            return y
        if kind in SMALL_FLOATS:
            low, high = -SMALL_FLOATS[kind].largest, SMALL_FLOATS[kind].largest
        else:
            (low, high), steps = INTEGER_RANGES[kind], steps.round()
        level = widened(steps) if zero_point is None else widened(steps) + zero_point
        return y - torch.where((level >= low) & (level <= high), x.detach() - x, 0).to(y.dtype)


@op
class DynamicQuantizeLinear(Op):
    outputs: int = 3

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        y, scale, zero_point = quantize_dynamically(x)
        return first(self.outputs, y, scale.to(x.dtype), zero_point)  # type: ignore[no-any-return]


def _check_block_size(block_size: int) -> None:
    if block_size < 0:
        raise ValueError(f"block_size is {block_size}, but must not be negative")
