"""The values that the host follows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import fx

from ...ir_tools.editing import (
    Constant,
)
from ...ops import dtypes

LARGEST = 64
"""Elements in a value on the host."""

INTEGERS = (dtypes.INT64, dtypes.INT32)
FLOATS = (dtypes.FLOAT, dtypes.DOUBLE)
HOST_TYPES = (*INTEGERS, *FLOATS, dtypes.BOOL)


@dataclass(frozen=True)
class HostArray:
    """A value of known shape. Each item is a number, or the fx node that computes one."""

    items: NDArray[Any]
    element_type: int

    @classmethod
    def of(cls, items: Any, element_type: int, shape: tuple[int, ...]) -> "HostArray":
        return cls(np.fromiter(items, dtype=object).reshape(shape), element_type)

    @property
    def is_literal(self) -> bool:
        return not any(isinstance(item, fx.Node) for item in self.items.flat)

    def tensor(self) -> torch.Tensor:
        dtype = dtypes.torch_dtype(self.element_type)
        return torch.tensor(list(self.items.flat), dtype=dtype).reshape(self.items.shape)


@dataclass(frozen=True)
class HostTuple:
    """A vector of ints whose length is known only when running: a shape of unknown rank."""

    node: fx.Node
    element_type: int


Host = HostArray | HostTuple


def constant_on_host(constant: Constant) -> HostArray | None:
    if constant.element_type not in HOST_TYPES or constant.is_state:
        return None
    data = constant.tensor
    if data.numel() > LARGEST or data.is_meta:
        return None
    return HostArray.of(data.reshape(-1).tolist(), constant.element_type, tuple(data.shape))
