"""Runs a module whose sizes were freed, as a second guard after the analysis of its graph."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..compare import Tolerance, compare
from ..errors import BridgeError
from ..ops.tensor.shapes import concatenate
from ..passes.sizes.freeing import made_up_inputs, probing
from ..passes.sizes.probes import Refusal
from ..passes.sizes.request import Request, shape_of
from ..reading.tensors import to_numpy

_ROWS = 3
_HALF_PRECISION = Tolerance(rtol=1e-2, atol=1e-2)


def try_other_sizes(module: nn.Module, request: Request) -> None:
    with probing(request):
        for symbol in request.baked:
            if symbol in request.batches:
                _try_batch(module, request, symbol)
            else:
                _try_length(module, request, symbol)


def _run(module: nn.Module, inputs: Sequence[Any], what: str) -> tuple[Any, ...]:
    try:
        results = module(*inputs)
    except BridgeError as error:
        raise Refusal(f"it fails {what}. {error}") from error
    return results if isinstance(results, tuple) else (results,)


def _try_length(module: nn.Module, request: Request, symbol: str) -> None:
    shorter, longer = (
        made_up_inputs(request.signature, request.scaled(symbol, times)) for times in (0.5, 2)
    )
    try:
        _run(module, shorter, "at another size")
    except Refusal:  # Strides set a least size, as tables set a greatest.
        _run(module, longer, "at another size")


def _try_batch(module: nn.Module, request: Request, symbol: str) -> None:
    signature = request.signature
    shapes = [shape_of(kind) for kind in signature.inputs.values()]
    axes = [shape.index(symbol) if symbol in shape else None for shape in shapes]
    shared = made_up_inputs(signature, request.shapes)
    rows = [
        [
            same if axis is None else _scaled(own, row + 1)
            for axis, same, own in zip(
                axes, shared, made_up_inputs(signature, request.shapes, seed=row), strict=True
            )
        ]
        for row in range(_ROWS)
    ]
    batch = [
        parts[0] if axis is None else concatenate(parts, axis)
        for axis, *parts in zip(axes, *rows, strict=True)
    ]
    expected = [_run(module, row, "on made-up inputs, so there is no check") for row in rows]
    actual = _run(module, batch, "on a larger batch")
    for name, whole, *parts in zip(signature.output_names, actual, *expected, strict=True):
        if not _is_stack(whole, parts):
            raise Refusal(f"in the output {name!r}, a batch gives other answers than its rows.")


def _scaled(row: Any, scale: int) -> Any:
    """Rows of different scales show up any statistic that is taken across the batch."""
    is_float = isinstance(row, Tensor) and row.is_floating_point()
    return (row.double() * scale).to(row.dtype) if is_float else row


def _is_stack(whole: Any, parts: list[Any]) -> bool:
    tolerance = _HALF_PRECISION if getattr(whole, "itemsize", 0) == 2 else None
    whole, parts = to_numpy(whole), list(map(to_numpy, parts))
    if not isinstance(whole, np.ndarray):
        return isinstance(whole, list) and compare(whole, list(chain(*parts))).matches
    if any(part.shape != parts[0].shape for part in parts):
        return False
    if whole.shape == parts[0].shape:  # Right only for an output that no row bears on.
        return all(compare(whole, part, tolerance).matches for part in parts)
    stacks = (np.concatenate(parts, axis) for axis in range(parts[0].ndim))
    return any(compare(whole, stack, tolerance).matches for stack in stacks)
