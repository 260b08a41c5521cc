"""Names the variables of a `forward`. A name is used again once its value is dead, which frees it.

A value is plain `x` unless it has to wait for other work; then it is named after its layer.
"""

import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count

from torch import fx

from ..ir_tools.naming import identifier, snake_case, variable
from ..ir_tools.schemas import newest_schema
from ..module.origin import ELEMENT_TYPE, ORIGIN
from ..ops.dtypes import BOOL
from .statements import Statement, is_arithmetic, path_of
from .values import GLOBALS

PLAIN = ("x", "y", "z")
_LONGEST = 24


def unnumbered(text: str) -> str:
    """An identifier, less the number that made it unique."""
    return re.sub(r"(^|_)[\d_]+$", "", identifier(text))


def stem(text: str) -> str:
    """A short variable name."""
    words = snake_case(unnumbered(text)).split("_")
    while len(words) > 1 and len("_".join(words)) > _LONGEST:
        words.pop(0)
    name = "_".join(filter(None, words))[:_LONGEST]
    return variable(name) if len(name) > 1 else "x"


def free_name(wishes: list[str], is_taken: Callable[[str], bool]) -> str:
    def candidates() -> Iterator[str]:
        yield from wishes
        yield from (f"{wishes[-1].rstrip('_')}_{number}" for number in count(2))

    return next(name for name in candidates() if name not in GLOBALS and not is_taken(name))


class Variables:
    def __init__(
        self,
        statements: Sequence[Statement],
        parameters: Mapping[fx.Node, str],
        results: Mapping[fx.Node, str],
    ) -> None:
        """`results` gives names to the values that are returned."""
        self.names, self._results, self._statements = dict(parameters), results, statements
        self._last = {value: i for i, each in enumerate(statements) for value in each.reads}
        self.freed: list[list[str]] = []
        """For each statement, the names of the tensors that it is the last to read."""
        live = {name for value, name in self.names.items() if value in self._last}
        for index, statement in enumerate(statements):
            dead = [value for value in statement.reads if self._last[value] == index]
            # A loop reads its other arguments again after it has assigned its result.
            later = {self.names[v] for v in dead if statement.loop and v is not statement.reads[0]}
            live -= {self.names[value] for value in dead} - later
            tensors = [v for v in dead if v not in parameters and not is_arithmetic(v)]
            self.freed.append([self.names[value] for value in tensors])
            for value in statement.results:
                if value and (value in self._last or statement.loop):
                    wishes = self._wishes(value, statement, index)
                    self.names[value] = free_name(wishes, live.__contains__)
                    live.add(self.names[value])
            live -= later

    def _wishes(self, value: fx.Node, statement: Statement, index: int) -> list[str]:
        if statement.loop:
            return [self.names[statement.reads[0]], *PLAIN]
        if value in self._results:
            return [self._results[value]]
        if is_arithmetic(value):
            return [_number_name(value)]
        if statement.unpacks:
            return _part_wishes(value)
        names = [_layer_name(statement.main)] if statement.main else []
        if names == ["to_host"]:
            return ["values"]
        tensors = [each for each in statement.reads if not is_arithmetic(each)]
        if not statement.layers and len(tensors) == 1 and self._last[tensors[0]] == index:
            return [self.names[tensors[0]]]
        is_handed_on = self._last[value] == index + 1 and len(self._statements[index + 1].reads) < 4
        return names if names and not is_handed_on else [*PLAIN, *(names or ["value"])]


def _layer_name(node: fx.Node) -> str:
    *folder, name = path_of(node)
    if not name.isdigit():
        return stem(name)
    return f"{stem(folder[-1]) if folder else 'x'}_{identifier(name).lstrip('_')}"


def _part_wishes(node: fx.Node) -> list[str]:
    """For one of several results: its name in the file, or else in the standard."""
    origin = node.meta.get(ORIGIN)
    names = []
    if origin and node.target is operator.getitem and isinstance(index := node.args[1], int):
        schema = newest_schema(origin.domain, origin.op_type)
        formal = [each.name for each in schema.outputs] if schema else []
        names = [*origin.outputs[index : index + 1], *formal[index : index + 1] * (len(formal) > 1)]
    telling = [stem(name) for name in names if re.fullmatch(r"[A-Za-z_]{2,16}", name)]
    return telling[:1] or [*PLAIN, "part"]


def _number_name(node: fx.Node) -> str:
    if node.target is getattr or any(isinstance(each, slice | tuple) for each in node.args):
        return "shape"
    return "size" if node.meta.get(ELEMENT_TYPE) != BOOL else "condition"
