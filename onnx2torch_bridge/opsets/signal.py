"""Defaults that the signal operators had before."""

import onnx_ir as ir

from ..ir_tools.editing import (
    attribute,
    input_at,
    set_attribute,
    set_input,
)
from .downgrade import Inexpressible, downgrade, is_default
from .upgrade import adapter


@adapter("DFT", before=20)
def _write_out_axis(node: ir.Node) -> None:
    set_attribute(node, "axis", attribute(node, "axis", 1))


@adapter("HammingWindow", before=29)
def _write_out_coefficients(node: ir.Node) -> None:
    set_attribute(node, "alpha", 25 / 46)
    set_attribute(node, "beta", 21 / 46)


@downgrade("DFT", before=20)
def _give_the_default_axis(node: ir.Node) -> None:
    if input_at(node, 2) is None:
        set_input(node, 2, -2)


@downgrade("HammingWindow", before=29)
def _require_the_old_coefficients(node: ir.Node) -> None:
    for name, old in (("alpha", 25 / 46), ("beta", 21 / 46)):
        if not is_default(attribute(node, name), old):
            raise Inexpressible(f"its {name} is fixed at {old:.6f}")
        del node.attributes[name]
