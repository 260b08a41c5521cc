"""What a run consists of: for each section, jobs that can be run and recorded one by one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from . import scale
from .contestants import BFLOAT16, BY_HAND, COMPILED, OPTIMIZE, RUNTIME
from .coverage import NODE_CASES, abilities, node_cases
from .exporting import export_times, file_speeds
from .models import Model
from .records import Record
from .speed import prepare_inference, prepare_training, race
from .startup import first_answers
from .workers import Settings


@dataclass(frozen=True)
class Choice:
    models: Sequence[Model]
    contestants: Sequence[str]
    sizes: Sequence[str]
    settings: Settings

    def without(self, *others: str) -> list[str]:
        return [name for name in self.contestants if name not in others]


Job = tuple[str, Callable[[], list[Record]]]
"""The name that its records have as their model, and the work."""


def _speed(choice: Choice) -> Iterator[Job]:
    def run(model: Model) -> list[Record]:
        subject = model.subject()
        labels = filter(None, map(model.label, choice.sizes))
        questions = {label: model.question(label) for label in labels}
        entrants = {name: (name, subject) for name in choice.contestants}
        return race("speed", model.name, entrants, questions, prepare_inference, choice.settings)

    return ((model.name, partial(run, model)) for model in choice.models if model.timed)


def _startup(choice: Choice) -> Iterator[Job]:
    def run(model: Model) -> list[Record]:
        question = model.question(next(iter(model.inputs)))
        contestants = choice.without(COMPILED, BFLOAT16, BY_HAND)
        return first_answers(model.name, model.subject(), question, contestants, choice.settings)

    return ((model.name, partial(run, model)) for model in choice.models if model.timed)


def _training(choice: Choice) -> Iterator[Job]:
    def run(model: Model) -> list[Record]:
        *_, label = model.inputs
        names = choice.without(OPTIMIZE, COMPILED, BFLOAT16, RUNTIME)
        entrants = {name: (name, model.subject()) for name in names}
        questions = {label: model.question(label)}
        return race("training", model.name, entrants, questions, prepare_training, choice.settings)

    return ((model.name, partial(run, model)) for model in choice.models if model.trains)


def _export(choice: Choice) -> Iterator[Job]:
    return ((m.name, partial(export_times, m, choice.settings)) for m in choice.models if m.exports)


def _exported(choice: Choice) -> Iterator[Job]:
    return ((m.name, partial(file_speeds, m, choice.settings)) for m in choice.models if m.exports)


def _scale(choice: Choice) -> Iterator[Job]:
    return ((name, partial(scale.measure, name, choice.settings)) for name in scale.TRIALS)


def _standard(choice: Choice) -> Iterator[Job]:
    names = choice.without(OPTIMIZE, COMPILED, BFLOAT16, BY_HAND)
    yield NODE_CASES, partial(node_cases, names)


def _coverage(choice: Choice) -> Iterator[Job]:
    names = choice.without(OPTIMIZE, COMPILED, BFLOAT16, BY_HAND)
    return ((model.name, partial(abilities, model, names)) for model in choice.models)


SECTIONS: dict[str, Callable[[Choice], Iterator[Job]]] = {
    "speed": _speed,
    "startup": _startup,
    "training": _training,
    "export": _export,
    "exported": _exported,
    "scale": _scale,
    "standard": _standard,
    "coverage": _coverage,
}
