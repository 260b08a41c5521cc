"""Convolutions, and the padding and cropping that stand beside their stock layers."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..base import BRIDGE, MICROSOFT, Op, Rearranging, check_choice, op
from ..math.elementwise import Clip
from ..tracing import is_jit_tracing
from .activations import HardSigmoid, HardSwish, LeakyRelu, Relu, Sigmoid, Tanh
from .kernel_faults import needs_row_major
from .windows import Sliding, TransposedWindow, Window, check_positive, pad_constant

CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)
_TRANSPOSED = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)

# What FusedConv may apply, and what its `activation_params` then stand for.
_ACTIVATIONS: dict[str, tuple[type[Op], tuple[str, ...]]] = {
    "Clip": (Clip, ("min", "max")),
    "HardSigmoid": (HardSigmoid, ("alpha", "beta")),
    "HardSwish": (HardSwish, ()),
    "LeakyRelu": (LeakyRelu, ("alpha",)),
    "Relu": (Relu, ()),
    "Sigmoid": (Sigmoid, ()),
    "Tanh": (Tanh, ()),
}


class Grouped(Sliding):
    group: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("group", self.group)


def row_major(x: Tensor) -> Tensor:
    # With one channel, contiguous() would see nothing to change.
    return x.flatten().view(x.shape)


@op(domain=BRIDGE)
class RowMajor(Rearranging):
    """Restores torch's usual strides, for a result or for a convolution that `needs_row_major`."""

    only_for_gradients: int = 0

    def forward(self, x: Tensor) -> Tensor:
        return x if self.only_for_gradients and not x.requires_grad else row_major(x)


@op(domain=BRIDGE)
class ChannelsLast(Rearranging):
    """The same images, in the layout that is quickest for inference on the CPU."""

    fewest_pixels: int = 0
    """A smaller batch gains less than it costs to lay out the weights to match, on each call."""

    def forward(self, x: Tensor) -> Tensor:
        # Training gains nothing, and a compiler chooses layouts itself.
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or not x.is_cpu or x.ndim != 4:
            return x
        if not is_jit_tracing() and x.numel() < self.fewest_pixels * x.shape[1]:
            return x
        return row_major(x.movedim(1, 3)).movedim(3, 1)


@op
class Conv(Grouped):
    fresh = True

    def forward(self, x: Tensor, w: Tensor, b: Tensor | None = None) -> Tensor:
        window = self.window_of(w)
        window.spatial_sizes(x)
        padding = window.even_padding
        if padding is None:
            x = window.pad(x)
        if needs_row_major(window.strides, w.shape[1] * self.group):
            x = row_major(x)
        convolve = CONVOLUTIONS[window.rank - 1]
        return convolve(x, w, b, window.strides, padding or 0, window.dilations, self.group)


@op(domain=MICROSOFT)
class FusedConv(Conv):
    """Conv, then the addition of `z`, then the activation."""

    activation: str | None = None
    activation_params: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.activation is None:
            return
        check_choice("activation", self.activation, *_ACTIVATIONS)
        cls, names = _ACTIVATIONS[self.activation]
        params = self.activation_params or ()
        if len(params) != len(names):
            raise ValueError(f"{self.activation} takes {len(names)} activation_params: {names}")
        self.activation_inputs = params if cls is Clip else ()
        self.activation_attributes = {} if cls is Clip else dict(zip(names, params, strict=True))
        # The method, so that the module stays a leaf.
        self._activate = cls(**self.activation_attributes).forward

    def forward(
        self, x: Tensor, w: Tensor, b: Tensor | None = None, z: Tensor | None = None
    ) -> Tensor:
        y = super().forward(x, w, b)
        y = y if z is None else y + z
        return y if self.activation is None else self._activate(y, *self.activation_inputs)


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
        window = self.declared_window
        self.declared_transpose = None if window is None else self.transpose(window)

    def transpose(self, window: Window) -> TransposedWindow:
        return TransposedWindow(window, self.output_padding, self.output_shape)


@op
class ConvTranspose(_Transposed, Grouped):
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

    fresh = True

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
        return output if self.outputs == 1 else (output, samples[..., length:])
