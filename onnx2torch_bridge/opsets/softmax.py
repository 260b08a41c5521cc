"""Before opset 13, the softmax family worked on all the axes from `axis` on, as one."""

import onnx_ir as ir

from ..ir_tools.editing import (
    Rewrite,
    attribute,
    is_op,
    rank,
    set_attribute,
    set_input,
    walk,
)
from .downgrade import Inexpressible, downgrade
from .upgrade import adapter

_FAMILY = ("Softmax", "LogSoftmax", "Hardmax")


@adapter(*_FAMILY, before=13)
def _work_on_a_matrix(node: ir.Node) -> None:
    axis = attribute(node, "axis")
    if axis != -1:
        rewrite, x = Rewrite(node), node.inputs[0]
        rows = rewrite.add(node.op_type, rewrite.add("Flatten", x, axis=axis), axis=-1)
        rewrite.replace(rewrite.add("Reshape", rows, rewrite.add("Shape", x), allowzero=1))


def drop_needless_flattening(graph: ir.Graph) -> None:
    """Undoes the adapter's reshaping where the rank shows that `axis` was the last one."""
    for node in walk(graph):
        if not is_op(node, "Reshape"):
            continue
        softmax, shape = (value.producer() if value else None for value in node.inputs)
        if not (softmax and shape and is_op(softmax, *_FAMILY) and is_op(shape, "Shape")):
            continue
        flatten = softmax.inputs[0].producer() if softmax.inputs[0] else None
        if not (flatten and is_op(flatten, "Flatten")) or shape.attributes:
            continue
        x, rows = flatten.inputs[0], softmax.outputs[0]
        is_last = attribute(flatten, "axis", 1) + 1 == rank(x)
        is_by_row = attribute(softmax, "axis", -1) in (-1, 1)
        if is_last and is_by_row and x is shape.inputs[0] and len(rows.uses()) == 1:
            set_input(softmax, 0, x)
            set_attribute(softmax, "axis", -1)
            rows.name, rows.shape = node.outputs[0].name, node.outputs[0].shape
            Rewrite(node).replace(rows)


@downgrade("Softmax", "LogSoftmax", "Hardmax", before=13)
def _work_on_the_last_axis(node: ir.Node) -> None:
    axis, count = attribute(node, "axis", -1), rank(node.inputs[0])
    if axis == -1 or axis + 1 == count:
        set_attribute(node, "axis", -1 if count is None else count - 1)
        return
    if count is None:
        raise Inexpressible("the rank of its input is not known")
    perm = list(range(count))
    perm[axis], perm[-1] = perm[-1], perm[axis]
    rewrite = Rewrite(node)
    rows = rewrite.add(node.op_type, rewrite.add("Transpose", node.inputs[0], perm=perm), axis=-1)
    rewrite.replace(rewrite.add("Transpose", rows, perm=perm))
