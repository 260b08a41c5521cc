"""Translates a prepared graph, node for node, into an fx graph and the modules that it calls."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import onnx_ir as ir
import torch
from torch import fx, nn

from ..errors import InvalidModelError
from ..ir_tools import naming
from ..ir_tools.cleanup import is_result
from ..ir_tools.editing import (
    STOCK,
    Constant,
    convention_of,
    element_type,
    is_op,
    label,
    source_op_type,
    subgraphs,
    walk,
)
from ..ir_tools.wrappers import build_wrapper, given_inputs, in_slot, wants_host
from ..module import format_1
from ..module.casting import mark_float32
from ..module.converted import ConvertedModule, Subgraph, reserved_names
from ..module.grouping.grouping import group
from ..module.grouping.layout import Frame, Layout, Member, Stack
from ..module.origin import ELEMENT_TYPE, INPUT, ORIGIN, ModelInfo, Origin
from ..ops import dtypes
from ..ops.base import Slot
from ..ops.host import ToHost, ToTensor
from ..ops.ml.tables import Tabled
from ..ops.registry import find
from ..passes.defaults import optional_input
from ..passes.folding import is_quantised
from ..passes.layers.recognition import CLAIM
from ..passes.pipeline import refine
from ..passes.scopes import Scope, scope_of
from ..reading.signature import Signature
from .host.emitter import HostEmitter, wanted_on_host
from .host.values import Host, HostArray, HostTuple, constant_on_host
from .weights import Weights, held_by_layer, is_recurrent

Graph = TypeVar("Graph", bound=Subgraph)


def lower(model: ir.Model, signature: Signature, device: torch.device) -> ConvertedModule:
    notes = format_1.Notes(model.graph)
    refine(model.graph)
    builder = _Builder(Weights(device), wanted_on_host(model.graph))
    builder.symbols = model.graph.meta["symbols"]
    for value, entry in zip(model.graph.inputs, signature.inputs.items(), strict=True):
        builder.values[value] = placeholder = builder.placeholder(entry[0])
        placeholder.meta[INPUT] = entry
        builder.note_symbols(value)
    for node in model.graph:
        if optional := optional_input(node):
            builder.given[node] = placeholder = builder.placeholder(optional[0])
            placeholder.args = (None,)
            placeholder.meta[INPUT] = optional
    results = builder.run(model.graph)
    module = builder.finish(ConvertedModule, results[0] if len(results) == 1 else tuple(results))
    module.signature = signature
    module._format_1 = notes.finish(module, builder.weights.origins)
    module.onnx_info = ModelInfo.of(model)
    if _is_mostly_16_bit(module, signature):
        module._mixes_precision = True
        mark_float32(module)
    return module.eval()


def _is_mostly_16_bit(module: nn.Module, signature: Signature) -> bool:
    """By its largest weight, or else its inputs. Such a file's float32 parts are deliberate."""
    largest = max(module.parameters(), key=torch.numel, default=None)
    if largest is not None:
        return largest.itemsize == 2
    types = (getattr(kind, "element_type", 0) for kind in signature.inputs.values())
    return not {dtypes.FLOAT16, dtypes.BFLOAT16}.isdisjoint(types)


