"""Moves each Quantize up to where its input was made, so that activations stay 8-bit."""

from dataclasses import replace as changed
from math import inf
from typing import Any

import torch
from torch import fx

from ...ops.math.elementwise import Add
from ...ops.nn.pooling import MaxPool
from ..graph import (
    Region,
    become,
    calls,
    has_trait,
    insert,
    is_pool,
    moved_inputs,
    nodes_calling,
    only_user,
    replace,
)
from ..kernels.int8_layers import Int8Convolution, Int8Linear
from ..kernels.pointwise import Activation
from ..kernels.quantized_values import (
    Dequantize,
    Quantize,
    QuantizedAdd,
    QuantizedClamp,
    QuantizedMaxPool,
    Requantize,
    SwapSignedness,
)

_LAYERS = (Int8Linear, Int8Convolution)
_DEEPEST_SEARCH = 8


def keep_values_quantized(region: Region) -> None:
    for node in list(nodes_calling(region, Quantize)):
        if calls(node, Quantize):
            _hoist(node)
    for node in nodes_calling(region, MaxPool):
        pool, source = node.target, node.args[0]
        is_simple = pool.window.dilations == (1, 1) and pool.torch_padding and not pool.ceil_mode
        if is_simple and pool.outputs == 1 and _is_quantized(source):
            node.target = QuantizedMaxPool(pool)


def _is_quantized(node: Any) -> bool:
    if calls(node, *_LAYERS):
        return node.target.result is not None
    return calls(node, Quantize, Requantize, QuantizedAdd, QuantizedClamp, SwapSignedness)


def _hoist(node: Any) -> None:
    grid, source = node.target.grid, node.args[0]
    if not _stems_from_quantized(source, node):
        return
    if calls(source, Dequantize):
        if source.target.grid == grid:
            replace(node, source.args[0])
        else:
            become(node, Requantize(source.target.grid, grid), source.args[0])
    elif calls(source, *_LAYERS):
        source.target = changed(source.target, result=grid)
        replace(node, source)
    elif calls(source, Add):
        a, b = source.args
        become(node, QuantizedAdd(a.target.grid, b.target.grid, grid), a.args[0], b.args[0])
    else:
        count = len(_data_of(source))
        inner = [insert(node, Quantize(grid), arg) for arg in source.args[:count]]
        step = source.target
        if calls(source, Activation):
            bounds = torch.tensor(step.scalars or (0.0, inf), dtype=torch.float32, device="cpu")
            step = QuantizedClamp(*grid.quantize(bounds).tolist())
        become(node, step, *inner, *source.args[count:])
        if step == QuantizedClamp(0, 255):
            replace(node, inner[0])
        for each in inner:
            _hoist(each)


def _data_of(node: Any) -> tuple[Any, ...]:
    """The inputs that may be quantised in place of the result, since it keeps their order."""
    is_clamp = calls(node, Activation) and node.target.name in ("relu", "hardtanh")
    is_max = calls(node, MaxPool) and is_pool(node)
    if is_clamp or is_max:
        return tuple(node.args[:1])
    return moved_inputs(node) if has_trait(node, "moves_elements") else ()


def _stems_from_quantized(value: Any, user: Any, depth: int = _DEEPEST_SEARCH) -> bool:
    """Whether `user` could have the value quantised without its being made as floats."""
    if calls(value, Dequantize):
        return True
    if not (depth and isinstance(value, fx.Node) and only_user(value) is user):
        return False
    if isinstance(value.target, _LAYERS):
        return value.target.result is None
    if calls(value, Add):
        return all(
            calls(arg, Dequantize) and _stems_from_quantized(arg, value) for arg in value.args
        )
    data = _data_of(value)
    return bool(data) and all(_stems_from_quantized(arg, value, depth - 1) for arg in data)
