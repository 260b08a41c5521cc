"""Spells Python values, and keeps track of what the spelling needs: imports and stored data."""

import builtins
import hashlib
import json
import math
import operator
import sys
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import ExportError
from ..ir_tools.naming import identifier
from ..ops import dtypes
from .storing import check_storable
from .text import Code, Import, call, collection, is_name, prefixed, quoted
from .vendoring import is_ours

END = 2**63 - 1
_MOST_ITEMS = 16
_LONGEST_TEXT = 60

_LIBRARIES = {
    "": (builtins, None),
    "math": (math, Import("math")),
    "nn": (nn, Import("torch", "nn")),
    "torch": (torch, Import("torch")),
    "F": (nn.functional, Import("torch.nn", "functional", "F")),
    "operator": (operator, Import("operator")),
    "np": (np, Import("numpy", "", "np")),
    **{
        f"torch.{name}": (getattr(torch, name), Import("torch"))
        for name in ("linalg", "fft", "special")
    },
}
GLOBALS = frozenset(
    {*_LIBRARIES, "ops", "self", "super", "Tensor", "Path", "Model", "END", "HERE", "CONSTANTS"}
    | {"abs", "len", "getattr", "slice", "range", "object", "complex", "list", "setattr"}
)
"""Names that generated code may refer to, and so must not hide."""

_TYPE_NAMES = {v: k for k, v in vars(dtypes).items() if k.isupper() and isinstance(v, int)}


