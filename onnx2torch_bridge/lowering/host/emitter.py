"""Decides which nodes run on the host, and writes those that measure or move sizes."""

import math
import operator
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import fx

from ...ir_tools.editing import (
    attribute,
    convention_of,
    is_op,
    moved_inputs,
    rank,
    traits_of,
    walk,
)
from ...ir_tools.wrappers import given_inputs, run_wrapper, wants_host
from ...ops import dtypes
from ...passes.folding import LARGEST_FOLD, result_size
from .arithmetic import ELEMENTWISE, Arithmetic
from .calls import Calls
from .values import INTEGERS, LARGEST, Host, HostArray, HostTuple

_OPERATORS = (*ELEMENTWISE, "ReduceProd", "ConstantOfShape", "Range")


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


def _literal_range(bounds: list[HostArray]) -> HostArray | None:
    """As for the axes from one up to a rank."""
    kind = bounds[0].element_type
    if kind not in INTEGERS or not all(bound.is_literal for bound in bounds):
        return None
    numbers = range(*(bound.items.item() for bound in bounds))
    return HostArray.of(numbers, kind, (-1,)) if len(numbers) <= LARGEST else None


def _common_move(node: ir.Node, arrays: list[HostArray]) -> list[Host] | None:
    """The three steps by which exporters build nearly every shape, without running a wrapper."""
    data, last = arrays[0], arrays[-1]
    if is_op(node, "Concat") and attribute(node, "axis") == 0:
        if any(each.items.ndim != 1 for each in arrays):
            return None
        items = np.concatenate([each.items for each in arrays])
        return [HostArray(items, data.element_type)] if items.size <= LARGEST else None
    number = last.items.item() if len(arrays) == 2 and last.items.size == 1 else None
    if type(number) is not int:
        return None
    if is_op(node, "Unsqueeze") and data.items.ndim == 0 and number == 0:
        return [HostArray(data.items.reshape(1), data.element_type)]
    if is_op(node, "Gather") and data.items.ndim == 1 and attribute(node, "axis", 0) == 0:
        return [HostArray.of([data.items[number]], data.element_type, last.items.shape)]
    return None


