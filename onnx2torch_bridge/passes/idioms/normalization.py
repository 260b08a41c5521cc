"""Decomposed layer, RMS, group and batch normalisations as their operators."""

from math import prod
from typing import Any

import onnx_ir as ir
import torch

from ...ir_tools.editing import (
    Constant,
    Rewrite,
    Role,
    attribute,
    element_type,
    is_op,
    literal,
    rank,
)
from ...ops.dtypes import BFLOAT16, FLOAT, FLOAT16, torch_dtype
from ..fusions.matching import Match, is_overridden, number
from ..layers.recognition import is_weight
from .affine import ARITHMETIC, Affine, Search, Terms, plus, times
from .editor import Editor, is_from_torch, only_reader
from .moments import Moments
from .sizes import Axes, Shape, product, reduced_axes, reduced_shape

# The operators standardise in float32, which is too coarse for doubles.
_TYPES = (FLOAT, FLOAT16, BFLOAT16)


def from_square_root(editor: Editor, root: ir.Node) -> None:
    if is_from_torch(root):  # A module that computes this itself keeps its own forward.
        return
    match = Match(root)
    operands = match.operands(match.private_maker(root.inputs[0], "Add"))
    for variance, constant in (operands, operands[::-1]):
        epsilon = number(constant, rank(variance))
        if epsilon is not None and element_type(constant) in _TYPES:
            if isinstance(variance, Constant):
                _batch_norm(editor, root, variance, epsilon)
            else:
                _from_moments(editor, root, variance, epsilon)


def _from_moments(editor: Editor, root: ir.Node, variance: ir.Value | None, epsilon: float) -> None:
    moments = Moments(editor, Match(root))
    centred = moments.variance(variance)
    if (x := centred or moments.mean_square(variance)) is None:
        return
    shape, axes = editor.sizes.of(x), moments.axes
    if editor.sizes.of(root.outputs[0]) != reduced_shape(shape, axes):
        return
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    if centred and len(kept) == 2 and kept[0] == 0 and is_op(x.producer(), "Reshape"):
        affine = _search(editor, root, x, moments, (kept[1], kept[1] + 1)).after(root)
        if affine and _group_norm(editor, x, kept[1], affine, epsilon):
            return
    search = _search(editor, root, x, moments if centred else None, axes)
    if all(isinstance(shape[axis], int) for axis in axes) and (affine := search.after(root)):
        op_type = "LayerNormalization" if centred else "RMSNormalization"
        weights = _weights(editor, affine, x, [shape[axis] for axis in axes])
        attributes = {"axis": -len(axes), "epsilon": epsilon}
        _replace(editor, affine.last, op_type, x, weights, [*kept, *axes], **attributes)


def _search(
    editor: Editor, root: ir.Node, x: ir.Value, moments: Moments | None, axes: Axes
) -> Search:
    """For (x - mean) / root, or without `moments` for x / root."""
    mean = ir.Value()
    centred: Terms = {(x,): 1, (mean,): -1} if moments else {(x,): 1}

    def known(value: ir.Value) -> Terms | None:
        if value is x:
            return {(x,): 1}
        if moments and moments.aligned_mean(value) is x:
            return {(mean,): 1}
        return centred if moments and moments.centred(value) is x else None

    divisor = root.outputs[0]
    standardised = times(centred, {(divisor,): 1})
    return Search(
        editor.sizes,
        Match(root),
        known,
        standardised,
        editor.sizes.of(x),
        axes,
        divisor,
        bool(moments),
    )


