"""The goals, as speed-ups over a baseline, and how near the figures come."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from statistics import geometric_mean

from .contestants import BFLOAT16, BY_HAND, COMPILED, CONVERT, OPTIMIZE, RIVALS, RUNTIME
from .exporting import BRIDGE, DYNAMO, EXPORTED, ORIGINAL
from .models import MODELS, Model
from .records import Record, Row, rows
from .startup import TIME


@dataclass(frozen=True)
class Standing:
    ratios: dict[str, float]
    """The baseline's time over ours, by model and input."""
    unanswered: list[str]
    """Where we failed or were wrong. No speed makes up for that."""

    @property
    def mean(self) -> float:
        return geometric_mean(self.ratios.values())


@dataclass(frozen=True)
class Target:
    title: str
    section: str
    ours: Sequence[str]
    baseline: Sequence[str]
    """Of several, as of ours, the quickest with the right answer counts."""
    ratio: float
    applies: Callable[[Model, str, float], bool] = lambda model, measure, baseline: True
    everywhere: bool = False
    """Whether each case must reach the ratio, and not only their geometric mean."""

    def standing(self, records: Sequence[Record], held_out: bool = False) -> Standing:
        ratios, unanswered = {}, []
        for (name, measure), row in rows(records, self.section).items():
            ours, baseline = quickest(row, self.ours), quickest(row, self.baseline)
            model = MODELS[name]
            if model.held_out != held_out or not self.applies(model, measure, baseline or inf):
                continue
            case = name if measure == TIME else f"{name}, {measure}"
            tried = any(row[each].status != "not run" for each in self.ours if each in row)
            if ours and baseline:
                ratios[case] = baseline / ours
            elif tried and not ours:
                unanswered.append(case)
        return Standing(ratios, unanswered)

    def verdict(self, standing: Standing) -> str:
        if standing.unanswered:
            return "missed"
        if not standing.ratios:
            return "not run"
        reached = min(standing.ratios.values()) if self.everywhere else standing.mean
        return "met" if reached >= self.ratio else "missed"


def quickest(row: Row, contestants: Sequence[str]) -> float | None:
    return min(filter(None, (row[name].value for name in contestants if name in row)), default=None)


def _is_time(model: Model, measure: str, baseline: float) -> bool:
    return measure == TIME


def _is_long(model: Model, measure: str, baseline: float) -> bool:
    return baseline > 5


def _is_float(model: Model, measure: str, baseline: float) -> bool:
    return not model.quantised


def _is_3x3(model: Model, measure: str, baseline: float) -> bool:
    return model.mostly_3x3


def _is_small(model: Model, measure: str, baseline: float) -> bool:
    return measure == model.label("small")


_NONE_SLOWER = Target("convert, on every model", "speed", [CONVERT], RIVALS, 1, everywhere=True)
ON_CPU = (
    Target("file to first answer", "startup", [CONVERT], RIVALS, 2, _is_time),
    Target("file to first answer", "startup", [CONVERT], [RUNTIME], 1, _is_time),
    Target("convert", "speed", [CONVERT], RIVALS, 1.3),
    _NONE_SLOWER,
    Target("optimize", "speed", [OPTIMIZE], RIVALS, 2),
    Target("optimize, on every model", "speed", [OPTIMIZE], RIVALS, 1, everywhere=True),
    Target("optimize, on calls over 5 ms", "speed", [OPTIMIZE], [RUNTIME], 0.9, _is_long),
    Target("compiled, on float32 models", "speed", [COMPILED], [RUNTIME], 1.25, _is_float),
    Target("compiled, on 3x3 networks", "speed", [COMPILED], [RUNTIME], 2, _is_3x3),
    Target("bfloat16, on float32 models", "speed", [BFLOAT16], [RUNTIME], 2, _is_float),
    Target("export, of each", "export", [BRIDGE], [DYNAMO], 10, everywhere=True),
    Target("exported files, each", "exported", [EXPORTED], [ORIGINAL], 1 / 1.05, everywhere=True),
)
ON_CUDA = (
    _NONE_SLOWER,
    Target(
        "optimize or compiled, small inputs", "speed", [OPTIMIZE, COMPILED], RIVALS, 2, _is_small
    ),
    Target("optimize or compiled", "speed", [OPTIMIZE, COMPILED], [BY_HAND], 1),
)
