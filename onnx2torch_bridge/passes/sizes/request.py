"""Reads which axes the caller wants free."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ...errors import InputError, UnsupportedError
from ...reading.signature import Signature
from ...reading.value_types import Dim, TensorType, ValueType
from ..cutting import unknown_name

DynamicAxes = Mapping[str, Mapping[int, str]]


@dataclass(frozen=True)
class Request:
    signature: Signature
    """The file's, with the inputs' axes freed."""
    output_axes: DynamicAxes
    baked: dict[str, int]
    """The size that the file has for each symbol that is to be freed."""
    batches: tuple[str, ...]
    """The symbols whose rows must not bear on one another."""
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The inputs' shapes at the baked sizes, once it is known at which the model runs."""

    def scaled(self, symbol: str, times: float) -> dict[str, tuple[int, ...]]:
        """`shapes`, with one free size changed."""
        return {
            name: tuple(
                max(int(size * times), 1) if declared == symbol else size
                for size, declared in zip(shape, shape_of(kind) or shape, strict=True)
            )
            for (name, shape), kind in zip(
                self.shapes.items(), self.signature.inputs.values(), strict=True
            )
        }

    def refusal(self, reason: str) -> UnsupportedError:
        if set(self.baked) == set(self.batches):
            what, option = "the batch size", "dynamic_batch"
        else:
            what, option = ", ".join(map(repr, self.baked)), "that axis in dynamic_axes"
        return UnsupportedError(
            f"Cannot free {what}: {reason} Convert without {option}, or cut the model there with "
            "outputs=."
        )


def read_request(declared: Signature, axes: DynamicAxes | None, dynamic_batch: bool) -> Request:
    if not isinstance(axes, Mapping | None):
        raise InputError(f"dynamic_axes takes a dict, as {{'x': {{0: 'batch'}}}}, not {axes!r}.")
    named = _batch_axes(declared) if dynamic_batch else {}
    for name, given in (axes or {}).items():
        named[name] = named.get(name, {}) | _checked_axes(declared, name, given)
    _share_symbols(declared, named)
    baked: dict[str, int] = {}
    batches: dict[str, None] = {}
    inputs = dict(declared.inputs)
    for name in (name for name in declared.inputs if name in named):
        shape = shape_of(inputs[name])
        for axis, symbol in named[name].items():
            size = shape[axis]
            if "batch" in symbol.lower() or (axis == 0 and size == 1):
                batches[symbol] = None
            if isinstance(size, int) and baked.setdefault(symbol, size or 1) != (size or 1):
                raise InputError(
                    f"dynamic_axes gives the name {symbol!r} to sizes of {baked[symbol]} and "
                    f"{size}. Axes of one name must have one size."
                )
        inputs[name] = with_symbols(inputs[name], named[name])
    # Files that declare a free batch often hold shapes for a batch of one all the same.
    baked = {symbol: baked.get(symbol, 1) for symbol in (*batches, *baked)}
    outputs = {name: given for name, given in named.items() if name not in inputs}
    return Request(replace(declared, inputs=inputs), outputs, baked, tuple(batches))


def _share_symbols(declared: Signature, named: dict[str, dict[int, str]]) -> None:
    """Axes that have one name in the file keep one name."""
    axes = [
        (name, axis, size)
        for name, kind in declared.inputs.items()
        for axis, size in enumerate(shape_of(kind))
        if isinstance(size, str)
    ]
    renamed = {size: named[name][axis] for name, axis, size in axes if axis in named.get(name, ())}
    for name, axis, size in axes:
        if size in renamed:
            named.setdefault(name, {}).setdefault(axis, renamed[size])


def shape_of(kind: ValueType) -> tuple[Dim, ...]:
    return (kind.shape or ()) if isinstance(kind, TensorType) else ()


def with_symbols(kind: ValueType, symbols: Mapping[int, str]) -> ValueType:
    if not isinstance(kind, TensorType) or not kind.shape:
        return kind
    return replace(kind, shape=tuple(symbols.get(*entry) for entry in enumerate(kind.shape)))


def _batch_axes(declared: Signature) -> dict[str, dict[int, str]]:
    """The first axis of the first input that has one, and of all that begin with the same size."""
    leading = {
        name: shape[0] for name, kind in declared.inputs.items() if (shape := shape_of(kind))
    }
    if not leading:
        raise UnsupportedError("dynamic_batch needs an input whose first axis is the batch.")
    batch = next(iter(leading.values()))
    return {name: {0: "batch"} for name, size in leading.items() if size == batch}


def _checked_axes(declared: Signature, name: str, given: Mapping[int, str]) -> dict[int, str]:
    kinds = declared.outputs | declared.inputs
    if name not in kinds:
        raise unknown_name("input or output", str(name), list(kinds))
    rank = len(shape_of(kinds[name]))
    if not isinstance(given, Mapping) or not all(
        isinstance(axis, int) and -rank <= axis < rank and isinstance(symbol, str) and symbol
        for axis, symbol in given.items()
    ):
        raise InputError(
            f"dynamic_axes must map some of the {rank} axes of {name!r} to names, as in "
            f"{{0: 'batch'}}, but has {given!r}."
        )
    return {axis % rank: symbol for axis, symbol in given.items()}
