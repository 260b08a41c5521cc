"""Old forms of Pad and of the Lp pools, and onnxruntime's FusedConv."""

import math
from typing import Any

import onnx_ir as ir
import torch

from ..ir_tools.editing import Constant, Rewrite, attribute, input_at, set_attribute, set_input
from ..ir_tools.wrappers import build_wrapper
from ..ops.base import MICROSOFT
from ..ops.nn.convolution import FusedConv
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
