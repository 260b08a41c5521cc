"""What a run consists of: for each section, jobs that can be run and recorded one by one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from . import scale
from .contestants import (
    BASELINE_CONVERT,
    BASELINE_OPTIMIZE,
    BFLOAT16,
    BY_HAND,
    COMPILED,
    CONVERT,
    ENGINES,
    OPENVINO,
    OPTIMIZE,
    RIVALS,
    RUNTIME,
    SESSION,
    Subject,
)
from .coverage import NODE_CASES, abilities, node_cases
from .exporting import export_times, file_speeds
from .inputs import Traffic
from .models import SIZES, Model
from .records import Record
from .serving import serve
from .speed import Prepare, prepare_conversion, prepare_inference, prepare_training, race
from .startup import first_answers
from .workers import Settings


@dataclass(frozen=True)
class Choice:
    models: Sequence[Model]
    contestants: Sequence[str] | None
    """None stands for each section's own."""
    sizes: Sequence[str]
    settings: Settings
    baseline: Path | None = None
    requests: int | None = None

    def subject(self, model: Model) -> Subject:
        return replace(model.subject(), baseline=self.baseline)

    def among(self, *usual: str, also: Sequence[str] = ()) -> list[str]:
        """The section's usual contestants, or those that were asked for and that it can take."""
        if self.contestants is None:
            return list(usual)
        return [name for name in self.contestants if name in (*usual, *also)]

    def traffic(self, model: Model) -> list[Traffic]:
        return [replace(each, count=self.requests or each.count) for each in model.traffic]


Job = tuple[str, Callable[[], list[Record]]]
"""The name that its records have as their model, and the work."""
Section = Callable[[Choice], Iterator[Job]]


def _for_each(
    takes_part: Callable[[Model], object], run: Callable[[Choice, Model], list[Record]]
) -> Section:
    return lambda choice: (
        (model.name, partial(run, choice, model)) for model in choice.models if takes_part(model)
    )


def _serve(section: str, names: Sequence[str], choice: Choice, model: Model) -> list[Record]:
    subject = choice.subject(model)
    return [
        record
        for traffic in choice.traffic(model)
        for record in serve(section, model, subject, traffic, names, choice.settings)
    ]


def _race(
    section: str,
    names: Sequence[str],
    choice: Choice,
    model: Model,
    sizes: Iterable[str],
    prepare: Prepare = prepare_inference,
) -> list[Record]:
    entrants = {name: (name, choice.subject(model)) for name in names}
    questions = {label: model.question(label) for label in filter(None, map(model.label, sizes))}
    return race(section, model.name, entrants, questions, prepare, choice.settings)


def _closely(choice: Choice) -> Choice:
    return replace(choice, settings=choice.settings.closely())


def _requests(choice: Choice, model: Model) -> list[Record]:
    names = choice.among(SESSION, OPTIMIZE, CONVERT, *ENGINES, also=[BASELINE_OPTIMIZE, *RIVALS])
    return _serve("requests", names, choice, model)


def _decoding(choice: Choice, model: Model) -> list[Record]:
    others = [CONVERT, COMPILED, BASELINE_OPTIMIZE, *RIVALS, OPENVINO]
    return _serve("decoding", choice.among(SESSION, OPTIMIZE, RUNTIME, also=others), choice, model)


def _speed(choice: Choice, model: Model) -> list[Record]:
    usual = [SESSION, OPTIMIZE, CONVERT, *RIVALS, *ENGINES]
    if model.small_calls:
        usual.append(BASELINE_OPTIMIZE)
    if choice.settings.device != "cpu":
        usual += [COMPILED, BY_HAND]
    names = choice.among(*usual, also=[COMPILED, BFLOAT16, BASELINE_OPTIMIZE, BY_HAND])
    return _race("speed", names, choice, model, choice.sizes)


def _compile(choice: Choice, model: Model) -> list[Record]:
    names = choice.among(OPTIMIZE, COMPILED, BFLOAT16, RUNTIME)
    return _race("compile", names, _closely(choice), model, SIZES[:1])


def _forward(choice: Choice, model: Model) -> list[Record]:
    return _race("forward", choice.among(CONVERT, BY_HAND), _closely(choice), model, choice.sizes)


def _training(choice: Choice, model: Model) -> list[Record]:
    names = choice.among(CONVERT, BY_HAND, *RIVALS)
    return _race("training", names, _closely(choice), model, SIZES[1:], prepare_training)


def _conversion(choice: Choice, model: Model) -> list[Record]:
    names = choice.among(CONVERT, BASELINE_CONVERT)
    return _race("conversion", names, choice, model, SIZES[:1], prepare_conversion)


def _startup(choice: Choice, model: Model) -> list[Record]:
    names = choice.among(SESSION, CONVERT, *RIVALS, *ENGINES, also=[OPTIMIZE])
    return first_answers(model, names, choice.settings)


def _scale(choice: Choice) -> Iterator[Job]:
    return ((name, partial(scale.measure, name, choice.settings)) for name in scale.TRIALS)


def _standard(choice: Choice) -> Iterator[Job]:
    yield NODE_CASES, partial(node_cases, choice.among(CONVERT, *RIVALS, RUNTIME))


def _coverage(choice: Choice, model: Model) -> list[Record]:
    return abilities(model, choice.among(CONVERT, *RIVALS, RUNTIME))


SECTIONS: dict[str, Section] = {
    "requests": _for_each(lambda model: model.traffic and not model.decodes, _requests),
    "decoding": _for_each(lambda model: model.decodes, _decoding),
    "speed": _for_each(lambda model: model.timed and not model.decodes, _speed),
    "compile": _for_each(lambda model: model.compiles, _compile),
    "forward": _for_each(lambda model: model.trains, _forward),
    "training": _for_each(lambda model: model.trains, _training),
    "conversion": _for_each(lambda model: model.starts, _conversion),
    "startup": _for_each(lambda model: model.starts, _startup),
    "export": _for_each(lambda model: model.exports, lambda c, m: export_times(m, c.settings)),
    "exported": _for_each(lambda model: model.exports, lambda c, m: file_speeds(m, c.settings)),
    "scale": _scale,
    "standard": _standard,
    "coverage": _for_each(lambda model: True, _coverage),
}
