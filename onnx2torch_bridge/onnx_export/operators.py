"""How an operator's wrapper writes itself: its fields are the attributes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import nn

from ..errors import ExportError
from ..ir_tools.editing import Constant, attribute, input_at, make_attribute, set_attribute
from ..ir_tools.schemas import attribute_types, newest_schema
from ..module.casting import within_range
from ..ops import dtypes
from ..ops.base import BRIDGE, CONTEXT_KEYWORDS, Op, Placed
from ..reading.tensors import to_numpy
from .emitter import Emitter
from .host_arithmetic import as_tensor

DEFAULT = "default"
"""The key in an optional input's `meta` of its default value."""
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


def attributes_of(out: Emitter, wrapper: Op) -> list[ir.Attr]:
    """All but the subgraphs."""
    schema = newest_schema(*wrapper.onnx_op)
    names = list(wrapper.keywords())
    if schema is None and out.origin:  # Outside the standard, our defaults may be required.
        names += [name for name in out.origin.attributes if name in vars(wrapper)]
    values = {
        name.rstrip("_"): value
        for name in names
        if name not in CONTEXT_KEYWORDS
        and (value := getattr(wrapper, name)) is not None
        and not isinstance(value, nn.Module)
    }
    types = {} if schema is None else attribute_types(schema)
    _follow_cast(out, wrapper, values, types)
    return [_attribute(name, value, types.get(name)) for name, value in values.items()]


def _follow_cast(out: Emitter, wrapper: Op, values: dict[str, Any], types: dict[str, int]) -> None:
    if not isinstance(wrapper, Placed) or not getattr(wrapper, "follows_module", False):
        return
    if not out.tensors.cast_to and wrapper.made_dtype == wrapper.declared_dtype:
        return
    dtype = wrapper.made_dtype
    cast_to = dtypes.ELEMENT_TYPES[dtype]
    if wrapper.onnx_op == ("", "ConstantOfShape"):
        values["value"] = within_range(values.get("value", torch.zeros(1)).double(), dtype).to(
            dtype
        )
    # With no type of their own, these operators follow an input.
    follows_input = wrapper.onnx_op[1].endswith(("Like", "DequantizeLinear"))
    for name in _TYPE_ATTRIBUTES:
        if name in values or (name in types and not follows_input):
            values[name] = cast_to


def _attribute(name: str, value: Any, declared: int | None) -> ir.Attr:
    if isinstance(value, torch.Tensor | np.ndarray):
        proto = onnx.numpy_helper.from_array(to_numpy(value))
        return ir.AttrTensor(name, ir.serde.deserialize_tensor(proto))
    if declared == ir.AttributeType.TYPE_PROTO:
        holder = onnx.helper.make_attribute(name, onnx.TypeProto.FromString(value))
        return ir.serde.deserialize_attribute(holder)
    if declared is not None:
        if declared == ir.AttributeType.INT and value != int(value):
            raise ExportError(f"Only opset 1 has a fractional {name!r}, such as {value}.")
        return ir.Attr(name, ir.AttributeType(declared), value)
    return make_attribute(name, value)


def write_bridge_step(out: Emitter, step: Any, args: Sequence[Any]) -> ir.Value:
    """The steps that conversion added dissolve into the nodes that they came from."""
    x: Any = args[0]
    match step.onnx_op:
        case (_, "ToTensor"):
            return as_tensor(out, x, out.tensors.following(step.element_type))
        case (_, "WrapNegative"):
            indices = out.add("Cast", x, to=dtypes.INT64)
            is_negative = out.add("Less", indices, 0)
            wrapped = out.add("Where", is_negative, out.add("Add", indices, step.size), indices)
            wrapped.meta["wraps"] = (x, step.size)
            return wrapped
        case (_, "ConvPad" | "ConvCrop"):
            node = out.add_node(
                step.onnx_op[1], args, {}, domain=BRIDGE, ready=attributes_of(out, step)
            )
            return node.outputs[0]
        case (_, "QuantizedWeight"):
            quantized = step.levels(*(given.tensor for given in args))
            attributes = {name: step.keywords().get(name) for name in step.ATTRIBUTES}
            inputs = [Constant(quantized, step.element_type, x.name), *args[1:]]
            return out.add("DequantizeLinear", *inputs, domain=step.domain, **attributes)
        case (_, "FakeQuantize"):
            return _quantize_and_back(out, step, args)
        case (_, "Default") if args[1] is None:
            return x  # type: ignore[no-any-return]
        case (_, "Default"):
            args[1].meta[DEFAULT] = x
            return args[1]  # type: ignore[no-any-return]
        case (_, "Copy" | "NormPad" | "NormCrop" | "ToHost" | "RowMajor" | "ChannelsLast"):
            return x  # type: ignore[no-any-return]
    raise ExportError(
        f"Cannot export {out.origin or repr(out.name)}: ONNX has nothing that stands for the "
        f"{step.onnx_op[1]} that it became. Convert with outputs= that do not depend on it."
    )


def _quantize_and_back(out: Emitter, step: Any, args: Sequence[Any]) -> ir.Value:
    keywords = {k: v for k, v in step.keywords().items() if k not in CONTEXT_KEYWORDS}
    domain, dtype = keywords.pop("pair_domain", ""), keywords.pop("dequantized_dtype", None)
    quantized = out.add("QuantizeLinear", *args, domain=domain, **keywords)
    attributes = {name: keywords.get(name) for name in ("axis", "block_size")}
    attributes["output_dtype"] = dtype
    return out.add("DequantizeLinear", quantized, *args[1:], domain=domain, **attributes)


def absorb_conv_step(step: ir.Node) -> ir.Value | None:
    """Puts a ConvPad's or ConvCrop's attributes back on its convolution, and gives the value that
    then stands for the step's result; None if an edit has parted the two."""
    source, result = step.inputs[0], step.outputs[0]
    assert source is not None
    if step.op_type == "ConvPad":
        convs, op_type = [use.node for use in result.uses()], "Conv"
    else:
        producer = source.producer() if len(source.uses()) == 1 else None
        convs, op_type = [producer] if producer else [], "ConvTranspose"
    if not convs or not all(_fits(conv, op_type, step) for conv in convs):
        return None
    for conv in convs:
        del conv.attributes["pads"]
        for name in ("pads", "auto_pad", "output_shape"):
            if attribute(step, name) not in (None, "NOTSET"):
                set_attribute(conv, name, attribute(step, name))
    return source


def _fits(conv: ir.Node, op_type: str, step: ir.Node) -> bool:
    if conv.op_type != op_type or any(attribute(conv, "pads", (1,))):
        return False
    ones = (1,) * len(attribute(conv, "pads")[::2])
    return input_at(step, 1) in (None, input_at(conv, 2)) and all(
        tuple(attribute(conv, name, ones)) == tuple(attribute(step, name, ones))
        for name in ("kernel_shape", "strides", "dilations")
    )
