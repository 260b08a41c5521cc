"""BatchNormalization's older ways to choose its mode, and GroupNormalization's scale per group."""

import onnx_ir as ir

from ..editing import Constant, Rewrite, attribute, rank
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


def reshape_like(rewrite: Rewrite, value: ir.Value, like: ir.Value | None) -> ir.Value:
    return rewrite.add("Reshape", value, rewrite.add("Shape", like), allowzero=1)
