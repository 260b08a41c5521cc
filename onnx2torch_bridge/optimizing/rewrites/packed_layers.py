"""Stock layers, and wrappers whose weights are constant, as kernels."""

from typing import Any

from torch import Tensor, fx, nn

from ...ops.math.linear_algebra import MatMul
from ...ops.nn.convolution import Conv, FusedConv
from ..graph import become, calls, channels_first, insert
from ..kernels.float_layers import Convolution, Linear
from ..options import Options

_FORWARD = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def recognise_layers(graph: fx.Graph, options: Options) -> None:
    for node in graph.nodes:
        if kernel := _from_stock_layer(node) or _from_wrapper(node):
            become(node, kernel, node.args[0])
        elif calls(node, Conv, FusedConv, *_FORWARD) and isinstance(node.args[0], fx.Node):
            # Kernels leave channels last, for which torch's own convolution is not always right.
            node.update_arg(0, insert(node, channels_first, node.args[0]))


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
    _, weight, bias = (*node.args, None)[:3]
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
