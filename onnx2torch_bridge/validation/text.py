"""Lays out text, which may have come from a file, in columns."""

import math
from collections.abc import Sequence
from typing import Any

from ..errors import printable


def plain_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [[printable(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def error_text(error: float | None) -> str:
    return "-" if error is None else f"{error:.2g}"


def finite_or_none(number: float | None) -> float | None:
    """JSON has no infinity and no NaN."""
    return number if number is not None and math.isfinite(number) else None


def type_text(value: Any) -> str:
    """Such as "float32[2, 3]", for an array. Sequences, maps and empty optionals are named."""
    if isinstance(value, list | dict):
        return f"{'sequence' if isinstance(value, list) else 'map'} of {len(value)}"
    if value is None:
        return "none"
    return f"{'string' if value.dtype.kind in 'OSU' else value.dtype}{list(value.shape)}"
