"""Gemm's `broadcast` before opset 7, and its ranks before opset 29."""

import onnx_ir as ir

from ..ir_tools.editing import rank
from .downgrade import Inexpressible, downgrade
from .upgrade import adapter


@adapter("Gemm", before=7)
def _always_broadcast(node: ir.Node) -> None:
    node.attributes.pop("broadcast", None)


@downgrade("Gemm", before=29)
def _require_matrices(node: ir.Node) -> None:
    if any(rank(value) not in (None, 2) for value in node.inputs[:2]):
        raise Inexpressible("it takes only matrices")
