"""Gives constants memory of their own, as parameters and buffers, and builds stock layers."""

from typing import Any

import onnx_ir as ir
import torch
from torch import nn

from ..ir_tools.editing import Constant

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
        constants = {
            name: value
            for name, value in zip(_LAYER_TENSORS, node.inputs[1:], strict=False)
            if isinstance(value, Constant)
        }
        if node.op_type == "Embedding":
            keywords["_weight"] = self.stored(constants["weight"])
        elif constants:
            keywords["device"] = "meta"  # Skips the random initialisation.
        layer: nn.Module = getattr(nn, node.op_type)(**keywords)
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
        return layer


def _keyword(name: str, value: Any) -> Any:
    if name in _FLAGS:
        return bool(value)
    return tuple(value) if isinstance(value, list | tuple) else value
