"""Old forms of the operators that rearrange and index."""

import onnx_ir as ir

from ..ir_tools.editing import (
    Rewrite,
    attribute,
    input_at,
    literal,
    set_attribute,
    set_input,
    source_op_type,
)
from ..ops import dtypes
from .downgrade import downgrade
from .upgrade import adapter


@adapter("Concat", before=4)
def _join_channels_by_default(node: ir.Node) -> None:
    set_attribute(node, "axis", attribute(node, "axis", 1))


@adapter("Reshape", before=5)
def _require_shape(node: ir.Node) -> None:
    if "shape" not in node.attributes:
        raise ValueError("it has no shape")


@adapter("Squeeze", before=13)
def _read_no_axes_as_all(node: ir.Node) -> None:
    if not attribute(node, "axes"):
        node.attributes.pop("axes", None)


@adapter("Split", before=2)
def _cast_sizes(node: ir.Node) -> None:
    """They had the type of the data."""
    if (sizes := input_at(node, 1)) is not None:
        node.attributes.pop("split", None)
        set_input(node, 1, Rewrite(node).add("Cast", sizes, to=dtypes.INT64))


@adapter("Tile", before=6)
def _repeat_one_axis(node: ir.Node) -> None:
    rewrite = Rewrite(node)
    data, *numbers = node.inputs
    tiles, axis = (
        rewrite.add("Reshape", rewrite.add("Cast", number, to=dtypes.INT64), [1])
        for number in numbers
    )
    ones = rewrite.add("Expand", 1, rewrite.add("Shape", rewrite.add("Shape", data)))
    rewrite.replace(rewrite.add("Tile", data, rewrite.add("ScatterElements", ones, axis, tiles)))


@adapter("Scatter", before=2**31)
def _rename_scatter(node: ir.Node) -> None:
    """Deprecated since opset 11, and the same as its successor at every opset."""
    rewrite = Rewrite(node)
    rewrite.replace(rewrite.add("ScatterElements", *node.inputs, axis=attribute(node, "axis")))


@downgrade("Reshape", before=14)
def _drop_needless_allowzero(node: ir.Node) -> None:
    # Our own adapters set it only for the sake of empty tensors.
    if source_op_type(node) != "Reshape" or 0 not in (literal(node.inputs[1]) or [0]):
        node.attributes.pop("allowzero", None)


def count_equal_parts(split: ir.Node) -> None:
    """From opset 18 on, a Split without sizes has to say into how many parts."""
    if input_at(split, 1) is None and "num_outputs" not in split.attributes:
        set_attribute(split, "num_outputs", len(split.outputs))
        split.meta["has_equal_parts"] = True


@downgrade("Split", before=18)
def _give_sizes(node: ir.Node) -> None:
    count, x = attribute(node, "num_outputs"), node.inputs[0]
    node.attributes.pop("num_outputs", None)
    if count is None or node.meta.get("has_equal_parts"):
        return
    rewrite = Rewrite(node)
    size = None if x is None or x.shape is None else x.shape[attribute(node, "axis", 0)]
    if isinstance(size, int):
        part = -(-size // count)
        set_input(node, 1, [part] * (count - 1) + [size - part * (count - 1)])
    else:
        whole = rewrite.add("Gather", rewrite.add("Shape", x), [attribute(node, "axis", 0)])
        most = rewrite.add("Div", rewrite.add("Add", whole, count - 1), count)
        last = rewrite.add("Sub", whole, rewrite.add("Mul", most, count - 1))
        set_input(node, 1, rewrite.add("Concat", *[most] * (count - 1), last, axis=0))
