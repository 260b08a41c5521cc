"""Measurements, and the JSON file that gathers them over several runs."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

Status = Literal["ok", "wrong", "failed", "not run"]
MS, MB = "ms", "MB"


@dataclass(frozen=True)
class Record:
    section: str
    model: str
    measure: str
    """An input's size, or the name of the quantity."""
    contestant: str
    value: float | None = None
    """None unless the status is "ok"."""
    status: Status = "ok"
    note: str = ""
    unit: str = MS
    """Tells a row's times from its memory, in the sections that have both."""


class Outcome(Exception):
    """Why there is no figure."""

    def __init__(self, status: Status, note: str) -> None:
        super().__init__(status, note)
        self.status, self.note = status, note

    def record(
        self, section: str, model: str, measure: str, contestant: str, unit: str = MS
    ) -> Record:
        return Record(section, model, measure, contestant, None, self.status, self.note, unit)


@contextmanager
def noting(outcomes: dict[str, Outcome], name: str) -> Iterator[None]:
    try:
        yield
    except Outcome as outcome:
        outcomes[name] = outcome


@dataclass
class Results:
    environment: dict[str, str]
    records: list[Record] = field(default_factory=list)

    @classmethod
    def read(cls, file: Path) -> "Results":
        content = json.loads(file.read_text())
        return cls(content["environment"], [Record(**each) for each in content["records"]])

    def write(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(asdict(self), indent=1) + "\n")

    def of_job(self, section: str, model: str) -> list[Record]:
        """A job that had no figures at all is worth trying again, so it counts as absent."""
        return [r for r in self.records if (r.section, r.model) == (section, model) and r.measure]

    def replace(self, records: list[Record]) -> None:
        """Whole rows go, so that the figures in one always come from the same run. A record with
        no measure stands for all of its model's rows."""

        def clash(old: Record, new: Record) -> bool:
            measures = {old.measure, new.measure}
            same_job = (old.section, old.model) == (new.section, new.model)
            return same_job and (len(measures) == 1 or "" in measures)

        kept = [old for old in self.records if not any(clash(old, new) for new in records)]
        self.records = kept + records


Row = dict[str, Record]
"""By contestant."""


def rows(records: Iterable[Record], section: str, unit: str = MS) -> dict[tuple[str, str], Row]:
    """By model and measure."""
    found: dict[tuple[str, str], Row] = {}
    for record in records:
        if (record.section, record.unit) == (section, unit):
            found.setdefault((record.model, record.measure), {})[record.contestant] = record
    return found
