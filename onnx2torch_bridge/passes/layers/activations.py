"""Activations as torch.nn's layers, those that exporters decompose included."""

from math import isclose

import onnx_ir as ir

from ...ir_tools.editing import (
    Constant,
    attribute,
    element_type,
    input_at,
    is_op,
    literal,
    rank,
)
from ...ops.dtypes import DOUBLE
from .recognition import are_together, as_typed, become_layer, is_float, layer_rule

_PLAIN = {
    "Relu": "ReLU",
    "Sigmoid": "Sigmoid",
    "Tanh": "Tanh",
    "HardSwish": "Hardswish",
    "Mish": "Mish",
}


def _is_unary(node: ir.Node, *attributes: str) -> bool:
    """An unknown type will do, since the wrapper calls the same function as the layer."""
    if len(node.inputs) != 1 or len(node.outputs) != 1 or node.attributes.keys() - attributes:
        return False
    return node.inputs[0] is not None and (is_float(node.inputs[0]) or not _type_of(node))


def _type_of(node: ir.Node) -> int:
    return element_type(node.inputs[0])


def _gated(gate: ir.Node, x: ir.Value | None, layer: str) -> bool:
    """Makes a layer of `x * gate`, if one module computed both and nothing else reads the gate."""
    uses = gate.outputs[0].uses()
    if len(uses) != 1:
        return False
    ((product, index),) = uses
    if not (is_op(product, "Mul") and product.inputs[1 - index] is x):
        return False
    if is_one := are_together(gate, product):
        become_layer(product, layer, x)
    return is_one


def _is_mish(tanh: ir.Node) -> bool:
    x = tanh.inputs[0]
    softplus = x.producer() if x and len(x.uses()) == 1 else None
    if not (softplus and is_op(softplus, "Softplus") and are_together(softplus, tanh)):
        return False
    return _is_unary(softplus) and _gated(tanh, softplus.inputs[0], "Mish")


@layer_rule(*_PLAIN, scoped=True)
def _plain(node: ir.Node) -> None:
    if not _is_unary(node) or (node.op_type == "Tanh" and _is_mish(node)):
        return
    if node.op_type != "Sigmoid" or not _gated(node, node.inputs[0], "SiLU"):
        become_layer(node, _PLAIN[node.op_type])


@layer_rule("HardSigmoid", scoped=True)
def _hard_sigmoid(node: ir.Node) -> None:
    if not _is_unary(node, "alpha", "beta") or attribute(node, "beta", 0.5) != 0.5:
        return
    is_torchs = isclose(attribute(node, "alpha", 0.2), 1 / 6, rel_tol=1e-7)
    if is_torchs and not _gated(node, node.inputs[0], "Hardswish"):
        become_layer(node, "Hardsigmoid")


@layer_rule("LeakyRelu", "Elu", "Swish", scoped=True)
def _with_alpha(node: ir.Node) -> None:
    if not _is_unary(node, "alpha"):
        return
    alpha = attribute(node, "alpha", 0.01 if node.op_type == "LeakyRelu" else 1.0)
    alpha = alpha if _type_of(node) == DOUBLE else as_typed(alpha)
    if node.op_type == "LeakyRelu":
        become_layer(node, "LeakyReLU", negative_slope=alpha)
    elif node.op_type == "Elu":
        become_layer(node, "ELU", alpha=alpha)
    elif alpha == 1:
        become_layer(node, "SiLU")


@layer_rule("Gelu", scoped=True)
def _gelu(node: ir.Node) -> None:
    approximate = attribute(node, "approximate", "none")
    if _is_unary(node, "approximate") and approximate in ("none", "tanh"):
        become_layer(node, "GELU", approximate=approximate)


@layer_rule("Softmax", scoped=True)
def _softmax(node: ir.Node) -> None:
    if _is_unary(node, "axis"):
        become_layer(node, "Softmax", dim=attribute(node, "axis", -1))


@layer_rule("Clip", scoped=True)
def _relu6(node: ir.Node) -> None:
    bounds = [literal(value) for value in node.inputs[1:]]
    if bounds == [0, 6] and is_float(node.inputs[0]) and not node.attributes:
        become_layer(node, "ReLU6")


@layer_rule("PRelu", scoped=True)
def _prelu(node: ir.Node) -> None:
    slope = input_at(node, 1)
    if not (isinstance(slope, Constant) and slope.is_state):
        return
    if "by_channel" not in slope.meta:  # Its users change together, so that they stay tied.
        movable = all(index == 1 and _is_by_channel(user, slope) for user, index in slope.uses())
        slope.meta["by_channel"] = slope.moved(("reshape", (-1,))) if movable else None
    if (weight := slope.meta["by_channel"]) is not None:
        become_layer(node, "PReLU", node.inputs[0], weight, num_parameters=len(weight.tensor))


def _is_by_channel(node: ir.Node, slope: Constant) -> bool:
    x, shape = node.inputs[0], slope.tensor.shape
    if not is_op(node, "PRelu") or len(node.inputs) != 2 or node.attributes:
        return False
    if x is None or not is_float(x) or element_type(x) != slope.element_type:
        return False
    if shape.numel() == 1:
        return len(shape) <= (rank(x) or 0)
    if x.shape is None or not 0 < len(x.shape) - 1 <= len(shape) <= len(x.shape):
        return False
    # One channel would broadcast to the slope's, which the layer does not do.
    return shape[1 - len(x.shape)] == shape.numel() > 0 and x.shape[1] != 1
