"""Pad's attributes became inputs, and the Lp pools' exponent an integer."""

import math

import onnx_ir as ir
import torch

from ..editing import Constant, attribute, set_attribute, set_input
from .upgrade import adapter


@adapter("Pad", before=2)
def _rename_paddings(node: ir.Node) -> None:
    set_attribute(node, "pads", node.attributes.pop("paddings").value)


@adapter("Pad", before=11)
def _move_value_to_input(node: ir.Node) -> None:
    value = attribute(node, "value", 0.0)
    node.attributes.pop("value", None)
    if value != 0 or math.copysign(1, value) < 0:
        set_input(node, 2, Constant(torch.tensor(value, dtype=torch.float32)))


@adapter("LpPool", "GlobalLpPool", before=2)
def _make_whole_exponent_an_integer(node: ir.Node) -> None:
    p = float(attribute(node, "p", 2))
    if p.is_integer():
        set_attribute(node, "p", int(p))
