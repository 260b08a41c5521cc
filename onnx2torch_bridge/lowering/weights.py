"""Gives constants memory of their own, as parameters and buffers, and builds stock layers."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import nn

from ..ir_tools.editing import STOCK, Constant, is_op
from ..ops.quantized.packed_linear import PACKED_TENSORS, PackedLinear

_LAYER_TENSORS = ("weight", "bias", "running_mean", "running_var")
_FLAGS = (
    *("bias", "affine", "elementwise_affine", "ceil_mode", "count_include_pad", "align_corners"),
    *("batch_first", "bidirectional"),
)


class Weights:
    """One parameter per constant, however many layers and subgraphs use it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stored: dict[Constant, Any] = {}
        self.origins: dict[int, Constant] = {}
        """By the id of each tensor that was made."""

    def stored(self, constant: Constant) -> Any:
        if constant not in self._stored:
            self._stored[constant] = self._store(constant)
            self.origins[id(self._stored[constant])] = constant
        return self._stored[constant]

    def _store(self, constant: Constant) -> Any:
        if not isinstance(constant.data, torch.Tensor):
            return constant.data
        tensor = self._own(constant)
        return nn.Parameter(tensor) if constant.trainable else tensor

    def _own(self, constant: Constant) -> torch.Tensor:
        data = constant.tensor
        if constant.mapped or data.is_meta:
            return data if data.is_meta else data.to(self.device)
        return torch.empty(data.shape, dtype=data.dtype, device=self.device).copy_(data)

    def layer(self, node: ir.Node) -> nn.Module:
        keywords = {name: _keyword(name, given.value) for name, given in node.attributes.items()}
        names = PACKED_TENSORS if node.op_type == "PackedLinear" else _LAYER_TENSORS
        held = held_by_layer(node)
        constants = {n: v for n, v in zip(names, held, strict=False) if isinstance(v, Constant)}
        if node.op_type == "Embedding":
            keywords["_weight"] = self.stored(constants["weight"])
        elif node.op_type == "PackedLinear":
            shapes = {name: tuple(each.data.shape) for name, each in constants.items()}
            keywords.update(bias=shapes.pop("bias", None) is not None, shapes=shapes)
        elif constants:
            keywords["device"] = "meta"  # Skips the random initialisation.
        layer: nn.Module = getattr(nn, node.op_type, PackedLinear)(**keywords)
        if isinstance(layer, nn.RNNBase):
            weights = (value for value in held if isinstance(value, Constant))
            constants = dict(zip(layer._flat_weights_names, weights, strict=True))
        for name, constant in constants.items():
            # Statistics change in place while training, so no two layers share them.
            is_statistic = name.startswith("running_")
            tensor = self._own(constant).clone() if is_statistic else self.stored(constant)
            self.origins[id(tensor)] = constant
            delattr(layer, name)
            if isinstance(tensor, nn.Parameter):
                layer.register_parameter(name, tensor)
            else:
                layer.register_buffer(name, tensor)
        if "running_mean" in constants:
            layer.num_batches_tracked = torch.tensor(0, device=self.device)
        if isinstance(layer, nn.RNNBase):
            layer._init_flat_weights()
        return layer


def held_by_layer(node: ir.Node) -> Sequence[ir.Value | None]:
    """A recurrent layer's weights follow its two initial states."""
    return node.inputs[3 if is_recurrent(node) else 1 :]


def is_recurrent(node: ir.Node) -> bool:
    return is_op(node, "RNN", "GRU", "LSTM", domain=STOCK)


def _keyword(name: str, value: Any) -> Any:
    if name in _FLAGS:
        return bool(value)
    return tuple(value) if isinstance(value, list | tuple) else value
