"""Normalisations as nn.BatchNorm, nn.InstanceNorm, nn.GroupNorm, nn.LayerNorm and nn.RMSNorm."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ...ir_tools.editing import (
    STOCK,
    Constant,
    Rewrite,
    attribute,
    element_type,
    rank,
    source_op_type,
)
from ...ir_tools.wrappers import given_inputs
from ...ops.base import BRIDGE
from ...ops.dtypes import FLOAT
from ...opsets.normalization import reshape_like
from ...reading.value_types import dims
from .recognition import as_typed, is_weight, layer_rule


@layer_rule("BatchNormalization")
def _batch_norm(node: ir.Node) -> None:
    shape = _shape_of_weights(node)
    if shape is None or len(shape) != 1 or attribute(node, "training_mode", 0):
        return
    x_rank = rank(node.inputs[0])
    may_lack_channels = shape == (1,) if x_rank is None else x_rank < 2
    if not may_lack_channels and _epsilon(node) > 0:
        momentum = round(1 - as_typed(attribute(node, "momentum", 0.9)), 9)
        _replace_per_channel(node, "BatchNorm", shape[0], momentum=momentum)


@layer_rule("InstanceNormalization")
def _instance_norm(node: ir.Node) -> None:
    shape, x = _shape_of_weights(node), node.inputs[0]
    if shape is not None and len(shape) == 1 and not _is_too_small(x):
        _replace_per_channel(node, "InstanceNorm", shape[0], affine=True)


@layer_rule("GroupNormalization")
def _group_norm(node: ir.Node) -> None:
    shape, groups = _shape_of_weights(node), attribute(node, "num_groups", 0)
    if shape is None or len(shape) != 1 or groups < 1 or shape[0] % groups:
        return
    if groups < shape[0] or not _is_too_small(node.inputs[0]):
        _replace(node, "GroupNorm", num_groups=groups, num_channels=shape[0])


@layer_rule("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def _norm_of_last_axes(node: ir.Node) -> None:
    shape, x, axis = _shape_of_weights(node), node.inputs[0], attribute(node, "axis", -1)
    if not shape or axis not in (-len(shape), _first_of_last(x, len(shape))):
        return
    # A weight's size of 1 may be there to broadcast, which the layers do not do.
    sizes = x.shape[-len(shape) :] if x is not None and x.shape is not None else ()
    if 1 in shape and tuple(sizes) != shape:
        return
    if node.op_type == "LayerNormalization":
        _replace(node, "LayerNorm", normalized_shape=shape, bias=len(given_inputs(node)) > 2)
    # A file's own node may change the type, which the layer does not.
    elif element_type(x) or source_op_type(node) != node.op_type:
        _replace(node, "RMSNorm", normalized_shape=shape)


def _first_of_last(x: ir.Value | None, count: int) -> int | None:
    x_rank = rank(x)
    return None if x_rank is None else x_rank - count


def _shape_of_weights(node: ir.Node) -> tuple[int, ...] | None:
    """The one shape of all inputs but the first, if they are what a layer would hold."""
    x, *held = given_inputs(node)
    if len(node.outputs) > 1 or attribute(node, "stash_type", FLOAT) != FLOAT:
        return None
    if node.op_type == "SimplifiedLayerNormalization" and not _has_rms_signature(node):
        return None
    if not (held and is_weight(scale := held[0]) and all(map(is_weight, held[:2]))):
        return None
    shape = tuple(scale.tensor.shape)
    are_alike = all(
        isinstance(value, Constant)
        and (value.element_type, value.data.shape) == (scale.element_type, shape)
        for value in held
    )
    return shape if are_alike and element_type(x) in (0, scale.element_type) else None


def _has_rms_signature(node: ir.Node) -> bool:
    """No schema has checked the nodes of onnxruntime's own operator."""
    return len(node.inputs) == 2 and set(node.attributes) <= {"axis", "epsilon", "stash_type"}


def _is_too_small(x: ir.Value | None) -> bool:
    """Whether it is known to be empty, or a single pixel."""
    if x is None or x.shape is None:
        return False
    return 0 in x.shape or all(size == 1 for size in x.shape[2:])


def _may_be_refused(x: ir.Value | None, layer: str, keywords: dict[str, Any]) -> bool:
    """Whether free sizes may bring an empty batch or a single pixel to a layer that takes none."""
    sizes = (x and dims(x.shape)) or (None,)
    batch, pixels = sizes[0], sizes[2:]
    may_be_one_pixel = not any(isinstance(size, int) and size > 1 for size in pixels)
    if layer == "GroupNorm":
        return may_be_one_pixel and keywords["num_groups"] == keywords["num_channels"]
    return layer.startswith("InstanceNorm") and (may_be_one_pixel or not isinstance(batch, int))


def _epsilon(node: ir.Node) -> float:
    return as_typed(attribute(node, "epsilon", 1e-5))


def _add_layer(
    node: ir.Node, layer: str, inputs: Sequence[ir.Value | None], **keywords: Any
) -> ir.Value:
    rewrite, (x, *weights) = Rewrite(node), inputs
    pads = _may_be_refused(node.inputs[0], layer, keywords)
    source = rewrite.add("NormPad", x, domain=BRIDGE) if pads else x
    y = rewrite.add(layer, source, *weights, domain=STOCK, eps=_epsilon(node), **keywords)
    return rewrite.add("NormCrop", y, x, domain=BRIDGE) if pads else y


def _replace(node: ir.Node, layer: str, **keywords: Any) -> None:
    Rewrite(node).replace(_add_layer(node, layer, given_inputs(node), **keywords))


def _replace_per_channel(node: ir.Node, family: str, channels: int, **keywords: Any) -> None:
    x, *weights = node.inputs
    x_rank = rank(x)
    if x_rank is not None and x_rank <= 5:
        _replace(node, f"{family}{max(x_rank - 2, 1)}d", num_features=channels, **keywords)
        return
    # One Reshape to (0, 0, -1) would be ambiguous for an empty batch.
    rewrite = Rewrite(node)
    rows = rewrite.add("Unsqueeze", rewrite.add("Flatten", x, axis=2), [1])
    flat = rewrite.add("Reshape", rows, [-1, channels, 0])
    y = _add_layer(node, f"{family}1d", [flat, *weights], num_features=channels, **keywords)
    rewrite.replace(reshape_like(rewrite, y, x))
