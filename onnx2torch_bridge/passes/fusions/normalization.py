"""x / sqrt(mean(x * x) + epsilon) as RMSNormalization; of x - mean(x), as LayerNormalization."""

from dataclasses import dataclass

import onnx_ir as ir
import torch

from ...ir_tools.editing import Constant, Rewrite, attribute, element_type, input_at, literal, rank
from ...ir_tools.numbers import constant_of
from ...ops.dtypes import BFLOAT16, DOUBLE, FLOAT, FLOAT16, torch_dtype
from ...opsets.downgrade import Inexpressible
from .fuse import decomposition, fusion
from .matching import Match, float_type, is_overridden, number, replace


@dataclass
class _Divisor:
    """sqrt(mean(x * x) + epsilon), over the last `axes` axes."""

    x: ir.Value
    axes: int
    epsilon: float
    element_type: int
    square: ir.Node


@dataclass
class _Norm:
    x: ir.Value | None
    last: ir.Node
    scale: ir.Value | None = None
    bias: ir.Value | None = None


@fusion("Sqrt")
def fuse_normalization(root: ir.Node) -> None:
    match = Match(root)
    divisor = _divisor(match, root)
    # The operators standardise in float32, which is too coarse for doubles.
    if divisor is None or divisor.element_type not in (FLOAT, FLOAT16, BFLOAT16):
        return
    op_type, norm = "LayerNormalization", _layer_norm(match, root, divisor)
    if norm is None:
        op_type, norm = "RMSNormalization", _rms_norm(match, root, divisor)
    if norm is not None and not is_overridden(op_type):
        scale = norm.scale or Constant(torch.ones((), dtype=torch_dtype(divisor.element_type)))
        weights = [_without_leading_ones(w, divisor.axes) for w in (scale, norm.bias) if w]
        x = _broadcast_up(Rewrite(norm.last), norm.x, weights, divisor.axes)
        replace(norm.last, op_type, x, *weights, axis=-divisor.axes, epsilon=divisor.epsilon)


@decomposition("LayerNormalization", "RMSNormalization")
def decompose_normalization(node: ir.Node) -> None:
    if any(value.uses() for value in node.outputs[1:]):
        raise Inexpressible("its statistics are used")
    rewrite, x, kind = Rewrite(node), node.inputs[0], float_type(node)
    add, axis, count = rewrite.add, attribute(node, "axis", -1), rank(x)
    if axis >= 0:
        if count is None:
            raise Inexpressible("the rank of its input is not known")
        axis -= count
    axes = list(range(axis, 0))
    # Half precision would overflow in the square.
    wide = kind if kind in (FLOAT, DOUBLE) else FLOAT
    y = x if wide == kind else add("Cast", x, to=wide)
    if node.op_type == "LayerNormalization":
        y = add("Sub", y, add("ReduceMean", y, axes))
    variance = add("ReduceMean", add("Pow", y, constant_of(2.0, wide)), axes)
    epsilon = constant_of(attribute(node, "epsilon", 1e-5), wide)
    y = add("Div", y, add("Sqrt", add("Add", variance, epsilon)))
    result_type = element_type(node.inputs[1]) or kind
    y = add("Mul", y if wide == result_type else add("Cast", y, to=result_type), node.inputs[1])
    rewrite.replace(y if input_at(node, 2) is None else add("Add", y, node.inputs[2]))


def _divisor(match: Match, root: ir.Node) -> _Divisor | None:
    add = match.private_maker(root.inputs[0], "Add")
    for variance, constant in (match.operands(add), match.operands(add)[::-1]):
        mean = match.private_maker(variance, "ReduceMean")
        square = match.private_maker(mean.inputs[0], "Pow", "Mul") if mean else None
        x, second = match.operands(square)
        axes = _trailing_axes(mean)
        if square is None or x is None or not axes:
            continue
        x_rank = rank(x) or axes
        is_square = second is x if square.op_type == "Mul" else number(second, x_rank) == 2
        if is_square and (epsilon := number(constant, x_rank)) is not None:
            return _Divisor(x, axes, epsilon, element_type(constant), square)
    return None


def _trailing_axes(mean: ir.Node | None) -> int:
    """How many axes a ReduceMean takes, if they are the last ones and it keeps them; else 0."""
    axes = literal(input_at(mean, 1)) if mean and attribute(mean, "keepdims", 1) else None
    if mean is None or not isinstance(axes, list):
        return 0
    from_end = sorted(axis - (rank(mean.inputs[0]) or 0) if axis >= 0 else axis for axis in axes)
    return len(axes) if from_end == list(range(-len(axes), 0)) else 0


def _reciprocal(match: Match, root: ir.Node, divisor: _Divisor) -> ir.Node | None:
    node = match.only_user(root, "Reciprocal", "Div")
    if node is None or node.op_type == "Reciprocal":
        return node
    return node if number(node.inputs[0], rank(divisor.x) or divisor.axes) == 1 else None


def _quotient(
    match: Match, root: ir.Node, divisor: _Divisor
) -> tuple[ir.Node | None, ir.Value | None]:
    """The node that divides by the root, and what it divides."""
    if reciprocal := _reciprocal(match, root, divisor):
        times = match.only_user(reciprocal, "Mul")
        return times, match.beside(times, reciprocal)
    division = match.only_user(root, "Div")
    dividend, by = match.operands(division)
    return (division, dividend) if by is root.outputs[0] else (None, None)


