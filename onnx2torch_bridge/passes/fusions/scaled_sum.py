"""A mean that is spelled as a sum times a constant, as JAX writes it.

The mean fits float16 where the sum does not, so one node has to make both.
"""

import onnx_ir as ir

from ...ir_tools.editing import Rewrite, element_type, rank, remove
from ...ops import dtypes
from ...ops.base import BRIDGE
from .matching import Match, number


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
