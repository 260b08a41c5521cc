"""Runs large float32 layers in the type that the caller asked for.

A result stays narrow through steps that only move or select elements, and through simple
arithmetic. Every other step, such as a normalisation, gets float32 back.
"""

from dataclasses import replace as changed
from itertools import compress
from typing import Any

import torch
from torch import fx

from ...ops.math.elementwise import Add, Mul
from ...ops.vision.resize import Resize
from ..graph import (
    Region,
    calls,
    decisive_values,
    insert,
    is_pool,
    is_size_query,
    moved_inputs,
    nodes_calling,
)
from ..kernels.attention import StagedAttention
from ..kernels.base import Retype
from ..kernels.convolution import Convolution
from ..kernels.float_layers import Linear
from ..kernels.pointwise import Activation
from ..kernels.recurrent import PackedLSTM
from ..value_types import TYPE, is_scalar_for, type_of


def lower_precision(region: Region) -> None:
    if (narrow_type := region.options.dtype) is None:
        return
    results: Any = region.output_node().args[0]
    exact = decisive_values(region, compress(results, region.decisive_results))
    chosen = _sturdy_layers(region) - exact
    narrow: set[fx.Node] = set()
    casts: dict[tuple[Any, ...], fx.Node] = {}

    def is_narrow(value: Any) -> bool:
        return isinstance(value, fx.Node) and value in narrow

    def cast(value: Any, dtype: torch.dtype, user: fx.Node) -> fx.Node:
        key = (id(value), dtype)
        if key not in casts:
            casts[key] = insert(user, Retype(dtype), value)
            casts[key].meta[TYPE] = type_of(value)._replace(dtype=dtype)
        return casts[key]

    for lstm in set(nodes_calling(region, PackedLSTM)) - exact:
        if narrow_type == torch.bfloat16:  # It takes and gives float32 all the same.
            lstm.target = changed(lstm.target, dtype=narrow_type)

    node: Any
    for node in list(region.nodes):
        layer = node.target
        if node in chosen:
            bias = None if layer.bias is None else layer.bias.to(narrow_type)
            node.target = changed(layer, weight=layer.weight.to(narrow_type), bias=bias)
            x, *residual = node.args
            node.args = (x if is_narrow(x) else cast(x, narrow_type, node), *residual)
            # A float32 residual makes the sum float32, so that a long stream of them stays exact.
            if all(map(is_narrow, residual)):
                narrow.add(node)
        elif calls(node, StagedAttention) and any(map(is_narrow, node.args[:3])):
            node.target = changed(layer, dtype=narrow_type)
            masks = [cast(x, torch.float32, node) if is_narrow(x) else x for x in node.args[3:]]
            node.args = (*node.args[:3], *masks)
            narrow.add(node)
        elif _stays_narrow(node, is_narrow):
            narrow.add(node)
        elif not is_size_query(node):
            for value in filter(is_narrow, node.all_input_nodes):
                node.replace_input_with(value, cast(value, torch.float32, node))
    for node in narrow:
        node.meta[TYPE] = type_of(node)._replace(dtype=narrow_type)


def _sturdy_layers(region: Region) -> set[fx.Node]:
    """The float32 layers whose rounding errors average out.

    Small layers cause most of the error, and wait for memory, so they gain little. The exception
    is an image network without grouped convolutions, which has redundancy to spare.
    """
    layers = {node: node.target for node in nodes_calling(region, Convolution, Linear)}
    is_dense = all(getattr(layer, "groups", 1) == 1 for layer in layers.values())
    return {
        node
        for node, layer in layers.items()
        if (weight := layer.weight).dtype == torch.float32
        and (
            weight.numel() >= 2**17
            or weight.numel() > 256 * len(weight)
            or (is_dense and weight.ndim == 4)
        )
    }


def _stays_narrow(node: Any, is_narrow: Any) -> bool:
    if calls(node, Add, Mul):
        for x, other in (node.args, node.args[::-1]):
            if is_narrow(x) and is_scalar_for(other, x):
                node.args = (x, other.reshape(()))  # At rank 0 it does not widen the result.
                return True
        return all(map(is_narrow, node.args))
    data = node.args[:1] if is_pool(node) or calls(node, Activation, Resize) else moved_inputs(node)
    rest = node.args[len(data) :]
    return bool(data) and all(map(is_narrow, data)) and not any(map(is_narrow, rest))
