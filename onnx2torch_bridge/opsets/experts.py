"""QMoE's weights as they are written for CUDA, put back in rows that every device can read."""

import onnx_ir as ir
import torch
from torch import Tensor

from ..ir_tools.editing import Constant, attribute, input_at, set_attribute, set_input
from ..ops import dtypes
from ..ops.base import MICROSOFT
from ..ops.tensor.bit_packing import split_bytes
from .upgrade import adapter

_WEIGHT_INPUTS = {"fc1": 2, "fc2": 5, "fc3": 8}
"""Each is followed by its scales."""
_TILE = 64


@adapter("QMoE", before=2, domain=MICROSOFT)
def _undo_the_cuda_layout(node: ir.Node) -> None:
    """No attribute names this layout. It shows in half-precision scales, and in weights that are
    declared as (experts, inputs, outputs)."""
    if attribute(node, "weights_prepacked") == 0 or attribute(node, "quant_type", "int") != "int":
        return
    layers = {
        name: (weights, scales)
        for name, index in _WEIGHT_INPUTS.items()
        if isinstance(weights := input_at(node, index), Constant)
        and isinstance(scales := input_at(node, index + 1), Constant)
    }
    if not any(
        scales.element_type != dtypes.FLOAT and weights.data.shape[1] != scales.data.shape[1]
        for weights, scales in layers.values()
    ):
        return
    for name, (weights, _) in layers.items():
        bits = attribute(node, f"{name}_expert_weight_bits") or attribute(
            node, "expert_weight_bits", 4
        )
        rows = Constant(_as_rows(weights.tensor, bits), weights.element_type, weights.name)
        rows.from_initializer = weights.from_initializer
        rows.mapped = False
        set_input(node, _WEIGHT_INPUTS[name], rows)
    set_attribute(node, "weights_prepacked", 0)


def _as_rows(tiled: Tensor, bits: int) -> Tensor:
    """From CUTLASS's layout for compute capability 8.0, to (experts, outputs, packed inputs)."""
    experts, inputs, packed_outputs = tiled.shape
    if bits not in (4, 8) or inputs % _TILE or packed_outputs % 2 or tiled.dtype != torch.uint8:
        raise ValueError(f"prepacked {bits}-bit weights of shape {tuple(tiled.shape)} are unknown")
    per_byte = 8 // bits
    outputs, per_word = packed_outputs * per_byte, 4 * per_byte
    rows = tiled.new_empty(experts, outputs, inputs // per_byte)
    for source, target in zip(tiled, rows, strict=True):  # One at a time, to bound the memory.
        # A tile holds 64 inputs of each of a few neighbouring outputs.
        tiles = split_bytes(source, bits).reshape(-1, inputs // _TILE, 16 // bits, _TILE)
        # Four words share a run of inputs. Each has every fourth pair, its even members first.
        words = tiles.transpose(1, 2).reshape(-1, 4, 2, per_word // 2)
        values = words.permute(0, 3, 1, 2).reshape(outputs, inputs)
        target.copy_(values if bits == 8 else values[:, ::2] | (values[:, 1::2] << 4))
    return rows
