"""Brings nodes from the newest opset down to the one that was asked for."""

from collections.abc import Callable
from functools import cache
from typing import Any

import onnx_ir as ir
import torch
from onnx.defs import OpSchema

from ..ir_tools.editing import (
    Constant,
    Rewrite,
    attribute,
    input_at,
    label,
    literal,
    rank,
    set_attribute,
    set_input,
    source_op_type,
    walk,
)
from ..ir_tools.schemas import attribute_defaults, attribute_types, newest_schema, schema_at
from ..ops import dtypes
from ..opsets.upgrade import changed_defaults, moved_to_inputs
from ..reading.value_types import is_map
from .decompositions import SPELLINGS, Inexpressible, was_fused

# The opset from which an attribute may have a value.
_VALUES_SINCE = {
    ("Pad", "mode", "wrap"): 19,
    ("Resize", "coordinate_transformation_mode", "half_pixel_symmetric"): 19,
    ("ScatterElements", "reduction", "max"): 18,
    ("ScatterElements", "reduction", "min"): 18,
    ("ScatterND", "reduction", "max"): 18,
    ("ScatterND", "reduction", "min"): 18,
}

Step = Callable[[ir.Node], None]
_STEPS: dict[str, tuple[int, Step]] = {}


def downgrade(graph: ir.Graph, opsets: dict[str, int], source_opset: int) -> None:
    """Raises Inexpressible, with the node in the way."""
    for phase in (_spell_out, _take_step, _fit_schema):
        for node in walk(graph):
            if newest_schema(node.domain, node.op_type) is not None:
                try:
                    phase(node, opsets[node.domain], source_opset)
                except Inexpressible as error:
                    raise Inexpressible(f"{label(node)}: {error}") from None


def _spell_out(node: ir.Node, opset: int, source_opset: int) -> None:
    if node.domain or node.op_type not in SPELLINGS:
        return
    # Runtimes broadcast less in Attention than in the MatMuls that it was made from.
    if not schema_at("", node.op_type, opset) or (node.op_type == "Attention" and was_fused(node)):
        SPELLINGS[node.op_type](node)


def _take_step(node: ir.Node, opset: int, source_opset: int) -> None:
    before, step = _STEPS.get(node.op_type, (0, None))
    if step and not node.domain and opset < before:
        step(node)


def _fit_schema(node: ir.Node, opset: int, source_opset: int) -> None:
    old, new = schema_at(node.domain, node.op_type, opset), newest_schema(node.domain, node.op_type)
    assert new is not None
    if old is None:
        raise Inexpressible("the operator does not exist yet")
    if old.since_version != new.since_version:
        _move_inputs_to_attributes(node, old)
        _fit_attributes(node, old, new, opset)
    if len(node.outputs) > old.max_output:
        raise Inexpressible(f"it cannot have {len(node.outputs)} outputs")
    for values, allowed in zip((node.inputs, node.outputs), _allowed_types(old), strict=True):
        for index, value in enumerate(values):
            kind = _type_text(value.type) if value else None
            # Files break the newest rules too, and runtimes let them.
            if kind and kind not in allowed[min(index, len(allowed) - 1)] and opset != source_opset:
                raise Inexpressible(f"it does not take or give {kind}")


def _move_inputs_to_attributes(node: ir.Node, old: OpSchema) -> None:
    names = {index: name for name, index in moved_to_inputs(node.domain, node.op_type).items()}
    for index in range(old.max_input, len(node.inputs)):
        value, name = node.inputs[index], names.get(index, "")
        if value is None:
            continue
        numbers = literal(value)
        if name not in attribute_types(old) or numbers is None:
            raise Inexpressible(f"it has no input {name!r}")
        if numbers != []:
            node.attributes[name] = ir.Attr(
                name, ir.AttributeType(attribute_types(old)[name]), numbers
            )
        elif node.op_type in ("Squeeze", "Unsqueeze"):
            raise Inexpressible("its axes cannot be empty")
    if len(node.inputs) > old.max_input:
        node.resize_inputs(old.max_input)


def _fit_attributes(node: ir.Node, old: OpSchema, new: OpSchema, opset: int) -> None:
    defaults = attribute_defaults(new)
    if "axes" in node.attributes:
        node.attributes.pop("noop_with_empty_axes", None)
    for name in changed_defaults(old):
        if name in defaults and name not in node.attributes:
            set_attribute(node, name, defaults[name])
    for name, given in list(node.attributes.items()):
        if name not in attribute_types(old):
            if not _is_default(given.value, defaults.get(name)):
                raise Inexpressible(f"it has no attribute {name!r}")
            del node.attributes[name]
        elif isinstance(given.value, str) and opset < _VALUES_SINCE.get(
            (node.op_type, name, given.value), 0
        ):
            raise Inexpressible(f"its {name} cannot be {given.value!r}")


def _is_default(value: Any, default: Any) -> bool:
    if isinstance(value, float) and isinstance(default, float):
        return bool(torch.tensor(value, dtype=torch.float32) == default)
    return bool(value == default)


@cache
def _allowed_types(schema: OpSchema) -> tuple[list[set[str]], ...]:
    return tuple([set(formal.types) for formal in side] for side in (schema.inputs, schema.outputs))


