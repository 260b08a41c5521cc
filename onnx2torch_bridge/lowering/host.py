"""Keeps shape computations on the host, as Python numbers.

A small value that stems from Shape or Size is followed element by element. Operators that only
move elements about leave no trace in the module, and arithmetic becomes Python's own, so that
Shape, Gather, Unsqueeze, Concat and Reshape read `reshape(y, (x.shape[0], 12, 32))`.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from torch import fx

from ..ir_tools.editing import (
    Constant,
    attribute,
    convention_of,
    is_op,
    moved_inputs,
    rank,
    traits_of,
    walk,
)
from ..ir_tools.wrappers import given_inputs, run_wrapper, wants_host
from ..module.origin import ELEMENT_TYPE, ORIGIN, Origin
from ..ops import dtypes, host
from ..passes.folding import LARGEST_FOLD, result_size

LARGEST = 64
"""Elements in a value on the host."""

_INTEGERS = (dtypes.INT64, dtypes.INT32)
_FLOATS = (dtypes.FLOAT, dtypes.DOUBLE)
HOST_TYPES = (*_INTEGERS, *_FLOATS, dtypes.BOOL)

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Abs": abs,
    "Min": torch.sym_min,
    "Max": torch.sym_max,
}
_TESTS: dict[str, Callable[..., Any]] = {
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "And": operator.and_,
    "Or": operator.or_,
    "Not": host.negated,
}
_ROUNDINGS: dict[str, Callable[..., Any]] = {"Floor": math.floor, "Ceil": math.ceil}
_ELEMENTWISE = (*_ARITHMETIC, *_TESTS, *_ROUNDINGS, "Div", "Mod", "Sqrt", "Cast", "Where")
_OPERATORS = (*_ELEMENTWISE, "ReduceProd", "ConstantOfShape", "Range")
# These give no negative result from operands that are not negative.
_KEEP_SIGN = (operator.add, operator.mul, operator.floordiv, operator.mod, torch.sym_min)


@dataclass(frozen=True)
class HostArray:
    """A value of known shape. Each item is a number, or the fx node that computes one."""

    items: NDArray[Any]
    element_type: int

    @classmethod
    def of(cls, items: Any, element_type: int, shape: tuple[int, ...]) -> "HostArray":
        return cls(np.fromiter(items, dtype=object).reshape(shape), element_type)

    @property
    def is_literal(self) -> bool:
        return not any(isinstance(item, fx.Node) for item in self.items.flat)

    def tensor(self) -> torch.Tensor:
        dtype = dtypes.torch_dtype(self.element_type)
        return torch.tensor(list(self.items.flat), dtype=dtype).reshape(self.items.shape)


@dataclass(frozen=True)
class HostTuple:
    """A vector of ints whose length is known only when running: a shape of unknown rank."""

    node: fx.Node
    element_type: int


Host = HostArray | HostTuple


def _has_host_form(node: ir.Node) -> bool:
    return traits_of(node).moves_elements or is_op(node, *_OPERATORS)


def wanted_on_host(graph: ir.Graph) -> set[ir.Value]:
    """The values that end up, through operators that can run on the host, as sizes or branches."""
    wanted: set[ir.Value] = set()
    for node in walk(graph, backwards=True):
        takes = convention_of(node)
        passes_on = _has_host_form(node) and not wanted.isdisjoint(node.outputs)
        for index, value in enumerate(node.inputs):
            if value and (passes_on or (takes and wants_host(takes.slot(index), rank=0))):
                wanted.add(value)
    return wanted


def constant_on_host(constant: Constant) -> HostArray | None:
    if constant.element_type not in HOST_TYPES or constant.is_state:
        return None
    data = constant.tensor
    if data.numel() > LARGEST or data.is_meta:
        return None
    return HostArray.of(data.reshape(-1).tolist(), constant.element_type, tuple(data.shape))


def _literal_range(bounds: list[HostArray]) -> HostArray | None:
    """As for the axes from one up to a rank."""
    kind = bounds[0].element_type
    if kind not in _INTEGERS or not all(bound.is_literal for bound in bounds):
        return None
    numbers = range(*(bound.items.item() for bound in bounds))
    return HostArray.of(numbers, kind, (-1,)) if len(numbers) <= LARGEST else None


class HostEmitter:
    """Writes the host's share of one fx graph."""

    def __init__(self, graph: fx.Graph, wanted: set[ir.Value]) -> None:
        self._graph = graph
        self._wanted = wanted
        self._made: dict[tuple[Any, ...], fx.Node] = {}
        self._sizes: set[fx.Node] = set()
        """Numbers that cannot be negative, and tuples of such."""
        self._node: ir.Node

    def remove_unused(self) -> None:
        for node in reversed(self._made.values()):
            if not node.users:
                self._graph.erase_node(node)

    def measure(self, node: ir.Node, source: fx.Node | Host) -> Host:
        """Shape and Size."""
        self._node = node
        sizes: Any
        if isinstance(source, HostArray):
            sizes = source.items.shape
        elif isinstance(source, HostTuple):
            sizes = (self._size(len, source.node),)
        else:
            sizes = self._size(getattr, source, "shape", name="shape")
            if (count := rank(node.inputs[0])) is not None and node.op_type == "Shape":
                sizes = tuple(self._item(sizes, axis) for axis in range(count))
        if node.op_type == "Size":
            count = math.prod(sizes) if isinstance(source, HostArray) else None
            return HostArray.of(
                [self._size(math.prod, sizes) if count is None else count], dtypes.INT64, ()
            )
        part = slice(attribute(node, "start"), attribute(node, "end"))
        if isinstance(sizes, tuple):
            return HostArray.of(sizes[part], dtypes.INT64, (-1,))
        return HostTuple(self._item(sizes, part) if node.attributes else sizes, dtypes.INT64)

    def can_run(self, node: ir.Node) -> bool:
        return _has_host_form(node) and None not in given_inputs(node)[:3]

    def run(self, node: ir.Node, inputs: list[Host | None]) -> list[Host] | None:
        """The node's outputs, or None if it is to run on tensors."""
        self._node = node
        arrays = [each for each in inputs if isinstance(each, HostArray)]
        try:
            if any(isinstance(each, HostTuple) for each in inputs):
                result = self._on_tuples(inputs)
            elif traits_of(node).moves_elements:
                return self._move(inputs)
            elif node.op_type in _ELEMENTWISE:
                result = self._elementwise(arrays)
            elif node.op_type == "Range":
                result = _literal_range(arrays)
            else:
                result = self._resize(arrays)
        except (ValueError, RuntimeError, TypeError, LookupError, ArithmeticError):
            return None  # It may lie in a branch that never runs; if it runs, it fails then.
        return None if result is None else [result]

    def _call(
        self, function: Callable[..., Any], *args: Any, kind: int, name: str | None = None
    ) -> Any:
        leaves = [x for arg in args for x in (arg if isinstance(arg, tuple) else (arg,))]
        if not any(isinstance(leaf, fx.Node) for leaf in leaves):
            return function(*args)
        key = (function, kind, repr(args))
        if key not in self._made:
            made = self._graph.create_node("call_function", function, args, name=name)
            made.meta.update({ORIGIN: Origin.of(self._node), ELEMENT_TYPE: kind})
            self._made[key] = made
            if function in _KEEP_SIGN and all(map(self._is_size, args)):
                self._sizes.add(made)
        return self._made[key]

    def _size(self, function: Callable[..., Any], *args: Any, name: str | None = None) -> Any:
        made = self._call(function, *args, kind=dtypes.INT64, name=name)
        self._sizes.add(made)
        return made

    def _item(self, sizes: fx.Node, index: int | slice) -> Any:
        if sizes in self._sizes:
            return self._size(operator.getitem, sizes, index, name="size")
        return self._call(operator.getitem, sizes, index, kind=dtypes.INT64)

    def _is_size(self, item: Any) -> bool:
        return item in self._sizes if isinstance(item, fx.Node) else bool(item >= 0)

    def _move(self, inputs: list[Host | None]) -> list[Host] | None:
        """Runs the wrapper on the items' numbers, to see where each one goes."""
        items: list[Any] = []
        tensors: list[torch.Tensor | None] = []
        for index, array in enumerate(inputs):
            if not isinstance(array, HostArray):
                tensors.append(None)
            elif index < len(moved_inputs(self._node)):
                numbers = torch.arange(len(items), len(items) + array.items.size)
                tensors.append(numbers.reshape(array.items.shape))
                items.extend(array.items.flat)
            elif array.is_literal:
                tensors.append(array.tensor())
            else:
                return None
        if result_size(self._node, [each for each in tensors if each is not None]) > LARGEST_FOLD:
            return None
        results = run_wrapper(self._node, tensors)
        if inputs[0] is None or any(result.numel() > LARGEST for result in results):
            return None
        kind = inputs[0].element_type
        return [
            HostArray.of(map(items.__getitem__, moved.reshape(-1).tolist()), kind, (*moved.shape,))
            for moved in results
        ]

    def _resize(self, arrays: list[HostArray]) -> HostArray | None:
        node, data = self._node, arrays[0]
        if node.op_type == "ReduceProd":
            axes = list(arrays[1].items.flat) if len(arrays) > 1 else []
            is_whole = axes in ([0], [-1]) or not (axes or attribute(node, "noop_with_empty_axes"))
            if not is_whole or data.items.ndim != 1 or data.element_type not in _INTEGERS:
                return None
            kind = data.element_type
            factors = list(data.items) or [1]
            product = reduce(lambda a, b: self._call(operator.mul, a, b, kind=kind), factors)
            return HostArray.of([product], kind, (1,) if attribute(node, "keepdims", 1) else ())
        if not arrays[-1].is_literal or math.prod(shape := tuple(arrays[-1].items.flat)) > LARGEST:
            return None
        if node.op_type == "ConstantOfShape":
            value = attribute(node, "value")
            if value is None or value.dtype not in _INTEGERS:
                return None
            data = HostArray.of([value.numpy().item()], int(value.dtype), ())
        items = np.broadcast_to(data.items, np.broadcast_shapes(data.items.shape, shape))
        return HostArray(items, data.element_type) if items.size <= LARGEST else None

    def _elementwise(self, arrays: list[HostArray]) -> HostArray | None:
        node = self._node
        kind = result_kind = arrays[-1].element_type
        if node.op_type in _TESTS:
            result_kind = dtypes.BOOL
        elif node.op_type == "Cast":
            result_kind = attribute(node, "to")
        # Exact float32 steps pin symbolic sizes under torch.compile, so do no more than needed.
        has_floats = kind in _FLOATS or result_kind in _FLOATS
        if result_kind not in HOST_TYPES or (has_floats and node.outputs[0] not in self._wanted):
            return None
        spread = np.broadcast_arrays(*(array.items for array in arrays))
        if spread[0].size > LARGEST:
            return None
        operands = zip(*(items.flat for items in spread), strict=True)
        results = [self._scalar(list(each), kind, result_kind) for each in operands]
        return HostArray.of(results, result_kind, spread[0].shape)

    def _scalar(self, operands: list[Any], kind: int, result_kind: int) -> Any:
        op_type = self._node.op_type
        if op_type == "Cast":
            return self._cast(operands[0], kind, result_kind)
        if op_type == "Where":
            if not isinstance(operands[0], fx.Node):
                return host.select(*operands)
            return self._call(host.select, *operands, kind=kind)
        if op_type == "Equal" and any(map(self._is_size, operands)):
            # Exporters test sizes against -1 before every Expand.
            numbers = [each for each in operands if not isinstance(each, fx.Node)]
            if numbers and min(numbers) < 0:
                return False
        if op_type in _TESTS:
            return self._call(_TESTS[op_type], *operands, kind=dtypes.BOOL)
        if op_type in _ROUNDINGS:
            whole = self._call(_ROUNDINGS[op_type], *operands, kind=dtypes.INT64)
            return self._call(torch.sym_float, whole, kind=kind)
        if op_type == "Div" and kind == dtypes.FLOAT and self._is_whole_division(operands):
            return self._call(host.whole_div, *operands, kind=kind)
        function = _ARITHMETIC.get(op_type) or self._division(operands, kind)
        if len(operands) == 1 and op_type not in ("Min", "Max"):
            result = self._call(function, *operands, kind=kind)
        else:
            result = reduce(lambda a, b: self._call(function, a, b, kind=kind), operands)
        if kind != dtypes.FLOAT or self._needs_no_rounding(operands):
            return result
        return self._call(host.float32, result, kind=kind)

    def _needs_no_rounding(self, operands: list[Any]) -> bool:
        """Whether a float32 step gives the same in doubles. torch.export pins what is rounded."""
        op_type = self._node.op_type
        factors = {"Mul": operands, "Div": operands[1:]}.get(op_type, ())
        return op_type in ("Neg", "Abs", "Min", "Max") or any(map(_is_power_of_two, factors))

    def _is_whole_division(self, operands: list[Any]) -> bool:
        """Of whole numbers, with only the quotient's floor or ceiling wanted."""
        return all(map(_is_whole, operands)) and all(
            is_op(use.node, *_ROUNDINGS)
            or (is_op(use.node, "Cast") and attribute(use.node, "to") in _INTEGERS)
            for use in self._node.outputs[0].uses()
        )

    def _division(self, operands: list[Any], kind: int) -> Callable[..., Any]:
        op_type = self._node.op_type
        if kind in _FLOATS:
            if op_type == "Mod":
                raise ValueError("left to tensors")
            return operator.truediv if op_type == "Div" else torch.sym_sqrt
        are_sizes = all(map(self._is_size, operands))
        if op_type == "Div":
            return operator.floordiv if are_sizes else host.truncating_div
        if op_type != "Mod":
            raise ValueError("left to tensors")
        floors = are_sizes or not attribute(self._node, "fmod", 0)
        return operator.mod if floors else host.truncating_mod

    def _cast(self, item: Any, kind: int, to: int) -> Any:
        if not isinstance(item, fx.Node):
            return np.array(item).astype(ir.DataType(to).numpy()).item()
        if to == kind or (kind in _INTEGERS and to in _INTEGERS):
            return item
        if to == dtypes.BOOL:
            return self._call(operator.ne, item, 0, kind=to)
        if kind == dtypes.BOOL:
            item = self._call(host.select, item, 1, 0, kind=dtypes.INT64)
        elif to in _INTEGERS:
            item = self._call(math.trunc, item, kind=to)
        if to in _INTEGERS:
            return item
        return self._call(host.float32 if to == dtypes.FLOAT else torch.sym_float, item, kind=to)

    def _on_tuples(self, inputs: list[Host | None]) -> Host | None:
        """The few operators that need no length."""
        node, data = self._node, inputs[0]
        if data is None or data.element_type not in _INTEGERS:
            return None
        kind = data.element_type
        if node.op_type == "Concat":
            parts: list[Any] = [
                e.node if isinstance(e, HostTuple) else (*e.items,) for e in inputs if e
            ]
            joined = reduce(self._join, parts)
            return HostTuple(joined, kind)
        rest = [each for each in inputs[1:] if isinstance(each, HostArray) and each.is_literal]
        if not isinstance(data, HostTuple) or len(rest) != len(inputs) - 1:
            return None
        if node.op_type == "Cast" and attribute(node, "to") in _INTEGERS:
            return HostTuple(data.node, attribute(node, "to"))
        if node.op_type == "Gather":
            picked = [self._item(data.node, index) for index in rest[0].items.flat]
            return HostArray.of(picked, kind, rest[0].items.shape)
        if node.op_type == "Slice" and (len(rest) < 4 or rest[3].items.item() == 1):
            part = slice(rest[0].items.item(), rest[1].items.item())
            return HostTuple(self._item(data.node, part), kind)
        if node.op_type == "ReduceProd" and not attribute(node, "noop_with_empty_axes"):
            product = self._call(math.prod, data.node, kind=kind)
            return HostArray.of([product], kind, (1,) if attribute(node, "keepdims", 1) else ())
        return None

    def _join(self, a: Any, b: Any) -> Any:
        if isinstance(a, tuple) and isinstance(b, tuple):
            return a + b
        return self._call(operator.concat, a, b, kind=dtypes.INT64)


def _is_whole(item: Any) -> bool:
    if not isinstance(item, fx.Node):
        return bool(item % 1 == 0)
    source = item.args[0] if item.target in (host.float32, torch.sym_float) else None
    return isinstance(source, fx.Node) and source.meta.get(ELEMENT_TYPE) in _INTEGERS


def _is_power_of_two(item: Any) -> bool:
    """Of moderate size, so that scaling by it neither overflows nor underflows."""
    if isinstance(item, fx.Node):
        return False
    fraction, exponent = math.frexp(abs(item))
    return fraction == 0.5 and abs(exponent) < 32
