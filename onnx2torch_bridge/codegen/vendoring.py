"""Copies the definitions that generated code uses out of this package's own source files."""

import ast
import inspect
import symtable
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from graphlib import TopologicalSorter
from importlib import import_module
from importlib.util import resolve_name

from .text import Import, collection, import_lines, name_order, prefixed, quoted, statement

PACKAGE = __name__.partition(".")[0]
_SUPPORT = "support"
"""The one file for what comes from outside ops/."""
_SUPPORT_DOC = '"""Checks inputs, and loads and casts weights."""'
_EVERYTHING = "*"


@dataclass(eq=False)
class _Definition:
    """A top-level statement, with the comments above it and the docstring below it."""

    names: set[str]
    uses: set[str]
    attributes: dict[str, set[str]]
    """What it reads from each name, which matters where that name is a module."""
    local_imports: list[Import]
    lines: list[str]
    is_block: bool
    paragraph: int


@dataclass
class _File:
    docstring: str = ""
    imports: dict[str, Import] = field(default_factory=dict)
    definitions: list[_Definition] = field(default_factory=list)


def is_ours(module: str) -> bool:
    return module.partition(".")[0] == PACKAGE


def ship(wanted: Iterable[tuple[str, str]]) -> dict[str, str]:
    """The files of a package that offers these (module, name) pairs, by file name."""
    shipment = _Shipment()
    exports = []
    for module, name in sorted(wanted):
        shipment.add(module, name)
        exports.append(Import(f".{_destination(module)}", name))
    names = sorted((each.name for each in exports), key=name_order)
    index = [
        '"""The ONNX operators that the model uses, as torch modules, and what they need."""',
        *("", *import_lines(exports), ""),
        *statement(prefixed("__all__ = ", collection("[]", map(quoted, names))), 0),
    ]
    return {"__init__.py": "\n".join(index) + "\n", **shipment.files()}


def _destination(module: str) -> str:
    """The copies lie in one folder, so no two files under ops/ may share a name."""
    return module.rpartition(".")[2] if module.startswith(f"{PACKAGE}.ops.") else _SUPPORT


class _Shipment:
    def __init__(self) -> None:
        self._kept: set[_Definition] = set()
        self._imports: dict[str, set[Import]] = {}
        self._needs: dict[str, dict[str, None]] = {}
        """For each module, those that it imports from."""

    def add(self, module: str, name: str) -> None:
        source = _read(module)
        if name in source.imports:
            self._import(module, source.imports[name], {_EVERYTHING})
        for definition in source.definitions:
            # A statement that defines nothing, such as a registration, goes with what it uses.
            belongs = name in (definition.names or definition.uses)
            if (belongs or name == _EVERYTHING) and definition not in self._kept:
                self._keep(module, definition)

    def _keep(self, module: str, definition: _Definition) -> None:
        self._kept.add(definition)
        imports = _read(module).imports
        for used in sorted(definition.uses):
            if used in imports:
                self._import(module, imports[used], definition.attributes.get(used, {_EVERYTHING}))
            else:
                self.add(module, used)
        for entry in definition.local_imports:
            self._follow(entry, {_EVERYTHING})
        self._needs.setdefault(module, {})

    def _import(self, module: str, entry: Import, attributes: set[str]) -> None:
        here = _destination(module)
        if is_ours(entry.module):
            if _destination(entry.module) == here:
                self._needs.setdefault(module, {})[entry.module] = None
            entry = self._follow(entry, attributes)
        if entry.module != f".{here}":
            self._imports.setdefault(here, set()).add(entry)

    def _follow(self, entry: Import, attributes: set[str]) -> Import:
        """Adds what is imported. Returns the import as it reads among the copies."""
        if not hasattr(import_module(entry.module), "__path__"):
            self.add(entry.module, entry.name)
            return entry._replace(module=f".{_destination(entry.module)}")
        for attribute in sorted(attributes):
            self.add(f"{entry.module}.{entry.name}", attribute)
        return entry._replace(module=".")

    def files(self) -> dict[str, str]:
        bodies: dict[str, list[_Definition]] = {}
        docstrings = {}
        for module in filter(
            self._needs.__contains__, TopologicalSorter(self._needs).static_order()
        ):
            name, source = _destination(module), _read(module)
            bodies.setdefault(name, []).extend(d for d in source.definitions if d in self._kept)
            docstrings[name] = _SUPPORT_DOC if name == _SUPPORT else source.docstring
        return {
            f"{name}.py": _joined(docstrings[name], self._imports.get(name, set()), body)
            for name, body in bodies.items()
        }


def _joined(docstring: str, imports: set[Import], body: list[_Definition]) -> str:
    lines = [docstring, *([""] if imports else []), *import_lines(imports)]
    previous = None
    for definition in body:
        if definition.is_block or (previous and previous.is_block):
            lines += ["", ""]
        elif not previous or previous.paragraph != definition.paragraph:
            lines.append("")
        lines += definition.lines
        previous = definition
    return "\n".join(lines) + "\n"


@cache
def _read(module: str) -> _File:
    text = inspect.getsource(import_module(module))
    lines, result = text.split("\n"), _File()
    end = paragraph = 0
    for node in ast.parse(text).body:
        start, end = end, node.end_lineno or 0
        while not lines[start]:
            start, paragraph = start + 1, start + 1
        own = lines[start:end]
        if isinstance(node, ast.Import | ast.ImportFrom):
            for entry in _imports(node, module):
                result.imports[entry.alias or entry.name or entry.module.partition(".")[0]] = entry
        elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            result.definitions.append(_definition(node, own, module, paragraph))
        elif result.definitions:
            result.definitions[-1].lines += own
        else:
            result.docstring = "\n".join(own)
    return result


def _imports(node: ast.Import | ast.ImportFrom, module: str) -> Iterator[Import]:
    for alias in node.names:
        if isinstance(node, ast.Import):
            yield Import(alias.name, "", alias.asname or "")
        else:
            home = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield Import(home, alias.name, alias.asname or "")


def _definition(node: ast.stmt, lines: list[str], module: str, paragraph: int) -> _Definition:
    table = symtable.symtable("\n".join(lines), module, "exec")
    names = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_assigned()} - {"_"}
    parts = list(ast.walk(node))
    owners = {part.value: part.attr for part in parts if isinstance(part, ast.Attribute)}
    uses = set(_globals(table))
    local_imports: list[Import] = []
    attributes: dict[str, set[str]] = {}
    for part in parts:
        if isinstance(part, ast.Name):
            attributes.setdefault(part.id, set()).add(owners.get(part, _EVERYTHING))
        elif isinstance(part, ast.ImportFrom) and part.level:
            local_imports += _imports(part, module)
        elif hint := getattr(part, "annotation", None) or getattr(part, "returns", None):
            uses.update(_quoted_names(hint))
    is_block = isinstance(node, ast.FunctionDef | ast.ClassDef)
    return _Definition(names, uses, attributes, local_imports, lines, is_block, paragraph)


def _globals(table: symtable.SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        # A class's body reads the global of a name until it has assigned that name itself.
        is_outer = symbol.is_global() or table.get_type() == "class"
        if symbol.is_referenced() and is_outer:
            yield symbol.get_name()
    for child in table.get_children():
        yield from _globals(child)


def _quoted_names(annotation: ast.expr) -> Iterator[str]:
    if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
        parts = ast.walk(ast.parse(annotation.value))
        yield from (part.id for part in parts if isinstance(part, ast.Name))
