"""Works out the sizes that hold in every run, from the weights and the inputs' fixed sizes.

onnx's inferred sizes are only hints. These rules are fewer, and what they give may be relied on.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from itertools import zip_longest
from math import prod
from typing import Any, NamedTuple

import onnx_ir as ir

from ...ir_tools.editing import (
    STOCK,
    Constant,
    attribute,
    element_type,
    input_at,
    is_custom,
    literal,
    rank,
    traits_of,
)
from ...ops import dtypes
from ...ops.base import BRIDGE
from ...reading.value_types import dims


class Cause(IntEnum):
    """What an edit has to change, for a size to change. Of several, the last counts."""

    NOTHING = 0
    WINDOW = 1
    """A layer's stride, kernel or padding."""
    WIDTH = 2
    """A layer's number of channels or features."""


class Certain(NamedTuple):
    size: int
    cause: Cause = Cause.NOTHING


Sizes = list[Certain | None]

_KEEP_SHAPE = {
    *("Softmax", "LogSoftmax", "Identity", "Dropout", "Cast", "CastLike", "Clip", "LRN"),
    *("QuantizeLinear", "DequantizeLinear", "FakeQuantize", "Copy", "RowMajor", "ChannelsLast"),
    *("BatchNormalization", "InstanceNormalization", "GroupNormalization", "LpNormalization"),
    *("LayerNormalization", "RMSNormalization"),
}
_LAYERS_THAT_KEEP_SHAPE = (
    *("BatchNorm", "InstanceNorm", "GroupNorm", "LayerNorm", "RMSNorm", "Dropout", "Identity"),
    *("ReLU", "LeakyReLU", "PReLU", "ELU", "SELU", "CELU", "GELU", "SiLU", "Mish", "Sigmoid"),
    *("Tanh", "Hardtanh", "Hardsigmoid", "Hardswish", "Softplus", "Softmax", "LogSoftmax"),
)
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.floordiv,
}


def combined(
    how: Callable[[Iterable[int]], int], parts: Sequence[Certain | None]
) -> Certain | None:
    known = [part for part in parts if part is not None]
    if len(known) < len(parts):
        return None
    cause = max((part.cause for part in known), default=Cause.NOTHING)
    return Certain(how(part.size for part in known), cause)