def _centring(
    match: Match, centred: ir.Value | None, axes: int
) -> tuple[ir.Value | None, ir.Node | None, ir.Node | None]:
    """x, and the ReduceMean and Sub that make x - mean(x)."""
    difference = match.maker(centred, "Sub")
    x, subtrahend = match.operands(difference)
    mean = match.maker(subtrahend, "ReduceMean")
    if mean and match.source(mean.inputs[0]) is x and _trailing_axes(mean) == axes:
        return x, mean, difference
    return None, None, None


def _layer_norm(match: Match, root: ir.Node, divisor: _Divisor) -> _Norm | None:
    x, *centring = _centring(match, divisor.x, divisor.axes)
    if x is None:
        return None
    quotient, dividend = _quotient(match, root, divisor)
    # Some exporters subtract the mean a second time.
    again, *centring_again = _centring(match, dividend, divisor.axes)
    if quotient is None or again is not x:
        return _tensorflow_layer_norm(match, root, divisor)
    if not match.is_closed([*centring, *centring_again], [divisor.square, quotient]):
        return None
    norm = _scaled(match, x, quotient, divisor)
    add = match.only_user(norm.last, "Add")
    if norm.scale and add and _fits(bias := match.beside(add, norm.last), x, divisor.axes):
        norm.last, norm.bias = add, bias
    return norm


def _tensorflow_layer_norm(match: Match, root: ir.Node, divisor: _Divisor) -> _Norm | None:
    """x * gain + (bias - mean * gain), where gain = scale / root."""
    x, mean, difference = _centring(match, divisor.x, divisor.axes)
    reciprocal = _reciprocal(match, root, divisor)
    gain = match.only_user(reciprocal, "Mul")
    products = match.uses(gain.outputs[0]) if gain else []
    by_factor = {match.beside(match.maker(n.outputs[0], "Mul"), gain): n for n in products}
    if mean is None or len(products) != 2 or by_factor.keys() != {x, mean.outputs[0]}:
        return None
    shift = match.only_user(by_factor[mean.outputs[0]], "Sub")
    last = match.only_user(shift, "Add")
    scale, (bias, subtrahend) = match.beside(gain, reciprocal), match.operands(shift)
    if last is None or last is not match.only_user(by_factor[x], "Add"):
        return None
    is_closed = match.is_closed([mean, difference], [divisor.square, *products])
    is_shifted = subtrahend is by_factor[mean.outputs[0]].outputs[0]
    fits = _fits(scale, x, divisor.axes) and _fits(bias, x, divisor.axes)
    return _Norm(x, last, scale, bias) if is_closed and is_shifted and fits else None


def _rms_norm(match: Match, root: ir.Node, divisor: _Divisor) -> _Norm | None:
    quotient, dividend = _quotient(match, root, divisor)
    if quotient is None or dividend is not divisor.x:
        return None
    return _scaled(match, divisor.x, quotient, divisor)


def _scaled(match: Match, x: ir.Value, quotient: ir.Node, divisor: _Divisor) -> _Norm:
    """Takes in the Mul that follows, and Casts to float32 and back, which the operators imply."""
    before, after = match.maker(x, "Cast"), match.only_user(quotient, "Cast")
    source: ir.Value | None = x
    last = quotient
    if before and after and divisor.element_type == FLOAT:
        narrow = element_type(before.inputs[0])
        if narrow in (FLOAT16, BFLOAT16) and attribute(after, "to") == narrow:
            source, last = before.inputs[0], after
    times = match.only_user(last, "Mul")
    if times and _fits(scale := match.beside(times, last), x, divisor.axes):
        return _Norm(source, times, scale)
    return _Norm(x, quotient)


def _fits(weight: ir.Value | None, x: ir.Value | None, axes: int) -> bool:
    """Whether it varies only over the normalised axes, and is not known to broadcast x up."""
    if weight is None or x is None or weight.shape is None:
        return False
    sizes = list(weight.shape)
    if len(sizes) > axes and not (
        isinstance(weight, Constant) and len(sizes) <= (rank(x) or 0) and set(sizes[:-axes]) == {1}
    ):
        return False
    pairs = zip(reversed(sizes), reversed(list(x.shape or ())), strict=False)
    return all(size == 1 or own != 1 for size, own in pairs)


def _broadcast_up(
    rewrite: Rewrite, x: ir.Value | None, weights: list[ir.Value], axes: int
) -> ir.Value | None:
    """Expands x where a size of it may turn out to be 1, which a weight would broadcast.

    The operators do not do that. Repeating elements changes neither their mean nor their variance.
    """
    assert x is not None
    known = list(x.shape or ())[-axes:]
    own = [None] * (axes - len(known)) + known
    result = x
    for weight in weights:
        sizes = list(weight.shape or ())[-axes:]
        places = [axis for axis in range(-len(sizes), 0) if sizes[axis] != 1]
        if all(isinstance(own[axis], int) for axis in places):
            continue
        if isinstance(weight, Constant):
            result = rewrite.add("Expand", result, weight.data.shape[-axes:])
            for axis in places:
                own[axis] = sizes[axis]
        else:
            result = rewrite.add("Expand", result, rewrite.add("Shape", weight))
        result.type, result.shape = x.type, x.shape
    return result


def _without_leading_ones(weight: ir.Value, axes: int) -> ir.Value:
    if isinstance(weight, Constant) and weight.tensor.ndim > axes and len(weight.uses()) == 1:
        return weight.moved(("reshape", tuple(weight.tensor.shape[-axes:])))
    return weight
