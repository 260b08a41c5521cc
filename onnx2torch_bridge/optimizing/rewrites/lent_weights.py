"""Copies the weights of products, which until now are the model's own.

The flattened graph outlives the rewrites. If it held these copies, none could be freed when it is
merged or packed.
"""

import copy
from functools import cache
from typing import Any

from torch import nn

from ...ops.quantized.block_quantization import MatMulNBits
from ..graph import Region, nodes_calling
from ..weights import is_lent, own_copy


def copy_lent_weights(region: Region) -> None:
    copy_once = cache(own_copy)  # Tensors hash by identity, so tied weights stay tied.

    def owned(value: Any) -> Any:
        return copy_once(value) if is_lent(value) else value

    @cache
    def with_own_weights(layer: nn.Module) -> nn.Module:
        other = copy.copy(layer)
        other._parameters = {name: owned(each) for name, each in layer._parameters.items()}
        return other

    for node in nodes_calling(region, nn.Linear):
        node.target = with_own_weights(node.target)
    for node in nodes_calling(region, MatMulNBits):
        node.args = tuple(map(owned, node.args))
