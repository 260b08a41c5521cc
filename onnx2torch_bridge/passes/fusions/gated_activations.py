"""HardSwish, Mish and Swish at the opsets that lack them: each is its input times a gate."""

import onnx_ir as ir

from ...ir_tools.editing import Rewrite, attribute
from ...ir_tools.numbers import constant_of
from ...ops.dtypes import DOUBLE
from .fuse import decomposition


@decomposition("HardSwish", "Mish", "Swish")
def _times_gate(node: ir.Node) -> None:
    rewrite, x = Rewrite(node), node.inputs[0]
    if node.op_type == "HardSwish":
        gate = rewrite.add("HardSigmoid", x, alpha=1 / 6)
    elif node.op_type == "Mish":
        gate = rewrite.add("Tanh", rewrite.add("Softplus", x))
    elif (alpha := attribute(node, "alpha", 1.0)) == 1:
        gate = rewrite.add("Sigmoid", x)
    else:
        factor = rewrite.add("CastLike", constant_of(alpha, DOUBLE), x)
        gate = rewrite.add("Sigmoid", rewrite.add("Mul", x, factor))
    rewrite.replace(rewrite.add("Mul", x, gate))
