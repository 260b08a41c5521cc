"""The first LabelEncoder mapped both ways between a list of strings and their positions."""

import onnx_ir as ir

from ..ir_tools.editing import Rewrite, attribute
from ..ops.base import ML
from .upgrade import adapter


@adapter("LabelEncoder", before=2, domain=ML)
def _map_categories(node: ir.Node) -> None:
    classes = list(attribute(node, "classes_strings", ()))
    rewrite = Rewrite(node)
    mapped = rewrite.add(
        "CategoryMapper",
        node.inputs[0],
        domain=ML,
        cats_strings=classes or None,
        cats_int64s=list(range(len(classes))) or None,
        default_int64=attribute(node, "default_int64"),
        default_string=attribute(node, "default_string"),
    )
    rewrite.replace(mapped)
