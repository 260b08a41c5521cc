"""Defaults that the signal operators had before."""

import onnx_ir as ir

from ..ir_tools.editing import attribute, set_attribute
from .upgrade import adapter


@adapter("DFT", before=20)
def _write_out_axis(node: ir.Node) -> None:
    set_attribute(node, "axis", attribute(node, "axis", 1))


@adapter("HammingWindow", before=29)
def _write_out_coefficients(node: ir.Node) -> None:
    set_attribute(node, "alpha", 25 / 46)
    set_attribute(node, "beta", 21 / 46)
