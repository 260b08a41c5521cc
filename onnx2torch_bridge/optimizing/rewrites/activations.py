"""Activations, decomposed or not, as the one kernel that a layer can take in."""

from math import isclose
from typing import Any

import torch
from torch import fx

from ...ops.math.elementwise import Add, Clip, Div, Mul
from ...ops.nn import activations as ops
from ..graph import Region, become, calls, insert, nodes_calling
from ..kernels.pointwise import Activation
from ..value_types import is_scalar_for, type_of

_PLAIN = {
    ops.Relu: Activation("relu"),
    ops.Sigmoid: Activation("sigmoid"),
    ops.Tanh: Activation("tanh"),
    ops.HardSwish: Activation("hardswish"),
    ops.MicrosoftGelu: Activation("gelu", approximate="none"),
}
_RELU6 = Activation("hardtanh", (0.0, 6.0))
_GATES = {Activation("sigmoid"): "swish", Activation("hardsigmoid"): "hardswish"}


def recognise_activations(region: Region) -> None:
    for node in region.nodes:
        if activation := _activation_of(node):
            become(node, activation, node.args[0])
    for node in nodes_calling(region, Mul, Div):
        if found := _sixth(node) or _gated(node):
            become(node, Activation(found[0]), found[1])
    for node in nodes_calling(region, ops.HardSigmoid):
        _decompose_hard_sigmoid(node)


def _decompose_hard_sigmoid(node: Any) -> None:
    """As a scale and a shift, which may fold into the layer before it, and a clamp."""
    (x,) = node.args
    if type_of(x).dtype == torch.float32:
        slope, offset = torch.tensor(
            [node.target.alpha, node.target.beta], dtype=torch.float32, device="cpu"
        )
        line = insert(node, Add(), insert(node, Mul(), x, slope), offset)
        become(node, Activation("hardtanh", (0.0, 1.0)), line)


def _activation_of(node: Any) -> Activation | None:
    op = node.target
    if calls(node, ops.Gelu):
        return Activation("gelu", approximate=op.approximate)
    if calls(node, ops.LeakyRelu):
        return Activation("leaky_relu", (op.alpha,))
    if calls(node, ops.Swish) and op.alpha == 1:
        return Activation("swish")
    # Files hold a sixth to six digits or more.
    if calls(node, ops.HardSigmoid) and op.beta == 0.5 and isclose(op.alpha, 1 / 6, rel_tol=3e-6):
        return Activation("hardsigmoid")
    if calls(node, Clip) and len(node.args) == 3:
        low, high = node.args[1:]
        if isinstance(low, float) and isinstance(high, float) and -6e4 < low < high < 6e4:
            return Activation("hardtanh", (low, high))
    return _PLAIN.get(type(op))


def _sixth(node: Any) -> tuple[str, Any] | None:
    """relu6(x + 3) / 6, and x * relu6(x + 3) / 6."""
    if calls(node, Div):
        source = node.args[0] if _is_number(node.args[1], 6, node.args[0]) else None
    else:
        source = _beside(node, 1 / 6)
    if (x := _shifted_and_clipped(source)) is not None:
        return "hardsigmoid", x
    for x, gate in _operands(source, Mul):
        if isinstance(x, fx.Node) and _shifted_and_clipped(gate) is x:
            return "hardswish", x
    return None


def _gated(node: Any) -> tuple[str, Any] | None:
    """x * sigmoid(x), and x * hardsigmoid(x)."""
    for x, gate in _operands(node, Mul):
        if calls(gate, Activation) and gate.target in _GATES and gate.args[0] is x:
            return _GATES[gate.target], x
    return None


def _shifted_and_clipped(node: Any) -> Any:
    if calls(node, Activation) and node.target == _RELU6 and calls(node.args[0], Add):
        return _beside(node.args[0], 3)
    return None


def _operands(node: Any, cls: type) -> list[tuple[Any, ...]]:
    return [node.args, node.args[::-1]] if calls(node, cls) else []


def _beside(node: Any, number: float) -> Any:
    """The operand that is combined with this number."""
    pairs = _operands(node, type(node.target))
    return next((x for x, other in pairs if _is_number(other, number, x)), None)


def _is_number(value: Any, number: float, partner: Any) -> bool:
    return (
        isinstance(partner, fx.Node)
        and is_scalar_for(value, partner)
        and isclose(value.item(), number, rel_tol=1e-6)
    )
