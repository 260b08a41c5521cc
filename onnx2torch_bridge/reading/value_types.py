"""The types of a model's inputs and outputs, as users see them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import onnx_ir as ir

Dim = int | str | None
"""A fixed size, a symbol, or None when nothing is known."""

MAP_DENOTATIONS = {int(key): f"onnx2torch_bridge: map from {key.name}" for key in ir.DataType}
"""onnx-ir has no map type, so a map is read as a tensor of its values, marked with its key type."""
MAP_KEYS = {denotation: key for key, denotation in MAP_DENOTATIONS.items()}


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


def is_map(kind: ir.TypeProtocol) -> bool:
    return kind.denotation in MAP_KEYS


def value_type(kind: ir.TypeProtocol | None, shape: ir.Shape | None) -> ValueType:
    if isinstance(kind, ir.SequenceType):
        return SequenceType(value_type(kind.elem_type, shape))
    if isinstance(kind, ir.OptionalType):
        return OptionalType(value_type(kind.elem_type, shape))
    if kind is not None and is_map(kind):
        key = MAP_KEYS[str(kind.denotation)]
        return MapType(TensorType(key, ()), TensorType(int(kind.dtype or 0), ()))
    is_tensor = isinstance(kind, ir.TensorType | ir.SparseTensorType)
    return TensorType(int(kind.dtype or 0) if kind and is_tensor else 0, dims(shape))


def with_floats(kind: ValueType, following: Callable[[int], int]) -> ValueType:
    """The type once a module is cast. `following` gives what each element type becomes."""
    if isinstance(kind, SequenceType | OptionalType):
        return replace(kind, element=with_floats(kind.element, following))
    if isinstance(kind, TensorType):
        return replace(kind, element_type=following(kind.element_type))
    return kind


def ir_value(name: str, kind: ValueType) -> ir.Value:
    """The inverse of `value_type`."""
    if isinstance(kind, SequenceType | OptionalType):
        value = ir_value(name, kind.element)
        wrap = ir.SequenceType if isinstance(kind, SequenceType) else ir.OptionalType
        value.type = value.type and wrap(value.type)
        return value
    if isinstance(kind, MapType):
        values, mark = ir.DataType(kind.value.element_type), MAP_DENOTATIONS[kind.key.element_type]
        return ir.Value(name=name, type=ir.TensorType(values, denotation=mark))
    return ir.Value(
        name=name,
        type=ir.TensorType(ir.DataType(kind.element_type)) if kind.element_type else None,
        shape=None if kind.shape is None else ir.Shape(kind.shape),
    )


def dims(shape: ir.Shape | None) -> tuple[Dim, ...] | None:
    return None if shape is None else tuple(_dim(size) for size in shape)


def _dim(size: int | ir.SymbolicDim) -> Dim:
    if isinstance(size, int):
        return size if size >= 0 else None
    return None if size.value in (None, "", "?", "-1") else size.value


def _dim_text(size: Dim) -> str:
    text = "?" if size is None else str(size)
    return text if text.isprintable() else repr(text)
