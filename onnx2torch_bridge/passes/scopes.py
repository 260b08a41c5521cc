"""Finds, from names and metadata, the modules that were running when each node was exported."""

import re
from dataclasses import dataclass
from functools import lru_cache

import onnx_ir as ir

from ..ir_tools.editing import SCOPE, STOCK, Constant, is_op, walk
from ..ir_tools.naming import (
    INLINER_PREFIX,
    Path,
    as_path,
    common_start,
    identifier,
    is_inside,
    path_of_layer,
    path_of_tensor,
)
from ..reading.value_types import Dim, dims

_NAME_SCOPES = "pkg.torch.onnx.name_scopes"
_CLASS_HIERARCHY = "pkg.torch.onnx.class_hierarchy"
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
_REPEAT = re.compile(r"(.+)_(\d{1,6})")
_SLICED = re.compile(r"\.slice\([^)]*\)|\._modules")
_DEEPEST = 24


@dataclass(frozen=True)
class Scope:
    modules: tuple[Path, ...]
    """From the outermost, without the model itself. Each path extends the one before."""
    classes: tuple[str, ...] = ()
    """Their qualified class names, where the file has them."""
    call: int = 0
    """Which call of the innermost one this is, where the file tells."""
    from_torch: bool = False
    """Other frameworks' scopes need not be modules."""

    @property
    def path(self) -> Path:
        return self.modules[-1] if self.modules else ()


def scope_of(node: ir.Node) -> Scope | None:
    """None where the file does not tell."""
    scope: Scope | None = node.meta.get(SCOPE)
    return scope


def scope_at(path: Path) -> Scope:
    """A scope in which each step of the path is a module."""
    return Scope(tuple(path[:depth] for depth in range(1, len(path) + 1)))


def note_symbols(graph: ir.Graph) -> None:
    """Keeps, by value, the symbolic sizes that torch.export proved. Inference will drop them."""
    symbols: dict[str | None, tuple[Dim, ...]] = {}
    if any(_NAME_SCOPES in node.metadata_props for node in graph):
        for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
            sizes = dims(value.shape) or ()
            if any(isinstance(size, str) for size in sizes):
                symbols[value.name] = sizes
    graph.meta["symbols"] = symbols


def assign_scopes(graph: ir.Graph) -> None:
    nodes = list(walk(graph))
    scopes = [
        _from_metadata(node) if _NAME_SCOPES in node.metadata_props else _from_name(node)
        for node in nodes
    ]
    scopes = _with_true_paths(nodes, _with_calls(nodes, scopes))
    for node, scope in zip(nodes, scopes, strict=True):
        node.meta[SCOPE] = scope
    for node in nodes:
        if is_op(node, "DynamicQuantizeLinear"):
            node.meta[SCOPE] = _of_readers(node)


def _of_readers(node: ir.Node) -> Scope | None:
    """onnxruntime's quantiser names a node after its input, and so after the module before."""
    scopes = [scope for reader in node.successors() if (scope := scope_of(reader))]
    if not scopes:
        return scope_of(node)
    modules = common_start(scope.modules for scope in scopes)
    return Scope(modules, from_torch=scopes[0].from_torch)


def _from_metadata(node: ir.Node) -> Scope | None:
    # Python lists, from the model itself to the innermost module, and then the node's own entry.
    lists = (node.metadata_props.get(key, "") for key in (_NAME_SCOPES, _CLASS_HIERARCHY))
    return _parsed_lists(*(str(text).rpartition(",")[0] for text in lists))


@lru_cache(maxsize=4096)
def _parsed_lists(paths: str, classes: str) -> Scope | None:
    names, types = (["".join(found) for found in _QUOTED.findall(t)] for t in (paths, classes))
    if names[:1] != [""]:
        return None
    types = types if len(types) == len(names) else [""] * len(names)
    modules: list[Path] = [()]
    for name in names[1:_DEEPEST]:
        path, outer = as_path(_SLICED.sub("", name).split(".")), modules[-1]
        # A path may start at one of the modules around it, as in a model that copies its layers.
        # A module that several parents share goes by its path under just one of them.
        whole = (base + path for base in modules[:-1] or [()])
        inside = next((each for each in whole if is_inside(each, outer)), None)
        own = path[-2:] if path and path[-1].isdigit() else path[-1:] or ("unnamed",)
        modules.append(inside or outer + own)
    return Scope(tuple(modules[1:]), tuple(types[1:_DEEPEST]), from_torch=True)


