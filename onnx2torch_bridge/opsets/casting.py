"""At opset 1, Cast named its type in words."""

import onnx_ir as ir

from ..ir_tools.editing import attribute, set_attribute
from .upgrade import adapter


@adapter("Cast", before=6)
def _number_the_type(node: ir.Node) -> None:
    set_attribute(node, "to", int(ir.DataType[attribute(node, "to")]))
