"""shifted - log(sum(exp(shifted))), where shifted = x - max(x), as LogSoftmax."""

import onnx_ir as ir

from ...ir_tools.editing import attribute, input_at, literal
from .fuse import fusion
from .matching import Match, is_overridden, replace


@fusion("Log")
def fuse_log_softmax(log: ir.Node) -> None:
    match = Match(log)
    last = match.only_user(log, "Sub")
    total = match.private_maker(log.inputs[0], "ReduceSum")
    exp = total and match.private_maker(total.inputs[0], "Exp")
    shift = exp and match.maker(exp.inputs[0], "Sub")
    x, subtracted = match.operands(shift)
    peak = match.maker(subtracted, "ReduceMax")
    if not (last and total and exp and shift and peak) or is_overridden("LogSoftmax"):
        return
    axis = _kept_axis(total)
    is_one_axis = axis is not None and axis == _kept_axis(peak)
    is_wired = match.operands(last) == [shift.outputs[0], log.outputs[0]]
    if is_one_axis and is_wired and match.source(peak.inputs[0]) is x:
        replace(last, "LogSoftmax", x, axis=axis)


def _kept_axis(reduction: ir.Node) -> int | None:
    match literal(input_at(reduction, 1)):
        case [int(axis)] if attribute(reduction, "keepdims", 1):
            return axis
    return None
