"""Keeps traced code from running on a converted part's values at sizes that it does not fit."""

from contextlib import suppress
from typing import Any

import onnx_ir as ir
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from ..errors import RUN_FAILURES, ExportError
from ..ir_tools.editing import Rewrite, literal
from ..reading.value_types import Dim, dims
from .recording import Call, Received
from .replaying import Replay
from .tracing import LONGEST, copies, running

_ANY = (0, LONGEST)


def add_size_check(
    call: Call, received: Received, arrival: ir.Value, limits: dict[Dim, tuple[int, int]]
) -> ir.Node | None:
    """Adds a Reshape that changes nothing at the sizes that the trace holds for, and else fails.

    `arrival` is the trace's input for the value. Raises if a size is fixed that is known to vary.
    """
    allowed = [_ANY] * len(received.sizes)
    for axis, size in enumerate(dims(arrival.shape) or ()):
        if isinstance(received.sizes[axis], int):
            continue
        if isinstance(size, int):
            _refuse_if_free(call, received, axis)
            allowed[axis] = (size, size)
        elif call.reads_data:  # As after `if boxes.shape[0] > 3`.
            allowed[axis] = limits.get(size, _ANY)
    if set(allowed) <= {_ANY}:
        return None
    end = received.value.producer()
    assert end is not None
    out, (value,) = Rewrite(end), end.inputs
    lows, highs = zip(*allowed, strict=True)
    if all(each == _ANY or each[0] == each[1] for each in allowed):
        checked = out.add("Reshape", value, lows)  # A zero copies the size.
    else:
        shape = out.add("Min", out.add("Max", out.add("Shape", value), lows), highs)
        checked = out.add("Reshape", value, shape)
    end.replace_input_with(0, checked)
    return checked.producer()


def _refuse_if_free(call: Call, received: Received, axis: int) -> None:
    size, symbol = received.example.shape[axis], received.sizes[axis]
    was_sent = any(symbol in (dims(each.value.shape) or ()) for each in call.sent)
    is_inputs_own = symbol is not None and not was_sent
    is_declared_free = bool(received.declared) and not isinstance(received.declared[axis], int)
    if is_inputs_own or size == 0 or (call.reads_data and is_declared_free):
        raise ExportError(
            f"Axis {axis} of {received.label} can vary, but the traced code works only for the "
            f"size {size} that it has in the example. Avoid `int` on that size, and Python's loops "
            "and branches on it."
        )


def is_proven(check: ir.Node) -> bool:
    """Whether the joined graph's inferred sizes make the check needless."""
    if check.graph is None:
        return False
    value, shape = check.inputs
    found, wanted = dims(value.shape) if value else None, literal(shape)
    if found is None or wanted is None:
        return False
    return all(size in (0, known) for size, known in zip(wanted, found, strict=True))


def refuse_branches_on_emptiness(
    replay: Replay, args: tuple[Any, ...], arrivals: dict[Received, ir.Value], calls: list[Call]
) -> None:
    """torch takes every size for positive, and so drops `if boxes.shape[0] == 0` without a trace.
    The code is run on an empty result, to see whether it then calls other functions."""
    counted = {
        size: each
        for call in calls
        if call.reads_data and call.result
        for each in pytree.tree_leaves(list(call.result.operands.values()))
        if isinstance(each, Received)
        for size, inferred in zip(dims(arrivals[each].shape) or (), each.sizes, strict=False)
        if isinstance(size, str) and inferred is None
    }
    if not counted:
        return
    emptied = [
        each.example[
            tuple(slice(0 if size in counted else None) for size in dims(value.shape) or ())
        ]
        for each, value in arrivals.items()
    ]
    usual = _functions_called(replay, args, [each.example for each in arrivals])
    when_empty = _functions_called(replay, args, emptied)
    if any(first != second for first, second in zip(usual, when_empty, strict=False)):
        raise ExportError(
            f"The code takes another branch when {next(iter(counted.values())).label} is empty, "
            "and a trace holds only one. Remove the branch: most operators work on empty tensors."
        )


def _functions_called(replay: Replay, args: tuple[Any, ...], received: list[Tensor]) -> list[Any]:
    """Up to the first error: the other inputs need not fit an empty one."""
    log = _FunctionLog()
    copied = copies((args, received))
    with running(replay), suppress(*RUN_FAILURES), log:
        try:
            replay(*copied)
            log.functions.append("the end")
        except ExportError:
            log.functions.append("other parts")
    return log.functions


class _FunctionLog(TorchFunctionMode):
    def __init__(self) -> None:
        self.functions: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.functions.append(func)
        return func(*args, **(kwargs or {}))
