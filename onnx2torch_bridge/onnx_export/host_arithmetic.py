"""Writes the host's arithmetic on sizes back as operators on small tensors."""

import math
import operator
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch

from ..ir_tools.numbers import constant_of
from ..ops import dtypes, host
from .emitter import Emitter, NeedsTracing

_OPERATORS: dict[Any, str] = {
    operator.add: "Add",
    operator.sub: "Sub",
    operator.mul: "Mul",
    operator.neg: "Neg",
    operator.truediv: "Div",
    operator.floordiv: "Div",  # Used only where neither side is negative.
    host.truncating_div: "Div",
    host.whole_div: "Div",
    operator.mod: "Mod",
    abs: "Abs",
    torch.sym_min: "Min",
    torch.sym_max: "Max",
    torch.sym_sqrt: "Sqrt",
    operator.and_: "And",
    operator.or_: "Or",
    torch.sym_not: "Not",
    host.negated: "Not",
}
_COMPARISONS: dict[Any, str] = {
    operator.eq: "Equal",
    operator.lt: "Less",
    operator.le: "LessOrEqual",
    operator.gt: "Greater",
    operator.ge: "GreaterOrEqual",
}
_ROUNDINGS: dict[Any, str] = {math.floor: "Floor", math.ceil: "Ceil"}
# operator.ne compares with zero, for a cast to bool.
_CASTS = (host.float32, torch.sym_float, math.trunc, operator.ne)


@dataclass(frozen=True)
class Number:
    """A value that the module keeps on the host: a scalar, or a vector of unknown length."""

    value: ir.Value
    element_type: int
    is_vector: bool = False


def write_host_call(out: Emitter, function: Any, args: tuple[Any, ...], kind: int) -> Number:
    if function is getattr:
        return Number(out.add("Shape", args[0]), dtypes.INT64, is_vector=True)
    if function is operator.getitem:
        return _item(out, *args)
    if function is operator.concat:
        parts = [as_tensor(out, part, dtypes.INT64) for part in args]
        return Number(out.add("Concat", *parts, axis=0), dtypes.INT64, is_vector=True)
    if function in (len, math.prod):
        sizes = as_tensor(out, args[0], dtypes.INT64)
        made = (
            out.add("Size", sizes) if function is len else out.add("ReduceProd", sizes, keepdims=0)
        )
        return Number(made, dtypes.INT64)
    if function in _CASTS:
        return Number(as_tensor(out, args[0], kind), kind)
    if function in _ROUNDINGS:
        return Number(out.add(_ROUNDINGS[function], args[0].value), args[0].element_type)
    if function in _COMPARISONS:
        common = _common_type(args)
        operands = [as_tensor(out, arg, common) for arg in args]
        return Number(out.add(_COMPARISONS[function], *operands), dtypes.BOOL)
    if function is host.select:
        condition = as_tensor(out, args[0], dtypes.BOOL)
        if args[1:] == (1, 0):
            return Number(out.add("Cast", condition, to=kind), kind)
        return Number(
            out.add("Where", condition, *(as_tensor(out, a, kind) for a in args[1:])), kind
        )
    operands = [as_tensor(out, arg, kind) for arg in args]
    if function is host.truncating_mod:
        return Number(out.add("Mod", *operands, fmod=1), kind)
    if function not in _OPERATORS:
        raise NeedsTracing(f"the graph calls {function!r} on sizes")
    return Number(out.add(_OPERATORS[function], *operands), kind)


def _common_type(args: tuple[Any, ...]) -> int:
    kinds = {arg.element_type for arg in args if isinstance(arg, Number)}
    floats = kinds & dtypes.STANDARD_FLOATS
    return max(floats) if floats else dtypes.BOOL if dtypes.BOOL in kinds else dtypes.INT64


def _item(out: Emitter, sizes: Number, index: int | slice) -> Number:
    if isinstance(index, int):
        return Number(out.add("Gather", sizes.value, index, axis=0), sizes.element_type)
    end = torch.iinfo(torch.int64).max if index.stop is None else index.stop
    part = out.add("Slice", sizes.value, [index.start or 0], [end])
    return Number(part, sizes.element_type, is_vector=True)


def as_tensor(out: Emitter, given: Any, element_type: int) -> ir.Value:
    """`given` is a Python number, a Number, or nested tuples of those."""
    if isinstance(given, Number):
        is_same = given.element_type == element_type
        return given.value if is_same else out.add("Cast", given.value, to=element_type)
    if not isinstance(given, tuple | list) or _is_literal(given):
        return constant_of(given, element_type)
    rows = [
        constant_of([item], element_type)
        if _is_literal(item)
        else out.add("Unsqueeze", as_tensor(out, item, element_type), [0])
        for item in given
    ]
    return rows[0] if len(rows) == 1 else out.add("Concat", *rows, axis=0)


def _is_literal(given: Any) -> bool:
    return (
        all(map(_is_literal, given))
        if isinstance(given, tuple | list)
        else not isinstance(given, Number)
    )


def natural_type(given: Any) -> int:
    """For an input whose type in the file is not known."""
    if isinstance(given, Number):
        return given.element_type
    if isinstance(given, tuple | list):
        return natural_type(given[0]) if given else dtypes.INT64
    return {bool: dtypes.BOOL, int: dtypes.INT64}.get(type(given), dtypes.FLOAT)


def with_rank(out: Emitter, given: Any, element_type: int, rank: int | None) -> ir.Value:
    """Files give scalars as vectors of one element, and the other way round."""
    is_vector = isinstance(given, tuple | list)
    if rank == 0 and is_vector and len(given) == 1:
        given = given[0]
    elif rank == 1 and not is_vector and not (isinstance(given, Number) and given.is_vector):
        given = (given,)
    return as_tensor(out, given, element_type)
