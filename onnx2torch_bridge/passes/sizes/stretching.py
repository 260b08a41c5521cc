"""Where a baked size meets a free one, traces the baked one to its source and makes that follow."""

from collections import deque
from collections.abc import Iterator
from math import prod

import onnx_ir as ir
import torch

from ...ir_tools.editing import (
    Constant,
    Operand,
    Rewrite,
    attribute,
    input_at,
    is_op,
    label,
    set_input,
    traits_of,
)
from .probes import Factor, Probes, Refusal, Size

Axis = tuple[int, int]
"""The position of one of a node's inputs, and an axis of that input."""
_NEVER_BROADCAST = ("Concat", "GatherElements", "LSTM", "GRU", "RNN")


def stretch_operands(probes: Probes, node: ir.Node) -> int | None:
    """Gives the place of the first node that has changed, or None if all its sizes agree."""
    for group in _tied_axes(probes, node):
        sizes = {(index, axis): probes.sizes(node.inputs[index])[axis] for index, axis in group}
        free = next((each for each, size in sizes.items() if size.varies), None)
        if free is None or (partner := node.inputs[free[0]]) is None:
            continue
        for each, size in sizes.items():
            broadcasts = size.baked == 1 and not is_op(node, *_NEVER_BROADCAST)
            if not size.varies and size.baked == sizes[free].baked and not broadcasts:
                stretcher = _Stretcher(probes, node, Factor(sizes[free], partner, free[1]))
                stretcher.stretch(node, *each)
                return stretcher.first_changed
    return None


def _tied_axes(probes: Probes, node: ir.Node) -> Iterator[list[Axis]]:
    """Groups of axes that must have one size, unless they broadcast."""
    ranks = {index: len(probes.sizes(value)) for index, value in enumerate(node.inputs) if value}
    is_product = is_op(node, "MatMul")
    if traits_of(node).elementwise or is_product:
        for back in range(3 if is_product else 1, max(ranks.values()) + 1):
            yield [(index, rank - back) for index, rank in ranks.items() if rank >= back]
    elif is_op(node, "Concat") and len(set(ranks.values())) == 1 and ranks[0]:
        for axis in range(ranks[0]):
            if axis != attribute(node, "axis") % ranks[0]:
                yield [(index, axis) for index in ranks]
    elif is_op(node, "GatherElements") and ranks[0] > 1 and attribute(node, "axis", 0) % ranks[0]:
        if probes.sizes(node.inputs[1])[0].varies:
            yield [(0, 0), (1, 0)]
    elif is_op(node, "LSTM", "GRU", "RNN"):
        batch = 1 - attribute(node, "layout", 0)
        yield [(i, 0 if i == 4 else batch) for i in (0, 4, 5, 6) if i in ranks]
    elif is_op(node, "Attention") and 3 in ranks:
        yield [(0, 0), (1, 0), (2, 0), *([(3, 0)] if ranks[3] == 4 else [])]
        yield [(1, ranks[1] - 2), (3, ranks[3] - 1)]
        yield [(0, ranks[0] - 2), *([(3, ranks[3] - 2)] if ranks[3] > 1 else [])]


def resized_axes(probes: Probes, node: ir.Node) -> list[int]:
    rank = len(probes.sizes(node.inputs[0]))
    return [axis % rank for axis in attribute(node, "axes", range(rank))] if rank else []


def sliced_axes(probes: Probes, node: ir.Node) -> list[int]:
    rank, count = len(probes.sizes(node.inputs[0])), len(probes.entries(node.inputs[1]))
    axes = probes.baked_entries(input_at(node, 3)) or range(count)
    return [axis % rank for axis in axes] if rank else []


def free_expand(probes: Probes, node: ir.Node) -> None:
    """Where just one of its two inputs has a free size, the other broadcasts to it."""
    x = node.inputs[0]
    sizes, entries = probes.sizes(x), probes.entries(node.inputs[1])
    ones: dict[int, Operand] = {}
    for back, (size, entry) in enumerate(zip(sizes[::-1], entries[::-1], strict=False), 1):
        if size.baked != entry.baked or size.baked <= 1 or size.varies == entry.varies:
            continue
        if size.varies:
            ones[len(entries) - back] = 1
        elif isinstance(x, Constant) and _repeats(x.tensor, -back):
            set_input(node, 0, Rewrite(node).add("Slice", node.inputs[0], [0], [1], [-back]))
    if ones:
        probes.set_entries(node, 1, ones)


