"""The pass that applies every fusion."""

import onnx_ir as ir

from ..opsets.softmax import drop_needless_flattening


def fuse(graph: ir.Graph) -> None:
    drop_needless_flattening(graph)
