"""Replaces calls of operators by what a person would write, where that gives the same bits."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from ..module.origin import ORIGIN
from ..ops import dtypes
from ..ops.math import comparisons, elementwise, linear_algebra, reductions
from ..ops.nn import activations
from ..ops.tensor import casting, indexing, shapes
from .vendoring import is_ours

_CASTS = {dtypes.BOOL: "bool", dtypes.INT32: "int", dtypes.INT64: "long"}
_ORDINARY = {*dtypes.STANDARD_FLOATS, *_CASTS, dtypes.INT8, dtypes.INT16, dtypes.UINT8}
_FAR = 2**61
"""Bounds of a slice beyond this stand for the ends of the axis."""

_ARITHMETIC: dict[type, Any] = {
    elementwise.Add: operator.add,
    elementwise.Sub: operator.sub,
    elementwise.Mul: operator.mul,
    comparisons.Equal: operator.eq,
    comparisons.Greater: operator.gt,
    comparisons.GreaterOrEqual: operator.ge,
    comparisons.Less: operator.lt,
    comparisons.LessOrEqual: operator.le,
}
_FUNCTIONS: dict[type, Any] = {
    elementwise.And: operator.and_,
    elementwise.Or: operator.or_,
    elementwise.Not: operator.invert,
    elementwise.Neg: operator.neg,
    elementwise.Abs: torch.abs,
    comparisons.IsNaN: torch.isnan,
    comparisons.Where: torch.where,
}
_ON_FLOATS: dict[type, Any] = {
    elementwise.Erf: torch.erf,
    linear_algebra.MatMul: operator.matmul,
}
_ON_PAIRS: dict[type, Any] = {
    elementwise.Max: torch.maximum,
    elementwise.Min: torch.minimum,
    elementwise.Sum: operator.add,
    elementwise.Pow: torch.pow,
}


class Size(int):
    """A number that may become an argument of its block's class."""


