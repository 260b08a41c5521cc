"""Elementwise operators on the host, with the rounding that their element types have."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import fx

from ...ir_tools.editing import (
    attribute,
    is_op,
)
from ...module.origin import ELEMENT_TYPE
from ...ops import dtypes, host
from .calls import Calls
from .values import FLOATS, HOST_TYPES, INTEGERS, LARGEST, HostArray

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
ELEMENTWISE = (*_ARITHMETIC, *_TESTS, *_ROUNDINGS, "Div", "Mod", "Sqrt", "Cast", "Where")


class Arithmetic:
    def __init__(self, calls: Calls, wanted: set[ir.Value]) -> None:
        self._calls = calls
        self._wanted = wanted

    def elementwise(self, arrays: list[HostArray]) -> HostArray | None:
        node = self._calls.node
        kind = result_kind = arrays[-1].element_type
        if node.op_type in _TESTS:
            result_kind = dtypes.BOOL
        elif node.op_type == "Cast":
            result_kind = attribute(node, "to")
        # Exact float32 steps pin symbolic sizes under torch.compile, so do no more than needed.
        has_floats = kind in FLOATS or result_kind in FLOATS
        if result_kind not in HOST_TYPES or (has_floats and node.outputs[0] not in self._wanted):
            return None
        spread = np.broadcast_arrays(*(array.items for array in arrays))
        if spread[0].size > LARGEST:
            return None
        operands = zip(*(items.flat for items in spread), strict=True)
        results = [self._scalar(list(each), kind, result_kind) for each in operands]
        return HostArray.of(results, result_kind, spread[0].shape)

    def _scalar(self, operands: list[Any], kind: int, result_kind: int) -> Any:
        op_type = self._calls.node.op_type
        if op_type == "Cast":
            return self._cast(operands[0], kind, result_kind)
        if op_type == "Where":
            if not isinstance(operands[0], fx.Node):
                return host.select(*operands)
            return self._calls.call(host.select, *operands, kind=kind)
        if op_type == "Equal" and any(map(self._calls.is_size, operands)):
            # Exporters test sizes against -1 before every Expand.
            numbers = [each for each in operands if not isinstance(each, fx.Node)]
            if numbers and min(numbers) < 0:
                return False
        if op_type in _TESTS:
            return self._calls.call(_TESTS[op_type], *operands, kind=dtypes.BOOL)
        if op_type in _ROUNDINGS:
            whole = self._calls.call(_ROUNDINGS[op_type], *operands, kind=dtypes.INT64)
            return self._calls.call(torch.sym_float, whole, kind=kind)
        if op_type == "Div" and kind == dtypes.FLOAT and self._is_whole_division(operands):
            return self._calls.call(host.whole_div, *operands, kind=kind)
        function = _ARITHMETIC.get(op_type) or self._division(operands, kind)
        if len(operands) == 1 and op_type not in ("Min", "Max"):
            result = self._calls.call(function, *operands, kind=kind)
        else:
            result = reduce(lambda a, b: self._calls.call(function, a, b, kind=kind), operands)
        if kind != dtypes.FLOAT or self._needs_no_rounding(operands):
            return result
        return self._calls.call(host.float32, result, kind=kind)

    def _needs_no_rounding(self, operands: list[Any]) -> bool:
        """Whether a float32 step gives the same in doubles. torch.export pins what is rounded."""
        op_type = self._calls.node.op_type
        factors = {"Mul": operands, "Div": operands[1:]}.get(op_type, ())
        return op_type in ("Neg", "Abs", "Min", "Max") or any(map(_is_power_of_two, factors))

    def _is_whole_division(self, operands: list[Any]) -> bool:
        """Of whole numbers, with only the quotient's floor or ceiling wanted."""
        return all(map(_is_whole, operands)) and all(
            is_op(use.node, *_ROUNDINGS)
            or (is_op(use.node, "Cast") and attribute(use.node, "to") in INTEGERS)
            for use in self._calls.node.outputs[0].uses()
        )

    def _division(self, operands: list[Any], kind: int) -> Callable[..., Any]:
        op_type = self._calls.node.op_type
        if kind in FLOATS:
            if op_type == "Mod":
                raise ValueError("left to tensors")
            return operator.truediv if op_type == "Div" else torch.sym_sqrt
        are_sizes = all(map(self._calls.is_size, operands))
        if op_type == "Div":
            return operator.floordiv if are_sizes else host.truncating_div
        if op_type != "Mod":
            raise ValueError("left to tensors")
        floors = are_sizes or not attribute(self._calls.node, "fmod", 0)
        return operator.mod if floors else host.truncating_mod

    def _cast(self, item: Any, kind: int, to: int) -> Any:
        if not isinstance(item, fx.Node):
            return np.array(item).astype(ir.DataType(to).numpy()).item()
        if to == kind or (kind in INTEGERS and to in INTEGERS):
            return item
        if to == dtypes.BOOL:
            return self._calls.call(operator.ne, item, 0, kind=to)
        if kind == dtypes.BOOL:
            item = self._calls.call(host.select, item, 1, 0, kind=dtypes.INT64)
        elif to in INTEGERS:
            item = self._calls.call(math.trunc, item, kind=to)
        if to in INTEGERS:
            return item
        return self._calls.call(
            host.float32 if to == dtypes.FLOAT else torch.sym_float, item, kind=to
        )


def _is_whole(item: Any) -> bool:
    if not isinstance(item, fx.Node):
        return bool(item % 1 == 0)
    source = item.args[0] if item.target in (host.float32, torch.sym_float) else None
    return isinstance(source, fx.Node) and source.meta.get(ELEMENT_TYPE) in INTEGERS


def _is_power_of_two(item: Any) -> bool:
    """Of moderate size, so that scaling by it neither overflows nor underflows."""
    if isinstance(item, fx.Node):
        return False
    fraction, exponent = math.frexp(abs(item))
    return fraction == 0.5 and abs(exponent) < 32
