"""What verify found."""

from dataclasses import dataclass
from typing import Any

from ..errors import printable
from .node_report import NodeReport
from .text import error_text as error_text
from .text import finite_or_none, plain_table

Table = tuple[tuple[str, ...], list[list[str]]]

LIVE = "onnxruntime"
"""Stands for the data set, where the answers were computed on the spot."""
_MOST_ROWS = 8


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
    """Outputs for which no data set holds a value, and those that are random draws."""
    notes: tuple[str, ...] = ()
    failure: str | None = None
    """Why the module raised, on inputs that onnxruntime accepts."""
    nodes: NodeReport | None = None
    is_rounding: bool = False
    """Whether outputs differ, and the nodes show that amplified rounding is the cause."""

    HEADINGS = ("Data set", "Output", "Largest error", "Result")

    @property
    def matches(self) -> bool:
        is_faulty = bool(self.nodes and self.nodes.faults)
        return (self.outputs_match or self.is_rounding) and not is_faulty

    @property
    def outputs_match(self) -> bool:
        return bool(self.checks) and all(check.matches for check in self.checks)

    @property
    def largest_error(self) -> float | None:
        return max(
            (c.largest_error for c in self.checks if c.largest_error is not None), default=None
        )

    def rows(self, *, everything: bool = False) -> list[list[str]]:
        """Cells under HEADINGS, safe to print. Of many checks, by default the worst."""
        checks = list(self.checks)
        if len(checks) > 2 * _MOST_ROWS and not everything:
            checks = sorted(checks, key=lambda c: (c.matches, -(c.largest_error or 0)))[:_MOST_ROWS]
        rows = [[c.data_set, c.output, error_text(c.largest_error), c.result] for c in checks]
        if hidden := len(self.checks) - len(checks):
            rows.append(["...", f"{hidden} more", "", ""])
        rows += [["-", name, "-", "not checked: no expected value"] for name in self.unchecked]
        return [[printable(cell) for cell in row] for row in rows]

    def tables(self, *, everything: bool = False) -> list[Table]:
        is_live = any(check.data_set == LIVE for check in self.checks)
        headings = ("Reference", *self.HEADINGS[1:]) if is_live else self.HEADINGS
        tables: list[Table] = [(headings, self.rows(everything=everything))]
        if self.nodes:
            tables.append((self.nodes.HEADINGS, self.nodes.rows(everything=everything)))
        return [table for table in tables if table[1]]

    def lines(self) -> list[str]:
        """What follows the tables, safe to print. The summary comes last."""
        lines = [*self.notes, *filter(None, [self.failure])]
        if self.nodes:
            lines += self.nodes.details() or self._explanation(self.nodes)
        return [*map(printable, lines), self.summary()]

    def _explanation(self, nodes: NodeReport) -> list[str]:
        if self.outputs_match:
            return []
        if self.is_rounding:
            return [
                "The outputs differ because the model amplifies rounding, which first passes the "
                f"tolerance at {nodes.first_drift}."
            ]
        return ["Each node is right alone, so suspect what joins nodes: a fusion or a layer."]

    def summary(self) -> str:
        good = sum(check.matches for check in self.checks)
        found = f"{good} of {len(self.checks)} results match" if self.checks else "the module fails"
        if self.nodes:
            count = sum(check.isolated is not None for check in self.nodes.checks)
            if self.matches or self.nodes.faults:
                found = f"{count - len(self.nodes.faults)} of {count} nodes match"
            else:
                found += ", though no single node is faulty,"
        verdict = "OK" if self.matches else "MISMATCH"
        return printable(f"{verdict}: {found} in {self.source} ({self.criterion}).")

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON, which has no infinity: such an error is None."""
        checks = [
            vars(c) | {"largest_error": finite_or_none(c.largest_error), "matches": c.matches}
            for c in self.checks
        ]
        nodes = self.nodes and self.nodes.to_dict()
        return {**vars(self), "matches": self.matches, "checks": checks, "nodes": nodes}

    def __bool__(self) -> bool:
        return self.matches

    def __repr__(self) -> str:
        tables = "\n\n".join(plain_table(*table) for table in self.tables())
        return "\n".join(filter(None, [tables, *self.lines()]))
