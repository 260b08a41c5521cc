"""At opset 1, Cast named its type in words. CastLike came at opset 15."""

import onnx_ir as ir

from ..ir_tools.editing import (
    Rewrite,
    attribute,
    element_type,
    set_attribute,
)
from .downgrade import Inexpressible, downgrade
from .upgrade import adapter


@adapter("Cast", before=6)
def _number_the_type(node: ir.Node) -> None:
    set_attribute(node, "to", int(ir.DataType[attribute(node, "to")]))


@downgrade("CastLike", before=15)
def _name_the_type(node: ir.Node) -> None:
    to = element_type(node.inputs[1])
    if not to:
        raise Inexpressible("the type to cast to is not known")
    rewrite, attributes = Rewrite(node), {k: a.value for k, a in node.attributes.items()}
    rewrite.replace(rewrite.add("Cast", node.inputs[0], to=to, **attributes))
