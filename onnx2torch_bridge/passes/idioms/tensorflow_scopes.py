"""Gives the nodes that tf2onnx wrote the scope of their Keras layer."""

import re
from collections.abc import Iterator

import onnx_ir as ir

from ...ir_tools.editing import SCOPE, STOCK, attribute, input_at, is_op, traits_of
from ...ir_tools.naming import Path, as_path, path_of_layer
from ..layers.recognition import is_weight
from ..scopes import scope_at, scope_of
from .editor import reader

# TensorFlow's functions open scopes of their own inside a layer's.
_FUNCTION = re.compile(
    r"(Tensordot|moments|batchnorm|Gelu|Repeat|(ones|zeros)(_like)?|convolution|conv_transpose"
    r"|separable_conv2d|depthwise|Conv2D|MatMul|BiasAdd|Cast)(_\d+)?"
)
_PROJECTIONS = ("query", "key", "value")


def _layer(path: Path) -> Path:
    """The first two steps are the model and a layer, whatever they are called."""
    while len(path) > 2 and _FUNCTION.fullmatch(path[-1]):
        path = path[:-1]
    return path


def _path(node: ir.Node | None) -> Path:
    scope = scope_of(node) if node else None
    return () if scope is None or scope.from_torch else scope.path


def _maker(value: ir.Value | None) -> ir.Node | None:
    return value.producer() if value else None


def name_layers(nodes: list[ir.Node]) -> None:
    for node in nodes:
        if (layer := _layer(path := _path(node))) != path:
            node.meta[SCOPE] = scope_at(layer)
            if path[-1] == "batchnorm" and is_op(node, "Mul", "Add"):
                _name_folded_weight(node, layer)
    unnamed = [node for node in nodes if scope_of(node) is None and "__" in (node.name or "")]
    found: dict[str | None, Path] = {}
    for node in unnamed:
        if node.domain == STOCK:
            names = [str(each.name) for each in node.inputs[1:3] if each]
            own = next((name for name in names if ":" in name and "/batchnorm/" not in name), "")
            found[node.name] = _layer(as_path(own.split("/")[:-1]))
        elif is_op(node, "LSTM", "GRU", "RNN"):
            paths = (path for path in _around_recurrence(node) if path not in found.values())
            found[node.name] = next(filter(None, paths), ())
    for node in unnamed:  # A layer's adapters have its name.
        if found.get(node.name):
            node.meta[SCOPE] = scope_at(found[node.name])


def _name_folded_weight(node: ir.Node, layer: Path) -> None:
    """A BatchNorm's statistics are folded into a factor and a term, whose names say nothing."""
    weight, leaf = input_at(node, 1), "weight" if node.op_type == "Mul" else "bias"
    if is_weight(weight) and len(weight.uses()) == 1:
        weight.original_name = ".".join((*layer, leaf))


def _around_recurrence(node: ir.Node) -> Iterator[Path]:
    """The scopes of the steps that Keras takes before and after its loop, where they are left."""
    before = _maker(node.inputs[0])
    state = _named_source(input_at(node, 5))
    squeezes = [user for value in node.outputs for user, _ in value.uses()]
    after = [user for each in squeezes for user, _ in each.outputs[0].uses()]
    for step in (before, state, *after):
        path = _path(step) if is_op(step, "Transpose", "Expand", "Slice") else ()
        is_half = attribute(node, "direction") == "bidirectional" and len(path) > 2
        yield path[:-1] if is_half and path[-1].startswith(("forward", "backward")) else path


def _named_source(value: ir.Value | None) -> ir.Node | None:
    node = _maker(value)
    while node and not _path(node) and is_op(node, "Unsqueeze", "Concat"):
        node = _maker(node.inputs[0])
    return node


def name_shared_layer(node: ir.Node) -> None:
    """Each further call of a layer has a scope of its own, with a number after the name."""
    if _path(node) and is_weight(weight := input_at(node, 1)) and not path_of_layer([weight]):
        paths = {_path(user) for user, _ in weight.uses() if user.op_type == node.op_type}
        if len(paths) > 1 and all(paths):
            weight.original_name = ".".join((*min(paths), "weight"))


def name_projections(attention: ir.Node) -> None:
    """Without their biases, nothing is left of the names of MultiHeadAttention's projections."""
    if len(attention.inputs) < 3 or not (path := _path(attention)):
        return
    ends = [*map(_maker, attention.inputs[:3]), reader(attention)]
    for name, node in zip((*_PROJECTIONS, "attention_output"), ends, strict=True):
        while node and (traits_of(node).moves_elements or is_op(node, "Mul")):
            node = _maker(node.inputs[0]) if name in _PROJECTIONS else reader(node)
        if node and is_op(node, "Linear", domain=STOCK) and scope_of(node) is None:
            node.meta[SCOPE] = scope_at((*path, name))
