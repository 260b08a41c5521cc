"""A model's interface: what it takes and gives, by name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ..errors import InputError
from .value_types import Dim, TensorType, ValueType

Shape = tuple[int | None, ...] | None
"""None stands for a size, or a rank, that is not known before running."""

ShapeRule = Callable[[dict[str, tuple[int, ...]]], Sequence[Shape]]


@dataclass(frozen=True)
class Signature:
    inputs: dict[str, ValueType]
    outputs: dict[str, ValueType]
    """As declared, and corrected where the graph proves the declaration wrong."""
    output_names: tuple[str, ...]
    """In the order of the results. A file may list an output twice."""
    proven: dict[str, tuple[Dim, ...] | None] = field(default_factory=dict, repr=False)
    """The outputs' shapes with every size left out that rests on the file's word alone."""
    shape_rule: ShapeRule | None = field(default=None, repr=False, compare=False)
    optional_inputs: dict[str, ValueType] = field(default_factory=dict)
    """Those that have a default value in the file."""
    fingerprint: str = field(default="", repr=False, compare=False)
    """Of the module that this was declared for, by which an edit shows."""

    def bind(self, input_shapes: Mapping[str, Sequence[int]]) -> dict[str, Shape]:
        """Works out the outputs' shapes from the inputs', without computing any values."""
        shapes = {name: tuple(shape) for name, shape in input_shapes.items()}
        symbols = self._bind_symbols(shapes)
        traced = self.shape_rule(shapes) if self.shape_rule else [None] * len(self.output_names)
        return {
            name: _fill(shape, self.proven.get(name), symbols)
            for name, shape in zip(self.output_names, traced, strict=True)
        }

    def _bind_symbols(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
        for name in shapes:
            if name not in self.inputs and name not in self.optional_inputs:
                raise InputError(f"There is no input {name!r}; the inputs are {list(self.inputs)}.")
        symbols: dict[str, int] = {}
        for name, expected in self.inputs.items():
            if not isinstance(expected, TensorType):
                continue
            if name not in shapes:
                raise InputError(f"The shape of input {name!r}, {expected}, is missing.")
            shape = shapes[name]
            if not fits(expected.shape, shape) or any(size < 0 for size in shape):
                raise InputError(f"Input {name!r} must be {expected}, but is {list(shape)}.")
            for symbol, size in zip(expected.shape or (), shape, strict=False):
                if isinstance(symbol, str) and symbols.setdefault(symbol, size) != size:
                    raise InputError(
                        f"Input {name!r}, {expected}, has size {size} for {symbol!r}, "
                        f"which is already {symbols[symbol]}."
                    )
        return symbols

    def __str__(self) -> str:
        def ports(types: Mapping[str, ValueType]) -> str:
            return ", ".join(
                f"{name if name.isidentifier() else repr(name)}: {kind}"
                for name, kind in types.items()
            )

        optional = f", optional {ports(self.optional_inputs)}" if self.optional_inputs else ""
        return f"({ports(self.inputs)}{optional}) -> ({ports(self.outputs)})"


def fits(expected: Sequence[Dim] | None, shape: Sequence[int]) -> bool:
    """Whether the rank and the fixed sizes match."""
    if expected is None:
        return True
    if len(expected) != len(shape):
        return False
    for index, size in enumerate(expected):
        if isinstance(size, int) and size != shape[index]:
            return False
    return True


def _fill(traced: Shape, proven: tuple[Dim, ...] | None, symbols: Mapping[str, int]) -> Shape:
    if proven is None:
        return traced
    known = tuple(symbols.get(size) if isinstance(size, str) else size for size in proven)
    if traced is None or len(traced) != len(known):
        return known if traced is None else traced
    return tuple(b if a is None else a for a, b in zip(traced, known, strict=True))
