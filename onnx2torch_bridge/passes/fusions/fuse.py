"""The tables of fusions and decompositions, and the passes that apply them."""

from collections.abc import Callable
from functools import cache

import onnx_ir as ir

from ...ir_tools.cleanup import remove_unused_nodes
from ...ir_tools.editing import is_op, source_op_type, walk
from ...ir_tools.schemas import schema_at
from ...ops.base import BRIDGE
from ...ops.registry import import_families
from ...opsets.downgrade import blaming
from ...opsets.softmax import drop_needless_flattening

Rule = Callable[[ir.Node], None]

_FUSIONS: dict[str, list[Rule]] = {}
_LATE_FUSIONS: dict[str, list[Rule]] = {}
_DECOMPOSITIONS: dict[str, Rule] = {}
_UNFUSINGS: dict[str, Rule] = {}


def fusion(*anchors: str, late: bool = False) -> Callable[[Rule], Rule]:
    """Registers a rule that is given each node of these operators: the rarest of its pattern.

    A `late` rule runs after all others, since its pattern may be part of a larger one. Types and
    ranks are known where they can be. A size that is not a number may be any, 1 included.
    """

    def register(rule: Rule) -> Rule:
        for anchor in anchors:
            (_LATE_FUSIONS if late else _FUSIONS).setdefault(anchor, []).append(rule)
        return rule

    return register


def decomposition(*op_types: str, always: bool = False) -> Callable[[Rule], Rule]:
    """Registers how export replaces a node, at an opset that lacks its operator.

    With `always`, it replaces just the nodes that fusion made, at every opset. That is for
    operators of our own, and for standard ones that fusion uses beyond their specification. It
    happens before types are inferred, so only the type of the result is known.
    """

    def register(rule: Rule) -> Rule:
        (_UNFUSINGS if always else _DECOMPOSITIONS).update(dict.fromkeys(op_types, rule))
        return rule

    return register


@cache
def _import_rules() -> None:
    import_families(__file__, __package__)


def fuse(graph: ir.Graph) -> None:
    _import_rules()
    drop_needless_flattening(graph)
    remove_unused_nodes(graph)  # They would count as other users of a pattern's values.
    for rules in (_FUSIONS, _LATE_FUSIONS):
        for anchor in [node for node in walk(graph) if is_op(node, *rules)]:
            for rule in rules[anchor.op_type]:
                if anchor.graph is not None:
                    rule(anchor)


def is_always_decomposed(domain: str, op_type: str, source_type: str) -> bool:
    """`source_type` is the operator that the file had in the node's place."""
    _import_rules()
    was_fused = domain == BRIDGE or (not domain and source_type != op_type)
    return was_fused and op_type in _UNFUSINGS


def unfuse(graph: ir.Graph) -> None:
    """Applies the decompositions that hold at every opset."""
    for node in walk(graph):
        if is_always_decomposed(node.domain, node.op_type, source_op_type(node)):
            with blaming(node):
                _UNFUSINGS[node.op_type](node)


def decompose(graph: ir.Graph, opset: int) -> None:
    """Applies the decompositions of the operators that an opset lacks."""
    _import_rules()
    for node in walk(graph):
        rule = None if node.domain else _DECOMPOSITIONS.get(node.op_type)
        if rule and not schema_at("", node.op_type, opset):
            with blaming(node):
                rule(node)
