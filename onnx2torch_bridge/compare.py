"""Measures how far one result is from another."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Tolerance:
    """Floats match if |actual - expected| <= rtol * |expected| + atol * peak.

    The peak is the largest finite magnitude in the expected output. Other types must be equal.
    """

    rtol: float = 1e-3
    atol: float = 1e-4


@dataclass(frozen=True)
class Difference:
    largest_error: float
    problem: str | None = None

    @property
    def matches(self) -> bool:
        return self.problem is None


def compare(actual: Any, expected: Any, tolerance: Tolerance | None = None) -> Difference:
    """Takes numpy arrays, or lists, dicts and None for sequences, maps and empty optionals."""
    tolerance = tolerance or Tolerance()
    if isinstance(expected, dict):
        if not isinstance(actual, dict) or actual.keys() != expected.keys():
            return Difference(np.inf, "the maps have different keys")
        rows = [
            np.array([float(m[k]) if _is_number(m[k]) else m[k] for k in expected])
            for m in (actual, expected)
        ]
        return _compare_arrays(rows[0], rows[1], tolerance)
    if isinstance(expected, list):
        if not isinstance(actual, list) or len(actual) != len(expected):
            return Difference(np.inf, f"expected a sequence of {len(expected)}")
        parts = [compare(a, e, tolerance) for a, e in zip(actual, expected, strict=True)]
        return max(parts, key=lambda d: (not d.matches, d.largest_error), default=Difference(0.0))
    if actual is None or expected is None:
        return Difference(0.0) if actual is expected else Difference(np.inf, "one value is absent")
    return _compare_arrays(np.asarray(actual), np.asarray(expected), tolerance)


def _is_number(value: Any) -> bool:
    return not isinstance(value, str | bytes)


def _compare_arrays(actual: NDArray[Any], expected: NDArray[Any], limit: Tolerance) -> Difference:
    if actual.shape != expected.shape:
        return Difference(np.inf, f"shape {list(actual.shape)}, expected {list(expected.shape)}")
    if expected.dtype.kind in "OSU" and actual.dtype.kind in "OSU":
        return _verdict(actual.astype(str) != expected.astype(str), 0.0)
    if actual.dtype != expected.dtype:
        return Difference(np.inf, f"type {actual.dtype}, expected {expected.dtype}")
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    with np.errstate(invalid="ignore", over="ignore"):
        a, e = actual.astype(wide), expected.astype(wide)
        same = (a == e) | (np.isnan(a) & np.isnan(e))
        error = np.nan_to_num(np.where(same, 0, np.abs(a - e)), nan=np.inf, posinf=np.inf)
    largest = float(error.max(initial=0))
    if "float" not in expected.dtype.name and expected.dtype.kind != "c":
        return _verdict(actual != expected, largest)
    magnitude = np.where(np.isfinite(e), np.abs(e), 0)
    return _verdict(error > limit.rtol * magnitude + limit.atol * magnitude.max(initial=0), largest)


def _verdict(wrong: Any, largest_error: float) -> Difference:
    count = np.count_nonzero(wrong)
    return Difference(
        largest_error, f"{count} of {np.size(wrong)} values differ" if count else None
    )
