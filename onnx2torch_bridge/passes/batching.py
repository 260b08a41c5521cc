"""Frees a batch size that an exporter baked in.

These rewrites change nothing at the baked size, and are guesses at any other, so the result has
to pass `lowering/batch_check.py`.
"""

from dataclasses import replace

import onnx_ir as ir

from ..errors import UnsupportedError
from ..ir_tools.editing import Constant, Rewrite, attribute, is_op, literal, set_input, walk
from ..reading.signature import Signature
from ..reading.value_types import Dim, TensorType, ValueType

BATCH = "batch"


def _leading_size(signature: Signature) -> Dim:
    for kind in signature.inputs.values():
        if isinstance(kind, TensorType) and kind.shape:
            return kind.shape[0]
    raise UnsupportedError("dynamic_batch needs an input whose first axis is the batch.")


def baked_batch_size(signature: Signature) -> int:
    """The first size of the first input that has one; 1 if that is not fixed."""
    size = _leading_size(signature)
    return size if isinstance(size, int) and size else 1


def free_batch(graph: ir.Graph, declared: Signature) -> Signature:
    baked, leading = baked_batch_size(declared), _leading_size(declared)
    inputs = {name: _freed(kind, leading) for name, kind in declared.inputs.items()}
    batched = []
    for value, kind in zip(graph.inputs, inputs.values(), strict=True):
        if isinstance(kind, TensorType) and kind.shape and kind.shape[0] == BATCH:
            value.shape = ir.Shape(kind.shape)
            batched.append(value)
    rules = _Rules(batched[0], baked, is_fixed=isinstance(leading, int))
    varying = set(batched)
    for node in list(walk(graph)):
        if not varying.isdisjoint(node.inputs) or is_op(node, "If", "Loop", "Scan"):
            varying.update(node.outputs)
            rules.apply(node)
    outputs = {name: _freed(kind, leading, loosen=True) for name, kind in declared.outputs.items()}
    return replace(declared, inputs=inputs, outputs=outputs)


def _freed(kind: ValueType, leading: Dim, *, loosen: bool = False) -> ValueType:
    if not isinstance(kind, TensorType) or not kind.shape:
        return kind
    if kind.shape[0] == leading:
        return replace(kind, shape=(BATCH, *kind.shape[1:]))
    # The batch lies on some other axis of this output.
    return replace(kind, shape=(None,) * len(kind.shape)) if loosen else kind


class _Rules:
    def __init__(self, source: ir.Value, baked: int, *, is_fixed: bool) -> None:
        self.source, self.baked, self.is_fixed = source, baked, is_fixed

    def apply(self, node: ir.Node) -> None:
        if is_op(node, "Reshape", "Expand"):
            self._scale_sizes(node, 1)
        elif is_op(node, "Resize") and len(node.inputs) > 3 and "axes" not in node.attributes:
            self._scale_sizes(node, 3)
        elif is_op(node, "Concat") and attribute(node, "axis") != 0:
            for index in range(len(node.inputs)):
                self._repeat(node, index, axis=0)
        elif is_op(node, "LSTM", "GRU", "RNN"):
            for index in range(5, min(len(node.inputs), 7)):
                self._repeat(node, index, axis=1 - attribute(node, "layout", 0))

    def _sizes(self, rewrite: Rewrite, sizes: list[int], axis: int) -> ir.Value:
        """`sizes`, with the one at `axis` in proportion to the batch."""
        size = rewrite.add("Shape", self.source, end=1)
        if sizes[axis] != self.baked:
            size = rewrite.add("Mul", size, sizes[axis] // self.baked)
        return rewrite.add("Concat", sizes[:axis], size, sizes[axis + 1 :], axis=0)

    def _scale_sizes(self, node: ir.Node, index: int) -> None:
        sizes = literal(node.inputs[index])
        if (
            not isinstance(sizes, list)
            or not sizes
            or not isinstance(sizes[0], int)
            or sizes[0] < 1
        ):
            return
        if is_op(node, "Expand") and self.baked == 1:
            return  # A 1 broadcasts to any batch.
        # Sequence-first layouts have it second; attention merges it with the heads.
        axis = 1 if sizes[0] != self.baked and sizes[1:2] == [self.baked] else 0
        if sizes[axis] % self.baked == 0 and (self.is_fixed or sizes[0] == 1):
            set_input(node, index, self._sizes(Rewrite(node), sizes, axis))

    def _repeat(self, node: ir.Node, index: int, axis: int) -> None:
        """A class token or an initial state, stored for a batch of one."""
        value = node.inputs[index]
        if isinstance(value, Constant) and value.data.ndim > 1 and value.data.shape[axis] == 1:
            rewrite = Rewrite(node)
            ones = [1] * value.data.ndim
            if self.baked == 1:
                set_input(
                    node, index, rewrite.add("Expand", value, self._sizes(rewrite, ones, axis))
                )