def _batch_norm(editor: Editor, root: ir.Node, variance: Constant, epsilon: float) -> None:
    own = tuple(variance.data.shape)
    long_axes = [axis - len(own) for axis, size in enumerate(own) if size > 1]
    if len(long_axes) != 1 or epsilon <= 0 or variance.given_role is Role.PARAMETER:
        return
    nodes, nearby = [root], {}
    for _ in range(4):
        nodes = [u for n in nodes for u, _ in n.outputs[0].uses() if is_op(u, *ARITHMETIC)]
        makers = [value.producer() for node in nodes for value in node.inputs if value]
        for node in (*nodes, *(each for each in makers if each and is_op(each, "Sub"))):
            nearby.update(dict.fromkeys(filter(None, node.inputs)))
    means = [each for each in nearby if isinstance(each, Constant) and each.data.shape == own]
    for x in (each for each in nearby if not isinstance(each, Constant)):
        shape = editor.sizes.of(x)
        channels = len(shape) + long_axes[0]
        if channels < 1 or len(own) > len(shape) or shape[channels] != own[long_axes[0]]:
            continue
        for mean in (each for each in means if each.given_role is not Role.PARAMETER):
            known: dict[ir.Value, Terms] = {x: {(x,): 1}, mean: {(mean,): 1}}
            standardised = times(plus(known[x], known[mean], -1), {(root.outputs[0],): 1})
            search = Search(
                editor.sizes,
                Match(root),
                known.get,
                standardised,
                shape,
                (channels,),
                root.outputs[0],
            )
            affine = search.after(root)
            if affine and affine.scale and affine.bias:
                held = [
                    editor.reshaped(each) for each in (affine.scale, affine.bias, mean, variance)
                ]
                perm = _channels_first(len(shape), channels)
                _replace(editor, affine.last, "BatchNormalization", x, held, perm, epsilon=epsilon)
                return


def from_instance_norm(editor: Editor, node: ir.Node) -> None:
    """torch writes GroupNorm as an InstanceNormalization of each group."""
    grouped = node.inputs[0]
    if grouped and _is_plain(node) and is_op(grouped.producer(), "Reshape"):
        _group_norm(editor, grouped, 1, Affine(node), attribute(node, "epsilon", 1e-5))


def _group_norm(
    editor: Editor, grouped: ir.Value, axis: int, inner: Affine, epsilon: float
) -> bool:
    """`grouped` has the groups on `axis`, and `inner` standardises each one of each sample."""
    x = Match(inner.last).operands(grouped.producer())[0]
    back = only_reader(inner.last.outputs[0], "Reshape")
    shape, parts = editor.sizes.of(x), editor.sizes.of(grouped)
    if x is None or back is None:
        return False
    # An exporter has merged the Reshape back with a Flatten. Zeros there would copy other sizes.
    is_merged = editor.sizes.of(back.outputs[0]) != shape
    if is_merged and not (inner.scale and 0 not in (literal(back.inputs[1]) or [0])):
        return False
    if len(shape) <= axis or shape[:axis] != parts[:axis] or element_type(x) not in _TYPES:
        return False
    groups, channels = parts[axis], shape[axis]
    if inner.scale or inner.bias:
        affine = Affine(back, inner.scale, inner.bias)
        channels = channels if product(parts[axis : axis + 2]) == channels else 0
    else:
        if not isinstance(channels, int):
            channels = _size_of_factor(back)
        affine = _affine_after(editor, back, (*shape[:axis], channels, *shape[axis + 1 :]), (axis,))
    if not (isinstance(groups, int) and isinstance(channels, int) and 0 < groups <= channels):
        return False
    if channels % groups:
        return False
    if is_merged:
        rewrite = Rewrite(back)
        own = rewrite.add_node(
            "Reshape", [back.inputs[0], rewrite.add("Shape", x)], {"allowzero": 1}
        )
        back.replace_input_with(0, editor.typed(own.outputs[0], x, shape))
        affine = Affine(own, inner.scale, inner.bias)
    weights = _weights(editor, affine, x, [channels])
    weights += [_filled(0, x, [channels])] * (affine.bias is None)
    perm, attributes = _channels_first(len(shape), axis), {"num_groups": groups, "epsilon": epsilon}
    return _replace(editor, affine.last, "GroupNormalization", x, weights, perm, **attributes)


