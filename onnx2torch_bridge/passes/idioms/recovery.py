"""The order in which exporters' idioms are turned back into layers."""

from collections.abc import Callable

import onnx_ir as ir

from ...ir_tools.editing import STOCK, attribute, input_at, is_op, set_attribute, walk
from ...ops.base import BRIDGE
from ..layers.recognition import recognise_layers
from .attention import recover_attention
from .editor import Editor
from .keras_layers import drop_idle_reshape, narrow_convolution, wrap_indices_once
from .normalization import from_batch_statistics, from_instance_norm, from_square_root
from .products import widen_linear, widen_matmul
from .tensorflow_scopes import name_layers, name_projections, name_shared_layer

_RULES: dict[tuple[str, str], Callable[[Editor, ir.Node], None]] = {
    (STOCK, "Linear"): widen_linear,
    (STOCK, "Conv2d"): narrow_convolution,
    (BRIDGE, "WrapNegative"): wrap_indices_once,
    ("", "Reshape"): drop_idle_reshape,
    ("", "MatMul"): widen_matmul,
    ("", "Sqrt"): from_square_root,
    ("", "InstanceNormalization"): from_instance_norm,
    ("", "BatchNormalization"): from_batch_statistics,
}


def recover_layers(graph: ir.Graph) -> None:
    nodes = list(walk(graph))
    if _reset_idle_betas(nodes):
        recognise_layers(graph)
        nodes = list(walk(graph))
    name_layers(nodes)
    editor = Editor(graph)
    # Idle Reshapes go first, as one may stand anywhere in another idiom.
    for node in sorted(nodes, key=lambda node: node.op_type != "Reshape"):
        rule = _RULES.get((node.domain, node.op_type))
        if rule and node.graph is not None and is_op(node, node.op_type, domain=node.domain):
            rule(editor, node)
    if editor.has_tried:
        editor.finish()
        recognise_layers(graph)
    for node in nodes:
        if node.graph is not None and is_op(node, "Softmax"):
            recover_attention(node)
    for node in walk(graph) if editor.has_tried else nodes:
        if is_op(node, "Attention"):
            name_projections(node)
        elif node.domain == STOCK:
            name_shared_layer(node)


def _reset_idle_betas(nodes: list[ir.Node]) -> bool:
    """tf2onnx's Gemms have a beta of 0 and nothing for it to scale."""
    gemms = [node for node in nodes if is_op(node, "Gemm") and input_at(node, 2) is None]
    idle = [node for node in gemms if attribute(node, "beta", 1) != 1]
    for node in idle:
        set_attribute(node, "beta", 1.0)
    return bool(idle)