class Values:
    def __init__(self) -> None:
        self.imports: set[Import] = set()
        self.shipped: set[tuple[str, str]] = set()
        self.stored: dict[str, Tensor] = {}
        self.uses_end = False
        self._keys: dict[tuple[Any, ...], str] = {}
        self._custom: dict[tuple[str, str], str] = {}

    def library(self, name: str) -> str:
        if entry := _LIBRARIES[name][1]:
            self.imports.add(entry)
        return name

    def ours(self, module: str, name: str) -> str:
        self.shipped.add((module, name))
        self.imports.add(Import(".", "ops"))
        return f"ops.{name}"

    def reference(self, target: Any) -> str:
        """The name of a class or function."""
        name, module = getattr(target, "__name__", ""), getattr(target, "__module__", None) or ""
        for prefix, (library, _) in _LIBRARIES.items():
            for short in (name, name.partition("_")[2]):  # torch.fft.fft is named fft_fft.
                if vars(library).get(short) is target and (prefix or short in GLOBALS):
                    return f"{self.library(prefix)}.{short}".lstrip(".")
        if module.startswith("torch._ops"):
            return f"{self.library('torch')}.ops.{target}"
        parts = check_importable(target)
        if is_ours(module):
            return ".".join([self.ours(module, parts[0]), *parts[1:]])
        if (module, parts[0]) not in self._custom:
            # An alias cannot clash with a layer's class, nor be hidden by a variable.
            alias = f"_{parts[0]}"
            alias += str(len(self._custom)) * (alias in self._custom.values())
            self._custom[module, parts[0]] = alias
            self.imports.add(Import(module, parts[0], alias))
        return ".".join([self._custom[module, parts[0]], *parts[1:]])

    def element_type(self, number: Any) -> Code:
        if isinstance(number, tuple) and len(number) <= _MOST_ITEMS:
            return collection("()", map(self.element_type, number))
        if type(number) is int and number in _TYPE_NAMES:
            return self.ours(dtypes.__name__, _TYPE_NAMES[number])
        return self.spell(number)

    def spell(self, value: Any, hint: str = "constant") -> Code:
        """`hint` names the value in the constants file, if it is too large for the code."""
        match value:
            case None | bool():
                return repr(value)
            case int():
                self.uses_end |= abs(value) == END
                return {END: "END", -END: "-END"}.get(value) or str(int(value))
            case float():
                return self._float(value)
            case complex():
                return call("complex", self._float(value.real), self._float(value.imag))
            case str() | bytes():
                if len(text := quoted(value)) <= _LONGEST_TEXT:
                    return text
                if isinstance(value, str):
                    return self._store_text(value, hint)
                return self._store("data", _bytes(value), hint)
            case torch.dtype() | torch.memory_format():
                return f"{self.library('torch')}.{str(value).removeprefix('torch.')}"
            case torch.device():
                return call(f"{self.library('torch')}.device", quoted(str(value)))
            case tuple() | list():
                return self._sequence(value, hint)
            case dict():
                return collection("{}", (self.entry(k, self.spell(v)) for k, v in value.items()))
            case Tensor():
                return self._tensor(value, hint)
            case np.generic():
                return self.spell(value.item())
            case np.ndarray() if value.dtype == object:
                return self._strings(value, hint)
        if value is Ellipsis:
            return "..."
        if callable(value):
            return self.reference(value)
        raise ExportError(f"A {type(value).__name__} cannot be written as source ({hint!r}).")

    def entry(self, key: Any, value: Code) -> Code:
        return prefixed(f"{quoted(key) if isinstance(key, str) else self.spell(key)}: ", value)

    def _float(self, value: float) -> str:
        text = repr(float(value)).replace("e+", "e")
        if math.isfinite(value):
            return text
        return f"{'-' * text.startswith('-')}{self.library('math')}.{text.lstrip('-')}"

    def _sequence(self, items: tuple[Any, ...] | list[Any], hint: str) -> Code:
        kinds = set(map(type, items))
        if len(items) > _MOST_ITEMS and kinds in ({int}, {float}, {str}):
            if kinds == {str}:
                stored = self._store_text(items, hint)
            else:
                dtype = torch.int64 if kinds == {int} else torch.float64
                stored = self._store("numbers", torch.tensor(items, dtype=dtype), hint)
            return stored if isinstance(items, tuple) else call("list", stored)
        brackets = "()" if isinstance(items, tuple) else "[]"
        return collection(brackets, (self.spell(item, hint) for item in items))

    def _strings(self, array: Any, hint: str) -> Code:
        numpy = self.library("np")
        if 0 < array.size <= _MOST_ITEMS:
            return call(f"{numpy}.array", self.spell(array.tolist(), hint), "dtype=object")
        items = call(f"{numpy}.array", self.spell(tuple(array.flat), hint), "dtype=object")
        return items if array.ndim == 1 else call("np.reshape", items, self.spell(array.shape))

    def _tensor(self, tensor: Tensor, hint: str) -> Code:
        check_storable(tensor, hint)
        tensor = tensor.detach().cpu()
        is_simple = tensor.itemsize > 1 or not tensor.is_floating_point()
        if not (0 < tensor.numel() <= _MOST_ITEMS // 2 and is_simple):
            return self._store("tensor", tensor, hint)
        items = tensor.tolist()
        if tensor.dtype == torch.float32:
            # 0.1 for 0.10000000149011612, where that is the same float32.
            short = tensor.numpy().astype(str).astype(float).tolist()
            items = short if torch.tensor(short, dtype=tensor.dtype).equal(tensor) else items
        function = f"{self.library('torch')}.tensor"
        return call(function, self.spell(items), *self.dtype(tensor, torch.int64, torch.bool))

    def dtype(self, tensor: Tensor, *implied: torch.dtype) -> list[Code]:
        if tensor.dtype in (torch.float32, *implied):
            return []
        return [prefixed("dtype=", self.spell(tensor.dtype))]

    def _store_text(self, value: Any, hint: str) -> Code:
        return self._store("text", _bytes(json.dumps(value).encode()), hint)

    def _store(self, method: str, tensor: Tensor, hint: str) -> Code:
        # Equal constants get one key, so that the classes that hold them can be one too.
        data = tensor.contiguous().reshape(-1).view(torch.uint8) if tensor.numel() else _bytes(b"")
        content = (tensor.dtype, tensor.shape, hashlib.sha256(data.numpy().data).digest())
        if content not in self._keys:
            key = identifier(hint)[:32]
            while key in self.stored:
                key = f"{key}_{len(self.stored)}"
            self._keys[content], self.stored[key] = key, tensor
        return call(f"CONSTANTS.{method}", quoted(self._keys[content]))


def check_importable(target: Any) -> list[str]:
    """Returns the parts of its qualified name."""
    module = getattr(target, "__module__", None) or ""
    parts: list[str] = getattr(target, "__qualname__", getattr(target, "__name__", "")).split(".")
    found = reduce(lambda at, part: getattr(at, part, None), parts, sys.modules.get(module))
    if found is not target or not all(map(is_name, (*module.split("."), *parts))):
        raise ExportError(
            f"Generated code cannot import {'.'.join(parts)!r} from {module!r}. Define it at "
            "the top level of a module that is not the running script."
        )
    return parts


def _bytes(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())
