"""Runs a module on its example inputs, and writes each converted part that is called.

Wherever a value passes from the user's code to a part, the part's graph gets an input: the value is
*sent*. Wherever one passes the other way, it gets an output: the value is *received*. The user's
code includes whatever was put into a part and cannot write itself.
"""

from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from ..errors import RUN_FAILURES, ExportError, blame_node
from ..ir_tools.editing import rank
from ..module.converted import ConvertedModule
from ..module.hooks import has_forward_hooks
from ..module.inlining import forward_graph
from ..module.origin import ORIGIN
from ..ops import dtypes
from ..ops.base import BRIDGE
from ..reading.value_types import Dim, TensorType, dims, ir_value
from .emitter import NeedsTracing, Tensors
from .graph_writer import GraphWriter
from .host_arithmetic import Number, as_tensor
from .models import declared_inputs, settle
from .parts import Part, Parts

NUMBER_TYPES: dict[Any, torch.dtype] = {
    **dict.fromkeys((bool, torch.SymBool), torch.bool),
    **dict.fromkeys((int, torch.SymInt), torch.int64),
    **dict.fromkeys((float, torch.SymFloat), torch.float32),
}


@dataclass(eq=False)
class Sent:
    value: ir.Value
    shape: tuple[int, ...]
    """In the example."""
    declared: tuple[Dim, ...] = ()
    """The sizes in the signature, for a converted model's input."""


@dataclass(eq=False)
class Received:
    value: ir.Value
    example: Tensor
    label: str
    is_size: bool
    """Whether it is a number on the host, which passes as the length of a tensor."""
    declared: tuple[Dim, ...] = ()
    """The sizes in the signature, for a converted model's output."""
    sizes: tuple[Dim, ...] = ()
    """As inferred: a number, the symbol of a size that was sent, or None."""


@dataclass
class Handover:
    """A node that the user's code computes, or the output node."""

    node: fx.Node
    operands: dict[fx.Node, Any]
    """Each with a Received in place of every tensor and size."""
    overwritten: list[fx.Node] = field(default_factory=list)
    """The operands that it changes in place."""


@dataclass
class Call:
    part: Part
    graph: ir.Graph
    runner: fx.Interpreter
    sent: list[Sent] = field(default_factory=list)
    received: list[Received] = field(default_factory=list)
    foreign: list[Handover] = field(default_factory=list)
    result: Handover | None = None
    ends: list[Any] = field(default_factory=list)
    """A converted model's arguments and results in the example."""
    reads_data: bool = False
    """Whether a size may depend on values."""


