"""Types as onnxruntime spells them."""

from typing import Any

import numpy as np
import onnx_ir as ir

from ..ops import dtypes
from ..reading.value_types import MapType, OptionalType, SequenceType, ValueType

NUMPY_DTYPES: dict[int, np.dtype[Any]] = {
    kind: ir.DataType(kind).numpy()
    for kind in dtypes.NATIVE
    if ir.DataType(kind).numpy().type.__module__ == "numpy"
}
"""The element types that both numpy and torch have, so that they can share memory."""


def tensor_type_text(element_type: int) -> str:
    return f"tensor({ir.DataType(element_type).name.lower()})"


def type_text(kind: ValueType) -> str:
    if isinstance(kind, SequenceType):
        return f"seq({type_text(kind.element)})"
    if isinstance(kind, OptionalType):
        return f"optional({type_text(kind.element)})"
    if isinstance(kind, MapType):
        return f"map({ir.DataType(kind.key.element_type).name.lower()},{type_text(kind.value)})"
    return tensor_type_text(kind.element_type)


def element_type_of(given: Any) -> int:
    """Takes ONNX's number for a type, or whatever numpy takes as a dtype."""
    if isinstance(given, int):
        return int(ir.DataType(given))
    dtype = np.dtype(given)
    if dtype.kind in "OSU":
        return dtypes.STRING
    return int(ir.DataType.from_numpy(dtype.newbyteorder("=")))


def without_optional(kind: ValueType) -> ValueType:
    return kind.element if isinstance(kind, OptionalType) else kind
