"""What verify found."""

import math
from dataclasses import dataclass
from typing import Any

from ..errors import printable
from .text import plain_table


@dataclass(frozen=True)
class Check:
    """One output on one data set."""

    data_set: str
    output: str
    largest_error: float | None
    """None where classes were compared; infinite if shapes or types differ."""
    problem: str | None = None
    note: str | None = None

    @property
    def matches(self) -> bool:
        return self.problem is None

    @property
    def result(self) -> str:
        verdict = "ok" if self.matches else f"MISMATCH: {self.problem}"
        return f"{verdict} ({self.note})" if self.note else verdict


@dataclass(frozen=True, repr=False)
class Report:
    """True if everything matches."""

    source: str
    criterion: str
    checks: tuple[Check, ...]
    unchecked: tuple[str, ...] = ()
    """Outputs for which no data set holds a value."""

    HEADINGS = ("Data set", "Output", "Largest error", "Result")

    @property
    def matches(self) -> bool:
        return bool(self.checks) and all(check.matches for check in self.checks)

    @property
    def largest_error(self) -> float | None:
        return max(
            (c.largest_error for c in self.checks if c.largest_error is not None), default=None
        )

    def rows(self) -> list[list[str]]:
        """Cells under HEADINGS, safe to print."""
        rows = [[c.data_set, c.output, error_text(c.largest_error), c.result] for c in self.checks]
        rows += [["-", name, "-", "not checked: no expected value"] for name in self.unchecked]
        return [[printable(cell) for cell in row] for row in rows]

    def summary(self) -> str:
        good = sum(check.matches for check in self.checks)
        verdict = "OK" if self.matches else "MISMATCH"
        return printable(
            f"{verdict}: {good} of {len(self.checks)} results match in {self.source} "
            f"({self.criterion})."
        )

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON, which has no infinity: such an error is None."""
        checks = [
            {
                **vars(check),
                "largest_error": None if check.largest_error == math.inf else check.largest_error,
                "matches": check.matches,
            }
            for check in self.checks
        ]
        return {**vars(self), "matches": self.matches, "checks": checks}

    def __bool__(self) -> bool:
        return self.matches

    def __repr__(self) -> str:
        return f"{plain_table(self.HEADINGS, self.rows())}\n{self.summary()}"


def error_text(error: float | None) -> str:
    return "-" if error is None else f"{error:.2g}"
