"""Turns the names in a file into module paths and Python identifiers.

fx pastes these into code that it runs, so nothing from a file gets there but through `identifier`.
"""

import builtins
import keyword
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import onnx_ir as ir

from .editing import Constant

Path = tuple[str, ...]

_DEEPEST = 24
LONGEST = 64
_WEIGHT_SUFFIXES = {"weight", "bias", "w_0", "b_0", "gamma", "beta", "kernel"}
INLINER_PREFIX = re.compile(r"^.*__Inline_\d+__")
_USER_GIVEN = re.compile(r"[A-Za-z_]\w*|(\d+|[A-Za-z_][\w-]*)(\.[\w-]+)+", re.ASCII)
# Names that fx's generated code relies on.
_TAKEN_IN_CODE = {*dir(builtins), "self", "torch", "inf", "nan", "device", "pytree", "fx_pytree"}


@lru_cache(maxsize=8192)
def identifier(text: str) -> str:
    """A safe attribute name: ASCII, not a keyword, not private. A number stays a number."""
    name = re.sub(r"[^A-Za-z0-9_]+", "_", text[:LONGEST]).strip("_") or "unnamed"
    if name.isdigit():
        return str(int(name))
    if name[0].isdigit():
        return f"n{name}"
    return f"{name}_" if keyword.iskeyword(name) else name


def variable(text: str) -> str:
    name = identifier(text)
    if name.isdigit():
        return f"x{name}"
    return f"{name}_" if name in _TAKEN_IN_CODE else name


@lru_cache(maxsize=1024)
def snake_case(name: str) -> str:
    for word in ("PReLU", "ReLU", "SiLU", "GLU", "MatMul", "NaN", "ND"):
        name = name.replace(word, word.capitalize())
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def as_path(parts: Sequence[str]) -> Path:
    return tuple(identifier(part) for part in parts[:_DEEPEST] if part)


def path_of_tensor(name: str | None) -> Path:
    """Empty where an exporter made the name up, as with "onnx::MatMul_787" or "42"."""
    name = INLINER_PREFIX.sub("", name or "")
    is_given = _USER_GIVEN.fullmatch(name) and not re.fullmatch(r"val_\d+", name)
    return as_path(name.split(".")) if is_given else ()


def path_of_layer(weights: Sequence[ir.Value | None]) -> Path:
    for weight in weights:
        path = path_of_tensor(weight.original_name) if isinstance(weight, Constant) else ()
        if len(path) > 1 and path[-1] in _WEIGHT_SUFFIXES:
            return path[:-1]
    return ()


@lru_cache(1024)
def leaf_name(op_type: str) -> str:
    """What to call a module that has no better name: `conv` for a Conv2d."""
    return identifier(re.sub(r"[123]d$", "", snake_case(op_type)))


def common_start(sequences: Iterable[tuple[Any, ...]]) -> tuple[Any, ...]:
    first, *others = sequences
    for other in others:
        if other[: len(first)] != first:
            pairs = enumerate(zip(first, other, strict=False))
            first = first[: next((i for i, (a, b) in pairs if a != b), len(other))]
    return first


def is_inside(path: Path, folder: Path) -> bool:
    return len(path) > len(folder) and path[: len(folder)] == folder
