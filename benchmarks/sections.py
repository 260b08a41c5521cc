"""What a run consists of: for each section, jobs that can be run and recorded one by one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from .contestants import BFLOAT16, BY_HAND, COMPILED, OPTIMIZE, RUNTIME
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

    return ((model.name, partial(run, model)) for model in choice.models)


def _startup(choice: Choice) -> Iterator[Job]:
    def run(model: Model) -> list[Record]:
        question = model.question(next(iter(model.inputs)))
        contestants = choice.without(COMPILED, BFLOAT16, BY_HAND)
        return first_answers(model.name, model.subject(), question, contestants, choice.settings)

    return ((model.name, partial(run, model)) for model in choice.models)


def _training(choice: Choice) -> Iterator[Job]:
    def run(model: Model) -> list[Record]:
        *_, label = model.inputs
        names = choice.without(OPTIMIZE, COMPILED, BFLOAT16, RUNTIME)
        entrants = {name: (name, model.subject()) for name in names}
        questions = {label: model.question(label)}
        return race("training", model.name, entrants, questions, prepare_training, choice.settings)

    return ((model.name, partial(run, model)) for model in choice.models if model.trains)


SECTIONS: dict[str, Callable[[Choice], Iterator[Job]]] = {
    "speed": _speed,
    "startup": _startup,
    "training": _training,
}
