"""What passes share: constants, looking at nodes, and replacing them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from typing import Any

import onnx_ir as ir
import torch

from ..errors import InvalidModelError, node_label
from ..ops import dtypes
from ..ops.base import Op
from ..ops.registry import CUSTOM, Convention, convention, find, traits
from ..reading.structure import subgraphs as subgraphs
from ..reading.tensors import Data
from ..reading.value_types import is_map

STOCK = "torch.nn"
"""The domain of recognised layers. The operator is the class, the attributes are the
constructor's keywords, and the inputs after the first are its weight, bias and statistics."""

SCOPE = "scope"
"""The key in a node's `meta` of its Scope, once `passes/scopes.py` has run."""

_IS_FLAT = "is_flat"
_SMALL = 1024


class Role(StrEnum):
    """What a constant is in the module. Where several apply, the first does."""

    PARAMETER = "parameter"
    BUFFER = "buffer"
    CONSTANT = "constant"
    """Part of the program, and so not in the state_dict."""


Move = tuple[Any, ...]
"""The name of a tensor's method that moves its elements, and plain arguments for it."""


class Constant(ir.Value):
    """A value known before running. It belongs to no graph, so every graph may use it."""

    def __init__(self, data: Data, element_type: int | None = None, name: str | None = None):
        if element_type is None:
            is_text = not isinstance(data, torch.Tensor)
            element_type = dtypes.STRING if is_text else dtypes.ELEMENT_TYPES[data.dtype]  # type: ignore[index]
        super().__init__(
            name=name, type=ir.TensorType(ir.DataType(element_type)), shape=ir.Shape(data.shape)
        )
        self.data = data
        self.element_type = element_type
        self.from_initializer = False
        self.original_name = name
        """Its name before an exporter transposed or reshaped it, where the file tells."""
        self.given_role: Role | None = None
        """Where the file or the user tells."""
        self.role_is_final = False
        """Whether the user chose it, or a module that was exported had it."""
        self.may_differ = False
        """Whether another checkpoint may have other values. If it stays a tensor, it is state."""
        self.is_state = False
        """Whether it is in the state_dict, so that no pass may build its values into the graph."""
        self.source = self
        self.moves: tuple[Move, ...] = ()
        """The constant that it was made from by `moved`, and how."""
        self.folded_from: frozenset[str] = frozenset()
        """The operators that computed it, if it is no constant of the file."""
        self.mapped = False
        """Whether the module keeps `data` as it is, in place of a contiguous copy."""
        self.may_be_weight = False
        """Whether it counts as a weight if a layer takes it, whatever its size."""
        self.trainable = False

    @property
    def tensor(self) -> torch.Tensor:
        if not isinstance(self.data, torch.Tensor):
            raise InvalidModelError(f"The constant {self.name!r} holds strings, not numbers.")
        return self.data

    def moved(self, *moves: Move) -> "Constant":
        """The same weight in another layout, or a part of it. Use it in place of this one."""
        other = Constant(apply_moves(self.tensor, moves), self.element_type, self.name)
        for name in _KEPT_WHEN_MOVED:
            setattr(other, name, getattr(self, name))
        other.moves = (*self.moves, *moves)
        return other


_KEPT_WHEN_MOVED = (
    *("from_initializer", "original_name", "given_role", "role_is_final", "may_differ"),
    *("is_state", "source", "mapped", "may_be_weight", "trainable", "folded_from"),
)


def apply_moves(tensor: torch.Tensor, moves: Iterable[Move]) -> torch.Tensor:
    for method, *arguments in moves:
        tensor = getattr(tensor, method)(*arguments)
    return tensor


def literal(value: ir.Value | None) -> Any:
    """A small constant that is not state, as a number or nested lists; else None."""
    if not isinstance(value, Constant) or value.is_state:
        return None
    data = value.data
    if not isinstance(data, torch.Tensor) or data.is_meta or data.numel() > _SMALL:
        return None
    return data.tolist()


def rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def element_type(value: ir.Value | None) -> int:
    """0 when it is not known."""
    if value is None or value.type is None or is_map(value.type):
        return 0
    return int(value.type.dtype or 0)


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def set_attribute(node: ir.Node, name: str, value: Any) -> None:
    node.attributes[name] = make_attribute(name, value)


def make_attribute(name: str, value: Any) -> ir.Attr:
    # onnx-ir's own test for lists is slow, and refuses an empty one.
    if isinstance(value, tuple | list) and all(isinstance(item, int) for item in value):
        return ir.AttrInt64s(name, value)
    if type(value) is int:
        return ir.AttrInt64(name, value)
    return ir.convenience.convert_attribute(name, value)


def is_custom(node: ir.Node) -> bool:
    return (node.domain, node.op_type) in CUSTOM


