"""Lets a Reshape or a Split read from its input the sizes that an edit of a layer would change.

A number gives way only to an axis that is certain to have that size. So until it is edited, the
module takes, refuses and computes exactly what the file does. Hints only say which axes belong
together.
"""

from collections.abc import Iterator
from itertools import groupby
from math import prod
from typing import Any

import onnx_ir as ir

from ...ir_tools.cleanup import remove_unused_nodes
from ...ir_tools.editing import (
    Constant,
    Operand,
    Rewrite,
    attribute,
    input_at,
    is_op,
    remove,
    set_input,
    traits_of,
    walk,
)
from ...reading.value_types import dims
from ..inference import infer_types
from .certain import Cause, CertainSizes, Sizes, combined

_STEPS_TO_ATTENTION = 8

Group = tuple[list[int], list[int]]
"""Axes of a Reshape's input, and the axes of its result that hold the same elements."""


def follow_edits(graph: ir.Graph) -> None:
    for node, sizes in _with_sizes(graph):
        (_follow_reshape if node.op_type == "Reshape" else _follow_split)(node, sizes)


def write_sizes_as_numbers(graph: ir.Graph) -> None:
    """For export, where no edit is to come, and numbers suit more runtimes than arithmetic."""
    fixed = {}
    for node, sizes in _with_sizes(graph):
        numbers = sizes.numbers(node.inputs[1])
        if (whole := combined(sum, numbers)) and whole.cause:
            fixed[node] = [number.size for number in numbers if number]
    for node, literals in fixed.items():
        set_input(node, 1, literals)
    if fixed:
        remove_unused_nodes(graph)
        infer_types(graph)


def _with_sizes(graph: ir.Graph) -> Iterator[tuple[ir.Node, CertainSizes]]:
    """Each Reshape and Split that is given sizes. The caller may give it others."""
    nodes = list(walk(graph))
    wanted = {node for node in nodes if is_op(node, "Reshape", "Split") and input_at(node, 1)}
    sizes = CertainSizes(graph)
    for node in nodes if wanted else ():
        if node in wanted:
            given = node.inputs[1]
            yield node, sizes
            if given and (new := input_at(node, 1)) is not given:
                _visit_added(new, sizes)
                if (maker := given.producer()) and is_op(maker, "Concat") and not given.uses():
                    remove(maker)
        sizes.visit(node)


def _visit_added(value: ir.Value | None, sizes: CertainSizes) -> None:
    if value and not sizes.numbers(value) and (node := value.producer()):
        for operand in () if is_op(node, "Shape") else node.inputs:
            _visit_added(operand, sizes)
        sizes.visit(node)