def _type_text(kind: ir.TypeProtocol | None) -> str | None:
    if isinstance(kind, ir.TensorType) and not is_map(kind):
        return f"tensor({kind.dtype.name.lower()})"
    if isinstance(kind, ir.SequenceType) and (inner := _type_text(kind.elem_type)):
        return f"seq({inner})"
    return None


def _step(*op_types: str, before: int) -> Callable[[Step], Step]:
    """Registers what an operator needs at opsets below `before`, beyond the general rules."""

    def register(step: Step) -> Step:
        _STEPS.update(dict.fromkeys(op_types, (before, step)))
        return step

    return register


@_step("Softmax", "LogSoftmax", "Hardmax", before=13)
def _work_on_the_last_axis(node: ir.Node) -> None:
    axis, count = attribute(node, "axis", -1), rank(node.inputs[0])
    if axis == -1 or axis + 1 == count:
        set_attribute(node, "axis", -1 if count is None else count - 1)
        return
    if count is None:
        raise Inexpressible("the rank of its input is not known")
    perm = list(range(count))
    perm[axis], perm[-1] = perm[-1], perm[axis]
    rewrite = Rewrite(node)
    rows = rewrite.add(node.op_type, rewrite.add("Transpose", node.inputs[0], perm=perm), axis=-1)
    rewrite.replace(rewrite.add("Transpose", rows, perm=perm))


@_step("Reshape", before=14)
def _drop_needless_allowzero(node: ir.Node) -> None:
    # Our own adapters set it only for the sake of empty tensors.
    if source_op_type(node) != "Reshape" or 0 not in (literal(node.inputs[1]) or [0]):
        node.attributes.pop("allowzero", None)


@_step("Split", before=18)
def _give_sizes(node: ir.Node) -> None:
    count, x = attribute(node, "num_outputs"), node.inputs[0]
    if count is None:
        return
    rewrite = Rewrite(node)
    size = None if x is None or x.shape is None else x.shape[attribute(node, "axis", 0)]
    if isinstance(size, int):
        part = -(-size // count)
        set_input(node, 1, [part] * (count - 1) + [size - part * (count - 1)])
    else:
        whole = rewrite.add("Gather", rewrite.add("Shape", x), [attribute(node, "axis", 0)])
        most = rewrite.add("Div", rewrite.add("Add", whole, count - 1), count)
        last = rewrite.add("Sub", whole, rewrite.add("Mul", most, count - 1))
        set_input(node, 1, rewrite.add("Concat", *[most] * (count - 1), last, axis=0))
    del node.attributes["num_outputs"]


@_step("Resize", before=13)
def _fill_required_inputs(node: ir.Node) -> None:
    for index in (1, 2):
        if input_at(node, index) is None:
            set_input(node, index, Constant(torch.empty(0, dtype=torch.float32), dtypes.FLOAT))


@_step("RoiAlign", before=16)
def _require_unshifted_pixels(node: ir.Node) -> None:
    if attribute(node, "coordinate_transformation_mode") != "output_half_pixel":
        raise Inexpressible("it cannot shift by half a pixel")
    del node.attributes["coordinate_transformation_mode"]


@_step("GridSample", before=20)
def _name_modes_for_images(node: ir.Node) -> None:
    if rank(node.inputs[0]) not in (None, 4):
        raise Inexpressible("it takes only images")
    mode = attribute(node, "mode", "linear")
    set_attribute(node, "mode", mode if mode == "nearest" else f"bi{mode}")


@_step("DFT", before=20)
def _write_out_the_axis(node: ir.Node) -> None:
    if input_at(node, 2) is None:
        set_input(node, 2, -2)


@_step("HammingWindow", before=29)
def _require_the_old_coefficients(node: ir.Node) -> None:
    for name, old in (("alpha", 25 / 46), ("beta", 21 / 46)):
        if not _is_default(attribute(node, name), old):
            raise Inexpressible(f"its {name} is fixed at {old:.6f}")
        del node.attributes[name]


@_step("Dropout", before=12)
def _drop_inference_mode(node: ir.Node) -> None:
    if literal(input_at(node, 2)) is False:
        set_input(node, 2, None)


@_step("BatchNormalization", before=14)
def _require_inference(node: ir.Node) -> None:
    if attribute(node, "training_mode", 0):
        raise Inexpressible("it has no training_mode")


@_step("GroupNormalization", before=21)
def _scale_each_channel_apart(node: ir.Node) -> None:
    """Opsets 18 to 20 scale each group, and are deprecated for it: use InstanceNormalization."""
    rewrite, (x, scale, bias), groups = Rewrite(node), node.inputs, attribute(node, "num_groups")
    add, count = rewrite.add, rank(x)
    if not isinstance(scale, Constant) or count is None:
        raise Inexpressible("its scale is not constant, or the rank of its input is not known")
    ones, zeros = (Constant(scale.tensor.new_full([groups], fill)) for fill in (1, 0))
    grouped = add("Reshape", x, [0, groups, -1])
    y = add("InstanceNormalization", grouped, ones, zeros, epsilon=attribute(node, "epsilon"))
    shape = [-1] + [1] * (count - 2)
    y = add("Mul", add("Reshape", y, add("Shape", x)), add("Reshape", scale, shape))
    rewrite.replace(add("Add", y, add("Reshape", bias, shape)))
