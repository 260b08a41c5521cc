"""Keeps a batch axis that the file squeezes away, and renumbers the axes of the nodes after it."""

from collections.abc import Sequence

import onnx_ir as ir

from ...ir_tools.cleanup import is_result
from ...ir_tools.editing import (
    Rewrite,
    attribute,
    input_at,
    is_op,
    label,
    literal,
    set_attribute,
    set_input,
    traits_of,
)
from .probes import Probes, Refusal, recast
from .running import operands

_DEFAULT_AXIS = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax", "TopK", "LpNormalization"), -1),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), -1),
    **dict.fromkeys(("ArgMax", "ArgMin", "Split", "Gather", "Concat"), 0),
}


class Squeezes:
    def __init__(self, probes: Probes) -> None:
        self.probes = probes
        self.kept: dict[ir.Value, ir.Node] = {}
        """The values that have a batch axis in front of the file's axes, and the Squeeze."""
        self.done: set[ir.Node] = set()

    def adapt(self, node: ir.Node) -> None:
        if node in self.done:
            return
        self.done.add(node)
        if is_op(node, "If"):
            self._inline_squeeze(node)
        squeeze = next((self.kept[value] for value in operands(node) if value in self.kept), None)
        if squeeze is not None:
            is_kept = self._renumber(node, squeeze)
        else:
            is_kept = is_op(node, "Squeeze") and self._spare_batch(node)
        if is_kept:
            self.kept.update(dict.fromkeys(node.outputs, squeeze or node))

    def _axes(self, node: ir.Node, index: int) -> list[int]:
        return self.probes.baked_entries(input_at(node, index))

    def _ones(self, node: ir.Node) -> list[int]:
        sizes = self.probes.sizes(node.inputs[0])
        return [axis for axis, size in enumerate(sizes) if size.baked == 1]

    def _inline_squeeze(self, node: ir.Node) -> None:
        """Where the batch is free in the file, `x.squeeze(0)` is an If on its size."""
        squeezing, other = (list(attribute(node, name)) for name in ("then_branch", "else_branch"))
        if len(squeezing) != 2 or len(other) != 1 or not is_op(squeezing[0], "Squeeze"):
            return
        x, condition = squeezing[0].inputs[0], node.inputs[0]
        if x is not other[0].inputs[0] or literal(input_at(squeezing[0], 1)) != [0]:
            return
        if condition in self.probes.from_data or not self.probes.entries(condition)[0].varies:
            return
        for inner in (*squeezing, *other):
            del self.probes.order[inner]
            inner.resize_inputs(0)
        recast(node, "Squeeze", x, [0])

    def _multiply_merged(self, node: ir.Node) -> None:
        """Gemm takes only matrices, so the batch joins its rows for that one node."""
        rewrite, (x, *weights) = Rewrite(node), node.inputs
        rows = rewrite.add("Flatten", x, axis=2)
        product = rewrite.add_node("Gemm", [rows, *weights], {}, ready=node.attributes.values())
        shape = rewrite.add("Concat", rewrite.add("Shape", x, end=2), [-1], axis=0)
        recast(node, "Reshape", product.outputs[0], shape)

    def _spare_batch(self, node: ir.Node) -> bool:
        sizes = self.probes.sizes(node.inputs[0])
        if not any(size.varies for size in sizes):
            return False
        given = self._ones(node) if input_at(node, 1) is None else self._axes(node, 1)
        axes = [axis % len(sizes) for axis in given]
        is_spared = 0 in axes and self.probes.is_batch(sizes[0])
        self._set_axes(node, [axis for axis in axes if axis or not is_spared])
        return is_spared

    def _set_axes(self, node: ir.Node, axes: list[int]) -> None:
        """An empty list would mean all axes of size 1 to other runtimes."""
        if axes:
            set_input(node, 1, axes)
        else:
            recast(node, "Identity", node.inputs[0])

    def _renumber(self, node: ir.Node, squeeze: ir.Node) -> bool:
        """Whether its results still have the extra axis."""
        has_batch = [value in self.kept for value in node.inputs if value]
        ranks = [len(self.probes.sizes(value)) for value in node.inputs if value]
        is_first_alone = has_batch[:1] == [True] and not any(has_batch[1:])
        if is_result(node) and node.graph is self.probes.graph:
            return True
        if traits_of(node).elementwise:
            return self._align(node, has_batch, ranks)
        if is_op(node, "MatMul") and _product_broadcasts(has_batch, ranks):
            return True
        is_plain = is_op(node, "Gemm") and not attribute(node, "transA", 0)
        if is_plain and is_first_alone and max(ranks[2:], default=0) < 2:
            self._multiply_merged(node)
            return True
        if is_op(node, *_DEFAULT_AXIS) and (
            all(has_batch) if node.op_type == "Concat" else is_first_alone
        ):
            set_attribute(
                node, "axis", *_shifted([attribute(node, "axis", _DEFAULT_AXIS[node.op_type])])
            )
            return True
        if is_op(node, "Shape"):
            set_attribute(node, "start", attribute(node, "start", 0) % max(ranks[0] - 1, 1) + 1)
            if (end := attribute(node, "end")) is not None:
                set_attribute(node, "end", *_shifted([end]))
            return False
        if is_first_alone and (is_kept := self._renumber_list(node, ranks[0])) is not None:
            return is_kept
        raise Refusal(f"{label(squeeze)} drops the batch axis, and {label(node)} cannot take it.")

    def _align(self, node: ir.Node, has_batch: list[bool], ranks: list[int]) -> bool:
        rank = max(rank - extra for rank, extra in zip(ranks, has_batch, strict=True))
        # An operand that never lost its batch axis gives it back to the result.
        is_restored = any(
            value not in self.kept and len(sizes) == rank > 0 and self.probes.is_batch(sizes[0])
            for value in node.inputs
            for sizes in [self.probes.sizes(value)]
        )
        for index, value in enumerate(node.inputs):
            missing = rank + (not is_restored) - len(self.probes.sizes(value))
            if value in self.kept and missing < 0:
                raise Refusal(f"at {label(node)}, the batch lies on two axes.")
            if value in self.kept and missing:
                set_input(
                    node, index, Rewrite(node).add("Unsqueeze", value, [*range(1, missing + 1)])
                )
        return not is_restored

    def _renumber_list(self, node: ir.Node, rank: int) -> bool | None:
        """For operators that take a list of axes. None for all others."""
        if is_op(node, "Transpose"):
            set_attribute(
                node, "perm", [0, *_shifted(attribute(node, "perm", range(rank - 1)[::-1]))]
            )
        elif is_op(node, "Slice"):
            set_input(node, 3, _shifted(self._axes(node, 3) or range(len(self._axes(node, 1)))))
        elif is_op(node, "Squeeze"):
            has_axes = input_at(node, 1) is not None
            self._set_axes(
                node, _shifted(self._axes(node, 1)) if has_axes else self._ones(node)[1:]
            )
        elif is_op(node, "Unsqueeze"):
            axes = self._axes(node, 1)
            axes = [axis % (rank - 1 + len(axes)) for axis in axes]
            if 0 not in axes:
                set_input(node, 1, _shifted(axes))
                return True
            self._set_axes(node, [axis for axis in axes if axis])
            return False
        elif is_op(node, "Reshape"):
            sizes = self.probes.sizes(node.inputs[0])[1:]
            copies = not attribute(node, "allowzero", 0)
            shape = self._axes(node, 1)
            shape = [sizes[i].baked if copies and not s else s for i, s in enumerate(shape)]
            if any(entry.varies for entry in self.probes.entries(node.inputs[1])):
                return None
            set_input(node, 1, shape if shape[:1] == [1] else [1, *shape])
            return shape[:1] != [1]
        elif node.op_type.startswith("Reduce") and is_op(node, node.op_type):
            axes = self._axes(node, 1)
            if axes or not attribute(node, "noop_with_empty_axes", 0):
                set_input(node, 1, _shifted(axes or range(rank - 1)))
                set_attribute(node, "noop_with_empty_axes", 1)
        else:
            return None
        return True


def _product_broadcasts(has_batch: list[bool], ranks: list[int]) -> bool:
    """Whether a MatMul takes the extra axes as its outermost, and is otherwise the same."""
    if not has_batch[1]:
        return ranks[1] <= max(ranks[0] - 1, 2)
    return ranks[1] > 2 and (ranks[0] == ranks[1] if has_batch[0] else ranks[0] < ranks[1])


def _shifted(axes: Sequence[int]) -> list[int]:
    return [axis + (axis >= 0) for axis in axes]
