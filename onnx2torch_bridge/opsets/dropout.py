"""Dropout's `is_test` before opset 7, its float mask before 10, and its inputs before 12."""

import onnx_ir as ir
import torch

from ..ir_tools.editing import (
    Constant,
    Rewrite,
    attribute,
    input_at,
    literal,
    set_input,
)
from .downgrade import downgrade
from .upgrade import adapter


@adapter("Dropout", before=7)
def _train_unless_is_test(node: ir.Node) -> None:
    if not attribute(node, "is_test", 0):
        set_input(node, 2, Constant(torch.tensor(True)))
    node.attributes.pop("is_test", None)


@adapter("Dropout", before=10)
def _mask_like_the_data(node: ir.Node) -> None:
    if len(node.outputs) > 1 and node.outputs[1].uses():
        rewrite, data = Rewrite(node), node.inputs[0]
        ratio = Constant(torch.tensor(attribute(node, "ratio", 0.5), dtype=torch.float32))
        dropout = rewrite.add_node("Dropout", [data, ratio, input_at(node, 2)], {}, outputs=2)
        rewrite.replace(dropout.outputs[0], rewrite.add("CastLike", dropout.outputs[1], data))


@downgrade("Dropout", before=12)
def _drop_inference_mode(node: ir.Node) -> None:
    if literal(input_at(node, 2)) is False:
        set_input(node, 2, None)
