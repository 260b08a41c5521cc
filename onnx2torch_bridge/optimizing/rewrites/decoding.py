"""Attention and norms of language models on the CPU, with few calls for each token."""

from typing import Any

import torch
from torch import nn

from ...ops.attention.group_query_attention import GroupQueryAttention
from ..backends.onednn import is_x86
from ..graph import Region, become, insert, insert_item, is_constant, nodes_calling
from ..kernels.decoding import AttendToCache, FullLength, RootMeanSquareNorm, Turn
from ..kernels.float_layers import Linear
from ..kernels.token_linear import panel_maker
from ..weights import repack

_FLOATS = (torch.float32, torch.float64)
_LEAST_TOKEN_WEIGHTS = 1 << 15
"""With fewer, F.linear is the quicker."""


def shorten_decoding(region: Region) -> None:
    for node in nodes_calling(region, nn.RMSNorm):
        weight, epsilon = node.target.weight, node.target.eps
        if is_constant(weight, *_FLOATS) and weight.ndim == 1 and (epsilon or 0) > 0:
            become(node, RootMeanSquareNorm(weight, epsilon), *node.args)
    shared: dict[Any, Any] = {}
    for node in nodes_calling(region, GroupQueryAttention):
        if _is_simple(node.target, *node.args):
            _shorten(node, shared)


def shorten_token_products(region: Region) -> None:
    if not (is_x86() and any(nodes_calling(region, AttendToCache))):
        return
    nodes = [
        node
        for node in nodes_calling(region, Linear)
        if is_constant(weight := node.target.weight, torch.float32)
        and weight.numel() >= _LEAST_TOKEN_WEIGHTS
    ]
    lay_out = panel_maker([node.target.weight.shape for node in nodes])
    repack(region, nodes, lay_out)


def _is_simple(op: GroupQueryAttention, *args: Any) -> bool:
    _, key, value, past_key, past_value, _, _, cos, sin, *extras = (*args, None, None)
    if op.outputs != 3 or op.softcap or op.smooth_softmax == 1 or (key is None) != (value is None):
        return False
    if op.sliding_window_cache:
        return False
    if past_key is None or past_value is None or any(each is not None for each in extras):
        return False
    if is_constant(cos, *_FLOATS) and is_constant(sin, cos.dtype):
        return cos.shape == sin.shape and cos.ndim == 2
    return not op.do_rotary


def _shorten(node: Any, shared: dict[Any, Any]) -> None:
    """All layers share the reading of the length, and the rotation."""
    op, (last_positions, total) = node.target, node.args[5:7]
    key: Any = (id(last_positions), total)
    if key not in shared:
        shared[key] = insert(node, FullLength(), last_positions, total)
    length, factors, table = shared[key], (None, None), None
    if op.do_rotary:
        cos, sin = node.args[7:9]
        is_interleaved = bool(op.rotary_interleaved)
        key, table = (length, id(cos), id(sin), is_interleaved), tuple(cos.shape)
        if key not in shared:
            turn = insert(node, Turn(cos, sin, is_interleaved), length)
            shared[key] = (insert_item(node, turn, 0), insert_item(node, turn, 1))
        factors = shared[key]
    become(node, AttendToCache(op, table), length, *factors, *node.args)