def from_batch_statistics(editor: Editor, node: ir.Node) -> None:
    """Keras 2 makes each row a channel, and normalises that by its batch's own statistics."""
    match, back = Match(node), only_reader(node.outputs[0], "Reshape")
    if back is None or len(node.inputs) != 5 or not _is_plain(node) or len(node.outputs) > 1:
        return
    rows, _, _, mean, variance = match.operands(node)
    moments, squeeze = Moments(editor, match, (0, 2, 3)), match.maker(mean, "Squeeze")
    total, count = match.operands(match.maker(variance, "Div"))
    squares = match.maker(total, "ReduceSumSquare")
    if not (squeeze and squares and reduced_axes(squeeze) == reduced_axes(squares) == moments.axes):
        return
    if (
        moments.mean(squeeze.inputs[0]) is not rows
        or moments.centred(squares.inputs[0]) is not rows
    ):
        return
    x, parts = match.operands(match.maker(rows, "Reshape"))[0], editor.sizes.of(rows)
    shape, width = editor.sizes.of(x), product(parts[2:])
    if x is None or parts[:1] != (1,) or editor.sizes.of(back.outputs[0]) != shape:
        return
    cast = match.maker(count, "Cast")
    counted = list(editor.sizes.entries_of(cast.inputs[0])) if cast else [literal(count)]
    firsts = [axis for axis in range(len(shape)) if product(shape[axis:]) == width]
    if firsts and isinstance(width, int) and counted == [width] and element_type(x) in _TYPES:
        axes = tuple(range(firsts[-1], len(shape)))
        affine = _affine_after(editor, back, shape, axes)
        weights = _weights(editor, affine, x, [shape[axis] for axis in axes])
        attributes = {"axis": -len(axes), "epsilon": attribute(node, "epsilon", 1e-5)}
        perm = list(range(len(shape)))
        _replace(editor, affine.last, "LayerNormalization", x, weights, perm, **attributes)


def _is_plain(node: ir.Node) -> bool:
    """Whether its scale is ones and its bias is zeros, and neither is in the state_dict."""
    for wanted, value in zip((1, 0), node.inputs[1:3], strict=False):
        maker = value.producer() if value else None
        fill = maker.inputs[0] if maker and is_op(maker, "Expand") else value
        if not isinstance(fill, Constant) or fill.is_state or fill.tensor.is_meta:
            return False
        if (fill.tensor != wanted).any():
            return False
    return len(node.inputs) > 2


def _affine_after(editor: Editor, node: ir.Node, shape: Shape, axes: Axes) -> Affine:
    terms: Terms = {(node.outputs[0],): 1}
    search = Search(editor.sizes, Match(node), {node.outputs[0]: terms}.get, terms, shape, axes)
    return search.after(node) or Affine(node)


def _size_of_factor(node: ir.Node) -> int:
    scaling = only_reader(node.outputs[0], "Mul")
    return prod(each.tensor.numel() for each in scaling.inputs if is_weight(each)) if scaling else 0


def _channels_first(count: int, channels: int) -> list[int]:
    return [0, channels, *(axis for axis in range(1, count) if axis != channels)]


def _filled(value: int, x: ir.Value, shape: list[Any]) -> Constant:
    return Constant(torch.full(shape, value, dtype=torch_dtype(element_type(x))))


def _weights(editor: Editor, affine: Affine, x: ir.Value, shape: list[Any]) -> list[Constant]:
    weights = [affine.scale or _filled(1, x, shape), *filter(None, [affine.bias])]
    return [editor.reshaped(each, tuple(shape)) for each in weights]


def _replace(
    editor: Editor,
    last: ir.Node,
    op_type: str,
    x: ir.Value,
    weights: list[Constant],
    perm: list[int],
    **attributes: Any,
) -> bool:
    """Puts the operator between the Transposes that it needs, which cancel with those beside it."""
    if is_overridden(op_type):
        return False
    rewrite, x = Rewrite(last), editor.permuted(Rewrite(last), x, perm)
    y = editor.typed(rewrite.add(op_type, x, *weights, **attributes), x, editor.sizes.of(x))
    result = editor.permuted(rewrite, y, [perm.index(axis) for axis in range(len(perm))])
    editor.replace(last, result)
    for node, _ in result.uses() if result is not y else ():
        after = list(attribute(node, "perm", ())) if is_op(node, "Transpose") else []
        if sorted(after) == sorted(perm):
            editor.replace(node, editor.permuted(Rewrite(node), result, after))
    return True
