"""GroupQueryAttention's norms of queries and keys, as standard nodes in front of it.

They then become stock layers, and an export also runs on onnxruntime's CPU, which lacks them.
"""

import onnx_ir as ir

from ..ir_tools.editing import Constant, Rewrite, attribute, input_at, rank, set_input
from ..ops.base import MICROSOFT
from .upgrade import adapter

_WEIGHT_INPUTS = (14, 15)


@adapter("GroupQueryAttention", before=2, domain=MICROSOFT)
def _part_the_norms_from_the_attention(node: ir.Node) -> None:
    weights = [input_at(node, index) for index in _WEIGHT_INPUTS]
    heads, kv_heads = attribute(node, "num_heads"), attribute(node, "kv_num_heads")
    first = weights[0]
    if not (isinstance(first, Constant) and rank(first) == 1 and weights[1] and heads and kv_heads):
        return
    rewrite, width = Rewrite(node), first.data.shape[0]
    counts, qkv = (heads, kv_heads, kv_heads), list(node.inputs[:3])
    if qkv[1] is None:
        sizes = [count * width for count in counts]
        qkv = list(rewrite.add_node("Split", [qkv[0], sizes], {"axis": 2}, outputs=3).outputs)
    shared_epsilon = attribute(node, "qk_norm_epsilon", 1e-6)
    for index, name in enumerate(("q_norm_epsilon", "k_norm_epsilon")):
        split = rewrite.add("Reshape", qkv[index], [0, 0, counts[index], width])
        epsilon = attribute(node, name, shared_epsilon)
        normalised = rewrite.add("RMSNormalization", split, weights[index], epsilon=epsilon)
        qkv[index] = rewrite.add("Reshape", normalised, [0, 0, counts[index] * width])
        set_input(node, _WEIGHT_INPUTS[index], None)
    for index, value in enumerate(qkv):
        set_input(node, index, value)
