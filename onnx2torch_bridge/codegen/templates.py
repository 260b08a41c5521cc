"""Makes one class of blocks whose code differs only in its sizes.

A size is written as a blank: control characters, which `quoted` never lets through, round its name,
value and default. Blanks that vary between blocks become arguments, and the rest become literals.
"""

import ast
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from .text import Code, Line, flat
from .variables import free_name

_BLANK = re.compile("\0(.*?)\1(.*?)\1(.*?)\2")
_WIDTH = re.compile(r"\w*(channels|features|dim|shape|groups|embeddings)|(input_|hidden_)?size|K|N")
_LARGEST_FACTOR = 8


def blank(name: str, value: object, default: object = "") -> str:
    """A keyword argument whose blank has a default is left out where it has that value."""
    return f"\0{name}\1{value}\1{default}\2"


def length(code: Code, usual: str = "size") -> int:
    """About how long it is once filled in. Blocks that differ in sizes get the same answer."""
    return len(flat(_filled(code, lambda found: found[3] or usual)))


def outline(lines: Iterable[Line]) -> tuple[tuple[int, str], ...]:
    """Equal for blocks that can share a class."""
    return tuple((depth, _BLANK.sub("\0\\1\1\\3", flat(code))) for depth, code in lines)


def _filled(code: Code, fill: Callable[[re.Match[str]], str]) -> Code:
    if isinstance(code, str):
        return _BLANK.sub(fill, code)
    opening = _BLANK.sub(fill, code.opening)
    items = [(item, _filled(item, fill)) for item in code.items]
    kept = tuple(new for old, new in items if not _is_default(old, new))
    return replace(code, opening=opening, items=kept, closing=_BLANK.sub(fill, code.closing))


def _is_default(argument: Code, filled: Code) -> bool:
    found = _BLANK.search(argument) if isinstance(argument, str) else None
    return bool(found and found[3] and filled == f"{found[1]}={found[3]}")


@dataclass(frozen=True)
class _Column:
    """One blank, and its value in each block."""

    name: str
    default: str
    values: tuple[str, ...]

    @property
    def is_width(self) -> bool:
        return bool(_WIDTH.fullmatch(self.name)) and all(map(str.isdigit, self.values))

    @property
    def is_positional(self) -> bool:
        return not self.default and (self.is_width or self.name == "kernel_size")

    def formula(self, source: "_Column") -> str:
        """How it follows from another, whose name goes in the braces; empty if it does not."""
        pairs = list(zip(self.values, source.values, strict=True))
        are_widths = self.is_width and source.is_width
        if self.values == source.values and (are_widths or self.name == source.name):
            return "{}"
        for factor in range(2, _LARGEST_FACTOR + 1) if are_widths else ():
            if all(int(own) == factor * int(other) for own, other in pairs):
                return f"{factor} * {{}}"
        if (self.name, source.name) == ("padding", "kernel_size"):
            is_half = all(other.isdigit() and own == str(int(other) // 2) for own, other in pairs)
            return "{} // 2" if is_half else ""
        return ""


class Template:
    def __init__(self, blocks: Sequence[Sequence[Line]], taken: Callable[[str], bool]) -> None:
        """The blocks have one outline. `taken` says which names arguments cannot have."""
        rows = [[b for _, code in lines for b in _BLANK.findall(flat(code))] for lines in blocks]
        columns = [
            _Column(each[0][0], each[0][2], tuple(value for _, value, _ in each))
            for each in zip(*rows, strict=True)
        ]
        self._columns = columns
        self._formulas = dict(_formulas([each for each in columns if len(set(each.values)) > 1]))
        sources = dict.fromkeys(self._formulas[c][0] for c in columns if c in self._formulas)
        self._names: dict[_Column, str] = {}
        for source in sorted(sources, key=lambda c: (not c.is_positional, bool(c.default))):
            uses = {c.name for c, formula in self._formulas.items() if formula == (source, "{}")}
            common = re.sub("^(in|out|num)_", "", source.name)
            is_inner = {f"in_{common}", f"out_{common}"} <= uses
            wishes = [common, f"hidden_{common}"] if is_inner else [source.name]
            self._names[source] = free_name(wishes, lambda n: taken(n) or n in self._names.values())

    def parameters(self) -> Iterator[str]:
        for column, name in self._names.items():
            kinds = sorted({type(ast.literal_eval(value)).__name__ for value in column.values})
            yield f"{name}: {' | '.join(kinds)}" + f" = {column.default}" * bool(column.default)

    def arguments(self, block: int) -> Iterator[str]:
        """They are blanks in turn, in the block that builds this one."""
        for column, name in self._names.items():
            if column.is_positional:
                yield blank(re.sub(r"_\d+$", "", name), column.values[block])
            else:
                yield f"{name}={blank(name, column.values[block], column.default)}"

    def fill(self, init: Sequence[Line], forward: Sequence[Line]) -> list[Line]:
        """Of any one block. Arguments that `forward` needs are kept as attributes."""
        columns = iter(self._columns)
        kept: dict[str, None] = {}

        def spelled(owner: str) -> str:
            column = next(columns)
            if column not in self._formulas:
                return column.values[0]
            source, formula = self._formulas[column]
            if owner:
                kept[self._names[source]] = None
            return formula.format(owner + self._names[source])

        init = [Line(depth, _filled(code, lambda _: spelled(""))) for depth, code in init]
        forward = [Line(depth, _filled(c, lambda _: spelled("self."))) for depth, c in forward]
        return [*init, *(Line(2, f"self.{name} = {name}") for name in kept), *forward]


def _formulas(columns: list[_Column]) -> Iterator[tuple[_Column, tuple[_Column, str]]]:
    """For each column, the argument that it follows from, and how. Small widths are tried first."""
    sources: list[_Column] = []
    for column in sorted(dict.fromkeys(columns), key=lambda c: c.is_width and int(c.values[0])):
        source = next((each for each in sources if column.formula(each)), column)
        if source is column:
            sources.append(column)
        yield column, (source, column.formula(source))
