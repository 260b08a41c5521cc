"""The table of layer rules, and the pass that applies it."""

from collections.abc import Callable
from functools import cache
from typing import TypeGuard

import onnx_ir as ir

from ...ir_tools.editing import STOCK, Constant, is_op, walk
from ...ops.registry import import_families

Rule = Callable[[ir.Node], None]

_RULES: dict[str, Rule] = {}


def layer_rule(*op_types: str) -> Callable[[Rule], Rule]:
    """A rule replaces its node with one of the STOCK domain, or leaves it to its wrapper.

    It must leave alone any node that is malformed, so that the wrapper can refuse it.
    """

    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(op_types, rule))
        return rule

    return register


@cache
def _rules() -> dict[str, Rule]:
    import_families(__file__, __package__)
    return _RULES


def is_weight(value: ir.Value | None, rank: int | None = None) -> TypeGuard[Constant]:
    if not isinstance(value, Constant) or not value.may_be_weight:
        return False
    return rank in (None, value.tensor.ndim) and value.tensor.numel() > 0


def recognise_layers(graph: ir.Graph) -> None:
    for node in walk(graph):
        if node.op_type in _rules() and is_op(node, node.op_type):
            _rules()[node.op_type](node)
    for node in walk(graph):
        if node.domain == STOCK:
            for value in node.inputs[1:3]:
                if isinstance(value, Constant):
                    value.trainable = value.is_state = True
