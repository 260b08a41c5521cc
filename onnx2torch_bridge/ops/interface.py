"""Steps where values enter and leave a model."""

from typing import Any

import numpy as np
from torch import Tensor

from .base import BRIDGE, Op, op


@op(domain=BRIDGE)
class Default(Op):
    """Stands in for an optional input that the caller left out."""

    def forward(self, default: Tensor, given: Tensor | None = None) -> Tensor:
        return default if given is None else given


@op(domain=BRIDGE)
class Copy(Op):
    """Keeps a caller who writes to a result from changing the model's weights."""

    fresh = True

    def forward(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.forward(item) for item in value]
        if isinstance(value, np.ndarray):
            return value.copy()
        return value.clone() if isinstance(value, Tensor) else value
