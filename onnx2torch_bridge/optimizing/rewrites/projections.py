"""Linear layers that read the same input, such as query, key and value, as one product."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from ..graph import STRETCH, Kernel, calls, insert, insert_item, is_foreign, replace
from ..kernels.float_layers import Linear
from ..options import Options


@dataclass(frozen=True)
class SplitColumns(Kernel):
    widths: tuple[int, ...]
    fresh = False

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        return x.split_with_sizes(self.widths, -1)


def merge_projections(graph: fx.Graph, options: Options) -> None:
    order = {node: index for index, node in enumerate(graph.nodes)}
    groups: dict[Any, list[Any]] = {}
    for node in order:
        if calls(node, Linear) and len(node.args) == 1 and not any(map(is_foreign, node.users)):
            layer: Any = node.target
            kind = (layer.weight.dtype, layer.weight.shape[1], layer.activation)
            groups.setdefault((id(node.args[0]), node.meta[STRETCH], kind), []).append(node)
    for nodes in groups.values():
        if len(nodes) > 1:
            _merge(nodes)


def _merge(nodes: list[Any]) -> None:
    layers: list[Linear] = [node.target for node in nodes]
    biases = [
        layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias
        for layer in layers
    ]
    merged = Linear(
        weight=torch.cat([layer.weight for layer in layers]),
        bias=torch.cat(biases) if any(layer.bias is not None for layer in layers) else None,
        activation=layers[0].activation,
    )
    first = nodes[0]
    whole = insert(first, merged, first.args[0])
    parts = insert(first, SplitColumns(tuple(map(len, biases))), whole)
    for node, part in [(each, insert_item(first, parts, i)) for i, each in enumerate(nodes)]:
        replace(node, part)
