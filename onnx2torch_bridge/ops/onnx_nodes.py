"""Keeps quantised and recurrent operators whole under a plain torch.onnx.export.

The opset is not known while torch traces. So a node is written only in a form that every opset from
18 on has, and anything else is traced as the arithmetic that it does.
"""

from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from . import dtypes
from .torch_internals import is_this_thread_tracing

_STANDARD = frozenset(
    {
        *("DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger"),
        *("RNN", "GRU", "LSTM"),
    }
)
_MICROSOFT = ("QLinear", "QGemm", "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MatMulNBits")
_LINEAR = ("QuantizeLinear", "DequantizeLinear", "FakeQuantize", "QuantizedWeight")
_BYTES = (torch.int8, torch.uint8)
_TYPES = (*_BYTES, torch.int32, torch.float32)


def is_traced_for_onnx() -> bool:
    """torch's flags are also set in other threads, and its placeholder nodes compute zeros."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return torch.onnx.is_in_onnx_export() and is_this_thread_tracing()


def as_onnx_node(
    operator: Any, args: tuple[Any, ...], result: Any, not_attributes: frozenset[str]
) -> Any:
    """`result` is what the operator computed. It gives the shapes, and then goes unused."""
    domain, op_type = vars(type(operator)).get("onnx_op", ("", ""))
    has_hooks = operator._forward_hooks or operator._forward_pre_hooks
    if has_hooks or "forward" in vars(operator):
        return result
    if not all(each is None or getattr(each, "dtype", None) in _TYPES for each in args):
        return result
    given = {name: each for name, each in operator.keywords().items() if name not in not_attributes}
    if op_type in _LINEAR:
        return _linear_quantization(operator, op_type, args, result, given)
    if domain == "com.microsoft" and op_type.startswith(_MICROSOFT):
        # What is a default here may be required there.
        names = (field.name for field in fields(operator) if field.name not in not_attributes)
        given = {name: getattr(operator, name) for name in names}
    elif domain or op_type not in _STANDARD:
        return result
    attributes = {name: each for name, each in given.items() if each not in (None, ())}
    results = result if isinstance(result, tuple) else (result,)
    made = torch.onnx.ops.symbolic_multi_out(
        f"{domain}::{op_type}",
        args,
        {
            name: list(each) if isinstance(each, tuple) else each
            for name, each in attributes.items()
        },
        dtypes=[each.dtype for each in results],
        shapes=[each.shape for each in results],
        version=1 if domain else None,
    )
    return tuple(made) if isinstance(result, tuple) else made[0]


def _linear_quantization(
    operator: Any, op_type: str, args: tuple[Any, ...], result: Tensor, given: dict[str, Any]
) -> Tensor:
    x: Tensor = args[0]
    scale, zero_point = args[1], args[2] if len(args) > 2 else None
    kind = given.pop("element_type", 0) or getattr(operator, "quantized_type", 0)
    if given.keys() - {"axis"} or scale.dtype != torch.float32:
        return result

    def node(name: str, x: Tensor, dtype: torch.dtype) -> Tensor:
        inputs = (x, scale, zero_point)
        return torch.onnx.ops.symbolic(name, inputs, given, dtype=dtype, shape=result.shape)

    if op_type != "DequantizeLinear":
        dtype = torch.uint8 if zero_point is None else zero_point.dtype
        if dtype in _BYTES and kind in (0, dtypes.ELEMENT_TYPES[dtype]):
            x = node("QuantizeLinear", x, dtype)
        elif op_type == "QuantizedWeight":
            x = operator.levels(*args)
        else:
            return result
    if op_type == "QuantizeLinear":
        return x
    return result if x.is_floating_point() else node("DequantizeLinear", x, torch.float32)
