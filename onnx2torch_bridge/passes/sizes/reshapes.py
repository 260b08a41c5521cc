"""Makes a Reshape's sizes follow the axes that it merges and splits.

With the input's elements in a row, each axis covers a span of the running product of the sizes.
An axis that varies goes to the axis of the result whose span holds its own.
"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate
from math import prod
from operator import mul

import onnx_ir as ir
import torch

from ...ir_tools.editing import Constant, Operand, Rewrite, attribute, label, set_input
from .probes import Factor, Probes, Refusal, Size, recast
from .running import run_node, with_data

Plan = list[list[Factor]]
"""For each axis of the result, the axes that vary in it."""


def plan_reshape(probes: Probes, node: ir.Node) -> Plan:
    """Rewrites the sizes of a Reshape. A Flatten has none, and is only planned."""
    x = node.inputs[0]
    sizes = probes.sizes(x)
    if not any(size.varies for size in sizes) or not all(size.baked for size in sizes):
        return []
    if node.op_type == "Flatten":
        axis = attribute(node, "axis", 1)
        axes = list(range(len(sizes)))
        return [_placed(probes, x, part) for part in (axes[:axis], axes[axis:])]
    # A node is planned again when its input has changed.
    set_input(node, 1, node.meta.setdefault("file_shape", node.inputs[1]))
    entries = probes.entries(node.inputs[1])
    target = list(run_node(node, probes.lookup(0))[0].shape)
    if not target:
        return []
    inferred = next((place for place, entry in enumerate(entries) if entry.baked == -1), None)
    try:
        plan = _assign(probes, node, target, inferred)
    except Refusal:
        if _follows_already(sizes, entries):
            return []
        raise
    if _follows_already(sizes, entries):
        # The file knows best where its axes go.
        return [f if e.varies or e.baked < 1 else [] for f, e in zip(plan, entries, strict=True)]
    _check_not_reordered(probes, node, plan, target, inferred)
    _write(probes, node, plan, target, inferred)
    return plan


def _check_not_reordered(
    probes: Probes, node: ir.Node, plan: Plan, target: list[int], inferred: int | None
) -> None:
    """Some models view `[length, width]` as `[width, length]`, where they might transpose it."""
    edges = set(_starts(probes.baked_shape(node.inputs[0])))
    starts = _starts(target)
    crossing = [axis for axis in range(len(target)) if not edges >= {*starts[axis : axis + 2]}]
    fixed = {target[axis] for axis in crossing if not plan[axis]} - {1}
    for axis in crossing:
        lengths = [factor.size.baked for factor in plan[axis] if probes.is_length(factor.size)]
        size = prod(lengths)
        if axis != inferred and size != target[axis] and size in fixed:
            raise Refusal(
                f"{label(node)} makes the shape {target}, and the file does not say whether "
                f"{size} or {target[axis]} follows the input's size."
            )


def _starts(sizes: Iterable[int]) -> list[int]:
    return list(accumulate(sizes, mul, initial=1))


def _follows_already(sizes: list[Size], entries: list[Size]) -> bool:
    return all(
        any(entry[probe] != entry.baked for entry in entries)
        for size in sizes
        for probe in range(len(size))
        if size[probe] != size.baked
    )


def _placed(probes: Probes, x: ir.Value | None, axes: list[int]) -> list[Factor]:
    """The factors of these axes, once they are merged."""
    baked = probes.baked_shape(x)
    return [
        replace(factor, outer=factor.outer * prod(baked[before] for before in axes[:place]))
        for place, axis in enumerate(axes)
        for factor in probes.factors(x, axis)
    ]


def _assign(probes: Probes, node: ir.Node, target: list[int], inferred: int | None) -> Plan:
    x = node.inputs[0]
    starts = _starts(target)
    plan: Plan = [[] for _ in target]
    for factor in _placed(probes, x, list(range(len(probes.sizes(x))))):
        start, end = factor.outer, factor.outer * factor.size.baked
        holders = [
            axis
            for axis in range(len(target))
            if start % starts[axis] == 0 and starts[axis + 1] % end == 0
        ]
        if len(holders) > 1:
            holders = [_holder_of_one(probes, node, factor, holders, target, inferred)]
        if not holders and inferred is not None:
            low, high = starts[inferred], starts[inferred + 1]
            overlaps = start <= low <= end if low == high else low < end and start < high
            holders = [inferred] if overlaps else []
        if not holders:
            raise Refusal(
                f"{label(node)} cuts up an axis of size {factor.size.baked} to make the shape "
                f"{target}, and the file does not say which part grows with it."
            )
        plan[holders[0]].append(replace(factor, outer=max(start // starts[holders[0]], 1)))
    return plan


def _holder_of_one(
    probes: Probes,
    node: ir.Node,
    factor: Factor,
    holders: list[int],
    target: list[int],
    inferred: int | None,
) -> int:
    """An axis whose baked size is 1 covers no span, so it may go to either of its neighbours."""
    sizes = probes.sizes(node.inputs[0])
    starts = _starts(size.baked for size in sizes)
    ones = [s for s, at in zip(sizes, starts, strict=False) if s.baked == 1 and at == factor.outer]
    places = [axis for axis in holders if target[axis] == 1]
    if len(places) == len(ones) and factor.size in ones:
        return places[ones.index(factor.size)]
    if len(places) > 1 and probes.is_length(factor.size):
        raise Refusal(f"in {label(node)}, several sizes of 1 in {target} may stand for a free one.")
    if inferred in holders and (inferred in places or not places):
        return inferred
    if places:
        return places[0]
    # A batch joins the heads that follow it, but not the features.
    return holders[0] if holders[-1] == len(target) - 1 else holders[-1]


def _write(
    probes: Probes, node: ir.Node, plan: Plan, target: list[int], inferred: int | None
) -> None:
    x, rewrite = node.inputs[0], Rewrite(node)
    sizes = probes.sizes(x)
    changes: dict[int, Operand] = {}
    for axis, factors in enumerate(plan):
        if not factors or axis == inferred:
            continue
        multiple = target[axis] // prod(factor.size.baked for factor in factors)
        wanted = Size(
            multiple * prod(each) for each in zip(*(f.size for f in factors), strict=True)
        )
        same = [
            place
            for place, size in enumerate(sizes)
            if size == wanted and prod(s.baked for s in sizes[:place]) == prod(target[:axis])
        ]
        if axis in same:
            changes[axis] = 0
        elif inferred is None and not any(plan[axis + 1 :]):
            changes[axis] = -1
        elif same:
            changes[axis] = Factor(wanted, x, same[0]).measured(rewrite)
        else:
            size = _multiple(probes, node, axis, target[axis], target[axis] // multiple)
            for factor in factors:
                measured = factor.measured(rewrite)
                size = measured if size is None else rewrite.add("Mul", measured, size)
            changes[axis] = size
    if changes:
        node.attributes.pop("allowzero", None)
        probes.set_entries(node, 1, changes)


def _multiple(probes: Probes, node: ir.Node, axis: int, size: int, divisor: int) -> Operand:
    """What is left of one size of a Reshape without its factors that vary; None for 1."""
    shape, rewrite = node.inputs[1], Rewrite(node)
    is_computed = not isinstance(shape, Constant) and probes.entries(shape)[axis].baked > 0
    if is_computed and probes.has_open_sizes():
        return rewrite.add("Div", rewrite.add("Slice", shape, [axis], [axis + 1]), divisor)
    return None if size == divisor else size // divisor


def plan_copies(probes: Probes, node: ir.Node) -> Plan:
    """A Concat of equal parts, or a Tile, merges their count with an axis."""
    x = node.inputs[0]
    sizes = probes.sizes(x)
    if node.op_type == "Tile":
        counts = probes.baked_entries(node.inputs[1])
    elif sizes and all(probes.sizes(part) == sizes for part in node.inputs):
        counts = [1] * len(sizes)
        counts[attribute(node, "axis")] = len(node.inputs)
    else:
        return []
    return [
        [replace(factor, outer=factor.outer * count) for factor in probes.factors(x, axis)]
        for axis, count in enumerate(counts[: len(sizes)])
    ]


def gather_as_reshape(probes: Probes, node: ir.Node) -> None:
    """Indexing with whole ranges, as in `mask[rows, columns]`, leaves a table of all the places."""
    x, indices = node.inputs
    sizes = probes.sizes(x)
    if indices is None or indices in probes.from_data or not any(size.varies for size in sizes):
        return
    is_baked = isinstance(indices, Constant) or not probes.has_open_sizes()
    if not is_baked or any(size.varies for size in probes.sizes(indices)):
        return
    baked, given = [size.baked for size in sizes], with_data(probes[indices][0])
    if not 1 < prod(baked) <= given.numel():
        return
    places = torch.arange(prod(baked))
    (taken,) = run_node(node, lambda value: places.reshape(baked) if value is x else given)
    if torch.equal(taken.flatten(), places):
        recast(node, "Reshape", x, list(taken.shape))
