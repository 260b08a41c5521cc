"""Refuses numbers that run at any size, but may have been worked out from the baked one."""

from math import prod

import onnx_ir as ir

from ...ir_tools.editing import (
    Constant,
    Operand,
    Rewrite,
    attribute,
    input_at,
    is_op,
    label,
    literal,
)
from ...ops.base import MICROSOFT
from .probes import Probes, Refusal, Size
from .stretching import described, equals_or_inverts, resized_axes, sliced_axes

_LEAST_TELLING_SIZE = 32
"""Smaller numbers equal a size by chance too often: 8 is also the root of a head's width."""


def resize_to_input(probes: Probes, node: ir.Node) -> bool:
    """Whether it brings an image back to the input's size, which it then follows."""
    changes: dict[int, Operand] = {}
    for place, size, entry in _fixed_targets(probes, node):
        for free in probes.free_lengths():
            is_same_axis = all(
                (a != size.baked) == (b != entry) for a, b in zip(size, free.size, strict=True)
            )
            if free.size.baked == entry != size.baked and is_same_axis:
                changes[place] = free.measured(Rewrite(node))
    if changes:
        probes.set_entries(node, 3, changes)
    return bool(changes)


def _fixed_targets(probes: Probes, node: ir.Node) -> list[tuple[int, Size, int]]:
    """Of a Resize: where in `sizes` a free axis gets a fixed size, that axis, and the size."""
    sizes, entries = probes.sizes(node.inputs[0]), probes.entries(input_at(node, 3))
    return [
        (place, sizes[axis], entry.baked)
        for place, (axis, entry) in enumerate(
            zip(resized_axes(probes, node), entries, strict=False)
        )
        if probes.is_length(sizes[axis]) and not entry.varies
    ]


def check_numbers(probes: Probes, node: ir.Node) -> None:
    doubt = None
    if is_op(node, "Resize"):
        doubt = next((f"the size {entry}" for *_, entry in _fixed_targets(probes, node)), None)
        doubt = doubt or _doubtful_repeat(probes, node)
    elif is_op(node, "Slice", "Gather"):
        doubt = _doubtful_position(probes, node)
    elif is_op(node, "GatherElements", "GatherND", "ScatterElements", "ScatterND"):
        doubt = _doubtful_indices(probes, node)
    elif is_op(node, "AveragePool", "MaxPool") or is_op(
        node, "QLinearAveragePool", domain=MICROSOFT
    ):
        doubt = _doubtful_kernel(probes, node)
    elif is_op(node, "Expand", "Tile", "ConstantOfShape"):
        doubt = _doubtful_repeat(probes, node)
    elif is_op(node, "Mul", "Div"):
        doubt = _doubtful_mean(probes, node)
    elif is_op(node, "LSTM", "GRU", "RNN") and isinstance(lengths := input_at(node, 4), Constant):
        steps = probes.sizes(node.inputs[0])[attribute(node, "layout", 0)]
        doubt = f"the lengths in {described(lengths)}" if steps.varies else None
    _refuse(node, doubt)


def check_scalars(probes: Probes, node: ir.Node) -> None:
    """Boxes are scaled and clipped by the image's size."""
    if is_op(node, "Mul", "Div", "Clip", "Min"):
        for size in (free.size.baked for free in probes.free_lengths()):
            if size >= _LEAST_TELLING_SIZE:
                _refuse(node, _scalar_like(probes, node, size))


def _refuse(node: ir.Node, doubt: str | None) -> None:
    if doubt:
        raise Refusal(
            f"{label(node)} holds {doubt}, and the file does not say whether that is fixed or "
            "follows the input's size."
        )


def _scalar_like(probes: Probes, node: ir.Node, size: int) -> str | None:
    for value in node.inputs:
        is_scalar = isinstance(value, Constant) and prod(value.data.shape) == 1
        if is_scalar and equals_or_inverts(number := probes.entries(value)[0].baked, size):
            return f"the number {number:g}"
    return None


