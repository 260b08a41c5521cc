"""The normalisations' older meanings, and onnxruntime's fused ones as the standard's."""

import onnx_ir as ir

from ..ir_tools.editing import (
    Constant,
    Rewrite,
    attribute,
    input_at,
    rank,
    set_attribute,
)
from ..ops.base import MICROSOFT
from .downgrade import Inexpressible, downgrade
from .upgrade import adapter


@adapter("BatchNormalization", before=14)
def _say_the_mode(node: ir.Node) -> None:
    """Until opset 7 `is_test` chose the mode, and after that the number of outputs."""
    has_statistics = any(value.name for value in node.outputs[1:])
    is_test = attribute(node, "is_test", not has_statistics)
    if is_test and any(value.uses() for value in node.outputs[1:]):
        raise ValueError("the statistics are outputs only with is_test=0")
    rewrite = Rewrite(node)
    x, *parameters = node.inputs
    # MXNet writes spatial=0 beside parameters that are per channel.
    is_per_channel = isinstance(node.inputs[1], Constant) and rank(node.inputs[1]) == 1
    flattens = not attribute(node, "spatial", 1) and not is_per_channel
    inputs = list(node.inputs)
    if flattens:
        inputs = [rewrite.add("Flatten", x), *(rewrite.add("Reshape", p, [-1]) for p in parameters)]

    def normalise(momentum: float | None) -> list[ir.Value]:
        attributes = {
            "epsilon": attribute(node, "epsilon"),
            "momentum": momentum,
            "training_mode": None if is_test else 1,
        }
        added = rewrite.add_node(node.op_type, inputs, attributes, outputs=1 if is_test else 3)
        return list(added.outputs)

    results = normalise(attribute(node, "momentum"))
    if not is_test and len(node.outputs) > 3:
        results += normalise(0.0)[1:]  # With no momentum, these are the batch's own statistics.
    if flattens:
        likes = [x, *parameters[2:] * 2]
        results = [reshape_like(rewrite, *pair) for pair in zip(results, likes, strict=False)]
    rewrite.replace(*results)


@adapter("BatchNormalization", before=7)
def _train_by_default(node: ir.Node) -> None:
    node.attributes.setdefault("is_test", ir.AttrInt64("is_test", 0))


@adapter("GroupNormalization", before=21)
def _make_each_group_a_channel(node: ir.Node) -> None:
    rewrite, groups = Rewrite(node), attribute(node, "num_groups")
    x, scale, bias = node.inputs
    rows = rewrite.add("Flatten", x)
    width = rewrite.add("Div", rewrite.add("Shape", rows, start=1), [groups])
    shape = rewrite.add("Concat", rewrite.add("Shape", rows, end=1), [groups], width, axis=0)
    grouped = rewrite.add("Reshape", rows, shape, allowzero=1)
    epsilon = attribute(node, "epsilon")
    y = rewrite.add(node.op_type, grouped, scale, bias, num_groups=groups, epsilon=epsilon)
    rewrite.replace(reshape_like(rewrite, y, x))


@adapter("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", before=2, domain=MICROSOFT)
def _part_the_sum_from_the_norm(node: ir.Node) -> None:
    """So that the norm can become a stock layer, and the bias join the product before it."""
    is_rms = "Simplified" in node.op_type
    bias_index = 3 if is_rms else 4
    x, skip, gamma = (input_at(node, index) for index in range(3))
    is_usual = (
        None not in (x, skip, gamma)
        and len(node.inputs) <= bias_index + 1
        and len(node.outputs) <= 4
        and set(node.attributes) <= {"epsilon"}
    )
    if not is_usual or any(statistic.uses() for statistic in node.outputs[1:3]):
        return
    rewrite, bias = Rewrite(node), input_at(node, bias_index)
    total = rewrite.add("Add", x if bias is None else rewrite.add("Add", x, bias), skip)
    y = rewrite.add(
        "RMSNormalization" if is_rms else "LayerNormalization",
        *(total, *node.inputs[2:bias_index]),
        epsilon=attribute(node, "epsilon", 1e-12),
    )
    if len(node.outputs) == 4:
        total.name = node.outputs[3].name
        node.outputs[3].replace_all_uses_with(total)
    rewrite.replace(y)


def reshape_like(rewrite: Rewrite, value: ir.Value, like: ir.Value | None) -> ir.Value:
    return rewrite.add("Reshape", value, rewrite.add("Shape", like), allowzero=1)


@downgrade("BatchNormalization", before=14)
def _require_inference(node: ir.Node) -> None:
    if attribute(node, "training_mode", 0):
        raise Inexpressible("it has no training_mode")


@downgrade("GroupNormalization", before=21)
def _scale_each_channel_apart(node: ir.Node) -> None:
    """Opsets 18 to 20 scale each group, and are deprecated for it: use InstanceNormalization."""
    rewrite, (x, scale, bias), groups = Rewrite(node), node.inputs, attribute(node, "num_groups")
    add, count = rewrite.add, rank(x)
    if not isinstance(scale, Constant) or count is None:
        raise Inexpressible("its scale is not constant, or the rank of its input is not known")
    ones, zeros = (Constant(scale.tensor.new_full([groups], fill)) for fill in (1, 0))
    grouped = add("Reshape", x, [0, groups, -1])
    y = add("InstanceNormalization", grouped, ones, zeros, epsilon=attribute(node, "epsilon"))
    shape = [-1] + [1] * (count - 2)
    y = add("Mul", add("Reshape", y, add("Shape", x)), add("Reshape", scale, shape))
    rewrite.replace(add("Add", y, add("Reshape", bias, shape)))


@downgrade("MeanVarianceNormalization", before=29)
def _write_out_axes(node: ir.Node) -> None:
    """onnx's checker does not find their default."""
    set_attribute(node, "axes", attribute(node, "axes", (0, 2, 3)))
