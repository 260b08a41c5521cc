"""Measures how far onnxruntime is from itself, on a model that amplifies rounding."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from ..compare import compare
from ..errors import NodeError, UnsupportedError
from ..ir_tools.editing import graphs
from ..passes.samples import Feeds
from ..reading.tensors import read_array
from .reference import whole_reference

NUDGED_COPIES = 3
_NORM_SLACK = 2
_LARGEST_SLACK = 4
"""The largest of many errors varies more from run to run than their norm does."""
_FARTHEST = 0.4
"""In norm, however unsteady onnxruntime is. An output of all zeros is at 1."""
_SMALLEST_NUDGED = 9
"""Elements. Smaller tensors may be exponents, or factors of a size."""
_NUDGED_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


@dataclass(frozen=True)
class Spread:
    """How far apart two float tensors are."""

    norm: float
    """The norm of the error, over that of the expected tensor."""
    largest: float
    """The largest error, over the expected tensor's peak."""

    @classmethod
    def between(cls, actual: Any, expected: Any) -> "Spread | None":
        """None if they differ in more than their finite floats."""
        if not isinstance(expected, np.ndarray) or "float" not in expected.dtype.name:
            return None
        if compare(actual, expected).largest_error == np.inf:
            return None
        finite = np.isfinite(expected)
        values = expected[finite].astype(np.float64)
        error = np.abs(actual[finite].astype(np.float64) - values)
        if not values.any():
            return None
        return cls(
            norm=float(np.linalg.norm(error) / np.linalg.norm(values)),
            largest=float(error.max() / np.abs(values).max()),
        )

    def is_within(self, noise: "Spread") -> bool:
        return (
            self.norm <= min(_NORM_SLACK * noise.norm, _FARTHEST)
            and self.largest <= _LARGEST_SLACK * noise.largest
        )


def measure_noise(model: ir.Model, inputs: Sequence[Feeds]) -> dict[str, Spread]:
    """How far each output moves when onnxruntime optimises, or weights move by a last bit."""
    with whole_reference(model) as reference:
        plain = [reference.run(feeds) for feeds in inputs]
        again = reference.run(inputs[0])
    del reference
    # What random draws move says nothing about rounding.
    steady = [name for name in again if compare(again[name], plain[0][name]).matches]
    noise = dict.fromkeys(steady, Spread(0.0, 0.0))
    for results in _perturbed_results(model, inputs):
        for moved, expected in zip(results, plain, strict=True):
            for name, most in noise.items():
                if seen := Spread.between(moved[name], expected[name]):
                    noise[name] = Spread(max(most.norm, seen.norm), max(most.largest, seen.largest))
    return noise


def _perturbed_results(model: ir.Model, inputs: Sequence[Feeds]) -> Iterator[list[dict[str, Any]]]:
    variants = [(model, True), *((_nudged(model, seed), False) for seed in range(NUDGED_COPIES))]
    for variant, optimised in variants:
        # Its optimiser fails on some valid files.
        with (
            suppress(UnsupportedError, NodeError),
            whole_reference(variant, optimised=optimised) as reference,
        ):
            yield [reference.run(feeds) for feeds in inputs]


def _nudged(model: ir.Model, seed: int) -> ir.Model:
    copy, random = model.clone(), np.random.default_rng(seed)
    for value in (each for graph in graphs(copy.graph) for each in graph.initializers.values()):
        tensor = value.const_value
        if tensor is not None and tensor.dtype in _NUDGED_TYPES and tensor.size >= _SMALLEST_NUDGED:
            fetch = partial(_to_neighbours, tensor, random)
            shape = ir.Shape(tensor.shape.numpy())
            value.const_value = ir.LazyTensor(fetch, tensor.dtype, shape, name=value.name)
    return copy


def _to_neighbours(tensor: ir.TensorProtocol, random: np.random.Generator) -> ir.TensorProtocol:
    """Moves each fractional value to the float above or below it."""
    values = read_array(tensor)
    sides = random.integers(2, size=values.shape, dtype=np.uint8)
    moved = np.nextafter(values, np.array([-np.inf, np.inf], values.dtype)[sides])
    return ir.Tensor(np.where(values == np.rint(values), values, moved))
