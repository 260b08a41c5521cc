"""ai.onnx.ml's look-ups between categories, numbers and maps."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import dtypes
from ..base import ML, Op, Placed, check_choice, op
from .tables import (
    Strings,
    Tabled,
    as_rows,
    check_length,
    floats,
    ints,
    only_one,
    pick,
    pick_strings,
    search,
    search_strings,
)

Column = Tensor | Strings


def _strings(values: tuple[str, ...] | None) -> Strings:
    return np.array(values or (), object)


class _Lookup(Tabled):
    """Finds the position of each element in a list of keys. Of equal keys, the last counts."""

    def keep_keys(self, keys: Column) -> None:
        self.absent = len(keys)
        if not isinstance(keys, Tensor):
            self.string_positions = {key: position for position, key in enumerate(keys)}
            return
        listed = keys.numpy()
        distinct, from_end = np.unique(listed[::-1], return_index=True)
        positions, is_number = self.absent - 1 - from_end, ~np.isnan(distinct)
        self.nan_position = int(positions[~is_number].max(initial=-1))
        self.keep(
            keys=torch.from_numpy(distinct[is_number]),
            positions=torch.from_numpy(np.append(positions[is_number], self.absent)),
        )

    def locate(self, x: Column) -> Tensor:
        """The number of keys, for an element that is not among them."""
        if not isinstance(x, Tensor):
            if not hasattr(self, "string_positions"):
                raise TypeError("the keys are numbers, but the input holds strings")
            return search_strings(self.string_positions, x, self.absent, self.anchor)
        if not hasattr(self, "nan_position"):
            raise TypeError("the keys are strings, but the input holds numbers")
        keys = self.table("keys")
        common = torch.promote_types(keys.dtype, x.dtype)
        found = pick(self.table("positions"), search(keys.to(common), x.detach().to(common)))
        return found if self.nan_position < 0 else found.masked_fill(x.isnan(), self.nan_position)


@op(domain=ML)
class LabelEncoder(_Lookup):
    default_float: float = -0.0
    default_int64: int = -1
    default_string: str = "_Unused"
    default_tensor: Column | None = None
    keys_floats: tuple[float, ...] | None = None
    keys_int64s: tuple[int, ...] | None = None
    keys_strings: tuple[str, ...] | None = None
    keys_tensor: Column | None = None
    values_floats: tuple[float, ...] | None = None
    values_int64s: tuple[int, ...] | None = None
    values_strings: tuple[str, ...] | None = None
    values_tensor: Column | None = None

    def __post_init__(self) -> None:
        keys, values = self._column("keys"), self._column("values")
        check_length("values", values, len(keys))
        self.keep_keys(keys)
        self.names: Strings | None = None
        if isinstance(values, Tensor):
            self.place(dtypes.ELEMENT_TYPES[values.dtype])
            listed = self.default_float if values.is_floating_point() else self.default_int64
            self.keep(values=torch.cat((values, values.new_tensor([self._default(listed)]))))
        else:
            self.place()
            self.names = np.array([*values, self._default(self.default_string)], object)
            self.waits_for_device(True)

    def _column(self, side: str) -> Column:
        readers: dict[str, Any] = {
            f"{side}_floats": floats,
            f"{side}_int64s": ints,
            f"{side}_strings": _strings,
            f"{side}_tensor": lambda tensor: tensor.reshape(-1),
        }
        given = {name: getattr(self, name) for name in readers}
        column: Column = only_one(
            **{name: v if v is None else readers[name](v) for name, v in given.items()}
        )
        return column

    def _default(self, listed: Any) -> Any:
        return listed if self.default_tensor is None else self.default_tensor.item()

    def forward(self, X: Column) -> Column:
        if self.names is not None:
            return pick_strings(self.names, self.locate(X))
        return pick(self.table("values"), self.locate(X)).to(self.made_dtype)


@op(domain=ML)
class CategoryMapper(_Lookup):
    """Strings to integers or integers to strings, whichever the input calls for."""

    reads_data = True

    cats_int64s: tuple[int, ...] | None = None
    cats_strings: tuple[str, ...] | None = None
    default_int64: int = -1
    default_string: str = "_Unused"

    def __post_init__(self) -> None:
        numbers, names = self.cats_int64s or (), self.cats_strings or ()
        check_length("cats_strings", names, len(numbers))
        self.place()
        self.keep_keys(ints(numbers))
        self.keep_keys(_strings(names))
        self.keep(values=ints((*numbers, self.default_int64)))
        self.names = _strings((*names, self.default_string))

    def forward(self, X: Column) -> Column:
        if isinstance(X, Tensor):
            return pick_strings(self.names, self.locate(X))
        return pick(self.table("values"), self.locate(X))


@op(domain=ML)
class OneHotEncoder(_Lookup):
    cats_int64s: tuple[int, ...] | None = None
    cats_strings: tuple[str, ...] | None = None
    zeros: int = 1

    def __post_init__(self) -> None:
        categories = only_one(cats_int64s=self.cats_int64s, cats_strings=self.cats_strings)
        self.place()
        self.keep_keys(_strings(categories) if self.cats_strings else ints(categories))
        self.waits_for_device(not self.zeros)

    def forward(self, X: Column) -> Tensor:
        if isinstance(X, Tensor) and X.is_floating_point():
            # Casting a NaN or an infinity gives a different integer on each kind of device.
            found = self.locate(X.long()).masked_fill(~X.isfinite(), self.absent)
        else:
            found = self.locate(X)
        if not self.zeros and (found == self.absent).any():
            raise ValueError("the input holds an unknown category, and zeros is 0")
        columns = torch.arange(self.absent, device=found.device)
        return (found[..., None] == columns).to(self.made_dtype)


@op(domain=ML)
class ZipMap(Op):
    """A dict of Python floats for each row."""

    reads_data = True

    classlabels_int64s: tuple[int, ...] | None = None
    classlabels_strings: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        self.labels = only_one(
            classlabels_int64s=self.classlabels_int64s, classlabels_strings=self.classlabels_strings
        )

    def forward(self, X: Tensor) -> list[dict[Any, float]]:
        rows = as_rows(X)
        check_length("classlabels", self.labels, rows.shape[1])
        return [dict(zip(self.labels, row, strict=True)) for row in rows.tolist()]


@op(domain=ML)
class DictVectorizer(Placed):
    """One row, with a column for each word of the vocabulary. Other keys are ignored."""

    int64_vocabulary: tuple[int, ...] | None = None
    string_vocabulary: tuple[str, ...] | None = None
    output_types: tuple[int, ...] = (0,)

    def __post_init__(self) -> None:
        self.vocabulary = only_one(
            int64_vocabulary=self.int64_vocabulary, string_vocabulary=self.string_vocabulary
        )
        if not self.output_types[0]:
            raise ValueError("the type of the map's values is not known")
        self.makes_strings = self.output_types[0] == dtypes.STRING
        self.place(dtypes.FLOAT if self.makes_strings else self.output_types[0])

    def forward(self, X: Mapping[Any, Any]) -> Column:
        row = [X.get(key, "" if self.makes_strings else 0) for key in self.vocabulary]
        if self.makes_strings:
            return np.array([row], object)
        return torch.tensor([row], dtype=self.made_dtype, device=self.anchor.device)


@op(domain=ML)
class CastMap(Placed):
    """One row of values in the order of their keys; if SPARSE, each at its key's position."""

    cast_to: str = "TO_FLOAT"
    map_form: str = "DENSE"
    max_map: int = 1

    def __post_init__(self) -> None:
        check_choice("cast_to", self.cast_to, "TO_FLOAT", "TO_STRING", "TO_INT64")
        check_choice("map_form", self.map_form, "DENSE", "SPARSE")
        self.place(dtypes.INT64 if self.cast_to == "TO_INT64" else dtypes.FLOAT)

    def forward(self, X: Mapping[int, Any]) -> Column:
        keys = sorted(X) if self.map_form == "DENSE" else range(self.max_map)
        if self.map_form == "SPARSE" and not all(0 <= key < self.max_map for key in X):
            raise ValueError(f"the keys must lie in [0, {self.max_map}), which is max_map")
        if self.cast_to == "TO_STRING":
            # "0.f" is onnxruntime's filler. The standard names none.
            return np.array([[_as_text(X.get(key, "0.f")) for key in keys]], object)
        convert = _as_integer if self.cast_to == "TO_INT64" else float
        row = [convert(X.get(key, 0)) for key in keys]
        return torch.tensor([row], dtype=self.made_dtype, device=self.anchor.device)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else f"{float(np.float32(value)):f}"


def _as_integer(value: Any) -> int:
    return int(value.partition(".")[0] if isinstance(value, str) else np.float32(value))