def free_resize(probes: Probes, node: ir.Node) -> None:
    """Frees the sizes with which it leaves an axis as it is."""
    x, entries = node.inputs[0], probes.entries(input_at(node, 3))
    sizes = probes.sizes(x)
    pairs = list(zip(resized_axes(probes, node), entries, strict=False))
    # One that changes nothing brings all images to one size, unless it is a pyramid's level.
    resizes = any(entry.baked != sizes[axis].baked for axis, entry in pairs) or _joins_levels(node)
    changes: dict[int, Operand] = {
        place: Factor(sizes[axis], x, axis).measured(Rewrite(node))
        for place, (axis, entry) in enumerate(pairs)
        if sizes[axis].varies and not entry.varies and entry.baked == sizes[axis].baked
        if resizes or not probes.is_length(sizes[axis])
    }
    if changes:
        probes.set_entries(node, 3, changes)


def _joins_levels(resize: ir.Node) -> bool:
    return any(
        other and other.producer() is not resize and is_op(other.producer(), "Resize")
        for user in resize.outputs[0].consumers()
        for other in user.inputs
    )


def _repeats(data: torch.Tensor, axis: int) -> bool:
    return torch.equal(data, data.narrow(axis, 0, 1).expand_as(data))


class _Stretcher:
    def __init__(self, probes: Probes, meeting: ir.Node, partner: Factor) -> None:
        self.probes, self.meeting, self.partner = probes, meeting, partner
        self.first_changed = probes.order[meeting]
        self.seen: set[tuple[ir.Node, int, int]] = set()

    def stretch(self, user: ir.Node, index: int, axis: int) -> None:
        value = user.inputs[index]
        assert value is not None
        if (user, index, axis) in self.seen:
            return
        self.seen.add((user, index, axis))
        node = value.producer()
        self.first_changed = min(self.first_changed, self._place(user))
        if self.partner.size.baked == 1:
            set_input(user, index, self._repeated(user, value, axis))
        elif isinstance(value, Constant):
            set_input(user, index, self._regenerated(user, value, axis))
        elif node is None:
            raise self._baked_into(f"axis {axis} of the input {value.name!r}, which is not free")
        else:
            self.first_changed = min(self.first_changed, self._place(node))
            sources = self._sources(node, value, axis)
            if not self._set_size(node, value, axis) and not sources:
                raise self._baked_into(f"{label(node)}{constants_read_by(node)}")
            for source in sources:
                self.stretch(node, *source)

    def _place(self, node: ir.Node) -> int:
        """A node that was added has the place of the one that it stands before."""
        while node not in self.probes.order:
            node = node.outputs[0].consumers()[0]
        return self.probes.order[node]

    def _baked_into(self, what: str) -> Refusal:
        return Refusal(
            f"the size {self.partner.size.baked} is baked into {what}, and meets a free size at "
            f"{label(self.meeting)}."
        )

    def _measured(self, node: ir.Node) -> ir.Value:
        """The size, read from the partner's nearest ancestor that has it in time for `node`."""
        partner, order = self.partner, self.probes.order
        pending = deque([partner.value])
        seen: set[ir.Value | None] = set()
        while pending:
            value = pending.popleft()
            assert value is not None
            source, sizes = value.producer(), self.probes.sizes(value)
            if source is None:
                is_ready = value.graph in (self.probes.graph, node.graph)
            else:
                is_ready = order.get(source, len(order)) < self._place(node)
                pending += (each for each in source.inputs if each and each not in seen)
                seen.update(source.inputs)
            if is_ready and partner.size in sizes:
                is_in_place = sizes[partner.axis : partner.axis + 1] == [partner.size]
                axis = partner.axis if is_in_place else sizes.index(partner.size)
                return Factor(partner.size, value, axis).measured(Rewrite(node))
        raise self._baked_into(label(node))

    def _repeated(self, user: ir.Node, one: ir.Value, axis: int) -> ir.Value:
        rewrite, size = Rewrite(user), self._measured(user)
        ones = [1] * (len(self.probes.sizes(one)) - axis - 1)
        return rewrite.add(
            "Expand", one, rewrite.add("Concat", size, ones, axis=0) if ones else size
        )

    def _regenerated(self, user: ir.Node, constant: Constant, axis: int) -> ir.Value:
        """Only a constant that repeats, or counts, along the axis says how it goes on."""
        rewrite, data, count = Rewrite(user), constant.tensor, self.partner.size.baked
        head = data.narrow(axis, 0, 1)
        if _repeats(data, axis) and not self._may_hide_size(constant):
            if constant.trainable:
                one = rewrite.add("Slice", constant, [0], [1], [axis])
            else:
                one = Constant(head.clone(), constant.element_type)
            return self._repeated(user, one, axis)
        steps = [-1, *[1] * (data.ndim - axis - 1)]
        counts = (
            data.dtype == torch.int64 and (data == head + torch.arange(count).view(steps)).all()
        )
        if counts and head.max() < count:  # A later start may be a multiple of the size.
            limit = rewrite.add("Squeeze", self._measured(user), [0])
            counted = rewrite.add("Reshape", rewrite.add("Range", 0, limit, 1), steps)
            return rewrite.add("Add", counted, Constant(head.clone()))
        raise self._baked_into(described(constant))

    def _may_hide_size(self, constant: Constant) -> bool:
        """One number throughout may be an untrained embedding, a length, or a mean's weight."""
        data, size = constant.tensor, self.partner.size
        if not (data == data.flatten()[0]).all():
            return False
        is_size = equals_or_inverts(float(data.flatten()[0]), size.baked)
        return self.probes.is_length(size) and (constant.trainable or is_size)

    def _set_size(self, node: ir.Node, value: ir.Value, axis: int) -> bool:
        """Whether the node takes that size as a number, which is then replaced."""
        probes, rank = self.probes, len(self.probes.sizes(value))
        if is_op(node, "Expand", "ConstantOfShape", "Tile"):
            index = int(node.op_type != "ConstantOfShape")
            place = axis - rank + len(probes.entries(node.inputs[index]))
        elif is_op(node, "Resize") and axis in resized_axes(probes, node):
            index, place = 3, resized_axes(probes, node).index(axis)
        elif is_op(node, "Slice") and axis in sliced_axes(probes, node):
            index, place = 2, sliced_axes(probes, node).index(axis)
        else:
            return False
        entries = probes.entries(input_at(node, index))
        if (
            not 0 <= place < len(entries)
            or entries[place] != (self.partner.size.baked,) * probes.count
        ):
            return False
        probes.set_entries(node, index, {place: self._measured(node)})
        return True

    def _sources(self, node: ir.Node, value: ir.Value, axis: int) -> list[Axis]:
        """The axes of its inputs that hand their baked size on to this axis of `value`."""
        shapes = [self.probes.sizes(each) for each in node.inputs]
        sizes = self.probes.sizes(value)
        found = []
        if traits_of(node).elementwise or is_op(node, "Expand", "Concat"):
            count = 1 if node.op_type == "Expand" else len(shapes)
            found = [(index, axis - len(sizes) + len(shapes[index])) for index in range(count)]
        elif is_op(node, "Transpose"):
            found = [(0, attribute(node, "perm", range(len(sizes))[::-1])[axis])]
        elif is_op(node, "Reshape", "Flatten", "Squeeze", "Unsqueeze"):
            before = _elements(sizes[:axis])
            found = [(0, a) for a in range(len(shapes[0])) if _elements(shapes[0][:a]) == before]
        elif is_op(node, "Gather"):
            start, count = attribute(node, "axis", 0) % len(shapes[0]), len(shapes[1])
            of_data = axis if axis < start else axis - count + 1
            found = [(1, axis - start) if start <= axis < start + count else (0, of_data)]
        elif is_op(node, "Resize") and input_at(node, 3) is not None:
            found = [] if axis in resized_axes(self.probes, node) else [(0, axis)]
        elif shapes and len(shapes[0]) == len(sizes):
            is_features = is_op(node, "MatMul", "Gemm") and axis == len(sizes) - 1
            is_cut = is_op(node, "Slice") and axis in sliced_axes(self.probes, node)
            found = [] if is_features or is_cut else [(0, axis)]
        return [(index, a) for index, a in found if a >= 0 and shapes[index][a] == sizes[axis]]


def _elements(sizes: list[Size]) -> int:
    return prod(size.baked for size in sizes)


def equals_or_inverts(number: float, size: int) -> bool:
    return number == size or abs(number * size - 1) < 1e-6


def described(constant: Constant) -> str:
    kind = "weight" if constant.trainable else "constant"
    name = constant.original_name or constant.name
    return f"{f'the {kind} {name!r}' if name else f'a {kind}'} of shape {list(constant.data.shape)}"


def constants_read_by(node: ir.Node) -> str:
    """For a message: its largest table or weight, if it has one."""
    found = []
    for value in node.inputs:
        while value and (source := value.producer()):
            is_view = is_op(source, "DequantizeLinear", "Cast", "Transpose", "Slice")
            value = source.inputs[0] if is_view else None
        if isinstance(value, Constant) and (value.trainable or len(value.data.shape) > 1):
            found.append(value)
    largest = max(found, key=lambda constant: prod(constant.data.shape), default=None)
    return f" with {described(largest)}" if largest else ""
