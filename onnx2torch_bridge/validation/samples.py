"""Makes up inputs for a model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ..errors import InputError
from ..ops import dtypes
from ..reading.signature import Signature
from ..reading.value_types import TensorType

_BATCH = 2
_FREE_SIZE = 64


def sample_inputs(
    signature: Signature, dims: Mapping[str, int] | None = None, seed: int = 0
) -> dict[str, Any]:
    """Seeded numpy arrays. `dims` gives sizes for symbols."""
    random, sizes = np.random.default_rng(seed), dict(dims or {})
    inputs = {}
    for name, kind in signature.inputs.items():
        if (
            not isinstance(kind, TensorType)
            or kind.shape is None
            or kind.element_type in (0, dtypes.STRING)
        ):
            raise InputError(f"No value can be made up for the input {name!r}, {kind}.")
        shape = []
        for axis, size in enumerate(kind.shape):
            guess = _FREE_SIZE if axis else _BATCH
            shape.append(
                sizes.setdefault(size, guess)
                if isinstance(size, str)
                else guess
                if size is None
                else size
            )
        dtype = ir.DataType(kind.element_type).numpy()
        # 0 and 1 are valid as tokens, masks and indices alike.
        values = random.random(shape) if "float" in dtype.name else random.integers(0, 2, shape)
        inputs[name] = np.asarray(values).astype(dtype)
    return inputs
