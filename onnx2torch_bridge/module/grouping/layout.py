"""What the steps of grouping share."""

import operator
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from torch import fx, nn

from ...ir_tools.naming import LONGEST, Path, identifier
from ...reading.value_types import Dim
from ..blocks import Block, Container
from ..origin import ELEMENT_TYPE


class Frame(NamedTuple):
    """One call of one of the original's modules."""

    path: Path
    call: int = 0


Stack = tuple[Frame, ...]
"""From the outermost call to the innermost. The model's own is left out."""


@dataclass(eq=False)
class Member:
    """A module or a tensor that needs a path."""

    item: Any
    leaf: str
    """Its name in its block, if nothing better is known."""
    claim: Path = ()
    """The path that it had in the original model."""
    is_state: bool = False
    """Whether it is in the state_dict, or holds something that is."""
    is_layer: bool = False
    path: Path = ()


@dataclass
class Layout:
    graph: fx.Graph
    members: dict[fx.Node, Member] = field(default_factory=dict)
    """What each call_module and get_attr node refers to."""
    stacks: dict[fx.Node, Stack] = field(default_factory=dict)
    """A node is absent where the file does not tell."""
    classes: dict[Path, str] = field(default_factory=dict)
    symbols: dict[fx.Node, tuple[Dim, ...]] = field(default_factory=dict)
    """Tensors' sizes by name. Equal names are known to mean equal sizes."""
    unused: list[Member] = field(default_factory=list)
    """Members that have their paths already, and that no node need refer to."""
    from_torch: bool = False
    keeps_order: bool = False
    """For a graph with edits, which may work in place."""


def is_host(node: Any) -> bool:
    """Whether it is arithmetic on sizes."""
    if not isinstance(node, fx.Node) or node.op != "call_function":
        return False
    return ELEMENT_TYPE in node.meta or (node.target is operator.getitem and is_host(node.args[0]))


def is_unpacking(node: fx.Node) -> bool:
    return node.target is operator.getitem and not is_host(node)


def is_work(node: fx.Node) -> bool:
    """Whether it belongs to one block. Sizes and constants go wherever they are needed."""
    return node.op.startswith("call") and not is_host(node)


@cache
def reserved_in_blocks() -> frozenset[str]:
    return frozenset({*dir(Container()), *dir(Block), *Block.__annotations__, *dir(nn.Module())})


class Folder(dict[str, "Folder | None"]):
    """The paths that are taken: children by name, where None stands for a member."""

    def __init__(self, reserved: frozenset[str], reserved_inside: frozenset[str]) -> None:
        self.reserved, self.reserved_inside = reserved, reserved_inside
        self.suffixes: Counter[str] = Counter()

    def allowed(self, path: Path) -> Path:
        inside = (f"{name}_" if name in self.reserved_inside else name for name in path[1:])
        return (self._own(path[0]), *inside) if path else ()

    def _own(self, name: str) -> str:
        return f"{name}_" if name in self.reserved else name

    def is_free(self, path: Path) -> bool:
        name = self._own(path[0])
        child = self.get(name)
        return name not in self or (child is not None and len(path) > 1 and child.is_free(path[1:]))

    def take(self, path: Path, *, as_folder: bool = False) -> Path:
        """The nearest free path."""
        name = self._own(path[0])
        if len(path) == 1:
            stem = name.rstrip("_")
            while name in self:
                self.suffixes[stem] += 1
                name = identifier(f"{stem[: LONGEST - 8]}_{self.suffixes[stem]}")
            self[name] = self._new_folder() if as_folder else None
            return (name,)
        if name not in self:
            self[name] = self._new_folder()
        child = self[name]
        if child is None:  # A layer stays exactly its stock type, so its helpers stand beside it.
            return self.take((identifier(f"{path[0]}_{path[1]}"), *path[2:]), as_folder=as_folder)
        return (name, *child.take(path[1:], as_folder=as_folder))

    def copy(self) -> "Folder":
        other = Folder(self.reserved, self.reserved_inside)
        other.suffixes.update(self.suffixes)
        other.update({name: None if each is None else each.copy() for name, each in self.items()})
        return other

    def _new_folder(self) -> "Folder":
        return Folder(self.reserved_inside, self.reserved_inside)
