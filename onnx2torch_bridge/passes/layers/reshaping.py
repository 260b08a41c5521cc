"""Flatten as nn.Flatten, and Resize by whole factors as nn.Upsample."""

from math import prod

import onnx_ir as ir

from ...ir_tools.editing import attribute, input_at, literal, rank, source_op_type
from ...ir_tools.wrappers import build_wrapper
from ...ops.host import float32
from ...ops.vision.resize import Resize
from ...reading.value_types import Dim, dims
from .recognition import become_layer, is_float, layer_rule, original_class


@layer_rule("Flatten", scoped=True)
def _flatten(node: ir.Node) -> None:
    is_the_file_s = source_op_type(node) == "Flatten"
    if is_the_file_s and attribute(node, "axis", 1) == 1 and _is_a_batch(node.inputs[0]):
        become_layer(node, "Flatten")


def _is_a_batch(x: ir.Value | None) -> bool:
    return is_float(x) and (rank(x) or 0) >= 2


@layer_rule("Reshape", scoped=True)
def _reshape(node: ir.Node) -> None:
    x, y = node.inputs[0], node.outputs[0]
    if original_class(node) != "Flatten" or x is None or not _is_a_batch(x) or rank(y) != 2:
        return
    (batch, *rest), (rows, columns) = _sizes(node, x), _sizes(node, y)
    known = [size for size in rest if isinstance(size, int)]
    if (batch is not None and batch == rows) or (known == rest and prod(known) == columns):
        become_layer(node, "Flatten")


def _sizes(node: ir.Node, value: ir.Value) -> tuple[Dim, ...]:
    """Numbers, and the names that torch.export proved."""
    assert node.graph is not None
    inferred = tuple(size if isinstance(size, int) else None for size in dims(value.shape) or ())
    proved = node.graph.meta.get("symbols", {}).get(value.name, ())
    return proved if len(proved) == len(inferred) else inferred


@layer_rule("Resize", scoped=True)
def _upsample(node: ir.Node) -> None:
    x, scales = node.inputs[0], literal(input_at(node, 2))
    if not (isinstance(scales, list) and len(scales) == rank(x) and scales[:2] == [1, 1]):
        return
    factors = scales[2:]
    are_whole = all(factor >= 1 and float(factor).is_integer() for factor in factors)
    if not are_whole or prod(factors) == 1 or input_at(node, 3) is not None or not is_float(x):
        return
    resize = build_wrapper(node)
    assert isinstance(resize, Resize)
    mode = resize._kernels.get(len(scales))
    if mode is None or resize.antialias or resize.axes is not None:
        return
    # Plain "nearest" multiplies by the inverse, and errs where that was rounded down.
    if mode == "nearest-exact" and all(float32(1 / factor) * factor >= 1 for factor in factors):
        mode = "nearest"
    corners = resize.coordinate_transformation_mode == "align_corners"
    become_layer(
        node,
        "Upsample",
        scale_factor=factors[0] if len(set(factors)) == 1 else factors,
        mode=mode,
        align_corners=corners or None,
    )
