"""Linear layers and convolutions whose weights and inputs are 8-bit."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from ...ops.nn.kernel_faults import has_empty_windows, misreads_one_column
from ...ops.nn.windows import Window, along, pad_constant
from ...ops.quantized import integer_products
from ...ops.quantized.quantization import quantize_dynamically
from ..backends import fbgemm
from ..backends import quantized_operators as operators
from ..backends.onednn import NO_POST_OP, Geometry, PostOp
from ..replay.cache import BoundedCache
from ..replay.recording import as_one_step
from .base import Kernel, Product, joined
from .convolution import channels_last_of
from .dynamic_rounding import measured_grid, rounded_steps
from .pointwise import Activation, may_overwrite
from .quantized_values import Grid, lowest_bytes


@dataclass(eq=False, kw_only=True)
class Int8Layer(Kernel):
    """activation(layer(x) * scales + bias), with a row of int8 weights for each output."""

    POST_OPS: ClassVar[tuple[str, ...]] = operators.POST_OPS_OF_LINEAR

    weight: Tensor
    scales: Tensor
    bias: Tensor
    is_doubled: bool
    """Whether each weight is held as two halves, since it needs 9 bits without its zero point."""
    activation: Activation | None = None
    packed: operators.PackedInt8Weights = field(
        init=False, default_factory=operators.PackedInt8Weights
    )
    fresh = True
    blocks_compilation = True

    def __post_init__(self) -> None:
        self._zeros = torch.zeros_like(self.scales, dtype=torch.int64)
        self.post_op: PostOp = self.activation.post_op if self.activation else NO_POST_OP

    def _taken(self, x: Tensor) -> Tensor:
        """With channels last, and each of them twice if the weights are halves."""
        if not self.is_doubled:
            return x.contiguous()
        pairs = x.flatten().to(torch.int16) * 0x0101  # The same byte in both halves.
        return pairs.view(torch.uint8).view(*x.shape[:-1], 2 * x.shape[-1])

    def _suits_linear(self, x: Tensor) -> bool:
        depth = self.weight.shape[1] >> self.is_doubled
        return x.ndim > 1 and x.shape[-1] == depth and operators.supports(x)

    def _linear(self, x: Tensor, grid: operators.Scaling, result: Grid | None) -> Tensor:
        layer = (self.packed.for_int8_linear(self.weight), self.scales, self._zeros, self.bias)
        return operators.linear(self._taken(x), grid, layer, result, self.post_op)

    def _activated(self, y: Tensor) -> Tensor:
        return self.activation(y) if self.activation else y


@dataclass(eq=False, kw_only=True)
class DynamicLinear(Int8Layer, Product):
    """Quantises its input as DynamicQuantizeLinear does."""

    owns_input: bool = False
    """Whether nothing else reads the input afterwards."""

    def __call__(self, x: Tensor) -> Tensor:
        if x.dtype == torch.float32 and self._suits_linear(x):
            step = partial(self._by_host_numbers, in_place=self.owns_input and may_overwrite(x))
            return as_one_step(step, x)  # A recording must not look inside.
        return self._plain(x)

    def sibling_key(self) -> Any:
        return self.weight.shape[1], self.is_doubled, self.activation

    def merged(self, siblings: list[Self]) -> tuple[Self, list[int]]:
        widths = [len(each.weight) for each in siblings]
        return replace(self, **joined(siblings, "weight", "scales", "bias")), widths

    def _by_host_numbers(self, x: Tensor, in_place: bool) -> Tensor:
        if (measured := measured_grid(x)) is None:
            return self._plain(x)
        steps = rounded_steps(x, *measured, x if in_place else None)
        return self._linear(lowest_bytes(steps), measured[0], None)

    def _plain(self, x: Tensor) -> Tensor:
        quantized, scale, zero = quantize_dynamically(x)
        sums = integer_products.matmul(self._taken(quantized), zero, self.weight.t(), None)
        return self._activated(torch.addcmul(self.bias, sums, scale * self.scales)).to(x.dtype)


@dataclass(eq=False, kw_only=True)
class SmallDynamicLinear(DynamicLinear):
    """For processors without VNNI, and weights that are too small to saturate its sums there."""

    _for_fbgemm: BoundedCache[Any] = field(init=False, default_factory=lambda: BoundedCache(1))

    def _suits_linear(self, x: Tensor) -> bool:
        fits = x.ndim > 1 and x.shape[-1] == self.weight.shape[1] and x.numel() > 0
        return fits and type(x) is Tensor and x.is_cpu and fbgemm.has_int8_product()

    def _by_host_numbers(self, x: Tensor, in_place: bool) -> Tensor:
        if (measured := measured_grid(x)) is None:
            return self._plain(x)
        packed = self._for_fbgemm.fetch((), self._pack)
        y = fbgemm.int8_linear(packed, x, *measured[0])
        return self.activation.apply(y, in_place=True) if self.activation else y

    def _pack(self) -> Any:
        return fbgemm.pack_int8(self.weight, self.scales, self.bias)


@dataclass(eq=False, kw_only=True)
class StaticLayer(Int8Layer):
    """Takes quantised values, whose scale and zero point are part of `scales` and `bias`."""

    result: Grid | None = None
    """None for floats."""

    def _finished(self, sums: Tensor, trailing: int) -> Tensor:
        bias, scales = (along(each, 0, trailing + 1) for each in (self.bias, self.scales))
        y = self._activated(torch.addcmul(bias, sums, scales))
        return y if self.result is None else self.result.quantize(y)


@dataclass(eq=False, kw_only=True)
class Int8Linear(StaticLayer):
    def __call__(self, x: Tensor) -> Tensor:
        if self._suits_linear(x):
            return self._linear(x, operators.UNSCALED, self.result)
        sums = integer_products.matmul(self._taken(x), None, self.weight.t(), None)
        return self._finished(sums, 0)


@dataclass(eq=False, kw_only=True)
class Int8Convolution(StaticLayer):
    """Over one axis or two. On oneDNN, results have their channels last in memory."""

    POST_OPS = operators.POST_OPS_OF_CONVOLUTION

    window: Window
    groups: int
    zero: int
    """The input's zero point, which the padding holds."""

    def __call__(self, x: Tensor) -> Tensor:
        window = self.window
        sizes = window.spatial_sizes(x)
        if self.is_doubled:
            x = self._taken(x.movedim(1, -1)).movedim(-1, 1)
        fits = x.shape[1] == self.weight.shape[1] * self.groups
        counts = window.output_sizes(sizes)
        is_risky = counts[-1] == self.weight.shape[1] == 1 and misreads_one_column(window.strides)
        if is_risky or not (fits and min(counts) > 0 and operators.supports(x)):
            bare = Window(window.kernel, window.strides, window.dilations)
            padded = window.pad(x, self.zero).contiguous()
            sums = integer_products.convolve(padded, None, self.weight, None, bare, self.groups)
            return self._finished(sums, window.rank)
        padding = window.even_padding
        if (
            padding is None
            or (self.zero and any(padding))  # oneDNN pads with 0.
            or has_empty_windows(window.kernel, (1,) * window.rank, padding)
        ):
            margins = [*window.margins(sizes), (0, 0)]
            x = pad_constant(x.movedim(1, -1), margins, self.zero).movedim(-1, 1)
            padding = (0,) * window.rank
        y = self._convolve(channels_last_of(x), padding)
        return y if window.rank == 2 else y.squeeze(2)

    def _convolve(self, image: Tensor, padding: tuple[int, ...]) -> Tensor:
        """oneDNN takes a signal as an image of one row."""
        window, weight = self.window, self.weight
        geometry = Geometry(
            (0, *padding)[-2:], (1, *window.strides)[-2:], (1, *window.dilations)[-2:], self.groups
        )
        weight = weight if window.rank == 2 else weight.unsqueeze(2)
        packed = self.packed.for_int8_convolution(weight, self.scales, geometry, image.shape)
        layer = (packed, self.scales, self._zeros, self.bias)
        return operators.convolve(image, layer, geometry, self.result, self.post_op)
