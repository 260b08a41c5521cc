"""Runs large float32 layers in the type that the caller asked for.

A result stays narrow through steps that only move or select elements, and through simple
arithmetic. Every other step, such as a normalisation, gets float32 back.
"""

import operator
from dataclasses import dataclass
from dataclasses import replace as changed
from typing import Any

import torch
from torch import Tensor, fx

from ...ops.attention.group_query_attention import GroupQueryAttention
from ...ops.math.elementwise import Add, Mul
from ...ops.nn import pooling
from ...ops.tensor import shapes
from ...ops.vision.resize import Resize
from ..graph import STRETCH, Kernel, calls, insert, is_size_query, nodes_calling
from ..kernels.attention import StagedAttention
from ..kernels.decoding import AttendToCache
from ..kernels.float_layers import Convolution, Linear
from ..kernels.pointwise import Activation
from ..kernels.recurrent import PackedLSTM
from ..options import Options
from .activations import is_scalar_for
from .projections import SplitColumns

_KEEP_THEIR_TYPE = (
    *(shapes.Reshape, shapes.Transpose, shapes.Flatten, shapes.Squeeze, shapes.Unsqueeze),
    *(shapes.Slice, shapes.Split, SplitColumns, Activation, Resize),
    *(pooling.AveragePool, pooling.GlobalAveragePool),
)


@dataclass(frozen=True)
class Retype(Kernel):
    dtype: torch.dtype
    fresh = False

    def __call__(self, x: Tensor) -> Tensor:
        return x.to(self.dtype)


def lower_precision(graph: fx.Graph, options: Options) -> None:
    if options.dtype is None:
        return
    exact = _needing_float32(graph)
    chosen = _sturdy_layers(graph) - exact
    narrow: set[fx.Node] = set()
    casts: dict[tuple[Any, ...], fx.Node] = {}

    def is_narrow(value: Any) -> bool:
        return isinstance(value, fx.Node) and value in narrow

    def cast(value: Any, dtype: torch.dtype, user: fx.Node) -> fx.Node:
        key = (id(value), dtype, user.meta[STRETCH])
        if key not in casts:
            casts[key] = insert(user, Retype(dtype), value)
        return casts[key]

    for lstm in set(nodes_calling(graph, PackedLSTM)) - exact:
        if options.dtype == torch.bfloat16:  # It takes and gives float32 all the same.
            lstm.target = changed(lstm.target, dtype=options.dtype)

    node: Any
    for node in list(graph.nodes):
        layer = node.target
        if node in chosen:
            bias = None if layer.bias is None else layer.bias.to(options.dtype)
            node.target = changed(layer, weight=layer.weight.to(options.dtype), bias=bias)
            x, *residual = node.args
            node.args = (x if is_narrow(x) else cast(x, options.dtype, node), *residual)
            # A float32 residual makes the sum float32, so that a long stream of them stays exact.
            if all(map(is_narrow, residual)):
                narrow.add(node)
        elif calls(node, StagedAttention) and any(map(is_narrow, node.args[:3])):
            node.target = changed(layer, dtype=options.dtype)
            masks = [cast(x, torch.float32, node) if is_narrow(x) else x for x in node.args[3:]]
            node.args = (*node.args[:3], *masks)
            narrow.add(node)
        elif _stays_narrow(node, is_narrow):
            narrow.add(node)
        elif not is_size_query(node):
            for value in filter(is_narrow, node.all_input_nodes):
                node.replace_input_with(value, cast(value, torch.float32, node))


def _sturdy_layers(graph: fx.Graph) -> set[fx.Node]:
    """The float32 layers whose rounding errors average out.

    Small layers cause most of the error, and wait for memory, so they gain little. The exception
    is an image network without grouped convolutions, which has redundancy to spare.
    """
    layers = {node: node.target for node in nodes_calling(graph, Convolution, Linear)}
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
    if calls(node, Add, Mul, shapes.Concat):
        return all(map(is_narrow, node.args))
    is_pool = calls(node, pooling.MaxPool) and node.target.outputs == 1
    if is_pool or calls(node, *_KEEP_THEIR_TYPE) or node.target is operator.getitem:
        return is_narrow(node.args[0]) and not any(map(is_narrow, node.args[1:]))
    return False


def _needing_float32(graph: fx.Graph) -> set[fx.Node]:
    """What a size, a branch or a decoder's cache depends on.

    Rounding there would change more than last digits: a cache carries it into every later token.
    """
    found: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        fills_cache = calls(node, AttendToCache, GroupQueryAttention)
        if node in found or fills_cache or getattr(node.target, "reads_data", False):
            found.update(() if is_size_query(node) else node.all_input_nodes)
    return found
