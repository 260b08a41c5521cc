"""Records as tables, for the terminal and for the manual."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnx2torch_bridge.validation.text import plain_table

from .contestants import EVERYONE, RIVALS
from .coverage import ABILITIES, MATCHES
from .models import MODELS
from .records import MB, MS, Record, Row, rows
from .scale import LIMITS
from .speed import DISTURBED
from .targets import ON_CPU, ON_CUDA, Target

_ORDER = {name: place for place, name in enumerate(MODELS)}
_COLUMNS = {name: place for place, name in enumerate(EVERYONE)}
_TITLES = {
    "requests": {MS: "Mean milliseconds a request", MB: "MB gained after the first answer"},
    "decoding": {MS: "Median milliseconds a token", MB: "Peak MB, from the file to the last token"},
    "speed": {MS: "Milliseconds a call"},
    "compile": {MS: "Milliseconds a call, with and without compiling"},
    "forward": {MS: "Milliseconds a forward pass"},
    "training": {MS: "Milliseconds a training step"},
    "conversion": {MS: "Milliseconds to convert"},
    "startup": {MS: "Milliseconds to the first answer", MB: "Peak MB up to the first answer"},
    "export": {MS: "Milliseconds to export"},
    "exported": {MS: "Milliseconds a call of an exported file in onnxruntime"},
}


@dataclass(frozen=True)
class Table:
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]

    def plain(self) -> str:
        return f"{self.title}\n{plain_table(self.headings, self.rows)}\n"

    def markdown(self) -> str:
        lines = [self.headings, ["---"] * len(self.headings), *self.rows]
        return f"**{self.title}**\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def tables(records: Sequence[Record]) -> dict[str, list[Table]]:
    """By section. A table with no rows is left out."""
    records = sorted(records, key=lambda record: _ORDER.get(record.model, 0))
    found = {
        section: [_grid(title, records, section, unit) for unit, title in titles.items()]
        for section, titles in _TITLES.items()
    }
    headings = ("Trial", "Figure", "Value", "Limit", "Result")
    found["scale"] = [Table("Scale", headings, list(_scale(records)))]
    found["standard"] = [_counts("Node cases passed", _standard_groups(records))]
    found["coverage"] = [_counts("Real models", _model_groups(records))]
    return {section: [table for table in each if table.rows] for section, each in found.items()}


def figure(value: float) -> str:
    """Three digits, and no exponent."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _cell(record: Record | None) -> str:
    if record is None:
        return "-"
    if record.value is None:
        return record.status
    return figure(record.value) + ("?" if record.note == DISTURBED else "")


def _grid(title: str, records: Sequence[Record], section: str, unit: str) -> Table:
    found = rows(records, section, unit)
    ran = (name for row in found.values() for name in row if row[name].status != "not run")
    names = sorted(filter(None, dict.fromkeys(ran)), key=lambda name: _COLUMNS.get(name, 0))

    def line(model: str, label: str, row: Row) -> list[str]:
        # A record with no contestant says why the whole job has no figures.
        cells = (_cell(row.get(name) or row.get("")) for name in names)
        return [f"{model} (held out)" if MODELS[model].held_out else model, label, *cells]

    lines = [line(*key, row) for key, row in found.items()] if names else []
    return Table(title, ["Model", "Input", *names], lines)


def target_table(records: Sequence[Record], device: str) -> Table:
    lines = [_target_line(target, records) for target in (ON_CPU if device == "cpu" else ON_CUDA)]
    headings = ("Work", "Ours", "Against", "Target", "Measured", "Worst case", "Result")
    return Table("Targets", headings, lines)


def _target_line(target: Target, records: Sequence[Record]) -> list[str]:
    def shown(value: float) -> str:
        return f"{value:#.3g}x" if target.against else f"{value:,.0f} MB"

    standing = target.standing(records)
    against = "fastest converter" if target.against == RIVALS else " or ".join(target.against)
    goal = f"{target.goal:.3g}" + ("x" if target.against else " MB")
    if target.everywhere:
        goal = f"each at {'least' if target.unit == MS else 'most'} {goal}"
    measured, worst, verdict = "", "", target.verdict(standing)
    if standing.figures:
        measured, worst = shown(target.reached(standing)), target.worst(standing)
        if len(standing.figures) > 1 and not target.everywhere:
            measured += f" on {len(standing.figures)} cases"
            worst = f"{shown(standing.figures[worst])}: {worst}"
    elif standing.excuse and not standing.unanswered:
        verdict += f": {standing.excuse}"
    if standing.unanswered:
        worst = f"no right answer: {'; '.join(standing.unanswered)}"
    return [target.title, " or ".join(target.ours), against, goal, measured, worst, verdict]


def _scale(records: Sequence[Record]) -> Iterator[list[str]]:
    for record in records:
        if record.section == "scale":
            limit = LIMITS.get((record.model, record.measure))
            verdict = "missed" if record.value is None else ""
            if limit and record.value is not None:
                verdict = "met" if record.value <= limit else "missed"
            yield [record.model, record.measure, _cell(record), str(limit or ""), verdict]


def _standard_groups(records: Sequence[Record]) -> dict[str, list[Row]]:
    found = rows(records, "standard")
    return {f"The standard's node cases, {total}": [row] for (_, total), row in found.items()}


def _model_groups(records: Sequence[Record]) -> dict[str, list[Row]]:
    models, groups = rows(records, "coverage"), {}
    for ability in (MATCHES, *ABILITIES):
        if found := [row for (_, measure), row in models.items() if measure == ability]:
            is_first = ability == MATCHES
            title = f"Right answers, of {len(found)}" if is_first else f"... through {ability}"
            groups[title] = found
    return groups


def _counts(title: str, groups: dict[str, list[Row]]) -> Table:
    names = list(dict.fromkeys(name for found in groups.values() for row in found for name in row))

    def count(found: Sequence[Row], name: str) -> str:
        values = [r.value or 0 for row in found if (r := row.get(name)) and r.status != "not run"]
        return f"{sum(values):,.0f}" if values else "-"

    lines = [[group, *(count(found, name) for name in names)] for group, found in groups.items()]
    return Table(title, ["", *names], lines)


def reasons(records: Sequence[Record]) -> list[str]:
    """Why figures are missing, each reason once."""
    places: dict[str, dict[str, None]] = {}
    for record in records:
        if record.status != "ok":
            reason = f"{record.contestant} {record.status}: {record.note}".strip()
            step = f" ({record.measure})" if record.measure in ABILITIES else ""
            places.setdefault(reason, {})[record.model + step] = None
    return [f"{', '.join(models)}: {reason}" for reason, models in places.items()]
