"""Checks one input. Generated source holds a copy, so this needs only torch and numpy."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from ..errors import InputError
from ..reading.signature import fits

Shape = Sequence[int | str | None] | None
Widen = Callable[[Tensor, torch.dtype], Tensor]

_INDEX_TYPES = (torch.int32, torch.int64)


def checked(
    value: Any, name: str, dtype: torch.dtype | None, shape: Shape, widen: Widen | None = None
) -> Any:
    """Refuses a tensor of another kind, rank or fixed size. Narrow integers are widened."""
    if isinstance(value, fx.Proxy):
        return value
    is_right = dtype is None or (isinstance(value, Tensor) and _is_same_kind(value.dtype, dtype))
    if not is_right or (shape is not None and not fits(shape, value.shape)):
        raise mismatch(value, name, _described(dtype or "unknown", shape), shape)
    if dtype is None:
        return value
    if dtype.is_floating_point:
        return widen(value, dtype) if widen is not None and value.itemsize < 8 else value
    return widened_input(value, dtype)  # Arithmetic in the narrower type could wrap.


def widened_input(value: Tensor, dtype: torch.dtype, weights: Iterable[Tensor] = ()) -> Tensor:
    """An input that is narrower than the model could overflow in its first steps."""
    if value.itemsize >= dtype.itemsize:
        return value
    # FSDP and functional_call lend a model weights of another type.
    return value if any(each.dtype == value.dtype for each in weights) else value.to(dtype)


def checked_strings(value: Any, name: str, shape: Shape) -> Any:
    """Strings are numpy arrays of str objects."""
    array = None if isinstance(value, Tensor) else np.asarray(value, dtype=object)
    if array is None or not all(isinstance(text, str | bytes) for text in array.flat):
        raise mismatch(value, name, _described("string", shape))
    texts = [text.decode() if isinstance(text, bytes) else str(text) for text in array.flat]
    array = np.array(texts, dtype=object).reshape(array.shape)
    if not fits(shape, array.shape):
        raise mismatch(array, name, _described("string", shape))
    return array


def checked_list(value: Any, name: str, check: Callable[..., Any], *expected: Any) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise mismatch(value, name, "a sequence, as a list")
    return [check(item, name, *expected) for item in value]


def _is_same_kind(given: torch.dtype, declared: torch.dtype) -> bool:
    """Floats of any width pass, since the module may have been cast; integers if none is lost."""
    if given == declared:
        return True
    if given.is_floating_point or declared.is_floating_point:
        return given.is_floating_point == declared.is_floating_point and declared.itemsize > 1
    if given.is_complex or declared.is_complex or torch.bool in (given, declared):
        return given.is_complex and declared.is_complex
    if given in _INDEX_TYPES and declared in _INDEX_TYPES:
        return True
    return given.itemsize < declared.itemsize and (declared.is_signed or not given.is_signed)


def _described(dtype: object, shape: Shape) -> str:
    texts = ["..."] if shape is None else ["?" if size is None else str(size) for size in shape]
    sizes = ", ".join(text if text.isprintable() else repr(text) for text in texts)
    return f"{str(dtype).removeprefix('torch.')}[{sizes}]"


def mismatch(value: Any, name: str, expected: str, shape: Shape = None) -> InputError:
    got, hint = f"a {type(value).__name__}", ""
    if isinstance(value, np.ndarray):
        got = f"a numpy array of {value.dtype}{list(value.shape)} (see torch.from_numpy)"
    elif isinstance(value, Tensor):
        got = _described(value.dtype, value.shape)
        if shape and fits((None, *shape[1:]), value.shape) and not fits(shape, value.shape):
            hint = " To take any batch size, convert with dynamic_batch=True."
    return InputError(f"Input {name!r} must be {expected}, but got {got}.{hint}")
