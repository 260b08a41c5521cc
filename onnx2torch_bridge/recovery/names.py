"""What names say about which of the file's weights is which of the module's."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from .expressions import Weight

_PROJECTION = re.compile(
    r"(?:^|\.)(?:w_?|to_|linear_|fc_)?(q|k|v|query|key|value)(?:_?(?:proj|lin|linear|layer))?"
    r"\.\w+$",
    re.IGNORECASE,
)


class Owners:
    """Names are compared from their ends, since wrappers add prefixes."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        self._by_ending: dict[str, set[Weight]] = defaultdict(set)
        for weight in weights:
            for name in weight.names:
                for ending in _endings(name):
                    # "weight" alone says nothing, unless it is the whole name.
                    if "." in ending or ending not in ("weight", "bias") or ending == name:
                        self._by_ending[ending].add(weight)

    def of(self, theirs: Iterable[Weight]) -> set[Weight]:
        """The module's weights whose names are most like those of the file's."""
        owners: set[Weight] = set()
        for name in (name for weight in theirs for name in weight.names):
            owners.update(next(filter(None, map(self._by_ending.get, _endings(name))), ()))
        return owners

    def namesakes(self, theirs: Iterable[Weight]) -> dict[Weight, Weight]:
        """The file's weight for each of the module's, where their names leave no choice."""
        found: dict[Weight, list[Weight]] = defaultdict(list)
        for weight in theirs:
            if len(owners := self.of([weight])) == 1:
                found[owners.pop()].append(weight)
        return {ours: others[0] for ours, others in found.items() if len(others) == 1}


def _endings(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def projection(weights: Iterable[Weight]) -> int | None:
    """0, 1 and 2 for attention's query, key and value: their order in a merged matrix."""
    found = (_PROJECTION.search(weight.names[0]) for weight in weights)
    return next(("qkv".index(match[1][0].lower()) for match in found if match), None)
