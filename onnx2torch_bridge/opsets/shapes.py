"""Old forms of the operators that rearrange and index."""

import onnx_ir as ir

from ..ir_tools.editing import Rewrite, attribute, input_at, set_attribute, set_input
from ..ops import dtypes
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
