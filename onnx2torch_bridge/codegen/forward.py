"""Writes the body of one `forward`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from torch import fx, nn

from .expressions import Expressions, member
from .statements import Statement, Statements, path_of
from .templates import length
from .text import INDENT, WIDTH, Brackets, Code, Line, flat, prefixed
from .values import Values
from .variables import Variables, free_name

_DEPTH = 2
_LONGEST_NESTED = 80
"""Characters, with a usual length for each variable."""
_PATIENCE = 8
"""For how many statements a dead tensor may keep its name, before it gets a `del`."""


class Forward:
    def __init__(
        self,
        values: Values,
        owner: nn.Module,
        graph: fx.Graph,
        parameters: Mapping[fx.Node, str],
        results: Mapping[fx.Node, str],
    ) -> None:
        usual = defaultdict(lambda: "variable", parameters)

        def fits(node: fx.Node, inlined: set[fx.Node]) -> bool:
            code = Expressions(values, owner, usual, inlined).node(node)
            return node.op == "output" or length(code, "self.channels") <= _LONGEST_NESTED

        self._owner = owner
        self._statements = Statements(owner, graph, fits)
        self._variables = Variables(self._statements, parameters, results)
        self._spell = Expressions(values, owner, self._variables.names, self._statements.inlined)

    def lines(self) -> Iterator[Line]:
        *statements, output = self._statements
        for index, statement in enumerate(statements):
            code = self._spell.node(statement.node)
            yield from (self._loop if statement.loop else self._assignment)(statement, code)
            yield from (Line(_DEPTH, f"del {names}") for names in _rows(self._deletions(index)))
        result = self._spell.node(output.node)
        if isinstance(result, Brackets) and result.opening == "(" and len(result.items) > 1:
            bare = flat(result)[1:-1]
            result = bare if len(f"{INDENT * _DEPTH}return {bare}") <= WIDTH else result
        yield Line(_DEPTH, prefixed("return ", result))

    def _targets(self, statement: Statement) -> list[str]:
        names = self._variables.names
        return [names.get(value, "_") if value else "_" for value in statement.results]

    def _assignment(self, statement: Statement, code: Code) -> Iterator[Line]:
        targets = self._targets(statement)
        if set(targets) == {"_"}:
            yield Line(_DEPTH, code if isinstance(code, Brackets) else f"_ = {code}")
        elif len(", ".join(targets)) <= WIDTH // 2:
            yield Line(_DEPTH, prefixed(f"{', '.join(targets)} = ", code))
        else:
            yield Line(_DEPTH, "(")
            yield from (Line(_DEPTH + 1, f"{target},") for target in targets)
            yield Line(_DEPTH, prefixed(") = ", code))

    def _loop(self, statement: Statement, code: Code) -> Iterator[Line]:
        assert isinstance(code, Brackets) and statement.loop
        (target,), (first, *rest) = self._targets(statement), code.items
        if first != target:
            yield Line(_DEPTH, prefixed(f"{target} = ", first))
        folder = path_of(statement.node)[:-1]
        layers = member("self", self._owner, folder)
        if len(statement.loop) < len(self._owner.get_submodule(".".join(folder))._modules):
            layers += f"[{statement.loop.start or ''}:{statement.loop.stop}]"
        layer = free_name(["layer"], set(self._variables.names.values()).__contains__)
        yield Line(_DEPTH, f"for {layer} in {layers}:")
        yield Line(_DEPTH + 1, replace(code, opening=f"{target} = {layer}(", items=(target, *rest)))

    def _deletions(self, index: int) -> list[str]:
        if index + _PATIENCE >= len(self._statements) - 1:
            return []
        soon = self._statements[index : index + _PATIENCE]
        rebound = {name for statement in soon for name in self._targets(statement)}
        return [name for name in self._variables.freed[index] if name not in rebound]


def _rows(names: Sequence[str]) -> Iterator[str]:
    row: list[str] = []
    for name in names:
        if len(", ".join([*row, name])) > WIDTH - 16 and row:
            yield ", ".join(row)
            row = []
        row.append(name)
    if row:
        yield ", ".join(row)
