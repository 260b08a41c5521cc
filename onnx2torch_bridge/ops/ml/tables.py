"""The base of operators whose attributes are tables, and the look-ups that they share."""

import json
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..base import CONTEXT_KEYWORDS, Placed, rebuild

Strings = NDArray[Any]
"""An array of str objects."""

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Tabled(Placed):
    """Keeps floats as their bits: a threshold or key that `Module.half` rounded would be wrong."""

    def keep(self, **tables: Tensor) -> None:
        kinds = vars(self).setdefault("table_dtypes", {})
        self.table_dtypes: dict[str, torch.dtype]
        for name, table in tables.items():
            kinds[name] = table.dtype
            stored = table.contiguous()
            if table.is_floating_point():
                stored = stored.view(_BITS[table.itemsize])
            self.register_buffer(f"{name}_table", stored, persistent=False)

    def table(self, name: str) -> Tensor:
        stored: Tensor = getattr(self, f"{name}_table")
        dtype = self.table_dtypes[name]
        return stored if stored.dtype == dtype else stored.view(dtype)

    def get_extra_state(self) -> Tensor:
        """The attributes are what was fitted, so the state_dict has them, as the bytes of JSON."""
        names = (field.name for field in fields(self) if field.name not in CONTEXT_KEYWORDS)
        text = json.dumps({name: getattr(self, name) for name in names}, default=_as_json)
        return torch.from_numpy(np.frombuffer(bytearray(text.encode()), np.uint8))

    def set_extra_state(self, state: Tensor) -> None:
        if not torch.equal(state.cpu(), self.get_extra_state()):
            stored = json.loads(state.numpy(force=True).tobytes())
            rebuild(self, {name: _from_json(value) for name, value in stored.items()})

    def waits_for_device(self, waits: bool) -> None:
        """For operators whose attributes decide whether they read their input's values."""
        vars(self)["reads_data"] = waits


def _as_json(table: Tensor | Strings) -> dict[str, Any]:
    return {"dtype": str(table.dtype).removeprefix("torch."), "values": table.tolist()}


def _from_json(value: Any) -> Any:
    if not isinstance(value, dict):
        return tuple(value) if isinstance(value, list) else value
    array = np.array(value["values"], value["dtype"])
    return array if array.dtype == object else torch.from_numpy(array)


def floats(values: Sequence[float] | None) -> Tensor:
    return torch.from_numpy(np.array(values or (), np.float32))


def ints(values: Sequence[int] | None) -> Tensor:
    return torch.from_numpy(np.array(values or (), np.int64))


def as_float(x: Tensor) -> Tensor:
    """ai.onnx.ml computes in float32 on everything but doubles."""
    return x if x.dtype == torch.float64 else x.float()


def as_rows(x: Tensor) -> Tensor:
    """[N, C], where a vector is a single row."""
    if x.ndim > 2:
        raise ValueError(f"the input must be [N, C] or [C], but has rank {x.ndim}")
    return x if x.ndim == 2 else x.reshape(1, x.numel())


def only_one(**attributes: Any) -> Any:
    """The value of the one attribute that is set, among several for different types."""
    given = [value for value in attributes.values() if value is not None]
    given = [value for value in given if len(value)] or given[:1]
    if len(given) != 1:
        raise ValueError(f"exactly one of {', '.join(attributes)} must be set")
    return given[0]


def check_length(attribute: str, values: Any, *lengths: int) -> None:
    length = 0 if values is None else len(values)
    if length not in lengths:
        allowed = " or ".join(map(str, sorted(set(lengths))))
        raise ValueError(f"{attribute} has {length} values, but must have {allowed}")


def search(keys: Tensor, x: Tensor) -> Tensor:
    """The position of each element among sorted, distinct keys; `len(keys)` if it is absent."""
    count = keys.shape[0]
    if count == 0:
        return torch.zeros_like(x, dtype=torch.int64)
    position = torch.searchsorted(keys, x.contiguous()).clamp(max=count - 1)
    return torch.where(pick(keys, position) == x, position, count)


def pick(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]`, but faster, and with no read-back for an index of rank 0."""
    return table.index_select(0, index.reshape(-1)).reshape((*index.shape, *table.shape[1:]))


def pick_strings(table: Strings, index: Tensor) -> Strings:
    return np.reshape(table[index.reshape(-1).cpu().numpy()], tuple(index.shape))


def search_strings(positions: dict[str, int], x: Strings, absent: int, like: Tensor) -> Tensor:
    if isinstance(x, Tensor):
        raise TypeError("the keys are strings, but the input holds numbers")
    found = np.array([positions.get(text, absent) for text in x.flat], np.int64)
    return torch.from_numpy(found.reshape(x.shape)).to(like.device)


def is_known(condition: bool) -> bool:
    """False for a condition on symbolic sizes, which stay free."""
    if not torch.compiler.is_compiling() and not isinstance(condition, torch.SymBool):
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # Loads sympy.

    return statically_known_true(condition)
