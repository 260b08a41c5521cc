"""Recognises the float constants that are stored like weights, but were never learned."""

import re

import onnx_ir as ir

from ..ir_tools.editing import Constant, convention_of, input_at, is_op

# Simplifiers turn Constant nodes into initializers, under the name of the node's output.
_WAS_A_NODE = re.compile(r"/Constant(OfShape)?(_\d+)?_output_0$")
# ONNX does not tell buffers from parameters, so the end of a name is all that is left of it.
_NAMED_AS_BUFFER = re.compile(
    r"(^|[._/])(mask|anchors?|anchor_grid|priors|window(_sum)?|basis|buffer|inv_freq|freqs_cis"
    r"|(cos|sin)(_cached?)?|mean|std|eps(ilon)?)$"
)


def is_known_table(constant: Constant) -> bool:
    name = constant.name or ""
    if _WAS_A_NODE.search(name) or _NAMED_AS_BUFFER.search(name):
        return True
    if any(_rescales_integers(use.node) for use in constant.uses()):
        return True
    is_state = _is_initial_state(constant) and not constant.tensor.is_meta
    return is_state and not constant.tensor.any()  # A state that was learned is not zero.


def _rescales_integers(node: ir.Node) -> bool:
    return is_op(node, "Mul") and any(map(_is_quantisation_step, node.inputs))


def _is_quantisation_step(value: ir.Value | None) -> bool:
    """Whether it is the scale of a dynamic quantisation, or an integer product as floats."""
    node = value.producer() if value else None
    if node is None:
        return False
    if is_op(node, "Cast"):
        source = input_at(node, 0)
        product = source.producer() if source else None
        return product is not None and is_op(product, "MatMulInteger", "ConvInteger")
    return is_op(node, "DynamicQuantizeLinear")


def _is_initial_state(value: ir.Value) -> bool:
    pending = list(value.uses())
    while pending:
        node, index = pending.pop()
        takes = convention_of(node)
        if takes and takes.input_names[index : index + 1] in (("initial_h",), ("initial_c",)):
            return True
        if index == 0 and is_op(node, "Expand", "Tile", "Slice"):
            pending.extend(node.outputs[0].uses())
    return False
