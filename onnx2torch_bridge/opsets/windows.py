"""Old forms of Pad and of the pools, and onnxruntime's FusedConv."""

import math
from typing import Any

import onnx_ir as ir
import torch

from ..ir_tools.editing import (
    Constant,
    Rewrite,
    attribute,
    input_at,
    set_attribute,
    set_input,
)
from ..ir_tools.wrappers import build_wrapper
from ..ops.base import MICROSOFT
from ..ops.nn.convolution import FusedConv
from ..ops.nn.pooling import Pool
from ..ops.nn.windows import Window
from .downgrade import Inexpressible, downgrade
from .upgrade import adapter


@adapter("Pad", before=2)
def _rename_paddings(node: ir.Node) -> None:
    set_attribute(node, "pads", node.attributes.pop("paddings").value)


@adapter("Pad", before=11)
def _move_value_to_input(node: ir.Node) -> None:
    value = attribute(node, "value", 0.0)
    node.attributes.pop("value", None)
    if value != 0 or math.copysign(1, value) < 0:
        set_input(node, 2, _float_constant(value))


@adapter("LpPool", "GlobalLpPool", before=2)
def _make_whole_exponent_an_integer(node: ir.Node) -> None:
    p = float(attribute(node, "p", 2))
    if p.is_integer():
        set_attribute(node, "p", int(p))


@adapter("FusedConv", domain=MICROSOFT, before=2)
def _take_apart(node: ir.Node) -> None:
    """As standard operators, a convolution with constant weights can become a stock layer."""
    if not isinstance(input_at(node, 1), Constant):
        return
    fused = build_wrapper(node)
    assert isinstance(fused, FusedConv)
    rewrite = Rewrite(node)
    geometry = {k: a.value for k, a in node.attributes.items() if not k.startswith("activation")}
    y = rewrite.add("Conv", *node.inputs[:3], **geometry)
    if (z := input_at(node, 3)) is not None:
        y = rewrite.add("Add", y, z)
    if fused.activation is not None:
        bounds = map(_float_constant, fused.activation_inputs)
        attributes: dict[str, Any] = fused.activation_attributes
        y = rewrite.add(fused.activation, y, *bounds, **attributes)
    rewrite.replace(y)


def _float_constant(value: float) -> Constant:
    return Constant(torch.tensor(value, dtype=torch.float32))


@downgrade("MaxPool", "AveragePool", "LpPool", before=22)
def _start_no_window_in_the_padding(node: ir.Node) -> None:
    """With `ceil_mode`, the older opsets count such a window, and onnxruntime does not compute it.

    So the padding at the end becomes one that gives the same windows by either rule.
    """
    if not attribute(node, "ceil_mode", 0):
        return
    pool = build_wrapper(node)
    assert isinstance(pool, Pool)
    window = pool.window
    if window.is_same:
        del node.attributes["ceil_mode"]
        return
    begins, ends = (list(side) for side in zip(*window.pads, strict=True))
    axes = list(zip(ends, window.extents, window.strides, strict=True))
    if all(end + stride <= extent for end, extent, stride in axes):
        return
    # How far a window can go past the input, and the padding from which ceil_mode gets there.
    reach = [min(end + stride, extent) - 1 for end, extent, stride in axes]
    shorter = [min(end, extent - stride) for end, extent, stride in axes]
    counts_padding = attribute(node, "count_include_pad", 0) and any(begins + ends)
    rounds_up = min(shorter) >= 0 and not counts_padding
    counted = list(map(min, ends, reach)) if counts_padding else [0] * window.rank
    new_ends = (
        shorter if rounds_up else [far - near for far, near in zip(reach, counted, strict=True)]
    )
    if any(end >= size for end, size in zip(new_ends, window.kernel, strict=True)):
        _require_the_same_windows(node, window)  # onnxruntime refuses so much padding.
        return
    if counts_padding:
        set_input(
            node, 0, Rewrite(node).add("Pad", node.inputs[0], [0, 0, *begins, 0, 0, *counted])
        )
        begins = [0] * window.rank
    for name in ("auto_pad", "count_include_pad"):
        node.attributes.pop(name, None)
    set_attribute(node, "pads", begins + new_ends)
    set_attribute(node, "ceil_mode", int(rounds_up))


def _require_the_same_windows(node: ir.Node, window: Window) -> None:
    x = node.inputs[0]
    sizes = x.shape[2:] if x is not None and x.shape is not None else ()
    for size, (begin, end), extent, stride in zip(
        sizes, window.pads, window.extents, window.strides, strict=False
    ):
        if isinstance(size, int):
            last_start = math.ceil((size + begin + end - extent) / stride) * stride
            if last_start >= size + begin:
                raise Inexpressible("its ceil_mode would add a window that starts in the padding")
