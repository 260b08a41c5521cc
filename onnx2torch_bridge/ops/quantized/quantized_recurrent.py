"""onnxruntime's LSTM with 8-bit weights."""

from typing import Any

import torch
from torch import Tensor

from ..base import MICROSOFT, Fixed, check_choice, op
from ..nn.recurrent import LSTM, Cell, State
from .quantization import quantize_dynamically
from .quantized_layers import scaled_matmul


@op(domain=MICROSOFT)
class DynamicQuantizeLSTM(LSTM):
    """Quantises the whole input once, and the hidden state at each step. W and R are transposed."""

    may_fuse = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hidden_size is None:
            raise ValueError("hidden_size must be given")
        check_choice("layout", self.layout, 0)

    def product(self, x: Tensor, weight: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        return scaled_matmul(*quantize_dynamically(x), *weight).to(x.dtype)

    def step(self, cell: Cell, gates: Tensor, state: State) -> State:
        """A third part of the state, if any, counts the steps that each sequence has left."""
        h, c = super().step(cell, gates, state[:2])
        if len(state) == 2:
            return h, c
        # The batch shares one scale, which a sequence that has ended must not stretch.
        return torch.where(state[2] > 0, h, 0), c, state[2] - 1

    def forward(  # type: ignore[override]
        self,
        X: Tensor,
        W: Tensor,
        R: Tensor,
        B: Tensor | None,
        sequence_lens: Tensor | None,
        initial_h: Tensor | None,
        initial_c: Tensor | None,
        P: Tensor | None,
        W_scale: Fixed,
        W_zero_point: Fixed,
        R_scale: Fixed,
        R_zero_point: Fixed,
    ) -> Any:
        inward = list(zip(W, W_scale, W_zero_point, strict=True))
        recurrent = list(zip(R, R_scale, R_zero_point, strict=True))
        initial = [initial_h, initial_c]
        if sequence_lens is not None:
            is_read = torch.arange(X.shape[0], device=X.device) < sequence_lens.max()
            X = torch.where(is_read[:, None, None], X, 0)
            initial.append(sequence_lens[:, None].expand(len(inward), -1, R.shape[1]))
        return self.run(X, inward, recurrent, B, sequence_lens, initial, P)
