"""Until opset 24, Attention broadcast a mask of one column, which it now pads."""

import onnx_ir as ir

from ..ir_tools.editing import Constant, Rewrite, input_at, set_input
from .upgrade import adapter


@adapter("Attention", before=24)
def _broadcast_the_mask(node: ir.Node) -> None:
    if (mask := input_at(node, 3)) is not None:
        set_input(node, 3, spread_over_keys(Rewrite(node), mask, node.inputs[1], input_at(node, 4)))


def spread_over_keys(
    rewrite: Rewrite, mask: ir.Value, keys: ir.Value | None, past: ir.Value | None = None
) -> ir.Value:
    """The mask with a column for each key. A view, and no node at all if it surely has them."""
    if isinstance(mask, Constant) and mask.data.shape[-1:] != (1,):
        return mask
    length = rewrite.add("Shape", keys, start=-2, end=-1)
    if past is not None:
        length = rewrite.add("Add", length, rewrite.add("Shape", past, start=-2, end=-1))
    return rewrite.add("Expand", mask, length)
