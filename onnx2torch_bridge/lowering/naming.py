"""Turns the names in a file into module paths and Python identifiers.

fx pastes these into code that it runs, so nothing from a file gets there but through `identifier`.
"""

import builtins
import keyword
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import onnx_ir as ir
from torch import Tensor, fx, nn

from ..ir_tools.editing import Constant
from ..module.scope import Scope

Path = tuple[str, ...]

_DEEPEST = 24
_LONGEST = 64
_WEIGHT_SUFFIXES = {"weight", "bias", "w_0", "b_0", "gamma", "beta", "kernel"}
_INLINER_PREFIX = re.compile(r"^.*__Inline_\d+__")
_USER_GIVEN = re.compile(r"[A-Za-z_]\w*(\.\w+)*", re.ASCII)
# Names that fx's generated code relies on.
_TAKEN_IN_CODE = {*dir(builtins), "self", "torch", "inf", "nan", "device", "pytree", "fx_pytree"}


@lru_cache(maxsize=8192)
def identifier(text: str) -> str:
    """A safe attribute name: ASCII, not a keyword, not private. A number stays a number."""
    name = re.sub(r"[^A-Za-z0-9_]+", "_", text[:_LONGEST]).strip("_") or "unnamed"
    if name.isdigit():
        return str(int(name))
    if name[0].isdigit():
        return f"n{name}"
    return f"{name}_" if keyword.iskeyword(name) else name


def variable(text: str) -> str:
    name = identifier(text)
    if name.isdigit():
        return f"x{name}"
    return f"{name}_" if name in _TAKEN_IN_CODE else name


@lru_cache(maxsize=1024)
def snake_case(name: str) -> str:
    for word in ("ReLU", "GLU", "MatMul", "NaN", "ND"):
        name = name.replace(word, word.capitalize())
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def scope_of(node: ir.Node) -> Path:
    """The path of the module that the node was exported from, as far as the file tells."""
    if scopes := node.metadata_props.get("pkg.torch.onnx.name_scopes"):
        # A Python list, from the outermost module to the innermost, and then the node's own name.
        modules = re.findall(r"'([^']*)'", scopes)[:-1]
        return _path(modules[-1].split(".")) if modules else ()
    parts = [part for part in _INLINER_PREFIX.sub("", node.name or "").split("/")[:-1] if part]
    # torch writes the children of a Sequential as /layer1/layer1.0/.
    kept = [a for a, b in zip(parts, [*parts[1:], ""], strict=False) if not b.startswith(a + ".")]
    return _path(".".join(kept).split("."))


def _path(parts: Sequence[str]) -> Path:
    return tuple(identifier(part) for part in parts[:_DEEPEST] if part)


def path_of_tensor(name: str | None) -> Path:
    """Empty where an exporter made the name up, as with "onnx::MatMul_787" or "42"."""
    name = _INLINER_PREFIX.sub("", name or "")
    is_given = _USER_GIVEN.fullmatch(name) or re.fullmatch(r"\d+(\.\w+)+", name, re.ASCII)
    return _path(name.split(".")) if is_given and not re.fullmatch(r"val_\d+", name) else ()


def path_of_layer(weights: Sequence[ir.Value | None]) -> Path:
    for weight in weights:
        path = path_of_tensor(weight.original_name) if isinstance(weight, Constant) else ()
        if len(path) > 1 and path[-1] in _WEIGHT_SUFFIXES:
            return path[:-1]
    return ()


@dataclass(eq=False)
class Member:
    """A module or a tensor that needs a path, and the nodes that refer to it."""

    item: object
    scope: Path
    leaf: str
    """Its name inside `scope`, if nothing better is known."""
    nodes: list[fx.Node]
    claim: Path = ()
    """The path that it had in the original model."""
    is_layer: bool = False
    persistent: bool = False
    path: Path = ()


class _Folder(dict[str, "_Folder | None"]):
    """Children by name; None stands for a member."""

    def __init__(self, reserved: Collection[str]) -> None:
        self.reserved = reserved
        self.suffixes: Counter[str] = Counter()

    def allowed(self, name: str) -> str:
        return f"{name}_" if name in self.reserved else name

    def is_free(self, path: Path) -> bool:
        name = self.allowed(path[0])
        child = self.get(name)
        return name not in self or (child is not None and len(path) > 1 and child.is_free(path[1:]))

    def take(self, path: Path) -> Path:
        """The nearest free path."""
        name = self.allowed(path[0])
        if len(path) == 1:
            stem = name.rstrip("_")
            while name in self:
                self.suffixes[stem] += 1
                name = identifier(f"{stem[: _LONGEST - 8]}_{self.suffixes[stem]}")
            self[name] = None
            return (name,)
        if name not in self:
            self[name] = _Folder(_reserved_in_scopes())
        child = self[name]
        if child is None:  # A layer stays exactly its stock type, so its helpers stand beside it.
            return self.take((identifier(f"{path[0]}_{path[1]}"), *path[2:]))
        return (name, *child.take(path[1:]))


@cache
def _reserved_in_scopes() -> frozenset[str]:
    return frozenset(dir(Scope()))


def attach(root: nn.Module, members: Sequence[Member], reserved: Collection[str]) -> None:
    """Gives each member a path under `root`, and points its nodes there."""
    _choose_paths(members, _Folder(reserved))
    for member in members:
        *folders, name = member.path
        owner = root
        for folder in folders:
            if folder not in owner._modules:
                owner.add_module(folder, Scope(root._watched))  # type: ignore[arg-type]
            owner = getattr(owner, folder)
        if isinstance(member.item, Tensor) and not isinstance(member.item, nn.Parameter):
            owner.register_buffer(name, member.item, persistent=member.persistent)
        else:
            setattr(owner, name, member.item)
        for node in member.nodes:
            node.target = ".".join(member.path)
            node._rename(variable("_".join(member.path[-2:]) if name.isdigit() else name))


def _choose_paths(members: Sequence[Member], root: _Folder) -> None:
    modules = [member for member in members if isinstance(member.item, nn.Module)]
    layers_in = Counter(member.scope for member in modules if member.is_layer)
    modules_in = Counter(member.scope for member in modules)
    outer = {scope[:depth] for scope in modules_in for depth in range(len(scope))}
    # Tied layers share a weight's name, and so its claim. The others go by their own scopes.
    owned = {member.claim for member in modules if member.claim == member.scope}
    for member in sorted(members, key=lambda member: not member.is_layer):
        is_borrowed = member.claim in owned and member.scope not in ((), member.claim)
        if member.claim and not is_borrowed:
            member.path = root.take(member.claim)
    # A scope that holds just one layer, or one operator, was that module in the original.
    for member in sorted(modules, key=lambda member: not member.is_layer):
        scope = member.scope
        is_alone = (layers_in if member.is_layer else modules_in)[scope] == 1
        if not member.path and scope and is_alone and scope not in outer and root.is_free(scope):
            member.path = root.take(scope)
    for member in members:
        if not member.path:
            member.path = root.take((*member.scope, identifier(member.leaf)))
