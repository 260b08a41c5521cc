"""Sizes as products of unknowns, followed through the shape arithmetic that exporters write."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import zip_longest
from math import prod

import onnx_ir as ir

from ...ir_tools.editing import (
    STOCK,
    Constant,
    attribute,
    element_type,
    input_at,
    is_op,
    literal,
    rank,
    traits_of,
    walk,
)
from ...ops.base import BRIDGE
from ...ops.dtypes import INT32, INT64

_KEEP_SIZES = ("Softmax", "LayerNormalization", "RMSNormalization", "BatchNormalization")
_REDUCTIONS = (
    "ReduceMean",
    "ReduceSum",
    "ReduceSumSquare",
    "ReduceMin",
    "ReduceMax",
    "GlobalAveragePool",
)
_LONGEST_SHAPE = 16


@dataclass(frozen=True)
class Unknown:
    factor: int
    symbols: tuple[int, ...]

    def __mul__(self, other: "Size") -> "Size":
        factor, symbols = _parts(other)
        return Unknown(self.factor * factor, tuple(sorted(self.symbols + symbols)))

    __rmul__ = __mul__


Size = int | Unknown
Axes = tuple[int, ...]
Shape = tuple[Size, ...]
Entries = Sequence[Size | None]
"""The elements of a vector of sizes, with None for those that are not understood."""


def _parts(size: Size) -> tuple[int, tuple[int, ...]]:
    return (size, ()) if isinstance(size, int) else (size.factor, size.symbols)


def product(sizes: Sequence[Size]) -> Size:
    return prod(sizes)


def broadcasts_as(constant: Constant, shape: Shape) -> bool:
    """Whether it has this shape, but for leading ones that it lacks."""
    own = tuple(constant.data.shape)
    return (1,) * (len(shape) - len(own)) + own == shape


def reduced_axes(node: ir.Node | None) -> Axes:
    """In order, and counted from the front. Empty where they are not known."""
    count = rank(node.inputs[0]) if node else None
    if node is None or not count:
        return ()
    if node.op_type == "GlobalAveragePool":
        return tuple(range(2, count))
    axes = literal(input_at(node, 1))
    return tuple(sorted({axis % count for axis in axes})) if isinstance(axes, list) else ()


def reduced_shape(shape: Shape, axes: Axes) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def _quotient(dividend: Size, divisor: Size) -> Size | None:
    (a, above), (b, below) = _parts(dividend), _parts(divisor)
    if b <= 0 or a % b or Counter(below) - Counter(above):
        return None
    left = tuple((Counter(above) - Counter(below)).elements())
    return Unknown(a // b, left) if left else a // b


class Sizes:
    """Sizes that compare equal here are equal in every run. Nothing is worked out until asked."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._shapes: dict[ir.Value, Shape] = {}
        self._entries: dict[ir.Value, Entries] = {}
        self._symbols: dict[Hashable, Unknown] = {}
        self._largest_of: dict[Size, frozenset[Size]] = {}

    def of(self, value: ir.Value | None) -> Shape:
        """Empty where the rank is not known."""
        if not self._shapes:
            self._shapes[ir.Value()] = ()
            for node in walk(self._graph):  # In order, so that no recursion gets deep.
                self.of(node.outputs[0] if node.outputs else None)
        if value is None:
            return ()
        if value not in self._shapes:
            self._shapes[value] = self._shape(value)
            self._entries[value] = self._find_entries(value)
        return self._shapes[value]

    def note(self, value: ir.Value, shape: Shape) -> None:
        self._shapes[value], self._entries[value] = shape, ()

    def broadcast(self, *shapes: Shape) -> Shape:
        columns = zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
        return tuple(reduce(self._larger, column) for column in columns)[::-1]

    def _larger(self, a: Size, b: Size) -> Size:
        if a == b or b == 1 or (isinstance(a, int) and a != 1):
            return a
        if a == 1 or isinstance(b, int):
            return b
        parts = self._largest_of.get(a, frozenset([a])) | self._largest_of.get(b, frozenset([b]))
        self._largest_of[size := self._symbol(parts)] = parts
        return size

    def _symbol(self, key: Hashable) -> Unknown:
        return self._symbols.setdefault(key, Unknown(1, (len(self._symbols),)))

    def _shape(self, value: ir.Value) -> Shape:
        node = value.producer()
        found = self._by_rule(node) if node and value is node.outputs[0] else ()
        inferred = tuple(value.shape or [None] * len(found))
        if len(found) != len(inferred):
            found = [None] * len(inferred)
        proven = self._graph.meta["symbols"].get(value.name, ())
        shape: list[Size] = []
        for axis, (size, hint) in enumerate(zip(found, inferred, strict=True)):
            if isinstance(hint, int):
                size = hint
            elif len(proven) == len(found) and isinstance(proven[axis], str):
                size = self._symbol(proven[axis])
            shape.append(self._symbol((value, axis)) if size is None else size)
        return tuple(shape)

    def _by_rule(self, node: ir.Node) -> Entries:
        x = self.of(input_at(node, 0))
        if is_op(node, "Reshape"):
            return _reshaped(x, self.entries_of(node.inputs[1]), attribute(node, "allowzero", 0))
        if is_op(node, "Expand") and (x or rank(node.inputs[0]) == 0):
            target = self.entries_of(node.inputs[1])
            known = tuple(size for size in target if size is not None)
            return self.broadcast(x, known) if known and len(known) == len(target) else ()
        if traits_of(node).elementwise:
            operands = [each for each in node.inputs if each]
            is_known = all(self.of(each) or rank(each) == 0 for each in operands)
            return self.broadcast(*map(self.of, operands)) if is_known else ()
        if is_op(node, *_KEEP_SIZES) or is_op(node, "ZeroIfNan", "NanIfAllMasked", domain=BRIDGE):
            return x
        if node.domain == STOCK and x:
            if node.op_type == "Linear":
                return (*x[:-1], attribute(node, "out_features"))
            last = attribute(node, "normalized_shape", ())
            return (*x[: len(x) - len(last)], *last) if "Norm" in node.op_type else ()
        if is_op(node, "Transpose") and len(perm := attribute(node, "perm", ())) == len(x):
            return [x[axis] for axis in perm if -len(x) <= axis < len(x)]
        if is_op(node, "Squeeze", "Unsqueeze") and x and (axes := _ints(input_at(node, 1))):
            if node.op_type == "Squeeze":
                return [size for i, size in enumerate(x) if not {i, i - len(x)} & set(axes)]
            count, rest = len(x) + len(axes), iter(x)
            return [1 if {i, i - count} & set(axes) else next(rest, None) for i in range(count)]
        if is_op(node, *_REDUCTIONS) and (reduced := reduced_axes(node)):
            if attribute(node, "keepdims", 1):
                return reduced_shape(x, reduced)
            return [size for axis, size in enumerate(x) if axis not in reduced]
        if is_op(node, "MatMul") and len(x) > 1 and len(y := self.of(node.inputs[1])) > 1:
            return (*self.broadcast(x[:-2], y[:-2]), x[-2], y[-1])
        if is_op(node, "Attention") and len(node.inputs) <= 4:
            q, k, v, *mask = (self.of(each) for each in node.inputs if each)
            if len(q) == len(k) == len(v) == 4 and q[1] == k[1] and all(mask):
                rows = [q[:-1], (*k[:2], 1), (*v[:2], 1), *(each[:-1] for each in mask)]
                return (*self.broadcast(*rows), v[-1])
        return ()

    def entries_of(self, value: ir.Value | None) -> Entries:
        self.of(value)
        return self._entries[value] if value else ()

    def _find_entries(self, value: ir.Value) -> Entries:
        node, shape = value.producer(), self._shapes[value]
        if is_op(node, "Shape") and node:
            return self.of(node.inputs[0])[attribute(node, "start") : attribute(node, "end")]
        if len(shape) > 1 or element_type(value) not in (INT32, INT64):
            return ()
        if node is None:
            return _ints(value)
        operands = [self.entries_of(each) for each in node.inputs]
        if is_op(node, "Concat"):
            pairs = zip(operands, map(self.of, node.inputs), strict=True)
            parts = [entries or _not_understood(shape) for entries, shape in pairs]
            return [entry for part in parts for entry in part] if all(parts) else ()
        if not operands or not (x := operands[0]):
            return ()
        if is_op(node, "Cast", "Squeeze", "Unsqueeze", "Reshape"):
            return x
        if is_op(node, "Gather"):
            return [x[i] if -len(x) <= i < len(x) else None for i in _ints(node.inputs[1])]
        if is_op(node, "Slice"):
            start, end = _ints(node.inputs[1]), _ints(node.inputs[2])
            has_no_step = input_at(node, 4) is None or _ints(node.inputs[4]) == [1]
            return x[start[0] : end[0]] if start and end and has_no_step else ()
        operands = operands[:1] if is_op(node, "ReduceProd") else operands
        sizes = [[e for e in part if e is not None and _parts(e)[0] > 0] for part in operands]
        if sizes != [list(part) for part in operands]:
            return ()
        if is_op(node, "ReduceProd"):
            return () if attribute(node, "noop_with_empty_axes") else [product(sizes[0])]
        if len(sizes) == 2 and len(sizes[0]) == len(sizes[1]):
            if is_op(node, "Mul"):
                return [a * b for a, b in zip(*sizes, strict=True)]
            if is_op(node, "Max"):
                return [
                    a if a == b else None if int in (type(a), type(b)) else self._larger(a, b)
                    for a, b in zip(*sizes, strict=True)
                ]
        return ()


def _not_understood(shape: Shape) -> Entries:
    length = shape[0] if len(shape) == 1 else None
    return [None] * length if isinstance(length, int) and length <= _LONGEST_SHAPE else ()


def _ints(value: ir.Value | None) -> list[int]:
    if not isinstance(value, Constant) or value.data.shape > (_LONGEST_SHAPE,):
        return []
    found = literal(value)
    numbers = found if isinstance(found, list) else [found]
    return numbers if all(isinstance(number, int) for number in numbers) else []


def _reshaped(x: Shape, target: Entries, allows_zero: int) -> Entries:
    sizes = [
        (x[axis] if axis < len(x) else None) if size == 0 and not allows_zero else size
        for axis, size in enumerate(target)
    ]
    known = [size for size in sizes if size is not None and size != -1]
    rest = _quotient(product(x), product(known)) if x and len(known) == len(sizes) - 1 else None
    return [rest if size == -1 else size for size in sizes]
