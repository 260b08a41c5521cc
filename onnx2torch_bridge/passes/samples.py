"""Makes up inputs for a model."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray

from ..errors import InputError, NodeError
from ..ops import dtypes
from ..reading.arrays import torch_inputs
from ..reading.signature import Signature, fits
from ..reading.tensors import to_numpy
from ..reading.value_types import OptionalType, SequenceType, TensorType, ValueType
from .cutting import unknown_name
from .integers import meaningful_integers

Dims = Mapping[str, int | Sequence[int]]
"""Sizes by symbol, and whole shapes by input. "batch" stands for every batch axis."""
Feeds = dict[str, Any]
Result = TypeVar("Result")

_BATCH = "batch"
_BATCH_SIZES = (2, 1)
# Multiples of 32 pass through strided networks. The rest are common heights and window lengths.
_FREE_SIZES = (64, 224, 256, 512, 48, 32, 320, 16, 1)
_WORDS = np.array(["the", "of", "and", "a", "to", "in", "is", "it", "one", "two"], object)
_MOST_SETTINGS = 4


def sample_inputs(signature: Signature, dims: Dims | None = None, seed: int = 0) -> Feeds:
    """Seeded numpy arrays, at the first sizes that `candidates` would try."""
    return next(candidates(signature, dims=dims, seed=seed))


def candidates(
    signature: Signature,
    graph: ir.Graph | None = None,
    given: Mapping[str, Any] | None = None,
    dims: Dims | None = None,
    seed: int = 0,
) -> Iterator[Feeds]:
    """The given inputs with the rest made up, at each of several guesses for the open sizes."""
    if seed < 0:
        raise InputError(f"The seed must not be negative, but is {seed}.")
    fixed = {name: _checked(name, value, signature) for name, value in (given or {}).items()}
    values = {value.name: value for value in graph.inputs} if graph is not None else {}
    known = {name: array.shape for name, array in fixed.items() if isinstance(array, np.ndarray)}
    for shapes in guessed_shapes(signature, {**(dims or {}), **known}, skipped=fixed):
        maker = _Maker(np.random.default_rng(seed), _length(signature, {**known, **shapes}))
        yield {
            name: fixed[name]
            if name in fixed
            else maker.value(name, kind, shapes[name], values.get(name))
            for name, kind in signature.inputs.items()
        }


def first_accepted(
    choices: Iterator[Feeds], run: Callable[[Feeds], Result]
) -> tuple[Feeds, Result]:
    """`run` raises a NodeError for inputs that do not suit the model."""
    refusals = []
    for feeds in choices:
        try:
            return feeds, run(feeds)
        except NodeError as error:
            refusals.append(f"{described(feeds)}: {error}")
    others = f" and at {len(refusals) - 1} other sizes" if len(refusals) > 1 else ""
    raise InputError(
        f"The model fails on these inputs{others}; give sizes with --dim, or other inputs. "
        f"On {refusals[0]}"
    )


def described(feeds: Mapping[str, Any], most: int = 6) -> str:
    parts = [
        f"{name} {list(value.shape)}" if isinstance(value, np.ndarray) else name
        for name, value in feeds.items()
    ]
    rest = [f"and {len(parts) - most} more"] if len(parts) > most else []
    return ", ".join(parts[:most] + rest) or "no inputs"


def _checked(name: str, value: Any, signature: Signature) -> Any:
    if name not in signature.inputs:
        raise InputError(f"There is no input {name!r}; the inputs are {list(signature.inputs)}.")
    kind = signature.inputs[name]
    if not isinstance(kind, TensorType):
        return value
    array = np.asarray(to_numpy(value))
    if not fits(kind.shape, array.shape):
        raise InputError(f"Input {name!r} must be {kind}, but has the shape {list(array.shape)}.")
    if kind.element_type == dtypes.STRING:
        return array.astype(object)
    cast = torch_inputs(signature, {name: array}, torch.device("cpu"))[name]
    return to_numpy(cast, kind.element_type)


def _tensor_in(kind: ValueType) -> TensorType | None:
    while isinstance(kind, SequenceType | OptionalType):
        kind = kind.element
    return kind if isinstance(kind, TensorType) else None


def guessed_shapes(
    signature: Signature, dims: Dims, skipped: Mapping[str, Any] | None = None
) -> Iterator[dict[str, tuple[int, ...]]]:
    """Shapes for the inputs, likeliest first."""
    declared = {}
    for name, kind in signature.inputs.items():
        tensor = _tensor_in(kind)
        if tensor is not None and tensor.shape is not None:
            declared[name] = tensor.shape
    roles = {name: _roles(shape, declared) for name, shape in declared.items()}
    sizes, whole = _read_dims(signature, roles, dims)
    wanted = [name for name in signature.inputs if name not in (skipped or ())]
    for name in wanted:
        if name not in roles and name not in whole:
            raise InputError(
                f"No value can be made up for the input {name!r}, {signature.inputs[name]}. "
                "Give its value, or if it is a tensor its shape."
            )
    seen = []
    for free in _FREE_SIZES:
        for batch in _BATCH_SIZES:
            guesses = {_BATCH: batch, **sizes}
            shapes = {
                name: whole[name]
                if name in whole
                else tuple(_size(role, guesses, free) for role in roles[name])
                for name in wanted
            }
            if shapes not in seen:
                seen.append(shapes)
                yield shapes


Role = tuple[int | str | None, bool]
"""A declared size, and whether its axis counts the batch."""


def _roles(shape: Sequence[Any], declared: Mapping[str, Sequence[Any]]) -> list[Role]:
    leading = {each[0] for each in declared.values() if each and not isinstance(each[0], int)}
    # A recurrent state is [layers, batch, width].
    is_state = len(shape) == 3 and isinstance(shape[0], int) and isinstance(shape[2], int)

    def is_batch(axis: int, size: Any) -> bool:
        if size is None:
            return axis == 0 or (axis == 1 and is_state and bool(leading))
        return isinstance(size, str) and (size in leading or _BATCH in size.lower())

    return [(size, is_batch(axis, size)) for axis, size in enumerate(shape)]


def _read_dims(
    signature: Signature, roles: Mapping[str, list[Role]], dims: Dims
) -> tuple[dict[str, int], dict[str, tuple[int, ...]]]:
    """Sizes by symbol, with those that whole shapes imply; and those shapes."""
    every = [role for each in roles.values() for role in each]
    symbols = {size for size, _ in every if isinstance(size, str)}
    symbols |= {_BATCH for _, is_batch in every if is_batch}
    sizes, whole = {}, {}
    for name, value in dims.items():
        shape = (value,) if isinstance(value, int) else tuple(value)
        if min(shape, default=0) < 0:
            raise InputError(f"The size of {name!r} must not be negative.")
        if isinstance(value, int) and name in symbols:
            sizes[name] = value
        elif name in signature.inputs:
            kind = _tensor_in(signature.inputs[name])
            if kind is None or not fits(kind.shape, shape):
                raise InputError(f"Input {name!r} is {signature.inputs[name]}, not {list(shape)}.")
            whole[name] = shape
        else:
            known = [*sorted(symbols), *signature.inputs]
            raise InputError(f"{unknown_name('open size', name, known)} It takes {signature}.")
    for name, shape in whole.items():
        for (symbol, is_batch), size in zip(roles.get(name, ()), shape, strict=False):
            if isinstance(symbol, str):
                sizes.setdefault(symbol, size)
            if is_batch:
                sizes.setdefault(_BATCH, size)
    return sizes, whole


def _size(role: Role, sizes: Mapping[str, int], free: int) -> int:
    size, is_batch = role
    if isinstance(size, int):
        return size
    if size in sizes or is_batch:
        return sizes.get(size or _BATCH, sizes[_BATCH])
    if size is None:
        return free
    if "+" in size:
        terms = [term.strip() for term in size.split("+")]
        return sum(_size((int(t) if t.isdecimal() else t, False), sizes, free) for t in terms)
    # A decoder starts with an empty cache, and its mask covers the cache and the new tokens.
    if size.startswith("total_"):
        new = size.removeprefix("total_")
        return sizes.get(f"past_{new}", 0) + sizes.get(new, free)
    return 0 if size.startswith("past_") else free


def _length(signature: Signature, shapes: Mapping[str, tuple[int, ...]]) -> int:
    """The first open size after a batch axis, which an input of lengths most likely counts."""
    for name, kind in signature.inputs.items():
        declared = kind.shape or () if isinstance(kind, TensorType) else ()
        for axis, size in enumerate(declared):
            if axis and not isinstance(size, int):
                return shapes[name][axis]
    return 1


class _Maker:
    def __init__(self, random: np.random.Generator, length: int) -> None:
        self.random = random
        self.length = length

    def value(
        self, name: str, kind: ValueType, shape: tuple[int, ...], use: ir.Value | None
    ) -> Any:
        if isinstance(kind, SequenceType | OptionalType):
            items = [self.value(name, kind.element, shape, None) for _ in range(2)]
            return items if isinstance(kind, SequenceType) else items[0]
        if not isinstance(kind, TensorType) or not kind.element_type:
            raise InputError(f"No value can be made up for the input {name!r}, {kind}. Give one.")
        dtype = object if kind.element_type == dtypes.STRING else np.dtype(kind.dtype)
        try:
            return np.asarray(self._values(name.lower(), kind, shape, use)).astype(dtype)
        except (MemoryError, ValueError) as error:
            raise InputError(f"Input {name!r} is too large to make up: {list(shape)}.") from error

    def _values(
        self, name: str, kind: TensorType, shape: tuple[int, ...], use: ir.Value | None
    ) -> NDArray[Any]:
        if kind.element_type == dtypes.STRING:
            return np.asarray(self.random.choice(_WORDS, shape))
        if "mask" in name:
            return np.ones(shape)
        if "float" in kind.dtype or "complex" in kind.dtype:
            # A few fixed numbers are settings, such as a speed or a scale, and may be divisors.
            is_setting = shape == kind.shape and len(shape) < 2 and sum(shape) <= _MOST_SETTINGS
            return self.random.random(shape) + 0.5 * is_setting
        if kind.dtype == "bool":
            return self.random.integers(0, 2, shape) if sum(shape) > 1 else np.zeros(shape)
        if len(shape) < 2 and re.search(r"length|(^|_)lens?($|_)", name):
            return np.full(shape, self.length)
        if shape and "position" in name:
            return np.broadcast_to(np.arange(shape[-1]), shape)
        # 0 and 1 are valid as tokens, flags and indices alike. Bytes are pixels or quantised.
        choices = (use and meaningful_integers(use)) or range(256 if "int8" in kind.dtype else 2)
        picks = self.random.integers(0, len(choices), shape)
        return picks if isinstance(choices, range) else np.array(choices)[picks]
