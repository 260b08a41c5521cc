"""Keeps onnxruntime's 8-bit products exact.

On an x86 CPU without VNNI, it clips each sum of two uint8 x int8 products to 16 bits. Its
uint8 x uint8 kernels do not, and adding 128 to a weight and to its zero point changes no result.
"""

import uuid
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from ..ir_tools.cleanup import remove_unused_nodes
from ..ir_tools.editing import element_type, input_at, walk
from .sessions import open_session


class _Slots(NamedTuple):
    weight: int
    weight_zero: int
    data_zero: int | None
    """None where the operator quantises its data itself, to uint8."""


_PRODUCTS = {
    "QLinearConv": _Slots(weight=3, weight_zero=5, data_zero=2),
    "QLinearMatMul": _Slots(weight=3, weight_zero=5, data_zero=2),
    "QGemm": _Slots(weight=3, weight_zero=5, data_zero=2),
    "ConvInteger": _Slots(weight=1, weight_zero=3, data_zero=2),
    "MatMulInteger": _Slots(weight=1, weight_zero=3, data_zero=2),
    "MatMulIntegerToFloat": _Slots(weight=1, weight_zero=5, data_zero=4),
    "QAttention": _Slots(weight=1, weight_zero=7, data_zero=6),
    "DynamicQuantizeMatMul": _Slots(weight=1, weight_zero=3, data_zero=None),
}


@cache
def saturates_here() -> bool:
    probe = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 21]>
        probe (uint8[1, 2] a, int8[2, 1] b) => (int32[1, 1] y) { y = MatMulInteger(a, b) }"""
    )
    feeds = {"a": np.full((1, 2), 255, np.uint8), "b": np.full((2, 1), 127, np.int8)}
    return bool(open_session(probe).run(None, feeds)[0].item() != 2 * 255 * 127)


def saturating_nodes(graph: ir.Graph) -> list[ir.Node]:
    nodes = [node for node in walk(graph) if node.op_type in _PRODUCTS and _has_mixed_signs(node)]
    return nodes if nodes and saturates_here() else []


def avoid_saturation(graph: ir.Graph) -> None:
    nodes = saturating_nodes(graph)
    for node in nodes:
        slots = _PRODUCTS[node.op_type]
        node.resize_inputs(max(len(node.inputs), slots.weight_zero + 1))
        for slot in (slots.weight, slots.weight_zero):
            signed = _constant(node.inputs[slot])
            values = np.zeros((), np.int8) if signed is None else signed.numpy()
            unsigned = ir.tensor(np.asarray(values.view(np.uint8) ^ 128), name=uuid.uuid4().hex)
            value = ir.Value(name=unsigned.name, const_value=unsigned)
            graph.register_initializer(value)
            node.replace_input_with(slot, value)
    if nodes:
        remove_unused_nodes(graph)


def _has_mixed_signs(node: ir.Node) -> bool:
    """Whether it multiplies uint8 data by constant int8 weights."""
    slots = _PRODUCTS[node.op_type]
    weight, zero = _constant(input_at(node, slots.weight)), input_at(node, slots.weight_zero)
    if weight is None or weight.dtype != ir.DataType.INT8:
        return False
    if zero is not None and _constant(zero) is None:
        return False
    return slots.data_zero is None or any(
        _is_unsigned(input_at(node, slot)) for slot in (0, slots.data_zero)
    )


def _is_unsigned(value: ir.Value | None) -> bool:
    if (tensor := _constant(value)) is not None:
        return tensor.dtype == ir.DataType.UINT8
    producer = None if value is None else value.producer()
    if producer is not None and producer.op_type == "DynamicQuantizeLinear":
        return True
    return element_type(value) == ir.DataType.UINT8


def _constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    return None if value is None else ir.convenience.get_const_tensor(value)