class CertainSizes:
    """Visit each node after those that it reads."""

    def __init__(self, graph: ir.Graph) -> None:
        self._shapes: dict[ir.Value, Sizes] = {
            value: [Certain(size) if isinstance(size, int) else None for size in shape]
            for value in graph.inputs
            if (shape := dims(value.shape)) is not None
        }
        self._numbers: dict[ir.Value, Sizes] = {}

    def shape(self, value: ir.Value | None) -> Sizes:
        """Empty for a scalar, and where the rank is not known."""
        if isinstance(value, Constant):
            cause = Cause.WIDTH if value.trainable else Cause.NOTHING
            return [Certain(size, cause) for size in value.data.shape]
        if value in self._shapes:
            return list(self._shapes[value])
        return [None] * (rank(value) or 0)

    def numbers(self, value: ir.Value | None) -> Sizes:
        """The elements of a list of sizes. Empty if it is not known how many there are."""
        if not isinstance(value, Constant):
            return self._numbers.get(value, []) if value else []
        items = literal(value) if value.element_type == dtypes.INT64 else None
        if items is None or len(value.data.shape) > 1:
            return []
        return [Certain(item) for item in (items if isinstance(items, list) else [items])]

    def visit(self, node: ir.Node) -> None:
        if node.domain not in ("", STOCK, BRIDGE) or is_custom(node) or not node.inputs:
            return
        try:
            results = self._split(node) if node.op_type == "Split" else [self._result(node)]
            if element_type(node.outputs[0]) == dtypes.INT64 and rank(node.outputs[0]) in (0, 1):
                self._numbers[node.outputs[0]] = self._computed(node)
        except (LookupError, TypeError, ValueError, ZeroDivisionError):
            return  # A rank is not known, or the node is invalid and will say so when it runs.
        for value, sizes in zip(node.outputs, results, strict=False):
            if sizes and rank(value) in (None, len(sizes)):
                self._shapes[value] = sizes

    def _fixed(self, node: ir.Node, index: int, default: Iterable[int] = ()) -> list[int]:
        if (value := input_at(node, index)) is None:
            return list(default)
        numbers = self.numbers(value)
        if not numbers or None in numbers:
            raise LookupError
        return [number.size for number in numbers if number]

    def _computed(self, node: ir.Node) -> Sizes:
        operands = [self.numbers(value) for value in node.inputs]
        match node.op_type:
            case "Shape":
                return self.shape(node.inputs[0])[attribute(node, "start") : attribute(node, "end")]
            case "Gather" if operands[0]:
                return [operands[0][index] for index in self._fixed(node, 1)]
            case "Slice" if self._fixed(node, 4, [1]) == [1]:
                return operands[0][self._fixed(node, 1)[0] : self._fixed(node, 2)[0]]
            case "Concat" if all(operands):
                return [number for operand in operands for number in operand]
            case "Unsqueeze" | "Squeeze" | "Reshape" | "Identity" if operands[0]:
                return operands[0]
            case name if name in _ARITHMETIC and list(map(len, operands)) == [1, 1]:
                pair = [operands[0][0], operands[1][0]]
                if all(number and number.size >= 0 for number in pair):
                    return [combined(lambda sizes: _ARITHMETIC[name](*sizes), pair)]
                return [None]
        is_scalar = rank(node.inputs[0] if node.op_type == "Unsqueeze" else node.outputs[0]) == 0
        return [None] if is_scalar else []

    def _result(self, node: ir.Node) -> Sizes:
        name, x = node.op_type, self.shape(node.inputs[0])
        if node.domain == STOCK:
            return self._of_layer(node, x)
        if name in _KEEP_SHAPE:
            return x
        if traits_of(node).elementwise:
            return self._broadcast(node.inputs)
        if name == "Reshape":
            return self._reshaped(node, x)
        if not x:
            return []
        if name.startswith("Reduce"):
            axes = {axis % len(x) for axis in self._fixed(node, 1)}
            kept = [Certain(1) if axis in axes else size for axis, size in enumerate(x)]
            dropped = () if attribute(node, "keepdims", 1) else axes
            return _without(kept, dropped) if axes else []
        return self._of_operator(node, x)

    def _of_operator(self, node: ir.Node, x: Sizes) -> Sizes:
        other = self.shape(input_at(node, 1))
        match node.op_type:
            case "Conv":
                return [x[0], other[0], *_windows(node, x[2:], other[2:])]
            case "MaxPool" | "AveragePool":
                return [*x[:2], *_windows(node, x[2:], [])]
            case "GlobalAveragePool" | "GlobalMaxPool":
                return [*x[:2], *[Certain(1)] * len(x[2:])]
            case "ConvPad" | "ConvCrop":
                return [*x[:2], *[None] * len(x[2:])]
            case "MatMul" if len(other) == 2:
                return [*x[:-1], other[1]]
            case "Gemm":
                return [x[attribute(node, "transA", 0)], other[1 - attribute(node, "transB", 0)]]
            case "Transpose":
                return [x[axis] for axis in attribute(node, "perm", range(len(x))[::-1])]
            case "Flatten":
                axis = attribute(node, "axis", 1)
                return [combined(prod, x[:axis]), combined(prod, x[axis:])]
            case "Squeeze" if axes := self._fixed(node, 1):
                return _without(x, {axis % len(x) for axis in axes})
            case "Unsqueeze":
                axes = self._fixed(node, 1)
                for axis in sorted(axis % (len(x) + len(axes)) for axis in axes):
                    x.insert(axis, Certain(1))
                return x
            case "Gather" if rank(node.inputs[1]) == 0:
                return _without(x, {attribute(node, "axis", 0) % len(x)})
            case "Concat":
                return self._joined(node)
            case "Slice":
                return self._sliced(node, x)
        return []

    def _of_layer(self, node: ir.Node, x: Sizes) -> Sizes:
        name = node.op_type
        if name.startswith(_LAYERS_THAT_KEEP_SHAPE):
            return x
        if name == "Linear" and x:
            return [*x[:-1], Certain(attribute(node, "out_features"), Cause.WIDTH)]
        if name == "Flatten" and not node.attributes:
            return [x[0], combined(prod, x[1:])]
        if name.startswith("Conv"):
            channels = Certain(attribute(node, "out_channels"), Cause.WIDTH)
            rest = [None] * len(x[2:]) if "Transpose" in name else _windows(node, x[2:], [])
            return [x[0], channels, *rest]
        if name.startswith(("MaxPool", "AvgPool")):
            return [*x[:2], *_windows(node, x[2:], [])]
        if name.startswith("Adaptive") and attribute(node, "output_size") is not None:
            return [*x[:2], *map(Certain, _by_axis(node, "output_size", len(x[2:]), 1))]
        return []

    def _broadcast(self, values: Sequence[ir.Value | None]) -> Sizes:
        given = [value for value in values if value is not None]
        if any(rank(value) is None and value not in self._shapes for value in given):
            return []
        sizes: Sizes = []
        for column in zip_longest(*(self.shape(v)[::-1] for v in given), fillvalue=Certain(1)):
            wide = [size for size in column if size and size.size != 1]
            sizes.insert(0, combined(max, wide or column))
        return sizes

    def _reshaped(self, node: ir.Node, x: Sizes) -> Sizes:
        sizes = list(self.numbers(node.inputs[1]))
        for place, entry in enumerate(sizes):
            if entry and entry.size == 0 and not attribute(node, "allowzero", 0):
                sizes[place] = x[place] if x else None
        for place, entry in enumerate(sizes):
            if entry and entry.size < 0:
                parts = [combined(prod, x or [None]), combined(prod, _without(sizes, {place}))]
                sizes[place] = combined(lambda pair: operator.floordiv(*pair), parts)
        return sizes

    def _joined(self, node: ir.Node) -> Sizes:
        columns = list(zip(*map(self.shape, node.inputs), strict=True))
        # An empty part need not fit the others.
        sizes = [
            combined(max, column) if len({size and size.size for size in column}) == 1 else None
            for column in columns
        ]
        axis = attribute(node, "axis")
        sizes[axis] = combined(sum, columns[axis])
        return sizes

    def _sliced(self, node: ir.Node, x: Sizes) -> Sizes:
        starts, ends = self.numbers(node.inputs[1]), self.numbers(node.inputs[2])
        if not starts:
            return []
        axes = self._fixed(node, 3, range(len(starts)))
        steps = self._fixed(node, 4, [1] * len(axes))
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
            whole, x[axis] = x[axis], None
            if whole and start and end and step > 0:
                size = len(range(whole.size)[start.size : end.size : step])
                x[axis] = Certain(size, max(whole.cause, start.cause, end.cause))
        return x

    def _split(self, node: ir.Node) -> list[Sizes]:
        x, axis, count = self.shape(node.inputs[0]), attribute(node, "axis", 0), len(node.outputs)
        whole, parts = x[axis], self.numbers(input_at(node, 1))
        if input_at(node, 1) is None and whole and whole.size % count == 0:
            parts = [Certain(whole.size // count, whole.cause)] * count
        axis %= len(x)
        return [[*x[:axis], part, *x[axis + 1 :]] for part in parts or [None] * count]


def _without(sizes: Sizes, axes: Iterable[int]) -> Sizes:
    return [size for axis, size in enumerate(sizes) if axis not in axes]


def _by_axis(node: ir.Node, name: str, count: int, default: int) -> list[int]:
    given: Any = attribute(node, name, default)
    return [given] * count if isinstance(given, int) else list(given)


def _windows(node: ir.Node, sizes: Sizes, kernel: Sizes) -> Sizes:
    """How many windows of a convolution or a pool fit each axis. `kernel` is the weight's."""
    count = len(sizes)
    is_plain = attribute(node, "auto_pad", "NOTSET") == "NOTSET"
    if not is_plain or attribute(node, "ceil_mode") or isinstance(attribute(node, "padding"), str):
        return [None] * count
    if node.domain == STOCK:
        widths = _by_axis(node, "kernel_size", count, 0)
        is_given = "stride" in node.attributes or node.op_type.startswith("Conv")
        strides = _by_axis(node, "stride", count, 1) if is_given else widths
        pads, gaps = _by_axis(node, "padding", count, 0) * 2, _by_axis(node, "dilation", count, 1)
    else:
        widths = [size.size if size else 0 for size in kernel] or attribute(node, "kernel_shape")
        strides = _by_axis(node, "strides", count, 1)
        pads, gaps = _by_axis(node, "pads", 2 * count, 0), _by_axis(node, "dilations", count, 1)
    found: Sizes = []
    for axis, size in enumerate(sizes):
        reach = gaps[axis] * (widths[axis] - 1) + 1
        room = size.size + pads[axis] + pads[count + axis] - reach if size and widths[axis] else -1
        found.append(Certain(room // strides[axis] + 1, Cause.WINDOW) if room >= 0 else None)
    return found
