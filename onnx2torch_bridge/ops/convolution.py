"""Convolutions, and the padding and cropping that stand beside their stock layers."""

import torch
from torch import Tensor
from torch.nn import functional as F

from .base import BRIDGE, Op, check_choice, first, op
from .windows import Sliding, TransposedWindow, Window, check_positive, pad_constant

_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)
_TRANSPOSED = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)


@op
class Conv(Sliding):
    group: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("group", self.group)

    def forward(self, x: Tensor, w: Tensor, b: Tensor | None = None) -> Tensor:
        window = self.window_of(w)
        window.spatial_sizes(x)
        padding = window.even_padding
        if padding is None:
            x = window.pad(x)
        convolve = _CONVOLUTIONS[window.rank - 1]
        return convolve(x, w, b, window.strides, padding or 0, window.dilations, self.group)


@op(domain=BRIDGE)
class ConvPad(Sliding):
    """The padding of the Conv with these attributes, in front of a stock layer that has none."""

    def forward(self, x: Tensor) -> Tensor:
        assert self.declared_window is not None
        return self.declared_window.pad(x)


class _Transposed(Sliding):
    output_padding: tuple[int, ...] | None = None
    output_shape: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.declared_transpose = self.declared_window and self.transpose(self.declared_window)

    def transpose(self, window: Window) -> TransposedWindow:
        return TransposedWindow(window, self.output_padding, self.output_shape)


@op
class ConvTranspose(_Transposed):
    group: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("group", self.group)

    def forward(self, x: Tensor, w: Tensor, b: Tensor | None = None) -> Tensor:
        window = self.window_of(w)
        window.spatial_sizes(x)
        transposed = self.declared_transpose or self.transpose(window)
        exact = transposed.torch_padding()
        padding, output_padding = exact or (0, transposed.output_padding)
        y = _TRANSPOSED[window.rank - 1](
            x, w, b, window.strides, padding, output_padding, self.group, window.dilations
        )
        return y if exact else transposed.crop(y, b)


@op(domain=BRIDGE)
class ConvCrop(_Transposed):
    """The cropping of the ConvTranspose with these attributes, after a stock layer.

    That layer has the same `output_padding`, and no `padding`. Its bias comes along where the
    output may be larger than the layer's result, to fill the difference.
    """

    def forward(self, full: Tensor, bias: Tensor | None = None) -> Tensor:
        assert self.declared_transpose is not None
        return self.declared_transpose.crop(full, bias)


@op
class CausalConvWithState(Op):
    """A depthwise convolution over time, which also returns the samples that the next one needs."""

    activation: str = "none"
    dilation: int = 1
    outputs: int = 2

    def __post_init__(self) -> None:
        check_choice("activation", self.activation, "none", "silu", "swish")
        check_positive("dilation", self.dilation)

    def forward(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        past_state: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        _, channels, length = input.shape
        history = (weight.shape[2] - 1) * self.dilation
        if past_state is None:
            samples = pad_constant(input, [(history, 0)])
        elif past_state.shape[2] == history:
            samples = torch.cat((past_state, input), 2)
        else:
            raise ValueError(f"past_state has {past_state.shape[2]} samples, not {history}")
        output = input
        if length != 0:
            output = F.conv1d(samples, weight, bias, dilation=self.dilation, groups=channels)
        if self.activation != "none":
            output = F.silu(output)
        results: Tensor | tuple[Tensor, Tensor] = first(self.outputs, output, samples[..., length:])
        return results