class PlainCalls:
    def __init__(self, owner: nn.Module, graph: fx.Graph, *, has_batch_norm: bool) -> None:
        self._owner, self._graph, self._has_batch_norm = owner, graph, has_batch_norm

    def replace(self, node: fx.Node) -> bool:
        """Whether the call is gone from the graph."""
        layer, origin = self._owner.get_submodule(str(node.target)), node.meta.get(ORIGIN)
        if not origin or node.kwargs or not is_ours(type(layer).__module__):
            return False
        given = [
            kind for kind, arg in zip(origin.inputs, node.args, strict=False) if arg is not None
        ]
        types = [element_type for element_type, _ in given]
        if not types or not _ORDINARY.issuperset(types):
            return False
        with self._graph.inserting_before(node):
            plain = self._computed(layer, node.args, types)
            plain = plain or self._moved(layer, node.args, given[0][1])
        if plain:
            plain.meta.setdefault(ORIGIN, origin)
            node.replace_all_uses_with(plain)
            self._graph.erase_node(node)
        return bool(plain)

    def _function(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        return self._graph.call_function(function, args, kwargs)

    def _method(self, name: str, *args: Any, **kwargs: Any) -> fx.Node:
        return self._graph.call_method(name, args, kwargs)

    def _computed(self, layer: Any, args: tuple[Any, ...], types: list[int]) -> fx.Node | None:
        cls, is_float = type(layer), types[0] in dtypes.STANDARD_FLOATS
        if cls in _ARITHMETIC or (cls is elementwise.Div and is_float):
            a, b = args[0], self._number(args[1])
            # A number divided by a tensor is a product with its reciprocal, which rounds twice.
            if isinstance(b, fx.Node) and cls in (
                elementwise.Add,
                elementwise.Sub,
                elementwise.Mul,
            ):
                a = self._number(a)
            return self._function(_ARITHMETIC.get(cls, operator.truediv), a, b)
        if cls in _FUNCTIONS:
            return self._function(_FUNCTIONS[cls], *args)
        if cls in _ON_PAIRS and types == [types[0]] * 2:
            return self._function(_ON_PAIRS[cls], *args)
        if isinstance(layer, elementwise.Unary) and not is_ours(cls.function.__module__):
            return self._function(cls.function, *args)
        if cls is casting.Cast and layer.to_ == types[0] == dtypes.BOOL:
            return args[0]  # type: ignore[no-any-return]
        if cls is casting.Cast and layer.to_ in _CASTS:
            return self._method(_CASTS[layer.to_], *args)
        return self._on_floats(layer, *args) if is_float else None

    def _on_floats(self, layer: Any, x: fx.Node, *rest: Any) -> fx.Node | None:
        cls = type(layer)
        if cls in _ON_FLOATS:
            return self._function(_ON_FLOATS[cls], x, *rest)
        if cls is activations.Softmax:
            return self._method("softmax", x, layer.axis)
        if cls is activations.Gelu:
            return self._function(F.gelu, x, **layer.keywords())
        if cls is activations.Swish and layer.alpha == 1:
            return self._function(F.silu, x)
        if cls is elementwise.Clip and len(rest) == 2 and all(map(_is_exact, rest)):
            return self._method("clamp", x, *rest)
        if cls in (reductions.ReduceSum, reductions.ReduceMean) and rest and _is_literal(rest[0]):
            axes = rest[0] if len(rest[0]) > 1 else rest[0][0]
            keep = {"keepdim": True} if layer.keepdims else {}
            return self._method("sum" if cls is reductions.ReduceSum else "mean", x, axes, **keep)
        return None

    def _number(self, node: fx.Node) -> Any:
        """A scalar constant as a literal, if no cast of the model would round it."""
        if node.op != "get_attr":
            return node
        path, _, name = str(node.target).rpartition(".")
        owner = self._owner.get_submodule(path)
        value = getattr(owner, name)
        if name not in owner._non_persistent_buffers_set or type(value) is not Tensor:
            return node
        is_number = value.ndim == 0 and value.dtype != torch.bool and not value.is_meta
        is_exact = is_number and (not value.is_floating_point() or _is_exact(value.item()))
        return value.item() if is_exact else node

    def _moved(self, layer: Any, args: tuple[Any, ...], rank: int | None) -> fx.Node | None:
        cls = type(layer)
        x: fx.Node = args[0]
        second: Any = args[1] if len(args) > 1 else None
        if cls is shapes.Concat:
            return self._function(torch.cat, list(args), layer.axis)
        if cls is shapes.Reshape:
            return self._reshaped(x, second, rank, bool(layer.allowzero))
        if cls is shapes.Flatten and layer.axis == 1 and (rank or 0) >= 2:
            return self._method("flatten", x, 1)
        if cls is shapes.Transpose and layer.perm:
            moved = [axis for axis, source in enumerate(layer.perm) if axis != source]
            if len(moved) == 2 and rank == len(layer.perm):
                return self._method("transpose", x, *moved)
            return self._method("permute", x, *layer.perm)
        if cls is shapes.Unsqueeze and _is_literal(second):
            if len(second) > 1 and (min(second) < 0 or len(set(second)) < len(second)):
                return None
            for axis in sorted(second):
                x = self._method("unsqueeze", x, axis)
            return x
        if cls is shapes.Split and isinstance(second, tuple) and len(second) == layer.outputs > 1:
            return self._method("split", x, _sizes(second), layer.axis)
        if cls is shapes.Tile and isinstance(second, tuple) and len(second) == rank != 0:
            return self._method("repeat", x, *second)
        if cls is shapes.Expand and _is_literal(second) and len(second) == rank:
            return self._method("expand", x, *_sizes([-1 if s == 1 else s for s in second]))
        if cls is indexing.Gather and type(second) is int:
            return self._indexed(x, [layer.axis], [second], rank)
        return self._sliced(rank, *args) if cls is shapes.Slice else None

    def _reshaped(self, x: Any, shape: Any, rank: int | None, has_zeros: bool) -> fx.Node | None:
        if not isinstance(shape, tuple):
            return None
        # The operator mends BatchNorm's gradient where an image loses axes.
        if self._has_batch_norm and (rank is None or len(shape) < rank >= 4):
            return None
        if not has_zeros:
            if not all(_is_measured(size) for size in shape if isinstance(size, fx.Node)):
                return None
            shape = [self._method("size", x, i) if s == 0 else s for i, s in enumerate(shape)]
        return self._method("reshape", x, *(_sizes(shape) or [()]))

    def _sliced(
        self, rank: int | None, x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None
    ) -> fx.Node | None:
        if not isinstance(starts, tuple) or not isinstance(ends, tuple):
            return None
        axes, steps = axes or tuple(range(len(starts))), steps or (1,) * len(starts)
        if not (_is_literal(axes) and _is_literal(steps) and all(0 < s < 2**16 for s in steps)):
            return None
        bounds = [bound for bound in (*starts, *ends) if isinstance(bound, int)]
        if min(bounds, default=0) < -_FAR or not len(starts) == len(ends) == len(axes) == len(
            steps
        ):
            return None
        parts = [
            slice(
                start or None,
                None if isinstance(end, int) and end > _FAR else end,
                None if step == 1 else step,
            )
            for start, end, step in zip(starts, ends, steps, strict=True)
        ]
        return self._indexed(x, list(axes), parts, rank)

    def _indexed(
        self, x: fx.Node, axes: list[int], parts: list[Any], rank: int | None
    ) -> fx.Node | None:
        if rank and min(axes) < 0 <= max(axes):
            axes = [axis + rank if axis < 0 else axis for axis in axes]
        by_axis = dict(zip(axes, parts, strict=True))
        if len(by_axis) < len(axes) or min(axes) < 0 <= max(axes) or max(map(abs, axes)) > 64:
            return None
        if min(axes) < 0:
            index = [..., *(by_axis.get(axis, slice(None)) for axis in range(min(axes), 0))]
        else:
            index = [by_axis.get(axis, slice(None)) for axis in range(max(axes) + 1)]
        return self._function(operator.getitem, x, tuple(index) if len(index) > 1 else index[0])


def _is_literal(numbers: Any) -> bool:
    return isinstance(numbers, tuple) and set(map(type, numbers)) == {int}


def _is_exact(number: Any) -> bool:
    """Whether every float type holds it."""
    return isinstance(number, int | float) and all(
        torch.tensor(number, dtype=dtype).item() == number
        for dtype in (torch.float16, torch.bfloat16)
    )


def _is_measured(size: fx.Node) -> bool:
    """Whether it stems from shapes alone. Read from a tensor, a 0 may mean "as it is"."""
    if size.target is getattr:
        return True
    return size.op == "call_function" and all(map(_is_measured, size.all_input_nodes))


def _sizes(sizes: Any) -> tuple[Any, ...]:
    return tuple(Size(size) if type(size) is int and size > 0 else size for size in sizes)
