"""The graph that rewrites work on, and the means to edit it.

It is an fx.Graph of `call_function` nodes. A target is a wrapper, a stock layer, a Kernel or a
function on sizes, and a constant stands in `args` as the tensor itself. What the user added or
hooked is `Foreign`, and lies outside every Region.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeGuard

import torch
from torch import Tensor, fx, nn

from ..module.origin import ORIGIN
from ..ops.attention.group_query_attention import GroupQueryAttention
from ..ops.base import Op
from ..ops.nn.pooling import GlobalAveragePool, Pool
from ..ops.registry import convention
from .backends.private import may_have_been_written
from .kernels.base import channels_first
from .options import Options
from .replay.listing import mapped
from .value_types import TYPE


class Region(fx.Graph):
    """Steps between which no foreign code runs, so that no value changes once it is made."""

    options: Options
    decisive_results: list[bool]
    """For each result, whether it is among the whole graph's `decisive_values`."""


class Foreign:
    """Code of which nothing is known. It runs on every call, and gets contiguous tensors."""

    def __init__(self, function: Callable[..., Any] | str) -> None:
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.inference_mode(False), torch.no_grad():  # So that the copies count writes.
            given = [channels_first(arg) if isinstance(arg, Tensor) else arg for arg in args]
        if isinstance(self.function, str):
            result = getattr(given[0], self.function)(*given[1:], **kwargs)
        else:
            result = self.function(*given, **kwargs)
        for arg, stand_in in zip(args, given, strict=True):
            if stand_in is not arg and not arg.is_contiguous() and may_have_been_written(stand_in):
                arg.copy_(stand_in)
        return result


def calls(value: Any, *classes: type) -> bool:
    """Whether this is a node whose target has exactly one of these classes."""
    return isinstance(value, fx.Node) and type(value.target) in classes


def nodes_calling(graph: fx.Graph, *classes: type) -> Iterator[Any]:
    """In order. The caller may edit the graph meanwhile."""
    return (node for node in graph.nodes if type(node.target) in classes)


def has_trait(value: Any, trait: str) -> bool:
    """Whether this is a node whose wrapper or kernel declares the trait."""
    return isinstance(value, fx.Node) and getattr(value.target, trait, False)


def is_fresh(value: Any) -> bool:
    """Whether it is a node whose result no other live value shares memory with."""
    step = value.target if isinstance(value, fx.Node) else None
    is_stock_layer = isinstance(step, nn.Module) and not isinstance(step, Op)
    return has_trait(value, "fresh") or is_stock_layer or step is torch.clone


def is_pool(node: Any) -> bool:
    """Whether it pools each image alone. MaxPool's indices count through the batch."""
    step = node.target
    return isinstance(step, Pool | GlobalAveragePool) and getattr(step, "outputs", 1) == 1


def moved_inputs(node: Any) -> tuple[Any, ...]:
    """The inputs whose elements it copies, if that is all it does."""
    if not (has_trait(node, "moves_elements") or node.target is operator.getitem):
        return ()
    cls: Any = type(node.target)
    is_variadic = issubclass(cls, Op) and convention(cls).variadic
    return tuple(node.args if is_variadic else node.args[:1])


def decisive_values(graph: fx.Graph, known: Iterable[Any] = ()) -> set[fx.Node]:
    """What a size, a branch, a decoder's cache or one of the `known` values depends on.

    Rounding there would change more than last digits: a cache carries it into every later token.
    """
    found = {value for value in known if isinstance(value, fx.Node)}
    for node in reversed(graph.nodes):
        fills_cache = isinstance(getattr(node.target, "plain", node.target), GroupQueryAttention)
        if node in found or fills_cache or has_trait(node, "reads_data"):
            found.update(() if is_size_query(node) else node.all_input_nodes)
    return found


def is_constant(value: Any, *dtypes: torch.dtype) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.dtype in dtypes and value.is_cpu


def padded(args: tuple[Any, ...], count: int) -> tuple[Any, ...]:
    """With None for the optional inputs that were left off the end."""
    return (*args, *(None,) * (count - len(args)))


def is_foreign(node: fx.Node) -> bool:
    return isinstance(node.target, Foreign) or has_trait(node, "holds_foreign")


def is_repeatable(node: fx.Node) -> bool:
    """Whether the same inputs always give the same result, and nothing else happens."""
    return node.op == "call_function" and not has_trait(node, "random") and not is_foreign(node)


def is_size_query(node: fx.Node) -> bool:
    return node.target is getattr and str(node.args[1]) == "shape"


def only_user(node: fx.Node) -> Any:
    """The one node that takes this value, if it takes it once."""
    if len(node.users) != 1:
        return None
    (user,) = node.users
    return user if sum(arg is node for arg in user.args) == 1 else None


def other_operand(node: fx.Node, operand: Any) -> Any:
    return node.args[1] if node.args[0] is operand else node.args[0]


def insert(before: fx.Node, target: Callable[..., Any], *args: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.create_node("call_function", target, args, name="step")
    node.meta[ORIGIN] = before.meta.get(ORIGIN)
    return node


def insert_item(before: fx.Node, source: fx.Node, index: int) -> fx.Node:
    return insert(before, operator.getitem, source, index)


def become(node: fx.Node, target: Callable[..., Any], *args: Any) -> None:
    """Makes a node compute the same value in another way."""
    former = node.all_input_nodes
    node.target, node.args = target, args
    _remove_unused(former)


def replace(node: fx.Node, value: Any) -> None:
    """Gives the node's users another node, or a constant, and removes it."""
    if isinstance(value, fx.Node) and TYPE in node.meta:
        value.meta[TYPE] = node.meta[TYPE]
    for user in list(node.users):
        user.args = mapped(lambda arg: value if arg is node else arg, user.args)
        user.kwargs = mapped(lambda arg: value if arg is node else arg, user.kwargs)
    _remove_unused([node])


def _remove_unused(nodes: list[Any]) -> None:
    while nodes:
        node = nodes.pop()
        if not node.users and node.target is not None and is_repeatable(node):
            nodes += node.all_input_nodes
            node.graph.erase_node(node)
            node.target = None  # Whoever still holds it finds that it calls nothing.