class _Arithmetic(Rewrite):
    """Builds lists of sizes in front of a node."""

    def size(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        value = self.add(op_type, *inputs, **attributes)
        value.type, value.shape = ir.TensorType(ir.DataType.INT64), ir.Shape([1])
        return value

    def measure(self, axis: int) -> ir.Value:
        return self.size("Shape", self.node.inputs[0], start=axis, end=axis + 1)

    def set_sizes(self, parts: list[int | ir.Value], count: int) -> None:
        joined: list[Any] = []
        for is_number, run in groupby(parts, lambda part: isinstance(part, int)):
            items = list(run)
            joined += [items] if is_number else items
        if len(joined) > 1:
            joined = [self.size("Concat", *joined, axis=0)]
            joined[0].shape = ir.Shape([count])
        set_input(self.node, 1, joined[0])


def _follow_split(node: ir.Node, sizes: CertainSizes) -> None:
    shape, axis = sizes.shape(node.inputs[0]), attribute(node, "axis", 0)
    if not isinstance(node.inputs[1], Constant) or not -len(shape) <= axis < len(shape):
        return
    whole, parts = shape[axis], [part.size for part in sizes.numbers(node.inputs[1]) if part]
    if not whole or whole.cause is not Cause.WIDTH or sum(parts) != whole.size:
        return
    if len(parts) != len(node.outputs) or "num_outputs" in node.attributes:
        return
    if len(set(parts)) == 1:  # This is how torch's `chunk` is exported.
        node.resize_inputs(1)
    else:
        build = _Arithmetic(node)
        last = build.size("Sub", build.measure(axis % len(shape)), [sum(parts[:-1])])
        build.set_sizes([*parts[:-1], last], len(parts))


def _follow_reshape(node: ir.Node, sizes: CertainSizes) -> None:
    x, given = node.inputs
    shape, entries = sizes.shape(x), sizes.numbers(given)
    if x is None or given is None or not any(size and size.cause for size in shape):
        return
    maker = given.producer()
    pieces = maker.inputs if maker and is_op(maker, "Concat") else [given]
    is_held = [isinstance(piece, Constant) for piece in pieces for _ in sizes.numbers(piece)]
    if not entries or not any(is_held) or any(size and size.size < 1 for size in shape):
        return
    copies = not attribute(node, "allowzero", 0)
    held = {at: entry.size for at, entry in enumerate(entries) if entry and is_held[at]}
    hints = dims(x.shape) or (None,) * len(shape)
    before = [
        size.size if size else hint if isinstance(hint, int) and hint else None
        for size, hint in zip(shape, hints, strict=True)
    ]
    after = [entry and entry.size for entry in entries]
    if 0 in after and (not copies or 0 in after[len(shape) :]):
        return
    after = [before[at] if size == 0 else size for at, size in enumerate(after)]
    plan = _plan(node, shape, entries, held, _groups(before, after))
    if not plan:
        return
    build, may_copy = _Arithmetic(node), copies or None not in entries
    changes: dict[int, int | ir.Value] = {}
    for at, (axes, factor, divisor) in plan.items():
        if may_copy and (axes, factor, divisor) == ([at], 1, 1):
            changes[at] = 0
            node.attributes.pop("allowzero", None)
            continue
        size = build.measure(axes[0])
        for axis in axes[1:]:
            size = build.size("Mul", size, build.measure(axis))
        size = build.size("Mul", size, [factor]) if factor > 1 else size
        changes[at] = build.size("Div", size, [divisor]) if divisor > 1 else size
    parts: list[int | ir.Value] = []
    start = 0
    for piece in filter(None, pieces):
        places = range(start, start := start + len(sizes.numbers(piece)))
        is_constant = isinstance(piece, Constant)
        parts += [changes.get(at, held[at]) for at in places] if is_constant else [piece]
    build.set_sizes(parts, len(entries))


def _plan(
    node: ir.Node, shape: Sizes, entries: Sizes, held: dict[int, int], groups: list[Group]
) -> dict[int, tuple[list[int], int, int]]:
    """For each size that is to follow: the input's axes, a factor and a divisor that give it."""
    plan = {}
    is_width_held = False
    for axes, places in groups:
        editable = {axis: size for axis in axes if (size := shape[axis]) and size.cause}
        numbers = [held.get(at, 0) for at in places]
        if not editable or min(numbers) < 1:
            continue
        product = prod(size.size for size in editable.values())
        is_width = any(size.cause is Cause.WIDTH for size in editable.values())
        if len(places) == 1:
            plan[places[0]] = (list(editable), numbers[0] // product, 1)
        elif is_width and len(axes) == 1 and _makes_groups(node, numbers):
            plan[places[1]] = (axes, 1, numbers[0])
        else:
            is_width_held |= is_width
    # A -1 for the batch would make up for a width that has changed, and scramble the rows.
    for axes, places in groups if is_width_held else ():
        if len(axes) == len(places) == 1 and held.get(places[0]) == -1:
            rest = combined(prod, shape[: axes[0]] + shape[axes[0] + 1 :])
            others = combined(prod, entries[: places[0]] + entries[places[0] + 1 :])
            if rest and others and rest.size == others.size:
                plan[places[0]] = (axes, 1, 1)
    return plan


def _makes_groups(node: ir.Node, sizes: list[int]) -> bool:
    """Whether it splits channels into a few groups, such as anchors, whose number then stays.

    Attention is pruned both by whole heads and within them, so nothing tells which size follows.
    """
    if len(sizes) != 2 or sizes[0] >= sizes[1]:
        return False
    nodes = {node}
    for _ in range(_STEPS_TO_ATTENTION):
        nodes = {user for each in nodes for value in each.outputs for user in value.consumers()}
        if any(each.op_type.endswith(("MatMul", "Einsum", "Attention")) for each in nodes):
            return False
        nodes = {each for each in nodes if _is_light(each)}
    return True


def _is_light(node: ir.Node) -> bool:
    is_on_heads = node.op_type.endswith(("Norm", "Normalization", "Embedding", "Quantize"))
    return is_on_heads or traits_of(node).elementwise or traits_of(node).moves_elements


def _groups(before: list[int | None], after: list[int | None]) -> list[Group]:
    """Pairs axes off from both ends, as far as their sizes are known, and so not None."""
    if -1 in after:
        old, new = _product(before), -_product(after)
        is_clear = None not in before or (before.count(None) == 1 and old == new)
        if new > 0 and None not in after and is_clear:
            size = None if None in before else old // new
            after = [size if each == -1 else each for each in after]
    axes, places = list(enumerate(before)), list(enumerate(after))
    groups = list(_paired_off(axes, places))
    axes.reverse()
    places.reverse()
    return groups + [(a[::-1], p[::-1]) for a, p in _paired_off(axes, places)]


def _product(sizes: list[int | None]) -> int:
    return prod(size for size in sizes if size is not None)


def _paired_off(
    axes: list[tuple[int, int | None]], places: list[tuple[int, int | None]]
) -> Iterator[Group]:
    """Takes each group off the front of both lists."""
    while axes and places:
        old, new, taken, made = axes[0][1], places[0][1], 1, 1
        if new is not None and old != new and 1 in (old, new):
            (axes if old == 1 else places).pop(0)
            continue
        while new is not None and old != new:
            if old is None or new < 0:
                return
            rest = axes[taken:] if old < new else places[made:]
            if not rest or (size := rest[0][1]) is None or size < 0:
                return
            if old < new:
                old, taken = old * size, taken + 1
            else:
                new, made = new * size, made + 1
        yield [axis for axis, _ in axes[:taken]], [place for place, _ in places[:made]]
        del axes[:taken], places[:made]
