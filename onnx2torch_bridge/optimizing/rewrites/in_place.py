"""Lets a step write over an intermediate result that nothing will read again."""

from dataclasses import replace as changed
from typing import Any

from ...ops.math.elementwise import Add, Div, Mul, Sub
from ..graph import Region, calls, is_fresh, is_size_query
from ..kernels.convolution import Convolution
from ..kernels.int8_layers import DynamicLinear
from ..kernels.pointwise import Activation, Overwriting

_METHODS = {Add: "add_", Sub: "sub_", Mul: "mul_", Div: "div_"}


def work_in_place(region: Region) -> None:
    order = {node: index for index, node in enumerate(region.nodes)}

    def is_spent(value: Any, by: Any) -> bool:
        """Every other user has run, and has kept neither the value nor a view of it."""
        if not is_fresh(value) or sum(arg is value for arg in by.args) > 1:
            return False
        others = [user for user in value.users if user is not by and not is_size_query(user)]
        return all(order[user] < order[by] and is_fresh(user) for user in others)

    node: Any
    for node in order:
        if calls(node, Activation) and is_spent(node.args[0], node):
            node.target = changed(node.target, in_place=True)
        elif calls(node, Convolution) and len(node.args) == 2 and is_spent(node.args[1], node):
            node.target = changed(node.target, owns_residual=True)
        elif calls(node, DynamicLinear) and is_spent(node.args[0], node):
            node.target = changed(node.target, owns_input=True)
        elif calls(node, *_METHODS):
            if calls(node, Add, Mul) and not is_spent(node.args[0], node):
                node.args = node.args[::-1] if is_spent(node.args[1], node) else node.args
            if is_spent(node.args[0], node):
                node.target = Overwriting(node.target, _METHODS[type(node.target)])
