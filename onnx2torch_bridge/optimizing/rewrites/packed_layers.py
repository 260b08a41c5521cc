"""Stock layers, plain attention, and wrappers whose weights are constant, as kernels."""

import operator
from dataclasses import replace as changed
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.attention.standard_attention import Attention
from ...ops.math.linear_algebra import MatMul
from ...ops.nn.convolution import Conv
from ...ops.nn.recurrent import LSTM
from ..graph import Region, become, calls, nodes_calling, padded, replace
from ..kernels.attention import StagedAttention
from ..kernels.convolution import Convolution
from ..kernels.float_layers import Linear
from ..kernels.recurrent import PackedLSTM

_FORWARD = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def recognise_layers(region: Region) -> None:
    for node in region.nodes:
        if kernel := _from_stock_layer(node) or _from_wrapper(node):
            become(node, kernel, node.args[0])
        elif calls(node, Attention) and _is_plain_attention(node.target, *node.args):
            node.target = StagedAttention(node.target)
        elif calls(node, LSTM):
            x, w, r, b, lengths, h, c, peepholes = padded(node.args, 8)
            if lengths is None and peepholes is None and _is_plain_lstm(node.target, w, r, b):
                _drop_unread_states(node)
                become(node, PackedLSTM(node.target, (w, r, b)), x, h, c)


def lay_out_matrices(region: Region) -> None:
    """A layer that is called in several places keeps one copy."""
    laid_out: dict[Any, Linear] = {}
    for node in nodes_calling(region, Linear):
        layer = node.target
        # All these weights were alive together, so no two have the same id.
        key = (id(layer.weight), id(layer.bias), layer.activation)
        if key not in laid_out:
            laid_out[key] = changed(layer)
            laid_out[key].lay_out()
        node.target = laid_out[key]


def _drop_unread_states(node: Any) -> None:
    items = list(node.users)
    are_first = all(item.target is operator.getitem and item.args[1] == 0 for item in items)
    if node.target.outputs > 1 and are_first:
        node.target = changed(node.target, outputs=1)
        for item in items:
            replace(item, node)


def _from_stock_layer(node: Any) -> Linear | Convolution | None:
    layer = node.target
    if calls(node, nn.Linear):
        return Linear(weight=layer.weight, bias=layer.bias)
    if not calls(node, *_FORWARD, *_TRANSPOSED) or len(node.args) > 1:
        return None
    if layer.padding_mode != "zeros" or isinstance(layer.padding, str):
        return None
    return Convolution(
        weight=layer.weight,
        bias=layer.bias,
        stride=layer.stride,
        padding=layer.padding,
        dilation=layer.dilation,
        groups=layer.groups,
        output_padding=layer.output_padding if layer.transposed else None,
    )


def _from_wrapper(node: Any) -> Linear | Convolution | None:
    """These stayed wrappers because their weights are tied, or computed from other weights."""
    if not calls(node, MatMul, Conv):
        return None
    _, weight, bias = padded(node.args, 3)
    if not (isinstance(weight, Tensor) and weight.is_floating_point()):
        return None
    if calls(node, MatMul):
        return Linear(weight=weight.t(), bias=None) if weight.ndim == 2 else None
    try:
        window = node.target.window_of(weight)
    except ValueError:
        return None
    has_plain_bias = bias is None or (isinstance(bias, Tensor) and bias.shape == weight.shape[:1])
    if window.even_padding is None or not has_plain_bias or len(weight) % node.target.group:
        return None
    return Convolution(
        weight=weight,
        bias=bias,
        stride=tuple(window.strides),
        padding=tuple(window.even_padding),
        dilation=tuple(window.dilations),
        groups=node.target.group,
    )


def _is_plain_attention(op: Attention, *args: Any) -> bool:
    return op.is_plain and op.outputs == 1 and op.window == (-1, -1) and len(args) <= 4


def _is_plain_lstm(op: LSTM, w: Any, r: Any, b: Any) -> bool:
    """With float32 constants of the right shapes, which oneDNN does not check."""
    if op.activations is not None or op.clip is not None or op.input_forget or op.layout:
        return False
    weights = (w, r) if b is None else (w, r, b)
    if not all(isinstance(each, Tensor) and each.dtype == torch.float32 for each in weights):
        return False
    if w.ndim != 3 or r.ndim != 3:
        return False
    directions, hidden = 1 + (op.direction == "bidirectional"), op.hidden_size or r.shape[2]
    return bool(
        r.shape == (directions, 4 * hidden, hidden)
        and w.shape[:2] == r.shape[:2]
        and (b is None or b.shape == (directions, 8 * hidden))
    )
