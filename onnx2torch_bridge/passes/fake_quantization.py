"""Joins QuantizeLinear and DequantizeLinear, since no gradient can cross the integers between."""

import onnx_ir as ir
import torch

from ..ir_tools.editing import Constant, Rewrite, attribute, input_at, is_op, walk
from ..ops.base import BRIDGE, MICROSOFT


def join_quantization_pairs(graph: ir.Graph) -> None:
    """Leaves the QuantizeLinear in place, for its other users."""
    joined: dict[tuple[ir.Node, ir.Graph | None, int | None], ir.Value] = {}
    for node in walk(graph):
        quantize = _undone_by(node)
        if quantize is None:
            continue
        dtype = attribute(node, "output_dtype")
        key = (quantize, node.graph, dtype)
        rewrite = Rewrite(node)
        if key not in joined:
            attributes = {name: given.value for name, given in quantize.attributes.items()}
            attributes.update(dequantized_dtype=dtype, pair_domain=node.domain or None)
            pair = rewrite.add_node("FakeQuantize", quantize.inputs, attributes, domain=BRIDGE)
            joined[key] = pair.outputs[0]
        rewrite.replace(joined[key])


def _undone_by(node: ir.Node) -> ir.Node | None:
    """The QuantizeLinear that this node dequantizes with the same scale, zero point and axis."""
    domain = MICROSOFT if node.domain == MICROSOFT else ""
    if not is_op(node, "DequantizeLinear", domain=domain):
        return None
    levels = input_at(node, 0)
    quantize = levels.producer() if levels else None
    if quantize is None or not is_op(quantize, "QuantizeLinear", domain=domain):
        return None
    if not node.attributes.keys() <= {"axis", "block_size", "output_dtype"}:
        return None
    if not all(_is_same(input_at(node, index), input_at(quantize, index)) for index in (1, 2)):
        return None
    return quantize if _granularity(node) == _granularity(quantize) else None


def _granularity(node: ir.Node) -> tuple[int, int] | None:
    """None for one scale, where the axis means nothing."""
    scale = input_at(node, 1)
    if scale is not None and scale.shape is not None and tuple(scale.shape) in ((), (1,)):
        return None
    axis, x = attribute(node, "axis", 1), node.inputs[0]
    if axis < 0 and x is not None and x.shape is not None:
        axis += len(x.shape)
    return axis, attribute(node, "block_size", 0)


def _is_same(a: ir.Value | None, b: ir.Value | None) -> bool:
    if a is b or not (isinstance(a, Constant) and isinstance(b, Constant)):
        return a is b
    if a.element_type != b.element_type or a.is_state or b.is_state:
        return False
    if a.tensor.is_meta or b.tensor.is_meta:
        return False
    return torch.equal(a.tensor.double(), b.tensor.double())
