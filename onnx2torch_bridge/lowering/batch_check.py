"""Checks that a batch gives the same answers as its rows."""

from typing import Any

import torch
from torch import Tensor, fx

from ..compare import Tolerance, compare
from ..errors import BridgeError, UnsupportedError
from ..module.converted import ConvertedModule
from ..module.origin import ORIGIN
from ..ops import dtypes
from ..passes.batching import BATCH
from ..reading.tensors import to_numpy
from ..reading.value_types import TensorType, ValueType

_ROWS = 3
_FREE_SIZE = 64
_HALF_PRECISION = Tolerance(rtol=1e-2, atol=1e-2)


def check_batching(module: ConvertedModule, baked: int) -> None:
    kinds = list(module.signature.inputs.values())
    generator = torch.Generator().manual_seed(0)
    shared = [_sample(kind, baked, 1.0, generator) for kind in kinds]
    is_batched = [isinstance(k, TensorType) and (k.shape or ())[:1] == (BATCH,) for k in kinds]
    # Rows of different scales show up any statistic that is taken across the batch.
    rows = [
        [
            _sample(kind, baked, 1.0 + row, generator) if batched else same
            for kind, batched, same in zip(kinds, is_batched, shared, strict=True)
        ]
        for row in range(_ROWS)
    ]
    batch = [
        torch.cat(parts) if batched else parts[0]
        for batched, parts in zip(is_batched, zip(*rows, strict=True), strict=True)
    ]
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        try:
            expected = [_as_tuple(module(*row)) for row in rows]
        except BridgeError as error:
            raise _refusal(
                f"it does not run on made-up inputs, so there is no check. {error}"
            ) from error
        try:
            actual = _as_tuple(module(*batch))
        except BridgeError as error:
            raise _refusal(f"a larger batch fails. {error}") from error
        for index, result in enumerate(actual):
            if not _is_stack(result, [each[index] for each in expected]):
                culprit = _first_to_mix(module, batch, rows, index)
                raise _refusal(f"at {culprit}, a batch gives other answers than its rows.")


def _refusal(reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"Cannot free the batch size: {reason} Convert without dynamic_batch, or cut the model "
        "there with outputs=."
    )


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _sample(kind: ValueType, batch: int, scale: float, generator: torch.Generator) -> Tensor:
    is_numeric = isinstance(kind, TensorType) and kind.element_type not in (0, dtypes.STRING)
    if not (is_numeric and isinstance(kind, TensorType) and kind.shape is not None):
        raise _refusal(f"no input of type {kind} can be made up to check it.")
    shape = [s if isinstance(s, int) else batch if s == BATCH else _FREE_SIZE for s in kind.shape]
    dtype = dtypes.torch_dtype(kind.element_type)
    values = torch.rand(shape, generator=generator, dtype=torch.float32)
    if dtype.is_floating_point:
        return (values * scale).to(dtype)
    # 0 and 1 are valid as tokens, masks and indices alike; bytes are pixels.
    return (values * (40 * scale if dtype in (torch.uint8, torch.int8) else 2)).long().to(dtype)


def _close(actual: Tensor, expected: Tensor) -> bool:
    tolerance = _HALF_PRECISION if actual.itemsize == 2 else None
    return compare(to_numpy(actual), to_numpy(expected), tolerance).matches


def _is_stack(whole: Any, parts: list[Any]) -> bool:
    if not isinstance(whole, Tensor) or any(part.shape != parts[0].shape for part in parts):
        return False
    if whole.shape == parts[0].shape:  # Right only for an output that no input bears on.
        return whole.is_floating_point() and all(torch.equal(whole, part) for part in parts)
    return any(_close(whole, torch.cat(parts, axis)) for axis in range(parts[0].ndim))


def _first_to_mix(
    module: ConvertedModule, batch: list[Any], rows: list[list[Any]], output: int
) -> Any:
    """The first node that makes other numbers, in any order, from a batch than from its rows."""
    runs = [fx.Interpreter(module, garbage_collect_values=False) for _ in range(_ROWS + 1)]
    for run, arguments in zip(runs, [batch, *rows], strict=True):
        run.run(*arguments)
    for node in module.graph.nodes:
        whole, *parts = (run.env[node] for run in runs)
        if (
            not isinstance(whole, Tensor)
            or not whole.is_floating_point()
            or ORIGIN not in node.meta
        ):
            continue
        numbers = torch.cat([part.double().flatten() for part in parts]).sort().values
        if not _is_stack(whole, parts) and not _close(
            whole.double().flatten().sort().values, numbers
        ):
            return node.meta[ORIGIN]
    last = _as_tuple(module.graph.output_node().args[0])[output]
    return last.meta.get(ORIGIN, f"output {module.signature.output_names[output]!r}")
