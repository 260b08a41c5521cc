"""onnxruntime's Attention with an 8-bit input projection."""

from torch import Tensor

from ..attention.microsoft_attention import MicrosoftAttention
from ..base import MICROSOFT, Fixed, op
from .quantized_layers import scaled_matmul


@op(domain=MICROSOFT)
class QAttention(MicrosoftAttention):
    def forward(  # type: ignore[override]
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor,
        input_scale: Fixed,
        weight_scale: Fixed,
        mask_index: Tensor | None = None,
        input_zero_point: Fixed | None = None,
        weight_zero_point: Fixed | None = None,
        past: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, ...]:
        projected = scaled_matmul(
            input, input_scale, input_zero_point, weight, weight_scale, weight_zero_point
        )
        return self.attend_to((projected + bias).to(bias.dtype), mask_index, past)
