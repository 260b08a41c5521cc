"""Keeps a quantised table quantised, by dequantising only the rows that are looked up.

It runs before constants are folded, which would turn the table into floats.
"""

from torch import fx

from ...ops.quantized.quantization import DequantizeLinear
from ...ops.tensor.indexing import Gather
from ..graph import become, calls, insert, is_foreign, nodes_calling
from ..options import Options


def gather_before_dequantizing(graph: fx.Graph, options: Options) -> None:
    for node in nodes_calling(graph, Gather):
        table, indices = node.args
        if not calls(table, DequantizeLinear) or table.all_input_nodes:
            continue
        levels, scale, *zero = table.args
        has_one_scale = scale.shape in ((), (1,)) and all(z is None or z.numel() == 1 for z in zero)
        if has_one_scale and not (levels.is_floating_point() or any(map(is_foreign, table.users))):
            become(node, table.target, insert(node, node.target, levels, indices), scale, *zero)
