"""onnxruntime's forms of the standard's convolutions."""

import torch
from torch import Tensor
from torch.nn import functional

from ..base import MICROSOFT, check_choice, op
from .convolution import CausalConvWithState, Conv


@op(domain=MICROSOFT)
class NhwcConv(Conv):
    """The channels come last in the input and the result, and in the weight too."""

    def forward(self, x: Tensor, w: Tensor, b: Tensor | None = None) -> Tensor:
        return super().forward(x.movedim(-1, 1), w.movedim(-1, 1), b).movedim(1, -1)


def check_state_window(size: int) -> None:
    """A state window stacks the states after the last few tokens, so that some can be undone."""
    check_choice("state_window", size, *range(9))


def as_state_window(states: Tensor, size: int) -> Tensor:
    """Zeros stand in front, where the call had fewer tokens than the window has states."""
    return torch.cat((states.new_zeros(size - states.shape[0], *states.shape[1:]), states))


@op(domain=MICROSOFT, name="CausalConvWithState")
class MicrosoftCausalConvWithState(CausalConvWithState):
    """With `channels_last`, all axes after the sequence's are channels."""

    channels_last: int = 0
    input_channel_offset: int = 0
    input_channels: int = 0
    ndim: int = 1
    state_channels_last: int = -1
    state_length: int = 0
    state_update_capacity: int = 0
    state_window: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("channels_last", self.channels_last, 0, 1)
        check_choice("ndim", self.ndim, 1)
        check_choice("state_channels_last", self.state_channels_last, -1, self.channels_last)
        check_choice("input_channel_offset", self.input_channel_offset, 0)
        for name in ("input_channels", "state_length", "state_update_capacity"):
            check_choice(name, getattr(self, name), 0)
        check_state_window(self.state_window)
        if self.outputs > 2:
            raise ValueError("the output state_update is not supported")

    def forward(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        past_state: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        x = self._channels_first(input)
        if past_state is not None:
            past_state = self._channels_first(past_state[-1] if self.state_window else past_state)
        result = super().forward(x, weight, bias, past_state)
        if isinstance(result, Tensor):
            return self._laid_out_as(input, result)
        y, state = result
        if self.state_window:
            history = state.shape[2]
            samples = (
                functional.pad(x, (history, 0))
                if past_state is None
                else torch.cat((past_state, x), 2)
            )
            after_each_token = samples.unfold(2, history, 1)[:, :, 1:].movedim(2, 0)
            state = as_state_window(after_each_token[-self.state_window :], self.state_window)
        return self._laid_out_as(input, y), self._laid_out_as(input, state)

    def _channels_first(self, x: Tensor) -> Tensor:
        return x.flatten(2).mT if self.channels_last else x

    def _laid_out_as(self, input: Tensor, x: Tensor) -> Tensor:
        return torch.unflatten(x.mT, -1, input.shape[2:]) if self.channels_last else x
