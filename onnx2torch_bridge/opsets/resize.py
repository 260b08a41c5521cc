"""Upsample, and Resize at opset 10, are Resize with asymmetric coordinates."""

import sys

import onnx_ir as ir
import torch

from ..ir_tools.editing import (
    Constant,
    Rewrite,
    attribute,
    input_at,
    is_custom,
    literal,
    set_input,
)
from ..ops.base import check_choice
from .downgrade import downgrade
from .upgrade import adapter


def _resize(rewrite: Rewrite, x: ir.Value | None, scales: ir.Value, rounding: str) -> ir.Value:
    mode = attribute(rewrite.node, "mode", "nearest")
    check_choice("mode", mode, "nearest", "linear", "bilinear")
    return rewrite.add(
        "Resize",
        x,
        None,
        scales,
        coordinate_transformation_mode="asymmetric",
        mode="nearest" if mode == "nearest" else "linear",
        nearest_mode=rounding if mode == "nearest" else None,
    )


def _scales(node: ir.Node) -> ir.Value:
    if (given := input_at(node, 1)) is not None:
        return given
    scales = attribute(node, "scales") or (
        (1.0, 1.0, attribute(node, "height_scale"), attribute(node, "width_scale"))
    )
    if None in scales:
        raise ValueError("it has no scales")
    return Constant(torch.tensor(scales, dtype=torch.float32))


# Upsample was deprecated at opset 10, but files of later opsets have it.
@adapter("Upsample", before=sys.maxsize)
def _become_resize(node: ir.Node) -> None:
    if not is_custom(node):
        rewrite = Rewrite(node)
        rewrite.replace(_resize(rewrite, node.inputs[0], _scales(node), "floor"))


@adapter("Resize", before=11)
def _round_by_direction(node: ir.Node) -> None:
    """The nearest element was the one below on axes that grow, and above on those that shrink."""
    rewrite, x, scales = Rewrite(node), node.inputs[0], _scales(node)
    known = literal(scales)
    if attribute(node, "mode", "nearest") != "nearest" or (known and min(known) >= 1):
        rewrite.replace(_resize(rewrite, x, scales, "floor"))
    elif known and max(known) <= 1:
        rewrite.replace(_resize(rewrite, x, scales, "ceil"))
    else:
        one = Constant(torch.tensor(1.0, dtype=torch.float32))
        shrunk = _resize(rewrite, x, rewrite.add("Min", scales, one), "ceil")
        rewrite.replace(_resize(rewrite, shrunk, rewrite.add("Max", scales, one), "floor"))


@downgrade("Resize", before=13)
def _fill_required_inputs(node: ir.Node) -> None:
    for index in (1, 2):
        if input_at(node, index) is None:
            set_input(node, index, Constant(torch.empty(0, dtype=torch.float32)))
