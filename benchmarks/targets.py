"""The goals, and how near the figures come."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean

from .contestants import (
    BASELINE_CONVERT,
    BASELINE_OPTIMIZE,
    BFLOAT16,
    BY_HAND,
    COMPILED,
    CONVERT,
    OPENVINO,
    OPTIMIZE,
    RIVALS,
    RUNTIME,
    SESSION,
)
from .exporting import BRIDGE, DYNAMO, EXPORTED, ORIGINAL
from .models import MODELS, Model
from .records import MB, MS, Record, Row, rows

Applies = Callable[[Model, str, Row], bool]


@dataclass
class Standing:
    figures: dict[str, float] = field(default_factory=dict)
    """By model and input."""
    unanswered: list[str] = field(default_factory=list)
    """Where we failed or were wrong. No speed makes up for that."""
    excuse: str = ""
    """Why a contestant was not run."""


@dataclass(frozen=True)
class Target:
    title: str
    section: str
    ours: Sequence[str]
    against: Sequence[str]
    """Of several, as of ours, the quickest with the right answer counts."""
    goal: float
    """The least of their time over ours. For memory, the most of ours over theirs, or in MB."""
    applies: Applies = lambda model, label, row: True
    everywhere: bool = False
    """Whether each case must reach the goal, and not only their geometric mean."""
    unit: str = MS

    def standing(self, records: Sequence[Record]) -> Standing:
        standing = Standing()
        for (name, label), row in rows(records, self.section, self.unit).items():
            if not self.applies(MODELS[name], label, row):
                continue
            case = f"{name}, {label}"
            ours = quickest(row, self.ours)
            theirs = quickest(row, self.against) if self.against else 1
            if ours is not None and theirs:
                standing.figures[case] = theirs / ours if self.unit == MS else ours / theirs
            elif ours is None and any(row[n].status != "not run" for n in self.ours if n in row):
                standing.unanswered.append(case)
            for each in (*self.ours, *self.against):
                if each in row and row[each].status == "not run":
                    standing.excuse = row[each].note
        return standing

    def worst(self, standing: Standing) -> str:
        pick = min if self.unit == MS else max
        return pick(standing.figures, key=standing.figures.__getitem__)

    def reached(self, standing: Standing) -> float:
        if self.everywhere:
            return standing.figures[self.worst(standing)]
        return geometric_mean(standing.figures.values())

    def verdict(self, standing: Standing) -> str:
        if standing.unanswered:
            return "missed"
        if not standing.figures:
            return "not measured"
        reached = self.reached(standing)
        is_met = reached >= self.goal if self.unit == MS else reached <= self.goal
        return "met" if is_met else "missed"


def quickest(row: Row, contestants: Sequence[str]) -> float | None:
    values = (row[name].value for name in contestants if name in row)
    return min((value for value in values if value is not None), default=None)


def _only(name: str, size: str | None = None) -> Applies:
    return lambda model, label, row: (
        model.name == name and (size is None or label == model.label(size))
    )


def _is_held_out(model: Model, label: str, row: Row) -> bool:
    return model.held_out


def _is_long(model: Model, label: str, row: Row) -> bool:
    return (quickest(row, [RUNTIME]) or 0) > 5


def _is_3x3(model: Model, label: str, row: Row) -> bool:
    return model.mostly_3x3


def _is_small(model: Model, label: str, row: Row) -> bool:
    return label == model.label("small")


def _is_small_call(model: Model, label: str, row: Row) -> bool:
    return model.small_calls and _is_small(model, label, row)


def _session(title: str, section: str, goal: float, applies: Applies) -> Target:
    return Target(title, section, [SESSION], [RUNTIME], goal, applies)


_NONE_SLOWER = Target("Plain conversion", "speed", [CONVERT], RIVALS, 1, everywhere=True)
ON_CPU = (
    Target("Random sizes", "requests", [SESSION], [RUNTIME], 1),
    Target("Random sizes", "requests", [SESSION], [RUNTIME], 0.7, everywhere=True),
    Target(
        "Memory gained on random sizes", "requests", [SESSION], [], 150, everywhere=True, unit=MB
    ),
    _session("Decoding in float32", "decoding", 1.7, _only("smollm2")),
    _session("Decoding in int4", "decoding", 1, _only("smollm2-int4")),
    Target(
        "Peak memory in decoding", "decoding", [SESSION], [RUNTIME], 1.2, everywhere=True, unit=MB
    ),
    _session("Dynamic int8, a short text", "speed", 0.6, _only("minilm-int8", "small")),
    _session("Dynamic int8, a batch of texts", "speed", 1.1, _only("minilm-int8", "large")),
    _session("Dynamic int8, ConvInteger", "speed", 0.8, _only("resnet18-dynamic-int8")),
    Target("Small calls", "speed", [OPTIMIZE], [BASELINE_OPTIMIZE], 2, _is_small_call),
    Target("Repeated sizes, held out", "speed", [OPTIMIZE], [RUNTIME], 1.15, _is_held_out),
    Target("Repeated sizes, held out", "speed", [OPTIMIZE], [OPENVINO], 1, _is_held_out),
    Target("Repeated sizes, over 5 ms", "speed", [OPTIMIZE], [RUNTIME], 0.9, _is_long),
    Target("Compiling", "compile", [COMPILED], [OPTIMIZE], 1, everywhere=True),
    Target("Compiling", "compile", [COMPILED], [RUNTIME], 1.25),
    Target("Compiling 3x3 networks", "compile", [COMPILED], [RUNTIME], 2, _is_3x3),
    Target("Compiling in bfloat16", "compile", [BFLOAT16], [RUNTIME], 2),
    Target("A forward pass", "forward", [CONVERT], [BY_HAND], 1 / 1.03, everywhere=True),
    Target("A training step", "training", [CONVERT], [BY_HAND], 1 / 1.03, everywhere=True),
    Target("Time to convert", "conversion", [CONVERT], [BASELINE_CONVERT], 1),
    Target("Plain conversion", "speed", [CONVERT], RIVALS, 1.3),
    _NONE_SLOWER,
    Target("Repeated sizes", "speed", [OPTIMIZE], RIVALS, 2),
    Target("Repeated sizes", "speed", [OPTIMIZE], RIVALS, 1, everywhere=True),
    Target("File to first answer", "startup", [CONVERT], RIVALS, 2),
    Target("File to first answer", "startup", [CONVERT], [RUNTIME], 1),
    Target("Time to export", "export", [BRIDGE], [DYNAMO], 10, everywhere=True),
    Target("Exported files", "exported", [EXPORTED], [ORIGINAL], 1 / 1.05, everywhere=True),
)
ON_CUDA = (
    _NONE_SLOWER,
    Target("Small inputs", "speed", [OPTIMIZE, COMPILED], RIVALS, 2, _is_small),
    Target("Repeated sizes", "speed", [OPTIMIZE, COMPILED], [BY_HAND], 1),
)
