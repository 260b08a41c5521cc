"""What load_weights did to each entry of the state_dict."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from textwrap import fill

from ..errors import printable

_MOST_NAMES = 6


@dataclass(frozen=True, repr=False)
class RecoveryReport:
    """Each key of the state_dict is in one of `filled`, `derived`, `partial` and `left`."""

    filled: dict[str, str]
    """Copied from the file, with the source's name in the converted model, if it has one."""
    derived: dict[str, str]
    """Set so that the module computes what the file does, and how. The originals are lost."""
    partial: dict[str, str]
    """The file has only some of the values. The others are as they were."""
    left: dict[str, str]
    """As they were, and why. The comparison says nothing about them."""
    folded_norms: tuple[str, ...]
    """The BatchNorm layers that the exporter had folded away."""
    keep_in_eval: tuple[str, ...]
    """Those of them whose statistics `args` could not give, so that `train()` would upset them."""
    errors: dict[str, float]
    """The largest error in each of the file's outputs."""
    criterion: str

    def __str__(self) -> str:
        return "\n".join(self._lines())

    __repr__ = __str__

    def _lines(self) -> Iterator[str]:
        groups = {"derived": self.derived, "partial": self.partial, "left": self.left}
        counts = [f"{len(group)} {title}" for title, group in groups.items() if group]
        yield ", ".join([f"{len(self.filled)} filled", *counts]) + "."
        largest = max(self.errors.values(), default=0.0)
        yield f"The outputs match on args, within {largest:.2g} ({self.criterion})."
        for title, group in groups.items():
            by_reason = defaultdict(list)
            for name, reason in group.items():
                by_reason[reason].append(name)
            for reason, names in by_reason.items():
                yield f"{title.capitalize()} ({len(names)}): {printable(reason)}"
                yield _indented(listed(names))
        if self.keep_in_eval:
            yield "Keep in eval while training, as their statistics are not those of real data:"
            yield _indented(listed(self.keep_in_eval, len(self.keep_in_eval)))
        if count := len(self.folded_norms) - len(self.keep_in_eval):
            yield f"{count} folded BatchNorm layers may train on data that is like args."


def listed(names: Iterable[str], most: int = _MOST_NAMES) -> str:
    """A long list is shortened, first by putting a star for the numbers of layers."""
    shown = list(names)
    if len(shown) > most:
        shown = list(dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in shown))
    return printable(", ".join(shown[:most])) + (", ..." if len(shown) > most else "")


def _indented(text: str) -> str:
    return fill(text, 100, initial_indent="    ", subsequent_indent="    ", break_long_words=False)
