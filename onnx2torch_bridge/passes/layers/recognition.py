"""The tables of layer rules, and the passes that apply them."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeGuard

import numpy as np
import onnx_ir as ir

from ...ir_tools.cleanup import remove_unused_nodes
from ...ir_tools.editing import STOCK, Constant, Rewrite, element_type, is_custom, walk
from ...ops.dtypes import STANDARD_FLOATS
from ...ops.registry import import_families
from ..scopes import scope_of

Rule = Callable[[ir.Node], None]

CLAIM = "claim"
"""The key in a layer's `meta` of its path, if its weights are not called `weight` and `bias`."""

_RULES: dict[tuple[str, str], Rule] = {}
_SCOPED_RULES: dict[tuple[str, str], Rule] = {}


def layer_rule(*op_types: str, domain: str = "", scoped: bool = False) -> Callable[[Rule], Rule]:
    """A rule replaces its node with one of the STOCK domain, or leaves it to its wrapper.

    It must leave alone any node that is malformed, so that the wrapper can refuse it. A `scoped`
    rule runs in `refine`, where scopes are known and it is settled which weights train.
    """

    def register(rule: Rule) -> Rule:
        (_SCOPED_RULES if scoped else _RULES).update({(domain, name): rule for name in op_types})
        return rule

    return register


@cache
def _import_rules() -> None:
    import_families(__file__, __package__)


def _apply(rules: dict[tuple[str, str], Rule], graph: ir.Graph) -> None:
    _import_rules()
    for node in walk(graph):
        if (rule := rules.get((node.domain, node.op_type))) and not is_custom(node):
            rule(node)


def recognise_layers(graph: ir.Graph) -> None:
    _apply(_RULES, graph)
    for node in walk(graph):
        if node.domain == STOCK:
            for value in node.inputs[1:3]:
                if isinstance(value, Constant):
                    value.trainable = value.is_state = True


def recognise_scoped_layers(graph: ir.Graph) -> None:
    _apply(_SCOPED_RULES, graph)
    remove_unused_nodes(graph)


def is_weight(value: ir.Value | None, rank: int | None = None) -> TypeGuard[Constant]:
    if not isinstance(value, Constant) or not value.may_be_weight:
        return False
    return rank in (None, value.tensor.ndim) and value.tensor.numel() > 0


def is_float(value: ir.Value | None) -> bool:
    return element_type(value) in STANDARD_FLOATS


def are_together(first: ir.Node, second: ir.Node) -> bool:
    """Whether one module may have run both."""
    scopes = scope_of(first), scope_of(second)
    return first.graph is second.graph and (None in scopes or scopes[0] == scopes[1])


def original_class(node: ir.Node) -> str:
    """The name of the torch.nn class that ran the node, where the file tells."""
    scope = scope_of(node)
    module, _, name = (scope.classes[-1] if scope and scope.classes else "").rpartition(".")
    return name if module.startswith("torch.nn.") else ""


def as_typed(number: float) -> float:
    """The shortest decimal of a float32: 1e-05, where the file gives 9.999999747378752e-06."""
    return float(str(np.float32(number)))


def become_layer(node: ir.Node, layer: str, *inputs: ir.Value | None, **keywords: Any) -> None:
    """With no `inputs`, the layer takes the node's first."""
    rewrite = Rewrite(node)
    rewrite.replace(rewrite.add(layer, *(inputs or node.inputs[:1]), domain=STOCK, **keywords))
