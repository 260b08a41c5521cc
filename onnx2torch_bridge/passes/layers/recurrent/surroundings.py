"""What exporters write around a recurrent node: zero states, and steps to torch's layout."""

import onnx_ir as ir

from ....ir_tools.editing import Constant, attribute, input_at, is_op, literal
from ....ir_tools.wrappers import attribute_value
from ....reading.value_types import Dim
from .gates import sliced_rows

Sizes = tuple[Dim, ...]

SWAP_TIME_AND_BATCH = (1, 0, 2)
DIRECTIONS_AFTER_BATCH = (0, 2, 1, 3)


def is_transpose(node: ir.Node | None, perm: tuple[int, ...]) -> bool:
    if node is None or not is_op(node, "Transpose"):
        return False
    return tuple(attribute(node, "perm", ())) == perm


def is_zero(state: ir.Value | None) -> bool:
    """Whether it is left out, or zeros that no checkpoint could change."""
    if state is None:
        return True
    if isinstance(state, Constant):
        may_change = state.is_state or (state.may_differ and state.tensor.numel() > 1)
        return not (may_change or state.tensor.is_meta or state.tensor.any())
    node = state.producer()
    if node is None:
        return False
    if is_op(node, "ConstantOfShape"):
        return "value" not in node.attributes or not attribute_value(node.attributes["value"]).any()
    return is_op(node, "Expand", "Slice", "Unsqueeze", "Cast") and is_zero(node.inputs[0])


def drops_directions(node: ir.Node, directions: int) -> bool:
    """Whether this reader of Y takes a first step to torch's layout."""
    is_squeeze = is_op(node, "Squeeze") and literal(input_at(node, 1)) in ([1], [-3])
    return (is_squeeze and directions == 1) or is_transpose(node, DIRECTIONS_AFTER_BATCH)


def picks_direction(node: ir.Node) -> bool:
    """Whether this reader of Y slices along its directions, as Keras's Bidirectional does."""
    return is_op(node, "Slice") and literal(input_at(node, 3)) == [1]


def in_torchs_layout(y: ir.Value, shape: Sizes) -> list[ir.Node]:
    """The nodes that give Y as (time, batch, width). Its readers drop or pick directions."""
    found = []
    for reader, _ in y.uses():
        if is_op(reader, "Squeeze"):
            found.append(reader)
        elif not picks_direction(reader):
            found += [n for n, i in reader.outputs[0].uses() if not i and _merges_last(n, shape)]
    return found


def _merges_last(node: ir.Node, shape: Sizes) -> bool:
    """Whether it is a Reshape from four axes to three that keeps the first two."""
    x, target = node.inputs[0], input_at(node, 1)
    if not is_op(node, "Reshape") or x is None or target is None:
        return False
    joined = target.producer()
    sizes = literal(target)
    if joined is not None and is_op(joined, "Concat") and tuple(target.shape or ()) == (3,):
        sizes = [size for part in joined.inputs for size in literal(part) or [part]]
    if not isinstance(sizes, list) or len(sizes) != 3:
        return False
    kept = [sizes[axis] == shape[axis] or _copies(node, sizes[axis], x, axis) for axis in range(2)]
    return all(kept) or (any(kept) and sizes[2] == shape[2])


def _copies(reshape: ir.Node, size: int | ir.Value, x: ir.Value, axis: int) -> bool:
    if isinstance(size, int):
        return size == 0 and not attribute(reshape, "allowzero", 0)
    picker = size.producer()
    if picker is None or sliced_rows(picker) != range(axis, axis + 1):
        return False
    shape = picker.inputs[0].producer() if picker.inputs[0] else None
    if shape is None or not is_op(shape, "Shape"):
        return False
    return shape.inputs[0] is x and attribute(shape, "start", 0) == 0


def last_step_taker(node: ir.Node) -> ir.Node | None:
    """If the node slices off the last step of time, the Squeeze that ends that."""
    bounds = [literal(input_at(node, index)) for index in range(1, 4)]
    if not is_op(node, "Slice") or len(node.inputs) != 4 or len(node.outputs[0].uses()) != 1:
        return None
    ((squeeze, _),) = node.outputs[0].uses()
    match [*bounds, literal(input_at(squeeze, 1))]:
        case [[-1], [int(end)], [0], [0]] if end >= 2**31 - 1 and is_op(squeeze, "Squeeze"):
            return squeeze
    return None
