"""onnxruntime's mixture of experts with integer weights of a few bits.

The weights stay packed. Each call decodes those of the experts that it uses.
"""

from torch import Tensor
from torch.nn import functional

from ..base import MICROSOFT, Fixed, check_choice, op
from ..nn.experts import Layer, Mixture
from ..precision import widened
from ..tensor.bit_packing import split_bytes
from .block_quantization import check_block_size, rounded_to_int8
from .quantization import dequantize, spread


@op(domain=MICROSOFT)
class QMoE(Mixture):
    """With `router_weights`, `router_probs` only picks the experts, and those give the shares."""

    accuracy_level: int = 0
    block_size: int = 0
    """0 gives each row one scale."""
    expert_weight_bits: int = 4
    fc1_expert_weight_bits: int | None = None
    fc2_expert_weight_bits: int | None = None
    fc3_expert_weight_bits: int | None = None
    quant_type: str = "int"
    weights_prepacked: int = -1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("quant_type", self.quant_type, "int")
        check_choice("weights_prepacked", self.weights_prepacked, -1, 0)
        if self.block_size:
            check_block_size(self.block_size)
        for layer in ("fc1", "fc2", "fc3"):
            check_choice("expert_weight_bits", self._bits(layer), 2, 4, 8)

    def forward(
        self,
        input: Tensor,
        router_probs: Tensor,
        fc1_weights: Fixed,
        fc1_scales: Fixed,
        fc1_bias: Tensor | None,
        fc2_weights: Fixed,
        fc2_scales: Fixed | None = None,
        fc2_bias: Tensor | None = None,
        fc3_weights: Fixed | None = None,
        fc3_scales: Fixed | None = None,
        fc3_bias: Tensor | None = None,
        fc1_zero_points: Fixed | None = None,
        fc2_zero_points: Fixed | None = None,
        fc3_zero_points: Fixed | None = None,
        router_weights: Tensor | None = None,
    ) -> Tensor:
        fc1 = self._layer("fc1", fc1_weights, fc1_scales, fc1_zero_points, fc1_bias)
        fc2 = self._layer("fc2", fc2_weights, fc2_scales, fc2_zero_points, fc2_bias)
        fc3 = None
        if fc3_weights is not None:
            fc3 = self._layer("fc3", fc3_weights, fc3_scales, fc3_zero_points, fc3_bias)
        shares, chosen = self.route(router_probs)
        if router_weights is not None:
            shares = widened(router_weights).gather(1, chosen)
            if self.normalize_routing_weights:
                total = shares.sum(1, keepdim=True)
                shares = shares / total.where(total != 0, 1)
        return self.mix(input, (shares, chosen), fc1_weights.shape[0], (fc1, fc2, fc3))

    def _bits(self, layer: str) -> int:
        return getattr(self, f"{layer}_expert_weight_bits") or self.expert_weight_bits

    def _layer(
        self,
        name: str,
        weights: Tensor,
        scales: Tensor | None,
        zero_points: Tensor | None,
        biases: Tensor | None,
    ) -> Layer:
        if scales is None:
            raise ValueError(f"{name}_scales is missing")
        bits, rows = self._bits(name), scales.shape[1]
        # As in onnxruntime's CPU kernel.
        takes_int8 = self.block_size and (bits == 8 or (bits == 4 and self.accuracy_level == 4))

        def project(expert: int, x: Tensor) -> Tensor:
            quantised = split_bytes(weights[expert].reshape(rows, -1), bits)
            scale = scales[expert]
            if zero_points is None:
                zero = scale.new_full(scale.shape, 1 << (bits - 1))
            else:
                zero = split_bytes(zero_points[expert], bits)[..., : scale.shape[-1]]
            axis, block_size = (0, 0) if scale.ndim == 1 else (1, self.block_size)
            scale, zero = (spread(each, quantised, axis, block_size) for each in (scale, zero))
            matrix = dequantize(quantised, scale, zero).to(x.dtype)
            x = rounded_to_int8(x, self.block_size) if takes_int8 else x
            return functional.linear(x, matrix, None if biases is None else biases[expert])

        return project
