"""ai.onnx.ml's preprocessing of numeric features."""

from math import isnan

import torch
from torch import Tensor
from torch.nn import functional

from ..base import ML, Op, Placed, check_choice, op
from .tables import Strings, Tabled, as_float, as_rows, check_length, floats, ints, only_one


@op(domain=ML)
class ArrayFeatureExtractor(Op):
    """Selects along the last axis. A vector gives a matrix of one row."""

    def forward(self, X: Tensor | Strings, Y: Tensor) -> Tensor | Strings:
        rows, indices = X[None] if X.ndim == 1 else X, Y.reshape(-1)
        if isinstance(rows, Tensor):
            return rows.index_select(-1, indices)
        if (indices < 0).any():
            raise IndexError("an index is negative")
        return rows.take(indices.cpu().numpy(), -1)


@op(domain=ML)
class Binarizer(Op):
    threshold: float = 0.0

    def forward(self, X: Tensor) -> Tensor:
        return (as_float(X) > self.threshold).to(X.dtype)


@op(domain=ML)
class FeatureVectorizer(Placed):
    """Joins columns. Each input is cut, or padded with zeros, to its declared width."""

    inputdimensions: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if min(self.inputdimensions or (0,)) < 0:
            raise ValueError("inputdimensions has a negative width")
        self.place()

    def forward(self, *X: Tensor) -> Tensor:
        parts = [(x.flatten(1) if x.ndim > 2 else as_rows(x)).to(self.made_dtype) for x in X]
        if self.inputdimensions:
            check_length("inputdimensions", self.inputdimensions, len(parts))
            parts = [
                functional.pad(part, (0, width - part.shape[1]))
                for part, width in zip(parts, self.inputdimensions, strict=True)
            ]
        return torch.cat(parts, 1)


def _per_feature(attribute: str, values: Tensor, x: Tensor) -> Tensor:
    """One value for all, or one for each position on the last axis."""
    if values.shape[0] == 1:
        return values[0]
    if x.ndim == 0 or values.shape[0] != x.shape[-1]:
        raise ValueError(f"{attribute} has {len(values)} values, but the input is {list(x.shape)}")
    return values


@op(domain=ML)
class Imputer(Tabled):
    imputed_value_floats: tuple[float, ...] | None = None
    imputed_value_int64s: tuple[int, ...] | None = None
    replaced_value_float: float = 0.0
    replaced_value_int64: int = 0

    def __post_init__(self) -> None:
        values = only_one(
            imputed_value_floats=self.imputed_value_floats,
            imputed_value_int64s=self.imputed_value_int64s,
        )
        self.takes_floats = bool(self.imputed_value_floats)
        self.replaces_nan = self.takes_floats and isnan(self.replaced_value_float)
        self.keep(imputed=floats(values) if self.takes_floats else ints(values))

    def forward(self, X: Tensor) -> Tensor:
        if X.is_floating_point() != self.takes_floats:
            raise TypeError(f"there are no imputed values for an input of {X.dtype}")
        if self.takes_floats:
            is_missing = X.isnan() if self.replaces_nan else X.eq(self.replaced_value_float)
        else:
            is_missing = X.long() == self.replaced_value_int64
        imputed = _per_feature("imputed_value", self.table("imputed"), X)
        return torch.where(is_missing, imputed.to(X.dtype), X)


@op(domain=ML)
class Normalizer(Placed):
    """Divides each row by its norm, unless that is 0. MAX is the largest value, with its sign."""

    norm: str = "MAX"

    def __post_init__(self) -> None:
        check_choice("norm", self.norm, "MAX", "L1", "L2")
        self.place()

    def forward(self, X: Tensor) -> Tensor:
        x = as_float(X)
        if self.norm == "MAX":
            norm = x.amax(-1, keepdim=True)
        else:
            norm = torch.linalg.vector_norm(x, 1 if self.norm == "L1" else 2, -1, keepdim=True)
        return (x / norm.masked_fill(norm == 0, 1)).to(self.made_dtype)


@op(domain=ML)
class Scaler(Tabled):
    offset: tuple[float, ...] | None = None
    scale: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        self.place()
        self.keep(offset=floats(self.offset or (0,)), scale=floats(self.scale or (1,)))

    def forward(self, X: Tensor) -> Tensor:
        offset, scale = (_per_feature(name, self.table(name), X) for name in ("offset", "scale"))
        return ((as_float(X) - offset) * scale).to(self.made_dtype)