def _doubtful_position(probes: Probes, node: ir.Node) -> str | None:
    sizes = probes.sizes(node.inputs[0])
    if not sizes:
        return None
    if node.op_type == "Gather":
        size = sizes[attribute(node, "axis", 0)]
        is_fixed = isinstance(node.inputs[1], Constant) and probes.is_length(size)
        positions = [(size, entry) for entry in probes.entries(node.inputs[1])] if is_fixed else []
    else:
        positions = [
            (sizes[axis], entry)
            for bounds in node.inputs[1:3]
            for axis, entry in zip(sliced_axes(probes, node), probes.entries(bounds), strict=True)
        ]
    for size, position in positions:
        if probes.is_length(size) and not position.varies and not _is_clear(position.baked, size):
            return f"the position {position.baked} on an axis of size {size.baked}"
    return None


def _is_clear(position: int, size: Size) -> bool:
    """Whether it is unlike `n`, `n - 2` and `n // 4`, which an exporter writes as plain numbers."""
    distance, length = abs(position), size.baked
    fixed_tokens = 2 * length - max(size)
    if position in (0, -1) or distance <= fixed_tokens or distance > length:
        return True
    if distance == 1:
        return length > 2
    is_fraction = any(abs(distance * parts - length) < parts for parts in range(2, 5))
    return 2 * distance < length and length % distance != 0 and not is_fraction


def _doubtful_indices(probes: Probes, node: ir.Node) -> str | None:
    indices, sizes = node.inputs[1], probes.sizes(node.inputs[0])
    if not isinstance(indices, Constant):
        return None
    indexed = sizes[: attribute(node, "batch_dims", 0) + indices.data.shape[-1]]
    is_free = any(map(probes.is_length, indexed if node.op_type.endswith("ND") else sizes))
    return f"the positions in {described(indices)}" if is_free else None


def _doubtful_kernel(probes: Probes, node: ir.Node) -> str | None:
    """Exporters write an adaptive pool as a plain one, whose windows tile the baked size."""
    kernel = list(attribute(node, "kernel_shape"))
    strides = attribute(node, "strides", [1] * len(kernel))
    if any(attribute(node, "pads", ())):
        return None
    is_noted = "adaptive_" in node.metadata_props.get("pkg.torch.onnx.fx_node", "")
    # TorchScript's exporter starts names with a slash, and writes `pads` for all other pools.
    is_bare = not node.attributes.keys() & {"pads", "auto_pad"} and (node.name or "").startswith(
        "/"
    )
    for size, width, stride in zip(probes.sizes(node.inputs[0])[2:], kernel, strides, strict=True):
        tiles = width == size.baked or (width == stride and size.baked % width == 0)
        if probes.is_length(size) and tiles and (is_noted or is_bare or 2 < width == size.baked):
            return f"the kernel {kernel} for an axis of size {size.baked}"
    return None


def _doubtful_repeat(probes: Probes, node: ir.Node) -> str | None:
    """A count that met no free size, and so was left as it is."""
    lengths = {free.size.baked for free in probes.free_lengths()} - {1}
    before = probes.baked_shape(node.inputs[0])[::-1]
    for back, entry in enumerate(probes.entries(node.inputs[-1])[::-1]):
        is_kept = node.op_type in ("Expand", "Resize") and before[back : back + 1] == [entry.baked]
        if not entry.varies and entry.baked in lengths and not is_kept:
            return f"the size {entry.baked}"
    return None


def _doubtful_mean(probes: Probes, node: ir.Node) -> str | None:
    """A sum over a free axis, divided by its baked size."""
    for value in node.inputs:
        if value and (total := value.producer()) and is_op(total, "ReduceSum", "ReduceSumSquare"):
            sizes = probes.sizes(total.inputs[0])
            summed = [sizes[a] for a in literal(input_at(total, 1)) or range(len(sizes))]
            count = prod(size.baked for size in summed)
            if any(map(probes.is_length, summed)):
                return _scalar_like(probes, node, count) or _scalar_like(
                    probes, node, max(count - 1, 2)
                )
    return None
