"""Dropout as nn.Dropout, where train() alone decides whether it drops."""

import onnx_ir as ir

from ...ir_tools.editing import STOCK, Rewrite, element_type, input_at, literal
from ...ops.dtypes import STANDARD_FLOATS
from .recognition import layer_rule


@layer_rule("Dropout")
def _dropout(node: ir.Node) -> None:
    data, ratio, training_mode = (input_at(node, index) for index in range(3))
    p = 0.5 if ratio is None else literal(ratio)
    follows_module = training_mode is None or literal(training_mode) is False
    is_plain = not node.attributes and len(node.outputs) == 1
    is_computable = element_type(data) in (0, *STANDARD_FLOATS)
    if follows_module and is_plain and is_computable and isinstance(p, float) and 0 <= p < 1:
        rewrite = Rewrite(node)
        rewrite.replace(rewrite.add("Dropout", data, domain=STOCK, p=p))
