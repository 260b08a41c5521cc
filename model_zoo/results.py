"""Runs a case, and sums up how it went."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from onnx2torch_bridge.errors import brief
from onnx2torch_bridge.validation.report import Report, error_text

from .case import Case
from .downloads import Store, Unavailable

HEADINGS = ("Model", "Result", "Largest error", "Seconds", "Detail")


@dataclass(frozen=True)
class Result:
    name: str
    status: Literal["passed", "FAILED", "not run"]
    detail: str
    largest_error: float | None = None
    seconds: float | None = None

    def row(self) -> list[str]:
        seconds = "-" if self.seconds is None else f"{self.seconds:.1f}"
        return [self.name, self.status, error_text(self.largest_error), seconds, self.detail]


def run_case(case: Case, store: Store, device: str) -> Result:
    start = time.perf_counter()
    try:
        report = case.check(store, device)
    except Unavailable as reason:
        return Result(case.name, "not run", str(reason))
    except Exception as error:  # One broken model must not hide the others' results.
        return Result(case.name, "FAILED", f"{type(error).__name__}: {brief(error)}")
    status: Literal["passed", "FAILED"] = "passed" if report.matches else "FAILED"
    seconds = time.perf_counter() - start
    return Result(case.name, status, _detail(report), report.largest_error, seconds)


def not_run_line(results: Sequence[Result]) -> str:
    """The models that could not be had, grouped by the reason. Empty if there are none."""
    names = defaultdict(list)
    for result in results:
        if result.status == "not run":
            names[result.detail].append(result.name)
    groups = "; ".join(f"{', '.join(group)} ({reason})" for reason, group in names.items())
    return groups and f"Not run: {groups}."


def _detail(report: Report) -> str:
    wrong = [check for check in report.checks if not check.matches]
    if wrong:
        first = wrong[0]
        return f"{len(wrong)} of {len(report.checks)} results; {first.output}: {first.result}"
    noted = [check for check in report.checks if check.note]
    if not noted:
        return ""
    worst = max(noted, key=lambda check: check.largest_error or 0)
    return f"{worst.output}: {worst.note}"
