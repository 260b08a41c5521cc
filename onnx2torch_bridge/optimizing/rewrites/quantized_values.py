"""Moves each Quantize up to where its input was made, so that activations stay 8-bit."""

from dataclasses import replace as changed
from math import inf
from typing import Any

import torch
from torch import fx

from ...ops.math.elementwise import Add
from ...ops.nn.pooling import MaxPool
from ...ops.tensor.shapes import Concat, Flatten, Reshape, Squeeze, Transpose, Unsqueeze
from ..graph import STRETCH, become, calls, insert, is_foreign, nodes_calling, only_user, replace
from ..kernels.int8_layers import Int8Convolution, Int8Linear
from ..kernels.pointwise import Activation
from ..kernels.quantized_values import (
    AddLevels,
    ClampLevels,
    Dequantize,
    MaxPoolLevels,
    Quantize,
    Requantize,
    SwapSignedness,
)
from ..options import Options

_MOVERS = (Concat, Flatten, Reshape, Squeeze, Transpose, Unsqueeze)
_LAYERS = (Int8Linear, Int8Convolution)
_DEEPEST_SEARCH = 8


def keep_levels(graph: fx.Graph, options: Options) -> None:
    for node in list(nodes_calling(graph, Quantize)):
        if not node._erased:
            _hoist(node)
    for node in nodes_calling(graph, MaxPool):
        pool, source = node.target, node.args[0]
        is_simple = pool.window.dilations == (1, 1) and pool.torch_padding and not pool.ceil_mode
        if is_simple and pool.outputs == 1 and _gives_levels(source):
            node.target = MaxPoolLevels(pool)


def _gives_levels(node: Any) -> bool:
    if calls(node, *_LAYERS):
        return node.target.result is not None
    return calls(node, Quantize, Requantize, AddLevels, ClampLevels, SwapSignedness)


def _hoist(node: Any) -> None:
    grid, source = node.target.grid, node.args[0]
    if not _has_levels_behind(source, node):
        return
    if calls(source, Dequantize):
        if source.target.grid == grid and not any(map(is_foreign, node.users)):
            replace(node, source.args[0])
        else:
            become(node, Requantize(source.target.grid, grid), source.args[0])
    elif calls(source, *_LAYERS):
        source.target = changed(source.target, result=grid)
        replace(node, source)
    elif calls(source, Add):
        a, b = source.args
        become(node, AddLevels(a.target.grid, b.target.grid, grid), a.args[0], b.args[0])
    else:
        count = len(_data_of(source))
        inner = [insert(node, Quantize(grid), arg) for arg in source.args[:count]]
        step = source.target
        if calls(source, Activation):
            bounds = torch.tensor(step.scalars or (0.0, inf), dtype=torch.float32, device="cpu")
            step = ClampLevels(*grid.levels(bounds).tolist())
        become(node, step, *inner, *source.args[count:])
        if step == ClampLevels(0, 255):
            replace(node, inner[0])
        for each in inner:
            _hoist(each)


def _data_of(node: Any) -> tuple[Any, ...]:
    """The inputs that may be quantised in place of the result, since it keeps their order."""
    is_clamp = calls(node, Activation) and node.target.name in ("relu", "hardtanh")
    if is_clamp or calls(node, *_MOVERS) or (calls(node, MaxPool) and node.target.outputs == 1):
        return tuple(node.args if calls(node, Concat) else node.args[:1])
    return ()


def _has_levels_behind(value: Any, user: Any, depth: int = _DEEPEST_SEARCH) -> bool:
    """Whether `user` could have the value as levels without its being made as floats."""
    if calls(value, Dequantize):
        return bool(value.meta[STRETCH] == user.meta[STRETCH])
    if not (depth and isinstance(value, fx.Node) and only_user(value) is user):
        return False
    if isinstance(value.target, _LAYERS):
        return value.target.result is None
    if calls(value, Add):
        return all(calls(arg, Dequantize) and _has_levels_behind(arg, value) for arg in value.args)
    data = _data_of(value)
    return bool(data) and all(_has_levels_behind(arg, value, depth - 1) for arg in data)
