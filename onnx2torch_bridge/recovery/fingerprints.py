"""Recognises an activation in the other model, whatever its layout and its padding with zeros."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Fingerprint = tuple[float, float, float, float]
"""The norms 1, 2 and infinity, and the sum."""

ROUNDING = 1e-5
"""The distance that float32's rounding may put between two computations of one value."""
MASKED = 1e8
"""Larger magnitudes stand for minus infinity, which each attention mask writes in its own way."""


def fingerprint(tensor: Tensor) -> Fingerprint:
    if not tensor.numel():
        return 0.0, 0.0, 0.0, 0.0
    values = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).float()
    sizes = values.abs()
    if not sizes.max() < MASKED:
        values = values.where(sizes < MASKED, 0)
        sizes = values.abs()
    length = float(values.square().sum().sqrt())
    return float(sizes.sum()), length, float(sizes.max()), float(values.sum())


def ratio(first: Fingerprint, second: Fingerprint) -> float:
    """The positive number by which the second activation is the first, or 1 if there is none."""
    factor = first[1] / second[1] if second[1] else 1.0
    a, b, c, d = (factor * each for each in second)
    return factor if factor and Fingerprints([first]).nearest((a, b, c, d)) < ROUNDING else 1.0


class Fingerprints:
    """Many, to measure against at once."""

    def __init__(self, fingerprints: Sequence[Fingerprint]) -> None:
        self._table = np.array(fingerprints).reshape(-1, 4)

    def distances(self, other: Fingerprint) -> NDArray[np.float64]:
        # A sum may cancel to nothing, so its error is measured against the norm.
        scales = np.maximum(self._table, other)[:, [0, 1, 2, 0]]
        errors = np.abs(self._table - other) / np.maximum(scales, 1e-30)
        return np.asarray(errors.max(1))

    def nearest(self, other: Fingerprint) -> float:
        return float(self.distances(other).min(initial=1.0))
