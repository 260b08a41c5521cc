"""The types of a model's inputs and outputs, as users see them."""

from dataclasses import dataclass

import onnx_ir as ir

Dim = int | str | None
"""A fixed size, a symbol, or None when nothing is known."""

MAP_DOMAIN = "onnx2torch_bridge.map"
"""onnx-ir has no map type, so a map is read as an opaque type named "KEY,VALUE", in numbers."""


@dataclass(frozen=True)
class TensorType:
    element_type: int
    """ONNX's number for the type; 0 when it is not known."""
    shape: tuple[Dim, ...] | None = None

    @property
    def dtype(self) -> str:
        """The type's name as numpy spells it, such as "float32"."""
        if self.element_type in (ir.DataType.UNDEFINED, ir.DataType.STRING):
            return "string" if self.element_type else "unknown"
        return ir.DataType(self.element_type).numpy().name

    def __str__(self) -> str:
        sizes = "..." if self.shape is None else ", ".join(map(_dim_text, self.shape))
        return f"{self.dtype}[{sizes}]"


@dataclass(frozen=True)
class SequenceType:
    element: "ValueType"

    def __str__(self) -> str:
        return f"sequence<{self.element}>"


@dataclass(frozen=True)
class OptionalType:
    element: "ValueType"

    def __str__(self) -> str:
        return f"optional<{self.element}>"


@dataclass(frozen=True)
class MapType:
    key: TensorType
    value: TensorType

    def __str__(self) -> str:
        return f"map<{self.key.dtype}, {self.value.dtype}>"


ValueType = TensorType | SequenceType | OptionalType | MapType


def value_type(kind: ir.TypeProtocol | None, shape: ir.Shape | None) -> ValueType:
    if isinstance(kind, ir.SequenceType):
        return SequenceType(value_type(kind.elem_type, shape))
    if isinstance(kind, ir.OptionalType):
        return OptionalType(value_type(kind.elem_type, shape))
    if isinstance(kind, ir.OpaqueType) and kind.domain == MAP_DOMAIN:
        key, value = (TensorType(int(number), ()) for number in str(kind.name).split(","))
        return MapType(key, value)
    is_tensor = isinstance(kind, ir.TensorType | ir.SparseTensorType)
    return TensorType(int(kind.dtype or 0) if kind and is_tensor else 0, dims(shape))


def dims(shape: ir.Shape | None) -> tuple[Dim, ...] | None:
    return None if shape is None else tuple(_dim(size) for size in shape)


def _dim(size: int | ir.SymbolicDim) -> Dim:
    if isinstance(size, int):
        return size if size >= 0 else None
    return None if size.value in (None, "", "?", "-1") else size.value


def _dim_text(size: Dim) -> str:
    text = "?" if size is None else str(size)
    return text if text.isprintable() else repr(text)
