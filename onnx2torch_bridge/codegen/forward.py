"""Writes one `forward`."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from torch import fx

from ..ir_tools.naming import Path
from .expressions import Expressions, member
from .steps import Function, Step, is_arithmetic, is_list, is_own, is_scope, path_of
from .text import INDENT, WIDTH, Brackets, Code, call, collection, flat, prefixed, statement
from .values import Values
from .variables import PLAIN, Variables, free_name, stem

_DEPTH = 2
_LONGEST_PREFIX = 18
_MOST_REPEATED = 72
"""Characters, over all uses of a prefix."""
_PATIENCE = 8
"""For how many statements a dead tensor may keep its name, before it gets a `del`."""


class Forward:
    def __init__(
        self,
        values: Values,
        root: fx.GraphModule,
        function: Function,
        results: Mapping[fx.Node, str],
    ) -> None:
        self._values, self._root, self._function = values, root, function
        self._owner = root.get_submodule(".".join(function.scope))
        self._aliases = self._choose_aliases()
        self._variables = Variables(function, root, set(self._aliases.values()), results)
        self._spell = Expressions(values, root, self._variables.names, self._reach)
        self._defined: set[Path] = set()
        self._pending: list[str] = []
        self.callees = [s.action for s in function.steps if isinstance(s.action, Function)]
        for callee in self.callees:
            callee.names = self._argument_names(callee)

    def fingerprint(self) -> tuple[str, ...]:
        """Equal for functions that differ in the names of their variables alone."""
        function = self._function
        made = [value for step in function.steps for value in step.results if value]
        names = {value: f"v{index}" for index, value in enumerate([*function.parameters, *made])}
        spell = Expressions(self._values, self._root, names, self._full_path)
        lines = (
            f"{[names.get(v) for v in step.results if v]} {step.unpacks} "
            f"{[bool(v) for v in step.results]} {flat(self._action(step, spell, self._full_path))}"
            for step in function.steps
        )
        return (str(len(function.parameters)), *lines, flat(spell.argument(function.result)))

    def _choose_aliases(self) -> dict[Path, str]:
        """A local name for each long prefix that would be repeated."""
        function = self._function
        paths = [step.path for step in function.steps if step.path]
        paths += [path_of(v) for s in function.steps for v in s.reads if is_own(v, function.scope)]
        aliases: dict[Path, str] = {}
        taken = set(function.names)
        for prefix, uses in Counter(path[:-1] for path in paths).items():
            length = len(self._full_path(prefix))
            if length > _LONGEST_PREFIX and length * uses > _MOST_REPEATED:
                words = [part for part in prefix if not part.isdigit()] or ["block"]
                name = stem(words[-1])
                wishes = ["block" if name in PLAIN else name]
                aliases[prefix] = free_name(wishes, taken.__contains__)
                taken.add(aliases[prefix])
        return aliases

    def _full_path(self, path: Path) -> str:
        return member("self", self._owner, path[len(self._function.scope) :])

    def _reach(self, path: Path) -> str:
        """By way of the nearest alias, which is defined at its first use."""
        prefixes = (path[:depth] for depth in reversed(range(len(path))))
        prefix = next(filter(self._aliases.__contains__, prefixes), None)
        if prefix is None:
            return self._full_path(path)
        alias = self._aliases[prefix]
        if prefix not in self._defined:
            self._defined.add(prefix)
            definition = f"{alias} = {self._reach(prefix)}"
            self._pending += statement(definition, _DEPTH)
        return member(alias, self._root.get_submodule(".".join(prefix)), path[len(prefix) :])

    def _argument_names(self, callee: Function) -> list[str]:
        names: list[str] = []
        for value in callee.parameters:
            wish = self._variables.names.get(value) or stem(path_of(value)[-1])
            # Inside, the main argument is whatever flows through the model.
            is_main = not names and value.op.startswith("call") and not is_arithmetic(value)
            wishes = [*PLAIN, wish] if is_main or wish in PLAIN else [wish]
            names.append(free_name(wishes, names.__contains__))
        return names

    def _action(self, step: Step, spell: Expressions, reach: Callable[[Path], str]) -> Code:
        if isinstance(step.action, Function):
            return call(reach(step.path), *map(spell.argument, step.reads))
        return spell.node(step.action)

    def body(self) -> list[str]:
        steps, result = self._function.steps, self._function.result
        lines: list[str] = []
        deletions = list(self._deletions())
        index = 0
        while index < len(steps):
            step = steps[index]
            code = self._action(step, self._spell, self._reach)
            lines += self._take_pending()
            if count := self._loop_length(index):
                lines += self._loop(step, code)
            elif step is steps[-1] and self._is_result(step):
                return lines + statement(prefixed("return ", code), _DEPTH)
            elif step is steps[-1] and not step.unpacks and result == (step.results[0],):
                return lines + statement(prefixed("return ", collection("()", [code])), _DEPTH)
            else:
                lines += self._assignment(step, code)
            index += count or 1
            lines += (f"{INDENT * _DEPTH}del {names}" for names in _rows(deletions[index - 1]))
        result = self._spell.argument(result)
        if isinstance(result, Brackets) and result.opening == "(" and len(result.items) > 1:
            bare = flat(result)[1:-1]
            result = bare if len(f"{INDENT * _DEPTH}return {bare}") <= WIDTH else result
        return lines + self._take_pending() + statement(prefixed("return ", result), _DEPTH)

    def _take_pending(self) -> list[str]:
        lines, self._pending = self._pending, []
        return lines

    def _is_result(self, step: Step) -> bool:
        made = tuple(step.results) if step.unpacks else step.results[0]
        return bool(self._function.result == made)

    def _targets(self, step: Step) -> list[str]:
        return [self._variables.names.get(value, "_") if value else "_" for value in step.results]

    def _assignment(self, step: Step, code: Code) -> list[str]:
        targets = self._targets(step)
        if set(targets) == {"_"}:
            return statement(code if isinstance(code, Brackets) else f"_ = {code}", _DEPTH)
        if len(", ".join(targets)) <= WIDTH // 2:
            return statement(prefixed(f"{', '.join(targets)} = ", code), _DEPTH)
        indent = INDENT * _DEPTH
        listed = [f"{indent}{INDENT}{target}," for target in targets]
        return [f"{indent}(", *listed, *statement(prefixed(") = ", code), _DEPTH)]

    def _loop_length(self, index: int) -> int:
        """How many steps from here call each layer of a list in the same way; else 0."""
        first = self._function.steps[index]
        if len(first.path) <= len(self._function.scope) + 1 or first.path[-1] != "0":
            return 0
        layers = self._root.get_submodule(".".join(first.path[:-1]))
        run = self._function.steps[index : index + len(layers._modules)]
        paths = [(*first.path[:-1], str(number)) for number in range(len(layers._modules))]
        if not (is_scope(layers) and is_list(layers)) or [step.path for step in run] != paths:
            return 0
        codes = [self._action(step, self._spell, self._full_path) for step in run]
        forms = {
            (*self._targets(step), code.items if isinstance(code, Brackets) else code)
            for step, code in zip(run, codes, strict=True)
        }
        return len(run) if len(run) > 1 and len(forms) == 1 and not first.unpacks else 0

    def _loop(self, step: Step, code: Code) -> list[str]:
        assert isinstance(code, Brackets)
        taken = {*self._variables.names.values(), *self._aliases.values()}
        layer = free_name(["layer"], taken.__contains__)
        inner = replace(code, opening=f"{self._targets(step)[0]} = {layer}(")
        header = f"for {layer} in {code.opening.removesuffix('[0](')}:"
        return statement(header, _DEPTH) + statement(inner, _DEPTH + 1)

    def _deletions(self) -> Iterator[list[str]]:
        steps = self._function.steps
        for index, freed in enumerate(self._variables.freed):
            soon = steps[index : index + _PATIENCE]
            rebound = {name for step in soon for name in self._targets(step)}
            is_near_end = index + _PATIENCE >= len(steps)
            yield [] if is_near_end else [name for name in freed if name not in rebound]


def _rows(names: Sequence[str]) -> Iterator[str]:
    row: list[str] = []
    for name in names:
        if len(", ".join([*row, name])) > WIDTH - 16 and row:
            yield ", ".join(row)
            row = []
        row.append(name)
    if row:
        yield ", ".join(row)
