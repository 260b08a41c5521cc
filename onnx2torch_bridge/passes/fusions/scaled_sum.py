"""A mean that is written as a sum times a constant, as JAX writes it.

The mean fits float16 where the sum does not, so one node has to make both.
"""

import onnx_ir as ir

from ...ir_tools.editing import Rewrite, attribute, element_type, rank, remove
from ...ir_tools.numbers import constant_of
from ...ops import dtypes
from ...ops.base import BRIDGE
from .fuse import decomposition, fusion
from .matching import Match, number


@fusion("ReduceSum", late=True)
def fuse_scaled_sum(total: ir.Node) -> None:
    match, result = Match(total), total.outputs[0]
    product = match.only_user(total, "Mul")
    scale = number(match.beside(product, total), rank(result))
    is_direct = product is not None and result in product.inputs
    if product and is_direct and scale and abs(scale) < 1 and element_type(result) == dtypes.FLOAT:
        rewrite = Rewrite(product)
        attributes = {name: given.value for name, given in total.attributes.items()}
        rewrite.replace(
            rewrite.add("ScaledSum", *total.inputs, domain=BRIDGE, scale=scale, **attributes)
        )
        remove(total)


@decomposition("ScaledSum", always=True)
def decompose_scaled_sum(node: ir.Node) -> None:
    rewrite, (x, *axes), kind = Rewrite(node), node.inputs, element_type(node.outputs[0])
    wide = kind if kind == dtypes.DOUBLE else dtypes.FLOAT
    attributes = {name: given.value for name, given in node.attributes.items() if name != "scale"}
    x = x if wide == kind else rewrite.add("Cast", x, to=wide)
    total = rewrite.add("ReduceSum", x, *axes, **attributes)
    y = rewrite.add("Mul", total, constant_of(attribute(node, "scale"), wide))
    rewrite.replace(y if wide == kind else rewrite.add("Cast", y, to=kind))
