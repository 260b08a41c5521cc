"""What the idioms share: steps over the views of a tensor, and reshaped weights."""

from collections.abc import Iterator

import onnx_ir as ir

from ...ir_tools.cleanup import remove_unused_nodes
from ...ir_tools.editing import Constant, Rewrite, attribute, is_op
from ..fusions.matching import permuted
from ..scopes import scope_of
from .sizes import Shape, Sizes

_VIEWS = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")


def is_from_torch(node: ir.Node) -> bool:
    scope = scope_of(node)
    return scope is not None and scope.from_torch


def are_together(node: ir.Node, other: ir.Node) -> bool:
    """A module of torch's must go on taking and returning what the original did."""
    is_same_module = not is_from_torch(node) or scope_of(node) == scope_of(other)
    return node.graph is other.graph and is_same_module


def only_reader(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The one node that uses more of a value than its shape."""
    readers = [node for node, _ in value.uses() if not is_op(node, "Shape")]
    is_only = len(readers) == 1 and readers[0].graph is value.graph
    return readers[0] if is_only and is_op(readers[0], *op_types) else None


def reader(node: ir.Node) -> ir.Node | None:
    """The one node that uses a node's result."""
    readers = [user for user, _ in node.outputs[0].uses()]
    return readers[0] if len(readers) == 1 else None


def after_reshape(value: ir.Value) -> ir.Node | None:
    """The Reshape that reads a value, or the Squeeze that finishes its work."""
    reshape = only_reader(value, "Reshape")
    squeeze = reshape and only_reader(reshape.outputs[0], "Squeeze")
    return squeeze if reshape and squeeze and are_together(reshape, squeeze) else reshape


def reshaped_from(value: ir.Value | None, user: ir.Node) -> Iterator[ir.Value]:
    """The value, and then each earlier one with the same elements in the same order."""
    while value is not None:
        yield value
        node = value.producer()
        is_view = is_op(node, *_VIEWS)
        value = node.inputs[0] if node and is_view and are_together(user, node) else None


class Editor:
    def __init__(self, graph: ir.Graph) -> None:
        self.graph, self.sizes = graph, Sizes(graph)
        self.has_tried = False
        """Whether nodes were made, which may have been left unused."""
        self._moved: dict[Constant, Constant] = {}

    def reshaped(self, weight: Constant, shape: tuple[int, ...] = (-1,)) -> Constant:
        """The weight as a layer holds it. `finish` keeps it tied to its other users."""
        if weight.tensor.reshape(shape).shape == weight.tensor.shape:
            return weight
        return self._moved.setdefault(weight, weight.moved(("reshape", shape)))

    def replace(self, last: ir.Node, value: ir.Value) -> None:
        shape = self.sizes.of(last.outputs[0])
        Rewrite(last).replace(self.typed(value, last.outputs[0], shape))

    def finish(self) -> None:
        """Other users of a reshaped weight get a view of it, so that it stays one tensor."""
        remove_unused_nodes(self.graph)
        for weight, moved in self._moved.items():
            for node, index in weight.uses():
                view = Rewrite(node).add("Reshape", moved, weight.data.shape)
                view.type, view.shape = weight.type, weight.shape
                node.replace_input_with(index, view)

    def typed(self, value: ir.Value, like: ir.Value, shape: Shape) -> ir.Value:
        self.has_tried = True
        value.type = value.type or like.type
        value.shape = ir.Shape([size if isinstance(size, int) else None for size in shape])
        self.sizes.note(value, shape)
        return value

    def permuted(self, rewrite: Rewrite, x: ir.Value, perm: list[int]) -> ir.Value:
        shape = self.sizes.of(x)
        return self.typed(permuted(rewrite, x, perm), x, tuple(shape[axis] for axis in perm))

    def viewed(self, rewrite: Rewrite, x: ir.Value | None, shape: Shape) -> ir.Value | None:
        """x in another shape, in as few steps as may be. None if that needs shape arithmetic."""
        earlier = list(reshaped_from(x, rewrite.node))[::-1]
        source = next((each for each in earlier if self.sizes.of(each) == shape), earlier[0])
        if self.sizes.of(source) != shape:
            source = self._without_added_axes(rewrite, source)
        own = self.sizes.of(source)
        if own == shape:
            return source
        target = [
            0 if own[: axis + 1] == shape[: axis + 1] else size if isinstance(size, int) else -1
            for axis, size in enumerate(shape)
        ]
        if target.count(-1) > 1 or 0 in shape:
            return None
        return self.typed(rewrite.add("Reshape", source, target), source, shape)

    def unviewed(self, value: ir.Value | None) -> ir.Value | None:
        """The earliest value with the same elements in the same order."""
        while node := value.producer() if value else None:
            if is_op(node, "Transpose"):
                long_axes = self._long_axes(node.inputs[0])
                order = [axis for axis in attribute(node, "perm", ()) if axis in long_axes]
                is_view = bool(long_axes) and order == list(long_axes)
            elif is_op(node, "Expand"):
                is_view = () != self.sizes.of(value) == self.sizes.of(node.inputs[0])
            else:
                is_view = is_op(node, *_VIEWS)
            if not is_view:
                break
            value = node.inputs[0]
        return value

    def _without_added_axes(self, rewrite: Rewrite, x: ir.Value) -> ir.Value:
        """tf2onnx gives an Einsum's operands an axis for each letter, and then transposes them."""
        node = x.producer()
        if node is None or not is_op(node, "Transpose") or is_from_torch(node):
            return x
        wide, perm = self._long_axes(node.inputs[0]), attribute(node, "perm", ())
        alike = [
            each
            for each in reshaped_from(node.inputs[0], node)
            if list(self._long_axes(each).values()) == list(wide.values())
        ]
        source = min(alike, key=lambda each: len(self.sizes.of(each)))
        if source is node.inputs[0] or not (wide and perm):
            return x
        narrow = dict(zip(wide, self._long_axes(source), strict=True))
        moved = dict(zip(narrow.values(), (narrow[a] for a in perm if a in wide), strict=True))
        order = [moved.get(axis, axis) for axis in range(len(self.sizes.of(source)))]
        return self.permuted(rewrite, source, order)

    def _long_axes(self, value: ir.Value | None) -> dict[int, object]:
        return {axis: size for axis, size in enumerate(self.sizes.of(value)) if size != 1}