def _from_name(node: ir.Node) -> Scope | None:
    folder, slash, _ = INLINER_PREFIX.sub("", node.name or "").rpartition("/")
    return _parsed_folder(folder) if slash else None


@lru_cache(maxsize=4096)
def _parsed_folder(folder: str) -> Scope:
    modules: list[Path] = [()]
    previous = ""
    for part in list(filter(None, folder.split("/")))[:_DEEPEST]:
        # torch writes the children of a Sequential as /layer1/layer1.0/.
        own = as_path(part.removeprefix(f"{previous}.").split("."))
        modules += [modules[-1] + own] if own else []
        previous = part
    return Scope(tuple(modules[1:]), from_torch=folder[:1] in ("", "/"))


def _weights(node: ir.Node) -> set[ir.Value]:
    return {value for value in node.inputs if isinstance(value, Constant) and value.trainable}


def _with_calls(nodes: list[ir.Node], scopes: list[Scope | None]) -> list[Scope | None]:
    """The TorchScript exporter calls the innermost scope `relu_1` when `relu` runs again."""
    named = [each for each in scopes if each and each.modules and each.from_torch]
    outer = {path for scope in set(named) for path in scope.modules[:-1]}
    weights: dict[Path, set[ir.Value]] = {}
    for node, scope in zip(nodes, scopes, strict=True):
        if scope is not None:
            weights.setdefault(scope.path, set()).update(_weights(node))
    repeats = {}
    for scope in set(named):
        *parents, path = scope.modules
        if scope.classes or path in outer or not (found := _REPEAT.fullmatch(path[-1])):
            continue
        first = (*path[:-1], identifier(re.sub(r"^n(?=\d+$)", "", found[1])))
        if first in weights and _are_the_same(weights[path], weights[first]):
            repeats[scope] = Scope((*parents, first), call=int(found[2]), from_torch=True)
    return [repeats.get(scope, scope) if scope else None for scope in scopes]


def _are_the_same(again: set[ir.Value], first: set[ir.Value]) -> bool:
    return again <= first and bool(again) == bool(first)


def _with_true_paths(nodes: list[ir.Node], scopes: list[Scope | None]) -> list[Scope | None]:
    """Node names skip the modules that were never called, which the names of weights still show."""
    known: dict[Path, Path] = {}
    for node, scope in zip(nodes, scopes, strict=True):
        if scope is not None and scope.from_torch and not scope.classes:
            for seen, true in _aligned(scope.modules, _owner_of_weights(node)):
                known.setdefault(seen, true)
    if all(seen == true for seen, true in known.items()):
        return scopes
    corrected = {}
    for scope in filter(None, set(scopes)):
        modules: list[Path] = [()]
        for outer, path in zip(((), *scope.modules), scope.modules, strict=False):
            true, parent = known.get(path, ()), modules[-1]
            modules.append(true if is_inside(true, parent) else parent + path[len(outer) :])
        corrected[scope] = Scope(tuple(modules[1:]), scope.classes, scope.call, scope.from_torch)
    return [scope and corrected[scope] for scope in scopes]


def _owner_of_weights(node: ir.Node) -> Path:
    if node.domain == STOCK:
        return path_of_layer(node.inputs[1:3])
    names = (each.original_name for each in _weights(node) if isinstance(each, Constant))
    return max((path_of_tensor(name)[:-1] for name in names), default=())


def _aligned(modules: tuple[Path, ...], owner: Path) -> list[tuple[Path, Path]]:
    """For each module, the start of `owner` that ends in its name; nothing if one has none."""
    pairs, end = [], len(owner)
    for outer, path in reversed(list(zip(((), *modules), modules, strict=False))):
        name = path[len(outer) :]
        while end >= len(name) and owner[end - len(name) : end] != name:
            end -= 1
        if end < len(name):
            return []
        pairs.append((path, owner[:end]))
        end -= len(name)
    return pairs
