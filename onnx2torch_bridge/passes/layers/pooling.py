"""Pools over windows as nn.MaxPool and nn.AvgPool, and over whole images as the adaptive ones."""

import onnx_ir as ir

from ...ir_tools.editing import attribute, input_at, literal, rank
from ...ir_tools.wrappers import build_wrapper
from ...ops.nn.pooling import AveragePool, Pool
from ...reading.value_types import dims
from ..scopes import scope_of
from .recognition import become_layer, is_float, layer_rule, original_class


@layer_rule("MaxPool", "AveragePool", scoped=True)
def _pool(node: ir.Node) -> None:
    pool = build_wrapper(node)
    assert isinstance(pool, Pool)
    window = pool.window
    if len(node.outputs) > 1 or pool.torch_padding is None or _image_rank(node) != window.rank:
        return
    if _may_be_too_small(node, pool):
        return
    keywords = {
        "kernel_size": _shortened(window.kernel),
        "stride": _shortened(window.strides),
        "padding": _shortened(pool.torch_padding),
        "ceil_mode": window.ceil_mode,
    }
    if not isinstance(pool, AveragePool):
        dilation = _shortened(window.dilations)
        become_layer(node, f"MaxPool{window.rank}d", dilation=dilation, **keywords)
    elif pool.has_kernel:
        counts_pad = pool.count_include_pad
        become_layer(node, f"AvgPool{window.rank}d", count_include_pad=counts_pad, **keywords)


def _shortened(sizes: tuple[int, ...]) -> int | tuple[int, ...]:
    return sizes[0] if len(set(sizes)) == 1 else sizes


def _image_rank(node: ir.Node) -> int | None:
    """How many axes follow the channels, if torch has layers for the input."""
    x = node.inputs[0]
    if x is None or x.shape is None or not is_float(x) or 0 in x.shape[1:]:
        return None
    return len(x.shape) - 2 if 3 <= len(x.shape) <= 5 else None


def _may_be_too_small(node: ir.Node, pool: Pool) -> bool:
    """ONNX pools an image that is smaller than the window, and torch refuses it.

    So a model that was written in torch meets none.
    """
    x, scope = node.inputs[0], scope_of(node)
    sizes = zip(((x and dims(x.shape)) or ())[2:], pool.least_sizes, strict=True)
    if scope is not None and scope.from_torch:
        return any(isinstance(size, int) and size < least for size, least in sizes)
    # Inferred sizes can be one too large.
    return not all(least <= 1 or (isinstance(size, int) and size > least) for size, least in sizes)


@layer_rule("GlobalAveragePool", "GlobalMaxPool", scoped=True)
def _global_pool(node: ir.Node) -> None:
    if (count := _image_rank(node)) and len(node.inputs) == 1 and not node.attributes:
        kind = "Max" if node.op_type == "GlobalMaxPool" else "Avg"
        become_layer(node, f"Adaptive{kind}Pool{count}d", output_size=1)


@layer_rule("ReduceMean", "ReduceMax", scoped=True)
def _reduction(node: ir.Node) -> None:
    count, axes = _image_rank(node), literal(input_at(node, 1))
    layer = f"Adaptive{'Max' if node.op_type == 'ReduceMax' else 'Avg'}Pool{count}d"
    if original_class(node) == layer and isinstance(axes, list) and attribute(node, "keepdims", 1):
        x_rank = rank(node.inputs[0]) or 0
        if sorted(axis + x_rank if axis < 0 else axis for axis in axes) == list(range(2, x_rank)):
            become_layer(node, layer, output_size=1)