class Recording:
    def __init__(self, root: nn.Module, parts: Parts, opset: int) -> None:
        self.parts, self.opset = parts, opset
        self.tensors = Tensors(root)
        self.events: list[tuple[Part, Call | None]] = []
        """The calls, in the order in which they began. None is for one that has to be traced."""

    @property
    def calls(self) -> list[Call]:
        return [call for _, call in self.events if call]

    @property
    def received(self) -> list[Received]:
        return [each for call in self.calls for each in call.received]

    def run(self, module: nn.Module, args: tuple[Any, ...]) -> Any:
        with self.parts.handled_by(self.record):
            return module(*args)

    def run_as_whole(self, part: Part, args: tuple[Any, ...]) -> None:
        """For a converted model, which then keeps its interface. Raises NeedsTracing."""
        _Recorder(self, part, part.arguments(args, {}), is_whole=True).record()

    def record(self, part: Part, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        start = len(self.events)
        try:
            with self.parts.handled_by(None):
                return _Recorder(self, part, part.arguments(args, kwargs), is_whole=False).record()
        except NeedsTracing:
            self.events[start:] = [(part, None)]
        return part.forward(*args, **kwargs)


class _Recorder(fx.Interpreter):
    """Writes each node of a part as it runs it."""

    def __init__(self, recording: Recording, part: Part, args: list[Any], *, is_whole: bool):
        graph = forward_graph(part.module, len(args), part.meta)
        super().__init__(part.module, graph=graph)
        self.extra_traceback = False
        self.recording, self.part, self.args, self.is_whole = recording, part, args, is_whole
        self.writer = GraphWriter(part.module, recording.tensors.within(part.model))
        self.call = Call(part, self.writer.out.graph, fx.Interpreter(part.module, graph=graph))

    def record(self) -> Any:
        module, call = self.part.module, self.call
        self.recording.events.append((self.part, call))
        placeholders = self.graph.find_nodes(op="placeholder")
        self.writer.made.update(zip(placeholders, self._inputs(), strict=True))
        result = self.run(*self.args)
        opsets = self.part.model.onnx_info.opsets if self.part.model else {}
        opsets = {**opsets, "": self.recording.opset}
        settle(call.graph, self.writer.out.tensors, opsets, follow_sizes=True)
        for each in call.received:
            each.sizes = _inferred_sizes(each)
        if call.result and isinstance(module, ConvertedModule):
            self._note_declared_results(module, call.result)
            call.ends = pytree.tree_leaves((self.args, result))
        return result

    def _inputs(self) -> list[Any]:
        module = self.part.module
        if not isinstance(module, ConvertedModule):
            return [self._send_all(each) for each in self.args]
        declared = declared_inputs(module)
        if self.is_whole:
            self.call.graph.inputs.extend(declared)
            return declared
        return [self._send_input(*pair) for pair in zip(self.args, declared, strict=True)]

    def _send_input(self, given: Any, declared: ir.Value) -> Any:
        if given is None:
            return None
        if isinstance(given, list) and given:
            return self.writer.out.add("SequenceConstruct", *self._send_all(given))
        if not isinstance(given, Tensor):
            raise NeedsTracing(f"the input {declared.name!r} is no tensor")
        value = self._send(given, dims(declared.shape) or ())
        if declared.dtype in (None, value.dtype):
            return value
        return self.writer.out.add("Cast", value, to=int(declared.dtype))

    def _send_all(self, given: Any) -> Any:
        return pytree.tree_map_only((Tensor, *NUMBER_TYPES), self._send, plain_sizes(given))

    def _send(self, given: Any, declared: tuple[Dim, ...] = ()) -> Any:
        is_number = not isinstance(given, Tensor)
        dtype, shape = (NUMBER_TYPES[type(given)], ()) if is_number else (given.dtype, given.shape)
        name, kind = f"sent_{len(self.call.sent)}", dtypes.ELEMENT_TYPES[dtype]
        sizes = [
            size if isinstance(size, int) else f"{name}_{axis}"
            for axis, size in enumerate(declared or [None] * len(shape))
        ]
        value = ir_value(name, TensorType(kind, tuple(sizes)))
        self.call.graph.inputs.append(value)
        self.call.sent.append(Sent(value, tuple(shape), declared))
        return Number(value, kind) if is_number else value

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        return super().call_module(target, args, kwargs) if target else self.part.forward(*args)

    def run_node(self, n: fx.Node) -> Any:
        if n.op == "output" and self.is_whole:
            self.writer.write_results(n)
        elif n.op == "output":
            self.call.result = self._hand_over(n, f"a result of {self._label()}")
        elif n.op != "placeholder":
            try:
                self._write(n)
            except NeedsTracing:
                if not n.target:  # The part is this one layer.
                    raise
                return self._run_foreign(n)
        try:
            return super().run_node(n)
        except RUN_FAILURES as error:
            blame_node(error, n.meta.get(ORIGIN))
            raise

    def _write(self, node: fx.Node) -> None:
        if node.op == "call_module":
            called = self.module.get_submodule(str(node.target))
            if not all(map(self._is_stock, _layers_served(node, called))):
                raise NeedsTracing(f"the layer beside {node.target!r} is traced")
            origin = node.meta.get(ORIGIN)
            is_custom = bool(origin and origin.custom_class)
            reads_data = any(getattr(each, "reads_data", False) for each in called.modules())
            self.call.reads_data |= is_custom or reads_data
        self.writer.write(node)

    def _is_stock(self, node: fx.Node) -> bool:
        if node.op != "call_module":
            return False
        layer = self.module.get_submodule(str(node.target))
        is_torchs = getattr(nn, type(layer).__name__, None) is type(layer)
        return is_torchs and not has_forward_hooks(layer)

    def _run_foreign(self, node: fx.Node) -> Any:
        name = node.target if node.op == "call_module" else node.name
        handover = self._hand_over(node, f"an input of {self._label(str(name))}")
        self.call.foreign.append(handover)
        tensors = {n: self.env[n] for n in node.all_input_nodes if isinstance(self.env[n], Tensor)}
        versions = {n: tensor._version for n, tensor in tensors.items()}
        with self.recording.parts.handled_by(self.recording.record):
            result = super().run_node(node)
        handover.overwritten = [n for n in tensors if tensors[n]._version != versions[n]]
        self.writer.made[node] = self._send_all(result)
        self.writer.made.update({n: self._send(tensors[n]) for n in handover.overwritten})
        return result

    def _label(self, member: str = "") -> str:
        return repr(f"{self.part.path}.{member}".strip(".") or type(self.part.module).__name__)

    def _hand_over(self, node: fx.Node, label: str) -> Handover:
        def receive(made: Any, real: Any) -> Any:
            return self._receive(made, real, label)

        operands = {
            each: pytree.tree_map(receive, self.writer.made[each], plain_sizes(self.env[each]))
            for each in node.all_input_nodes
        }
        return Handover(node, operands)

    def _receive(self, made: Any, real: Any, label: str) -> Any:
        out = self.writer.out
        if not isinstance(made, ir.Value | Number):
            return made
        if isinstance(real, tuple):
            vector = made.value if isinstance(made, Number) else made
            items = (out.add("Gather", vector, index, axis=0) for index in range(len(real)))
            return tuple(self._receive(*pair, label) for pair in zip(items, real, strict=True))
        is_size = type(real) is int and real >= 0
        if is_size:
            size = made if isinstance(made, ir.Value) else as_tensor(out, made, dtypes.INT64)
            made = out.add("ConstantOfShape", out.add("Reshape", size, [1]))
            real = torch.zeros(real)
        if not isinstance(real, Tensor):
            raise NeedsTracing(f"{label} is a {type(real).__name__}")
        example = real.detach().clone(memory_format=torch.contiguous_format)
        self.call.received.append(Received(self.writer.add_output(made), example, label, is_size))
        return self.call.received[-1]

    def _note_declared_results(self, module: ConvertedModule, result: Handover) -> None:
        signature = module.signature
        results = pytree.tree_leaves(fx.map_arg(result.node.args, result.operands.__getitem__))
        for each, name in zip(results, signature.output_names, strict=False):
            shape = getattr(signature.outputs[name], "shape", None)
            if isinstance(each, Received) and len(shape or ()) == each.example.ndim:
                each.declared = shape or ()


def plain_sizes(tree: Any) -> Any:
    """pytree does not look into a torch.Size."""
    return pytree.tree_map_only(torch.Size, tuple, tree)


def _layers_served(node: fx.Node, step: nn.Module) -> list[fx.Node]:
    """ONNX's padding is written as part of the convolution after or before it."""
    key = getattr(step, "onnx_op", None)
    if key == (BRIDGE, "ConvPad"):
        return list(node.users)
    return node.all_input_nodes[:1] if key == (BRIDGE, "ConvCrop") else []


def _inferred_sizes(received: Received) -> tuple[Dim, ...]:
    """onnx's rules are wrong in places, so a number counts only if the example has it."""
    shape = received.example.shape
    if rank(received.value) not in (None, len(shape)):
        raise ExportError(
            f"Cannot export {received.label}: it has {len(shape)} axes in the module, and "
            f"{rank(received.value)} in ONNX. Put your layer around the whole block."
        )
    inferred = dims(received.value.shape) or (None,) * len(shape)
    return tuple(
        None if isinstance(size, int) and size != real else size
        for size, real in zip(inferred, shape, strict=True)
    )