class HostEmitter:
    """Writes the host's share of one fx graph."""

    def __init__(self, graph: fx.Graph, wanted: set[ir.Value]) -> None:
        self._calls = Calls(graph)
        self._arithmetic = Arithmetic(self._calls, wanted)
        self.remove_unused = self._calls.remove_unused

    def measure(self, node: ir.Node, source: fx.Node | Host) -> Host:
        """Shape and Size."""
        self._calls.node = node
        sizes: Any
        if isinstance(source, HostArray):
            sizes = source.items.shape
        elif isinstance(source, HostTuple):
            sizes = (self._calls.size(len, source.node),)
        else:
            sizes = self._calls.size(getattr, source, "shape", name="shape")
            if (count := rank(node.inputs[0])) is not None and node.op_type == "Shape":
                sizes = tuple(self._calls.item(sizes, axis) for axis in range(count))
        if node.op_type == "Size":
            count = math.prod(sizes) if isinstance(source, HostArray) else None
            return HostArray.of(
                [self._calls.size(math.prod, sizes) if count is None else count], dtypes.INT64, ()
            )
        part = slice(attribute(node, "start"), attribute(node, "end"))
        if isinstance(sizes, tuple):
            return HostArray.of(sizes[part], dtypes.INT64, (-1,))
        return HostTuple(self._calls.item(sizes, part) if node.attributes else sizes, dtypes.INT64)

    def can_run(self, node: ir.Node) -> bool:
        return _has_host_form(node) and None not in given_inputs(node)[:3]

    def run(self, node: ir.Node, inputs: list[Host | None]) -> list[Host] | None:
        """The node's outputs, or None if it is to run on tensors."""
        self._calls.node = node
        arrays = [each for each in inputs if isinstance(each, HostArray)]
        try:
            if any(isinstance(each, HostTuple) for each in inputs):
                result = self._on_tuples(inputs)
            elif traits_of(node).moves_elements:
                return _common_move(node, arrays) or self._move(inputs)
            elif node.op_type in ELEMENTWISE:
                result = self._arithmetic.elementwise(arrays)
            elif node.op_type == "Range":
                result = _literal_range(arrays)
            else:
                result = self._reduce_or_fill(arrays)
        except (ValueError, RuntimeError, TypeError, LookupError, ArithmeticError):
            return None  # It may lie in a branch that never runs; if it runs, it fails then.
        return None if result is None else [result]

    def _move(self, inputs: list[Host | None]) -> list[Host] | None:
        """Runs the wrapper on the items' numbers, to see where each one goes."""
        items: list[Any] = []
        tensors: list[torch.Tensor | None] = []
        for index, array in enumerate(inputs):
            if not isinstance(array, HostArray):
                tensors.append(None)
            elif index < len(moved_inputs(self._calls.node)):
                numbers = torch.arange(len(items), len(items) + array.items.size)
                tensors.append(numbers.reshape(array.items.shape))
                items.extend(array.items.flat)
            elif array.is_literal:
                tensors.append(array.tensor())
            else:
                return None
        if (
            result_size(self._calls.node, [each for each in tensors if each is not None])
            > LARGEST_FOLD
        ):
            return None
        results = run_wrapper(self._calls.node, tensors)
        if inputs[0] is None or any(result.numel() > LARGEST for result in results):
            return None
        kind = inputs[0].element_type
        return [
            HostArray.of(map(items.__getitem__, moved.reshape(-1).tolist()), kind, (*moved.shape,))
            for moved in results
        ]

    def _reduce_or_fill(self, arrays: list[HostArray]) -> HostArray | None:
        node, data = self._calls.node, arrays[0]
        if node.op_type == "ReduceProd":
            axes = list(arrays[1].items.flat) if len(arrays) > 1 else []
            is_whole = axes in ([0], [-1]) or not (axes or attribute(node, "noop_with_empty_axes"))
            if not is_whole or data.items.ndim != 1 or data.element_type not in INTEGERS:
                return None
            kind = data.element_type
            factors = list(data.items) or [1]
            product = reduce(lambda a, b: self._calls.call(operator.mul, a, b, kind=kind), factors)
            return HostArray.of([product], kind, (1,) if attribute(node, "keepdims", 1) else ())
        if not arrays[-1].is_literal or math.prod(shape := tuple(arrays[-1].items.flat)) > LARGEST:
            return None
        value = attribute(node, "value")
        if value is None or value.dtype not in INTEGERS:
            return None
        return HostArray.of([value.numpy().item()] * math.prod(shape), int(value.dtype), shape)

    def _on_tuples(self, inputs: list[Host | None]) -> Host | None:
        """The few operators that need no length."""
        node, data = self._calls.node, inputs[0]
        if data is None or data.element_type not in INTEGERS:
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
        if node.op_type == "Cast" and attribute(node, "to") in INTEGERS:
            return HostTuple(data.node, attribute(node, "to"))
        if node.op_type == "Gather":
            picked = [self._calls.item(data.node, index) for index in rest[0].items.flat]
            return HostArray.of(picked, kind, rest[0].items.shape)
        if node.op_type == "Slice" and (len(rest) < 4 or rest[3].items.item() == 1):
            part = slice(rest[0].items.item(), rest[1].items.item())
            return HostTuple(self._calls.item(data.node, part), kind)
        if node.op_type == "ReduceProd" and not attribute(node, "noop_with_empty_axes"):
            product = self._calls.call(math.prod, data.node, kind=kind)
            return HostArray.of([product], kind, (1,) if attribute(node, "keepdims", 1) else ())
        return None

    def _join(self, a: Any, b: Any) -> Any:
        if isinstance(a, tuple) and isinstance(b, tuple):
            return a + b
        return self._calls.call(operator.concat, a, b, kind=dtypes.INT64)
