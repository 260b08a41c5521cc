"""The element type and the rank of each value, worked out from those of the model's inputs.

The file's own record of them will not do, since the user may have edited the module.
"""

import operator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor, fx, nn

from ..ops import dtypes
from ..ops.base import Op

TYPE = "type"
"""The key in `fx.Node.meta` of a Type."""


class Type(NamedTuple):
    """Either part is None where it cannot be known, as after foreign code."""

    dtype: torch.dtype | None = None
    rank: int | None = None


def type_of(value: Any) -> Type:
    if isinstance(value, Tensor):
        return Type(value.dtype, value.ndim)
    return value.meta.get(TYPE, Type()) if isinstance(value, fx.Node) else Type()


def is_scalar_for(value: Any, partner: Any) -> bool:
    """Whether it is one constant float, which broadcasting with the partner adds no axis for."""
    is_float = isinstance(value, Tensor) and value.is_floating_point() and not value.is_meta
    return is_float and value.numel() == 1 and value.ndim <= (type_of(partner).rank or 0)


def infer_types(graph: fx.Graph) -> None:
    node: Any
    for node in graph.nodes:
        step = node.target
        if isinstance(step, Op):
            places = [user.args[1] for user in node.users if user.target is operator.getitem]
            results = _of_operator(step, node.args, getattr(step, "outputs", len(places) or 1))
            if not places and len(results) == 1:
                node.meta[TYPE] = results[0]
            for user in node.users if len(results) > 1 else ():
                if user.target is operator.getitem:
                    user.meta[TYPE] = results[user.args[1]]
        elif isinstance(step, nn.Module) or step is torch.clone:
            node.meta[TYPE] = _of_layer(step, type_of(node.args[0]))


def _of_layer(layer: Any, x: Type) -> Type:
    if isinstance(layer, nn.Embedding):
        return Type(layer.weight.dtype, None if x.rank is None else x.rank + 1)
    return Type(layer.weight.dtype, layer.weight.ndim) if hasattr(layer, "kernel_size") else x


def _of_operator(step: Op, args: tuple[Any, ...], count: int) -> list[Type]:
    attributes, inputs = tuple(step.keywords().items()), tuple(map(_described, args))
    is_plain = all(isinstance(value, int | float | str | tuple) for _, value in attributes)
    is_cast = hasattr(step, "declared_dtype") and step.made_dtype != step.declared_dtype
    if step.onnx_op[0] or not is_plain or is_cast:
        return []
    return _by_onnx(step.onnx_op[1], attributes, inputs, count)


def _described(arg: Any) -> Any:
    """A Type, or the numbers of an input on the host, with NaN for sizes that vary."""
    if type(arg) is tuple:
        return tuple(np.nan if isinstance(item, fx.Node) else item for item in arg)
    return arg if isinstance(arg, int | float | None) else type_of(arg)


@lru_cache(1024)
def _by_onnx(op_type: str, attributes: Any, inputs: Any, count: int) -> list[Type]:
    names = ["" if given is None else f"in{index}" for index, given in enumerate(inputs)]
    outputs = [f"out{index}" for index in range(count)]
    types, data = {}, {}
    try:
        for name, given in zip(names, inputs, strict=True):
            if isinstance(given, Type):
                kind = dtypes.ELEMENT_TYPES[given.dtype]  # type: ignore[index]
                shape: Any = None if given.rank is None else [None] * given.rank
            elif given is not None:
                numbers = np.array(given)
                is_known = not np.isnan(numbers).any()
                is_float = is_known and numbers.size and numbers.dtype.kind == "f"
                kind, shape = dtypes.FLOAT if is_float else dtypes.INT64, numbers.shape
                if is_known:
                    data[name] = onnx.helper.make_tensor(name, kind, shape, numbers.ravel())
            if given is not None:
                types[name] = onnx.helper.make_tensor_type_proto(kind, shape)
        schema = onnx.defs.get_schema(op_type)
        given = {key.rstrip("_"): value for key, value in attributes}
        given = {key: value for key, value in given.items() if key in schema.attributes}
        node = onnx.helper.make_node(op_type, names, outputs, **given)
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
        return [_from_proto(found[name].tensor_type) for name in outputs]
    except Exception:  # An input's type is unknown, or the schema does not take it.
        return []


def _from_proto(tensor: Any) -> Type:
    rank = len(tensor.shape.dim) if tensor.HasField("shape") else None
    return Type(dtypes.NATIVE.get(tensor.elem_type), rank)
