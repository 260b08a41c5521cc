"""Broadcasting before opset 7, and Clip's bounds before opset 11."""

import numpy as np
import onnx_ir as ir

from ..ir_tools.editing import Constant, Rewrite, attribute, rank, set_attribute, set_input
from .upgrade import adapter

_BINARY = ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less")


@adapter(*_BINARY, before=7)
def _broadcast_from_axis(node: ir.Node) -> None:
    """The second input lay along the first one's axes from `axis` on, or else along its last."""
    broadcast, axis = attribute(node, "broadcast", 0), attribute(node, "axis", -1)
    node.attributes.pop("broadcast", None)
    node.attributes.pop("axis", None)
    # Caffe2, where these come from, writes -1 for no axis.
    if broadcast and axis < -1:
        raise ValueError(f"axis is {axis}, but cannot be negative")
    if broadcast and axis != -1:
        _align_second_input(node, axis)


@adapter("PRelu", before=7)
def _slope_by_channel(node: ir.Node) -> None:
    slope = node.inputs[1]
    if not isinstance(slope, Constant) or rank(slope) == 1:
        _align_second_input(node, 1)


def _align_second_input(node: ir.Node, axis: int) -> None:
    """Appends axes of size 1 to it, until its first axis meets `axis` of the first input."""
    if isinstance(node.inputs[1], Constant) and node.inputs[1].tensor.numel() == 1:
        return
    add = Rewrite(node).add
    shape_a, shape_b = (add("Shape", value) for value in node.inputs)
    spare = add("Sub", add("Size", shape_a), add("Size", shape_b))
    count = add("Max", add("Sub", spare, [axis]), [0])
    ones = add("ConstantOfShape", count, value=ir.tensor(np.ones(1, np.int64)))
    shape = add("Concat", shape_b, ones, axis=0)
    set_input(node, 1, add("Reshape", node.inputs[1], shape, allowzero=1))


@adapter("Clip", before=11)
def _write_out_bounds(node: ir.Node) -> None:
    """A bound left out was the limit of float32, whatever the type of the data."""
    largest = float(np.finfo(np.float32).max)
    set_attribute(node, "min", attribute(node, "min", -largest))
    set_attribute(node, "max", attribute(node, "max", largest))
