"""Steps through a graph from a pattern's anchor, and puts one node in the pattern's place."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ...ir_tools.editing import Constant, Rewrite, attribute, element_type, is_op, literal, remove
from ...ops.registry import CUSTOM
from ...opsets.downgrade import Inexpressible


class Match:
    """Every step takes None and gives None where the graph differs, so steps can be chained.

    Steps stay in the anchor's graph, and pass over Casts that change nothing.
    """

    def __init__(self, anchor: ir.Node) -> None:
        self.graph = anchor.graph

    def maker(self, value: ir.Value | None, *op_types: str) -> ir.Node | None:
        """The node that makes a value, whoever else uses it."""
        value = self.source(value)
        node = None if value is None else value.producer()
        return node if self._is(node, *op_types) else None

    def private_maker(self, value: ir.Value | None, *op_types: str) -> ir.Node | None:
        """The node that makes a value for just one use."""
        node = self.maker(value, *op_types)
        return node if node is not None and len(self.uses(node.outputs[0])) == 1 else None

    def only_user(self, node: ir.Node | None, *op_types: str) -> ir.Node | None:
        uses = [] if node is None else self.uses(node.outputs[0])
        return uses[0] if len(uses) == 1 and self._is(uses[0], *op_types) else None

    def source(self, value: ir.Value | None) -> ir.Value | None:
        while value is not None and (node := value.producer()) and self._is_idle(node):
            value = node.inputs[0]
        return value

    def uses(self, value: ir.Value) -> list[ir.Node]:
        """A node for each use."""
        nodes = [user for user, _ in value.uses()]
        users = []
        while nodes:
            node = nodes.pop()
            if self._is_idle(node):
                nodes.extend(user for user, _ in node.outputs[0].uses())
            else:
                users.append(node)
        return users

    def operands(self, node: ir.Node | None) -> list[ir.Value | None]:
        """Both operands of an arithmetic node."""
        return [None, None] if node is None else [self.source(value) for value in node.inputs]

    def beside(self, node: ir.Node | None, known: ir.Node | None) -> ir.Value | None:
        """The operand of an Add or Mul that `known` does not make."""
        a, b = self.operands(node)
        made = None if known is None else known.outputs[0]
        return b if a is made else a if b is made else None

    def is_closed(self, inner: list[ir.Node | None], users: list[ir.Node]) -> bool:
        """Whether the `inner` nodes serve only each other and these `users`."""
        inside = {*inner, *users}
        return all(inside.issuperset(self.uses(node.outputs[0])) for node in inner if node)

    def _is(self, node: ir.Node | None, *op_types: str) -> bool:
        return node is not None and node.graph is self.graph and is_op(node, *op_types)

    def _is_idle(self, node: ir.Node) -> bool:
        return self._is(node, "Cast") and attribute(node, "to") == element_type(node.inputs[0]) != 0


def number(value: ir.Value | None, most_axes: int | None) -> float | None:
    """A constant of one element, unless it would add axes to an operand of rank `most_axes`."""
    if not isinstance(value, Constant) or len(value.data.shape) > (most_axes or 0):
        return None
    if literal(value) is None or value.tensor.numel() != 1:
        return None
    return float(value.tensor.item())


def is_overridden(op_type: str) -> bool:
    """A user's class for an operator is meant for the nodes that the file has of it."""
    return ("", op_type) in CUSTOM


def replace(last: ir.Node, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Node:
    """Replaces a pattern's last node, and takes out those that only it needed."""
    rewrite, pending = Rewrite(last), list(last.inputs)
    fused = rewrite.add_node(op_type, inputs, attributes)
    rewrite.replace(*fused.outputs)
    while pending:
        value = pending.pop()
        node = None if value is None else value.producer()
        if node and node.graph is not None and not any(each.uses() for each in node.outputs):
            pending.extend(node.inputs)
            remove(node)
    return fused


def permuted(rewrite: Rewrite, x: ir.Value | None, perm: Sequence[int]) -> ir.Value:
    """Transposes x, by changing the Transpose that is already there if there is one."""
    unmoved = list(range(len(perm)))
    if transpose := Match(rewrite.node).maker(x, "Transpose"):
        before = attribute(transpose, "perm", unmoved[::-1])
        x, perm = transpose.inputs[0], [before[axis] for axis in perm]
    assert x is not None
    if list(perm) == unmoved:
        return x
    result = rewrite.add("Transpose", x, perm=perm)
    result.type, result.shape = (
        x.type,
        ir.Shape([x.shape[axis] if x.shape else None for axis in perm]),
    )
    return result


def float_type(node: ir.Node) -> int:
    """The type for the constants of a node's decomposition."""
    kind = next(filter(None, map(element_type, (*node.inputs, *node.outputs))), 0)
    if not kind:
        raise Inexpressible("its element type is not known")
    return kind


def follow_with(
    value: ir.Value, op_type: str, *operands: ir.Value | None, domain: str = "", **attributes: Any
) -> ir.Node:
    """Puts a node between a value and all its users."""
    maker = value.producer()
    assert maker is not None
    node = Rewrite(maker).add_node(op_type, [None, *operands], attributes, domain=domain)
    result = node.outputs[0]
    result.name, result.type, result.shape = value.name, value.type, value.shape
    value.replace_all_uses_with(result)
    node.replace_input_with(0, value)
    maker.append(node)
    return node
