"""Takes out the model's own changes of layout, since the kernels here choose theirs."""

from torch import fx

from ...ops.nn.convolution import ChannelsLast, RowMajor
from ..graph import calls, nodes_calling, replace
from ..options import Options


def drop_layout_steps(graph: fx.Graph, options: Options) -> None:
    for node in nodes_calling(graph, ChannelsLast, RowMajor):
        if calls(node, ChannelsLast) or all(user.op == "output" for user in node.users):
            replace(node, node.args[0])
