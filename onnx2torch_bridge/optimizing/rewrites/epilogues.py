"""Moves a residual addition, and then an activation, into the layer that they follow."""

from dataclasses import replace as changed

from ...module.origin import ORIGIN
from ...ops.math.elementwise import Add, Sum
from ..graph import Region, become, calls, nodes_calling, only_user, other_operand, replace
from ..kernels.convolution import Convolution
from ..kernels.float_layers import Linear
from ..kernels.pointwise import Activation


def fuse_epilogues(region: Region) -> None:
    for node in nodes_calling(region, Convolution, Linear):
        if node.target.activation:
            continue
        user = only_user(node)
        if calls(user, Activation):
            node.target = changed(node.target, activation=user.target)
            replace(user, node)
        elif calls(user, Add, Sum) and len(user.args) == 2 and len(node.args) == 1:
            # The layer moves down to the addition, where this loop meets it again.
            user.meta[ORIGIN] = node.meta[ORIGIN]
            become(user, node.target, node.args[0], other_operand(user, node))