def is_op(node: ir.Node | None, *op_types: str, domain: str = "") -> bool:
    """False for an operator that the user has overridden: no pass may assume what it does."""
    if node is None or node.op_type not in op_types or node.domain != domain:
        return False
    return not is_custom(node)


def traits_of(node: ir.Node) -> type[Op]:
    return traits(node.domain, node.op_type)


def moved_inputs(node: ir.Node) -> Sequence[ir.Value | None]:
    """The inputs whose elements an operator that only moves elements takes."""
    takes = convention_of(node)
    return node.inputs if takes and takes.variadic else node.inputs[:1]


def convention_of(node: ir.Node) -> Convention | None:
    cls: Any = find(node.domain, node.op_type)
    return None if cls is None else convention(cls)


def source_op_type(node: ir.Node) -> str:
    """The operator that the file has, where a pass has put another in its place."""
    op_type: str = node.meta.get("op_type", node.op_type)
    return op_type


def label(node: ir.Node) -> str:
    output = next((value.name for value in node.outputs if value.name), "")
    return node_label(node.name or "", source_op_type(node), output)


def walk(graph: ir.Graph, *, backwards: bool = False) -> Iterator[ir.Node]:
    """All nodes, subgraphs included, with producers first, or with `backwards` consumers first.

    The caller may replace or remove the node that it was given, and nodes before it.
    """
    nodes = reversed(graph) if backwards else iter(graph)
    return nodes if graph.meta.get(_IS_FLAT) else _with_subgraphs(nodes, backwards)


def _with_subgraphs(nodes: Iterator[ir.Node], backwards: bool) -> Iterator[ir.Node]:
    for node in nodes:
        if backwards:
            yield node
        if node.graph is not None:
            for subgraph in subgraphs(node):
                yield from walk(subgraph, backwards=backwards)
        if not backwards:
            yield node


def note_if_flat(graph: ir.Graph) -> None:
    """Spares `walk` its search for subgraphs. No pass may add the graph's first one after this."""
    graph.meta[_IS_FLAT] = not any(map(subgraphs, graph))


def graphs(graph: ir.Graph) -> list[ir.Graph]:
    if graph.meta.get(_IS_FLAT):
        return [graph]
    return [graph, *(subgraph for node in walk(graph) for subgraph in subgraphs(node))]


def remove(node: ir.Node) -> None:
    """Takes out a node whose outputs have no uses, and frees what it used."""
    inner = [inside for subgraph in subgraphs(node) for inside in walk(subgraph)]
    for user in (node, *inner):
        for index in range(len(user.inputs)):
            user.replace_input_with(index, None)
    assert node.graph is not None
    node.graph.remove(node)


Operand = ir.Value | int | Sequence[int] | None
"""Plain ints stand for int64 constants."""


def as_value(operand: Operand) -> ir.Value | None:
    if operand is None or isinstance(operand, ir.Value):
        return operand
    return Constant(torch.tensor(operand, dtype=torch.int64))


def set_input(node: ir.Node, index: int, operand: Operand) -> None:
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, as_value(operand))


class NodeMaker(ABC):
    """Builds nodes at the newest opset."""

    def add(self, op_type: str, *inputs: Operand, domain: str = "", **attributes: Any) -> ir.Value:
        return self.add_node(op_type, inputs, attributes, domain=domain).outputs[0]

    def add_node(
        self,
        op_type: str,
        inputs: Sequence[Operand],
        attributes: dict[str, Any],
        *,
        domain: str = "",
        outputs: int = 1,
        ready: Iterable[ir.Attr] = (),
    ) -> ir.Node:
        """Attributes that are None are left out. `ready` ones are taken as they are."""
        made = [make_attribute(k, v) for k, v in attributes.items() if v is not None]
        node = ir.Node(domain, op_type, map(as_value, inputs), [*made, *ready], num_outputs=outputs)
        self._place(node)
        for value in node.outputs:
            value.name = None  # The graph has made up names, which would pass for the file's.
        return node

    @abstractmethod
    def _place(self, node: ir.Node) -> None:
        """Puts the node in a graph, and names it."""


class Rewrite(NodeMaker):
    """Builds nodes in front of an old one. They inherit its name."""

    def __init__(self, node: ir.Node) -> None:
        self.node = node

    def _place(self, node: ir.Node) -> None:
        self.node.prepend(node)
        node.name = self.node.name
        node.metadata_props.update(self.node.metadata_props)
        node.meta["op_type"] = source_op_type(self.node)
        node.meta[SCOPE] = self.node.meta.get(SCOPE)

    def replace(self, *values: ir.Value) -> None:
        """Puts `values` in place of the old node's outputs, and removes it."""
        for old, new in zip(self.node.outputs, values, strict=False):
            if new.name is None:
                new.name = old.name
            if new.type is None:
                new.type, new.shape = old.type, old.shape
            old.replace_all_uses_with(new)
        remove(self.node)
