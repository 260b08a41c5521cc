"""The graph that rewrites work on, and the means to edit it.

It is an fx.Graph of `call_function` nodes. A target is a wrapper, a stock layer, a Kernel or a
function on sizes, and a constant stands in `args` as the tensor itself. What the user added or
hooked is `Foreign`, and matches no rewrite.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, fx

from ..module.origin import ORIGIN
from ..ops.nn.convolution import row_major
from .replay.listing import mapped

STRETCH = "stretch"
"""The key in `meta` of how many Foreign nodes ran earlier. Any of them may write to its inputs."""


class Kernel:
    """A callable that a rewrite puts in the graph. It must pickle.

    It may choose what to call by its inputs' shapes, types and strides, but never by their values.
    For a shape that recurs only its torch calls are replayed, so the choice costs nothing.
    """

    fresh: ClassVar[bool] = True
    """Whether its results share memory with nothing else, so that a later step may write there."""
    reads_data: ClassVar[bool] = False
    compiles_itself = False
    """If so, its segment is never compiled as a whole. It may compile code of its own."""


def channels_first(x: Tensor) -> Tensor:
    """Contiguous, on axes of size 1 too, whose strides can pass for channels-last."""
    x = x.contiguous()
    return row_major(x) if x.ndim > 2 and x.stride(1) == 1 else x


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
            if stand_in is not arg and not arg.is_contiguous() and stand_in._version:
                arg.copy_(stand_in)
        return result


def calls(value: Any, *classes: type) -> bool:
    """Whether this is a node whose target has exactly one of these classes."""
    return isinstance(value, fx.Node) and type(value.target) in classes


def nodes_calling(graph: fx.Graph, *classes: type) -> Iterator[Any]:
    """In order. The caller may edit the graph meanwhile."""
    return (node for node in graph.nodes if type(node.target) in classes)


def is_foreign(node: fx.Node) -> bool:
    return isinstance(node.target, Foreign) or getattr(node.target, "holds_foreign", False)


def is_repeatable(node: fx.Node) -> bool:
    """Whether the same inputs always give the same result, and nothing else happens."""
    is_random = getattr(node.target, "random", False)
    return node.op == "call_function" and not is_random and not is_foreign(node)


def is_size_query(node: fx.Node) -> bool:
    return node.target is getattr and str(node.args[1]) == "shape"


def only_user(node: fx.Node) -> Any:
    """The one node that takes this value, if it takes it once and no Foreign runs in between."""
    if len(node.users) != 1:
        return None
    (user,) = node.users
    is_taken_once = sum(arg is node for arg in user.args) == 1
    return user if is_taken_once and user.meta[STRETCH] == node.meta[STRETCH] else None


def other_operand(node: fx.Node, operand: Any) -> Any:
    return node.args[1] if node.args[0] is operand else node.args[0]


def insert(before: fx.Node, target: Callable[..., Any], *args: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.create_node("call_function", target, args, name="step")
    node.meta.update({key: before.meta[key] for key in (ORIGIN, STRETCH) if key in before.meta})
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
    for user in list(node.users):
        user.args = mapped(lambda arg: value if arg is node else arg, user.args)
        user.kwargs = mapped(lambda arg: value if arg is node else arg, user.kwargs)
    _remove_unused([node])


def _remove_unused(nodes: list[fx.Node]) -> None:
    while nodes:
        node = nodes.pop()
        if not node.users and not node._erased and is_repeatable(node):
            nodes += node.all_input_nodes
            node.graph.erase_node(node)
