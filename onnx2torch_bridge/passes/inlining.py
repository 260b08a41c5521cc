"""Replaces calls of model-local functions with their bodies."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ..ops.registry import CUSTOM


def inline_functions(model: ir.Model) -> None:
    """A function for which the user has registered a class stays a call."""
    if model.functions:
        InlinePass(criteria=lambda function: (function.domain, function.name) not in CUSTOM)(model)
