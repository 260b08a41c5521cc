"""Records as tables, for the terminal and for the manual."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnx2torch_bridge.validation.text import plain_table

from .contestants import RIVALS
from .coverage import ABILITIES, MATCHES
from .models import MODELS
from .records import Record, Row, rows
from .scale import LIMITS
from .speed import DISTURBED
from .startup import MEMORY, TIME
from .targets import ON_CPU, ON_CUDA, Standing, Target

_ORDER = {name: place for place, name in enumerate(MODELS)}


@dataclass(frozen=True)
class Table:
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]

    def plain(self) -> str:
        return f"{self.title}\n{plain_table(self.headings, self.rows)}\n"

    def markdown(self) -> str:
        lines = [self.headings, ["---"] * len(self.headings), *self.rows]
        return f"### {self.title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def tables(records: Sequence[Record], device: str) -> list[Table]:
    records = sorted(records, key=lambda record: _ORDER.get(record.model, 0))
    held_out = [r for r in records if r.model in MODELS and MODELS[r.model].held_out]
    usual = [r for r in records if r not in held_out]
    goals = ON_CPU if device == "cpu" else ON_CUDA
    found = [
        _targets("Targets", goals, records, held_out=False),
        _targets("Targets on the held-out models", goals, records, held_out=True),
        _grid("Milliseconds a call", usual, "speed"),
        _grid("Milliseconds a call on the held-out models", held_out, "speed"),
        _grid("Milliseconds from the file to the first answer", records, "startup", TIME),
        _grid("Peak memory up to the first answer, MB", records, "startup", MEMORY),
        _grid("Milliseconds a training step", records, "training"),
        _grid("Milliseconds to export", records, "export", TIME),
        _grid("Milliseconds a call of an exported file in onnxruntime", records, "exported"),
        Table("Scale", ("Trial", "Figure", "Value", "Limit", "Result"), list(_scale(records))),
        _coverage(records),
    ]
    return [table for table in found if table.rows]


def figure(value: float) -> str:
    """Three digits, and no exponent."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _cell(record: Record | None) -> str:
    if record is None:
        return "-"
    if record.value is None:
        return record.status
    return figure(record.value) + ("?" if record.note == DISTURBED else "")


def _grid(title: str, records: Sequence[Record], section: str, only: str | None = None) -> Table:
    found = {key: row for key, row in rows(records, section).items() if only in (None, key[1])}
    names = list(dict.fromkeys(name for row in found.values() for name in row if name))

    def line(model: str, label: str, row: Row) -> list[str]:
        # A record with no contestant says why the whole job has no figures.
        cells = (_cell(row.get(name) or row.get("")) for name in names)
        return [model, *([] if only else [label]), *cells]

    lines = [line(*key, row) for key, row in found.items()] if names else []
    return Table(title, ["Model", *([] if only else ["Input"]), *names], lines)


def _targets(
    title: str, targets: Sequence[Target], records: Sequence[Record], held_out: bool
) -> Table:
    lines = []
    for target in targets:
        standing = target.standing(records, held_out)
        if standing.ratios or standing.unanswered:
            against = "fastest converter" if target.baseline == RIVALS else target.baseline[0]
            mean = f"{standing.mean:.2f}x" if standing.ratios else "-"
            cases = str(len(standing.ratios) + len(standing.unanswered))
            goal, verdict = f"{target.ratio:.3g}x", target.verdict(standing)
            lines.append([target.title, against, goal, mean, cases, _worst(standing), verdict])
    headings = ("Path", "Against", "Target", "Geometric mean", "Cases", "Worst case", "Result")
    return Table(title, headings, lines)


def _worst(standing: Standing) -> str:
    if standing.unanswered:
        return f"no right answer: {'; '.join(standing.unanswered)}"
    case = min(standing.ratios, key=standing.ratios.__getitem__)
    return f"{standing.ratios[case]:.2f}x: {case}"


def _scale(records: Sequence[Record]) -> Iterator[list[str]]:
    for record in records:
        if record.section == "scale":
            limit = LIMITS.get((record.model, record.measure))
            verdict = "missed" if record.value is None else ""
            if limit and record.value is not None:
                verdict = "met" if record.value <= limit else "missed"
            yield [record.model, record.measure, _cell(record), str(limit or ""), verdict]


def _coverage(records: Sequence[Record]) -> Table:
    standard, models = rows(records, "standard"), rows(records, "coverage")
    names = list(dict.fromkeys(n for row in (standard | models).values() for n in row if n))

    def count(found: Sequence[Row], name: str) -> str:
        values = [r.value or 0 for row in found if (r := row.get(name)) and r.status != "not run"]
        return f"{sum(values):,.0f}" if values else "-"

    groups = {f"The standard's node cases, {total}": [row] for (_, total), row in standard.items()}
    for ability in (MATCHES, *ABILITIES):
        if found := [row for (_, measure), row in models.items() if measure == ability]:
            title = (
                f"Real models, of {len(found)}" if ability == MATCHES else f"... through {ability}"
            )
            groups[title] = found
    lines = [[title, *(count(found, name) for name in names)] for title, found in groups.items()]
    return Table("Coverage", ["", *names], lines if names else [])


def reasons(records: Sequence[Record]) -> list[str]:
    """Why figures are missing, each reason once."""
    places: dict[str, dict[str, None]] = {}
    for record in records:
        if record.status != "ok":
            reason = f"{record.contestant} {record.status}: {record.note}".strip()
            step = f" ({record.measure})" if record.measure in ABILITIES else ""
            places.setdefault(reason, {})[record.model + step] = None
    return [f"{', '.join(models)}: {reason}" for reason, models in places.items()]