class _Builder:
    """Builds one graph. Subgraphs get builders of their own."""

    def __init__(self, weights: Weights, wanted: set[ir.Value]) -> None:
        self.weights = weights
        self.wanted = wanted
        self.graph = fx.Graph()
        self.host = HostEmitter(self.graph, wanted)
        self.values: dict[ir.Value, fx.Node | Host] = {}
        self.given: dict[ir.Node, fx.Node] = {}
        """The placeholder of each optional input, by its Default node."""
        self.layout = Layout(self.graph)
        self.symbols: dict[str | None, Any] = {}
        self._end = self.graph.output(None)
        self.graph.inserting_before(self._end)
        self._stacks: dict[int, Stack] = {}
        self._layers: dict[tuple[Any, ...], dict[naming.Path, Member]] = {}
        self._crossings: dict[tuple[ir.Value, Slot], fx.Node] = {}

    def placeholder(self, name: str | None) -> fx.Node:
        node = self.graph.placeholder(naming.variable(name or "value"))
        node.target = node.name  # fx has made the name unique.
        return node

    def run(self, graph: ir.Graph, host_results: int = 0) -> list[Any]:
        """Adds the graph's nodes. Its first `host_results` outputs are given as numbers."""
        for node in graph:
            if not is_result(node):
                last = self._end.prev
                self._add(node)
                self._note_scope(node, last)
        results = []
        for index, output in enumerate(graph.outputs):
            result = output.producer()
            assert result is not None
            value = result.inputs[0]
            slot = Slot.SCALAR if index < host_results else Slot.TENSOR
            results.append(self._argument(value, slot, result))
        return results

    def _note_scope(self, node: ir.Node, last: fx.Node) -> None:
        """For the fx nodes after `last`, which are all that the node became."""
        if (scope := scope_of(node)) is not None:
            stack = self._stacks.get(id(scope)) or self._stack_of(scope)
            made = self._end.prev
            while made is not last:
                if made.op != "get_attr":
                    self.layout.stacks[made] = stack
                made = made.prev
        for value in node.outputs if self.symbols else ():
            self.note_symbols(value)

    def _stack_of(self, scope: Scope) -> Stack:
        self.layout.classes.update(zip(scope.modules, scope.classes, strict=False))
        self.layout.from_torch |= scope.from_torch
        stack = (*map(Frame, scope.modules[:-1]), Frame(scope.path, scope.call))
        return self._stacks.setdefault(id(scope), stack if scope.modules else ())

    def note_symbols(self, value: ir.Value) -> None:
        if value.name in self.symbols and isinstance(made := self.values[value], fx.Node):
            self.layout.symbols[made] = self.symbols[value.name]

    def finish(self, cls: type[Graph], result: Any) -> Graph:
        self._end.args = (result,)
        self.host.remove_unused()
        module = cls()
        group(self.layout, module, reserved_names())
        return module

    def _add(self, node: ir.Node) -> None:
        results: Sequence[fx.Node | Host] | None
        if is_op(node, "Shape", "Size"):
            source = node.inputs[0]
            assert source is not None
            measured = self.values.get(source) or self._argument(source, Slot.TENSOR, node)
            results = [self.host.measure(node, measured)]
        else:
            results = self._on_host(node) or self._on_tensors(node)
        self.values.update(zip(node.outputs, results, strict=True))

    def _on_host(self, node: ir.Node) -> list[Host] | None:
        if not self.host.can_run(node):
            return None
        inputs = given_inputs(node)
        kinds = [self.values.get(value) for value in inputs if value]
        if any(isinstance(kind, fx.Node) for kind in kinds) or not any(kinds):
            return None
        operands = [self._host_value(value) if value else None for value in inputs]
        return self.host.run(node, operands) if operands.count(None) == inputs.count(None) else None

    def _host_value(self, value: ir.Value) -> Host | None:
        found = constant_on_host(value) if isinstance(value, Constant) else self.values[value]
        return None if isinstance(found, fx.Node) else found

    def _on_tensors(self, node: ir.Node) -> Sequence[fx.Node | Host]:
        call = self._call_layer(node) if node.domain == STOCK else self._call_wrapper(node)
        if kind := getattr(find(node.domain, node.op_type), "host_result", 0):
            call.meta[ELEMENT_TYPE] = kind
            return [HostArray.of([call], kind, ())]
        if is_recurrent(node):
            return self._recurrent_results(node, call)
        count = len(node.outputs)
        return [call] if count == 1 else [self._item(call, index) for index in range(count)]

    def _item(self, results: fx.Node, index: int) -> fx.Node:
        item = self.graph.call_function(operator.getitem, (results, index))
        item.meta[ORIGIN] = results.meta[ORIGIN]
        return item

    def _recurrent_results(self, node: ir.Node, call: fx.Node) -> list[fx.Node]:
        """The call itself stands for those that nothing reads. nn.LSTM's states are a pair."""
        # They are nested and in torch's layout, so the file's names do not line up with them.
        call.meta[ORIGIN] = replace(call.meta[ORIGIN], outputs=())
        is_read, *are_read = (bool(value.uses()) for value in node.outputs)
        steps = self._item(call, 0) if is_read else call
        last = self._item(call, 1) if any(are_read) else call
        if len(are_read) == 1:
            return [steps, last]
        return [steps, *(self._item(last, i) if read else call for i, read in enumerate(are_read))]

    def _call_wrapper(self, node: ir.Node) -> fx.Node:
        captured = _captured_values(node)
        branches: dict[str, nn.Module] = {
            name: self._subgraph(node, given.value, captured)
            for name, given in node.attributes.items()
            if given.type == ir.AttributeType.GRAPH
        }
        extra = [argument for value in captured for argument in _nodes_of(self.values[value])]
        wrapper = build_wrapper(node, branches, len(extra))
        extra += [self.given[node]] if node in self.given else []
        if (
            next(wrapper.buffers(), None) is not None
            or next(wrapper.parameters(), None) is not None
        ):
            wrapper.to(self.weights.device)
        takes = convention_of(node)
        assert takes is not None
        inputs = given_inputs(node)
        inputs += [None] * (takes.required_inputs - len(inputs))
        arguments = [self._argument(value, takes.slot(i), node) for i, value in enumerate(inputs)]
        return self._call(wrapper, [*arguments, *extra], node, naming.leaf_name(node.op_type))

    def _call_layer(self, node: ir.Node) -> fx.Node:
        held, scope = held_by_layer(node), scope_of(node)
        given = filter(None, node.inputs[: len(node.inputs) - len(held)])
        x, *states = (self._argument(value, Slot.TENSOR, node) for value in given)
        member = Member(None, naming.leaf_name(node.op_type))
        if held:
            # The same weights in the same kind of layer are one layer, called again.
            key = (node.op_type, *held, *(repr(a.value) for a in node.attributes.values()))
            homes = self._layers.setdefault(key, {})
            member.item = next((each.item for each in homes.values()), None)
            member.claim = node.meta[CLAIM] if CLAIM in node.meta else _claim_of_layer(node)
            member.is_state = member.is_layer = True
            # Each of the original's modules that held it holds it here.
            member = homes.setdefault(scope.path if scope and scope.from_torch else (), member)
        if member.item is None:
            member.item = self.weights.layer(node)
        arguments = [x, tuple(states)] if len(states) > 1 else [x, *states]
        return self._node("call_module", arguments, node, member)

    def _node(
        self, kind: str, arguments: Sequence[Any], source: ir.Node, member: Member
    ) -> fx.Node:
        # Paths are chosen once all members are known.
        node = self.graph.create_node(kind, "unplaced", tuple(arguments))
        node.meta[ORIGIN] = Origin.of(source)
        self.layout.members[node] = member
        return node

    def _call(self, module: nn.Module, arguments: list[Any], source: ir.Node, leaf: str) -> fx.Node:
        member = Member(module, leaf, is_state=_holds_state(module))
        return self._node("call_module", arguments, source, member)

    def _argument(self, value: ir.Value | None, slot: Slot, user: ir.Node) -> Any:
        """The value in the form that the slot takes, crossing between host and device if needed."""
        if value is None:
            return None
        found = value if isinstance(value, Constant) else self.values[value]
        is_learned = isinstance(found, Constant) and found.trainable
        if slot is Slot.INDEX and (is_learned or element_type(value) == dtypes.STRING):
            slot = Slot.TENSOR
        try:
            if isinstance(found, Constant) and wants_host(slot, len(found.data.shape)):
                return in_slot(found.tensor.reshape(-1).tolist(), found.tensor.ndim, slot)
            if isinstance(found, HostArray) and wants_host(slot, found.items.ndim):
                return in_slot(list(found.items.flat), found.items.ndim, slot)
        except ValueError as error:
            raise InvalidModelError(f"In {label(user)}, {error}.") from error
        if isinstance(found, HostTuple) and wants_host(slot):
            if slot is not Slot.SCALAR:
                return found.node
            return self.graph.call_function(operator.getitem, (found.node, 0))
        if isinstance(found, fx.Node) and not wants_host(slot):
            return found
        key = (value, slot if isinstance(found, fx.Node) else Slot.TENSOR)
        if key not in self._crossings:
            if isinstance(found, fx.Node):
                self._crossings[key] = self._read_back(value, slot, user)
            else:
                self._crossings[key] = self._placed(found, user)
        return self._crossings[key]

    def _read_back(self, value: ir.Value, slot: Slot, user: ir.Node) -> fx.Node:
        rank, source = {Slot.SCALAR: 0, Slot.VECTOR: 1}.get(slot), value.producer()
        if source is not None and source in self.given:
            numbers = _default_numbers(source.inputs[0])
            if numbers is not None and (rank != 0 or len(numbers) == 1):
                arguments = [self.values[value], self.given[source]]
                return self._call(ToHost(rank=rank, default=numbers), arguments, user, "to_host")
        return self._call(ToHost(rank=rank), [self.values[value]], user, "to_host")

    def _placed(self, found: Constant | Host, user: ir.Node) -> fx.Node:
        if isinstance(found, HostArray) and found.is_literal:
            found = Constant(found.tensor())
        if isinstance(found, Constant):
            return self._fetch(found, user)
        numbers = found.node if isinstance(found, HostTuple) else _nested(found.items.tolist())
        writer = ToTensor(element_type=found.element_type).to(self.weights.device)
        return self._call(writer, [numbers], user, "to_tensor")

    def _fetch(self, constant: Constant, user: ir.Node) -> fx.Node:
        is_state = _is_state(constant)
        path = naming.path_of_tensor(constant.original_name)
        member = Member(
            self.weights.stored(constant),
            "weight" if constant.trainable else "constant",
            claim=path if is_state or (constant.from_initializer and len(path) > 1) else (),
            is_state=is_state,
        )
        node = self._node("get_attr", (), user, member)
        node.meta[ELEMENT_TYPE] = constant.element_type
        return node

    def _subgraph(self, node: ir.Node, graph: ir.Graph, captured: list[ir.Value]) -> Subgraph:
        """It takes its own inputs and then the outer values, and returns a tuple."""
        inner = _Builder(self.weights, self.wanted)
        # A loop's counter and condition stay on the host.
        counters = (dtypes.INT64, dtypes.BOOL) if is_op(node, "Loop") else ()
        for index, value in enumerate(graph.inputs):
            inner.values[value] = placeholder = inner.placeholder(value.name)
            if index < len(counters):
                placeholder.meta[ELEMENT_TYPE] = counters[index]
                shape = (1,) if value.meta.get("declared_rank") == 1 else ()
                inner.values[value] = HostArray.of([placeholder], counters[index], shape)
        for value in captured:
            outer = self.values[value]
            stand_ins = {each: inner.placeholder(value.name) for each in _nodes_of(outer)}
            if not isinstance(outer, fx.Node):
                for stand_in in stand_ins.values():
                    stand_in.meta[ELEMENT_TYPE] = outer.element_type
            inner.values[value] = _with_nodes(outer, stand_ins)
        return inner.finish(Subgraph, tuple(inner.run(graph, host_results=len(counters) // 2)))


def _holds_state(module: nn.Module) -> bool:
    if isinstance(module, Tabled) or module._parameters:
        return True
    is_persistent = not module._non_persistent_buffers_set.issuperset(module._buffers)
    return is_persistent or any(map(_holds_state, module.children()))


def _claim_of_layer(node: ir.Node) -> naming.Path:
    """onnxruntime-genai ends the path with the operator, as in `qkv_proj.MatMul.weight`."""
    claim = naming.path_of_layer(node.inputs[1:3])
    return claim[:-1] if claim[1:][-1:] == (source_op_type(node),) else claim


def _captured_values(node: ir.Node) -> list[ir.Value]:
    """The outer values, constants aside, that the node's subgraphs read."""
    inside: set[ir.Value] = set()
    used: dict[ir.Value, None] = {}
    for graph in subgraphs(node):
        inside.update(graph.inputs)
        for inner in walk(graph):
            inside.update(inner.outputs, *(nested.inputs for nested in subgraphs(inner)))
            used.update((v, None) for v in inner.inputs if v and not isinstance(v, Constant))
    return [value for value in used if value not in inside]


def _nodes_of(found: fx.Node | Host) -> list[fx.Node]:
    if isinstance(found, HostArray):
        return list(dict.fromkeys(item for item in found.items.flat if isinstance(item, fx.Node)))
    return [found if isinstance(found, fx.Node) else found.node]


def _with_nodes(found: fx.Node | Host, nodes: dict[fx.Node, fx.Node]) -> fx.Node | Host:
    if isinstance(found, HostArray):
        items = (nodes.get(item, item) for item in found.items.flat)
        return HostArray.of(items, found.element_type, found.items.shape)
    if isinstance(found, HostTuple):
        return HostTuple(nodes[found.node], found.element_type)
    return nodes[found]


def _nested(items: Any) -> Any:
    return tuple(map(_nested, items)) if isinstance(items, list) else items


def _default_numbers(default: ir.Value | None) -> tuple[int, ...] | None:
    """None unless they are integers that no state_dict can replace."""
    if isinstance(default, Constant) and element_type(default) == dtypes.INT64:
        return None if _is_state(default) else tuple(default.tensor.reshape(-1).tolist())
    return None


def _is_state(constant: Constant) -> bool:
    if constant.is_state or constant.may_differ or is_quantised(constant):
        return True
    return any(
        (takes := convention_of(user)) is not None and takes.slot(index) is Slot.FIXED
        for user, index in constant.uses()
    )
