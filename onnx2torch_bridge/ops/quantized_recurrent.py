"""onnxruntime's LSTM with 8-bit weights."""

from typing import Any

from torch import Tensor

from .base import MICROSOFT, Fixed, op
from .quantization import quantize_dynamically
from .quantized_layers import scaled_matmul
from .recurrent import LSTM


@op(domain=MICROSOFT)
class DynamicQuantizeLSTM(LSTM):
    """Quantises the whole input once, and the hidden state at each step. W and R are transposed."""

    may_fuse = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hidden_size is None:
            raise ValueError("hidden_size must be given")

    def product(self, x: Tensor, weight: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        return scaled_matmul(*quantize_dynamically(x), *weight).to(x.dtype)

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
        return self.run(X, inward, recurrent, B, sequence_lens, (initial_h, initial_c), P)
