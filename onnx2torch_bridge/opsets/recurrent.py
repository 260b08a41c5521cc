"""The recurrent operators before opset 7."""

import onnx_ir as ir

from ..ir_tools.editing import attribute
from .upgrade import adapter


@adapter("RNN", "GRU", "LSTM", before=7)
def _drop_output_sequence(node: ir.Node) -> None:
    # It only said whether the output Y might be left out.
    node.attributes.pop("output_sequence", None)


@adapter("GRU", before=3)
def _correct_default_direction(node: ir.Node) -> None:
    if attribute(node, "direction") == "foward":  # So the first schema spells it.
        del node.attributes["direction"]
