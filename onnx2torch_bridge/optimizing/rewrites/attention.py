"""Plain attention as the kernel that picks the faster of two ways by its sizes."""

from torch import fx

from ...ops.attention.standard_attention import Attention
from ..graph import nodes_calling
from ..kernels.attention import StagedAttention
from ..options import Options


def stage_attention(graph: fx.Graph, options: Options) -> None:
    for node in nodes_calling(graph, Attention):
        op = node.target
        if op.is_plain and op.outputs == 1 and op.window == (-1, -1) and len(node.args) <= 4:
            node.target = StagedAttention(op)
