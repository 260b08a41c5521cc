"""Lays out Python as `ruff format` would. Text from a model gets in only by `quoted`."""

import keyword
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

WIDTH = 100
INDENT = "    "


@dataclass(frozen=True)
class Brackets:
    """A call or a collection: the only place where a line is broken."""

    opening: str
    items: tuple["Code", ...]
    closing: str = ")"
    is_call: bool = True
    can_break: bool = True


Code = str | Brackets


class Line(NamedTuple):
    """A statement that is yet to be laid out."""

    depth: int
    code: Code


def call(function: str, *arguments: Code) -> Brackets:
    return Brackets(f"{function}(", arguments)


def collection(brackets: str, items: Iterable[Code]) -> Brackets:
    return Brackets(brackets[0], tuple(items), brackets[1], is_call=False)


def prefixed(prefix: str, code: Code) -> Code:
    return prefix + code if isinstance(code, str) else replace(code, opening=prefix + code.opening)


def named_argument(name: str, value: Code) -> Code:
    if is_name(name):
        return prefixed(f"{name}=", value)
    return prefixed("**", collection("{}", [prefixed(f"{quoted(name)}: ", value)]))


def is_name(text: str) -> bool:
    """Whether it can be written as it is. Python would respell other scripts, and `__names`."""
    is_plain = text.isascii() and text.isidentifier() and not text.startswith("__")
    return is_plain and not keyword.iskeyword(text)


def quoted(text: str | bytes) -> str:
    """A literal of printable ASCII."""
    prefix, chars = ("b", text.decode("latin-1")) if isinstance(text, bytes) else ("", text)
    quote = "'" if chars.count('"') > chars.count("'") else '"'
    body = chars.encode("unicode_escape").decode().replace(quote, f"\\{quote}")
    return f"{prefix}{quote}{body}{quote}"


def flat(code: Code) -> str:
    if isinstance(code, str):
        return code
    is_single = not code.is_call and len(code.items) == 1 and code.opening.endswith("(")
    return f"{code.opening}{', '.join(map(flat, code.items))}{',' * is_single}{code.closing}"


def statement(code: Code, depth: int) -> list[str]:
    lines = _lines(code, INDENT * depth, "")
    if any(len(line) > WIDTH for line in lines):
        # A name that is too long for any line. Formatters would move it about to no gain.
        lines[-1] += "  # fmt: skip"
    return lines


def _lines(code: Code, indent: str, comma: str) -> list[str]:
    line = f"{indent}{flat(code)}{comma}"
    if len(line) <= WIDTH or isinstance(code, str) or not code.items or not code.can_break:
        return [line if code else ""]
    inner = [indent + INDENT + ", ".join(map(flat, code.items))]
    if not code.is_call or len(inner[0]) > WIDTH:
        end = "" if code.is_call and len(code.items) == 1 else ","
        inner = [each for item in code.items for each in _lines(item, indent + INDENT, end)]
    return [indent + code.opening, *inner, indent + code.closing + comma]


class Import(NamedTuple):
    """`import module`, or `from module import name`."""

    module: str
    name: str = ""
    alias: str = ""


def import_lines(imports: Iterable[Import]) -> list[str]:
    """In isort's order."""
    lines: list[str] = []
    for _, section in groupby(sorted(set(imports), key=_order), key=_section):
        lines += [""] * bool(lines)
        for _, same in groupby(section, key=lambda e: (e.module, bool(e.name), e.alias)):
            lines += _import(list(same))
    return lines


def _import(same: Sequence[Import]) -> list[str]:
    module, name, alias = same[0]
    suffix = f" as {alias}" if alias else ""
    if not name:
        return [f"import {module}{suffix}"]
    names = [each.name + suffix for each in same]
    line = f"from {module} import {', '.join(names)}"
    if len(line) <= WIDTH:
        return [line]
    return [f"from {module} import (", *(f"{INDENT}{name}," for name in names), ")"]


def _section(entry: Import) -> int:
    if entry.module.startswith("."):
        return 2
    return int(entry.module.partition(".")[0] not in sys.stdlib_module_names)


def _order(entry: Import) -> tuple[object, ...]:
    module, name, alias = entry
    return _section(entry), bool(name), module.lower(), alias, name_order(name)


def name_order(name: str) -> tuple[object, ...]:
    """Constants, then classes, then the rest; numbers by their value."""
    kind = 0 if len(name) > 1 and name.isupper() else 1 if name[:1].isupper() else 2
    runs = ("".join(run) for _, run in groupby(name.lower(), str.isdigit))
    return kind, "".join(run.zfill(8) if run.isdigit() else run for run in runs), name
