"""The pass that applies every fusion."""

import onnx_ir as ir

from ...ir_tools.cleanup import remove_unused_nodes
from ...ir_tools.editing import is_op, walk
from ...opsets.softmax import drop_needless_flattening
from .attention import fuse_attention
from .gelu import fuse_gelu
from .log_softmax import fuse_log_softmax
from .normalization import fuse_normalization
from .scaled_sum import fuse_scaled_sum

# Each fusion starts from the rarest operator of its pattern.
_FUSIONS = {
    "Erf": fuse_gelu,
    "Tanh": fuse_gelu,
    "Log": fuse_log_softmax,
    "Sqrt": fuse_normalization,
    "Softmax": fuse_attention,
}


def fuse(graph: ir.Graph) -> None:
    drop_needless_flattening(graph)
    remove_unused_nodes(graph)  # They would count as other users of a pattern's values.
    for anchor in [node for node in walk(graph) if is_op(node, *_FUSIONS)]:
        _FUSIONS[anchor.op_type](anchor)
    # Last, since a larger pattern may hold one.
    for total in [node for node in walk(graph) if is_op(node, "ReduceSum")]:
        fuse_scaled_sum(total)
