"""Exports a module that mixes converted parts with other code, by joining the graphs of both."""

import inspect
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ..errors import ExportError
from ..ir_tools.cleanup import pin_outputs, remove_identities, remove_unused_nodes
from ..ir_tools.editing import Rewrite, attribute, remove, set_attribute, walk
from ..module.converted import ConvertedModule
from ..module.hooks import has_forward_hooks
from ..module.origin import ModelInfo
from ..opsets.upgrade import upgrade_opsets
from ..passes.constants import lift_constants
from ..passes.inference import infer_types
from ..passes.interface import declared_signature
from ..reading.signature import Signature
from ..reading.value_types import Dim, dims
from .emitter import NeedsTracing, Tensors
from .models import assemble, at_opset, check_opset, fold_transposes, own_opset
from .naming import Naming, bound_arguments
from .parts import Parts
from .recording import Call, Received, Recording, Sent
from .replaying import Replay
from .size_checks import add_size_check, is_proven, refuse_branches_on_emptiness
from .tracing import LONGEST, copies, free_sizes, quietly, running, size_limits, trace, trace_model

_DEFAULT_OPSET = 20
_OLDEST_TRACED, _NEWEST_TRACED = 18, 23
_OLDEST_IR = 8


def write_mixed(
    module: nn.Module, args: tuple[Any, ...], opset: int | None, naming: Naming
) -> ir.Model:
    parts = Parts(module)
    if not parts.all:
        return trace_model(module, args, opset, naming)
    info = _joint_info(module, parts)
    target = own_opset(info) if opset is None else opset
    check_opset(target)
    recording = Recording(module, parts, target)
    inputs: dict[str, Tensor] = {}
    with running(module):
        if whole := _record_whole(module, recording, args):
            args = ()
        else:
            args, given = copies(args), copies(args)
            bound_arguments(module, args)
            result = recording.run(module, given)
            if model := _model_behind(module, recording, pytree.tree_leaves((given, result))):
                naming = naming.completed_by(model.signature)
            inputs = naming.of_arguments(module, args)
    replay = Replay(module, recording, whole)
    graph, limits = _trace_user_code(replay, args, inputs, naming, recording)
    calls, received = recording.calls, recording.received
    arrivals = dict(zip(received, graph.inputs[len(graph.inputs) - len(received) :], strict=True))
    checks = [
        add_size_check(call, each, arrivals[each], limits)
        for call in calls
        for each in call.received
        if each not in replay.player.constant
    ]
    refuse_branches_on_emptiness(replay, args, arrivals, calls)
    signature = _join(graph, calls, arrivals)
    for check in checks:
        if check is not None and is_proven(check):
            _bypass(check)
    if whole is not None:
        assert isinstance(module, ConvertedModule)
        signature = module.signature

    def write(opset: int) -> ir.Model:
        return assemble(graph.clone(allow_outer_scope_values=True), signature, naming, info, opset)

    return at_opset(write, target, or_later=opset is None)


def _joint_info(root: nn.Module, parts: Parts) -> ModelInfo:
    infos = [each.onnx_info for each in parts.all if isinstance(each, ConvertedModule)]
    is_model = isinstance(root, ConvertedModule)
    own = root.onnx_info if is_model else ModelInfo({"": _DEFAULT_OPSET}, _OLDEST_IR)
    assert isinstance(own, ModelInfo)
    opsets: dict[str, int] = {}
    for info in (own, *infos):
        opsets |= {domain: max(n, opsets.get(domain, 0)) for domain, n in info.opsets.items()}
    metadata = infos[0].metadata if len(infos) == 1 else {}
    return replace(
        own,
        opsets=opsets,
        ir_version=max(info.ir_version for info in (own, *infos)),
        metadata=own.metadata or metadata,
        functions=tuple(dict.fromkeys(each for info in infos for each in info.functions)),
    )


def _record_whole(module: nn.Module, recording: Recording, args: tuple[Any, ...]) -> Call | None:
    """The call of a converted model whose inputs and results pass through no other code."""
    part = recording.parts.all.get(module)
    if part is None or not isinstance(module, ConvertedModule) or has_forward_hooks(module):
        return None
    try:
        recording.run_as_whole(part, copies(args))
    except NeedsTracing:
        recording.events.clear()
        return None
    return recording.calls[0]


def _model_behind(
    module: nn.Module, recording: Recording, ends: list[Any]
) -> ConvertedModule | None:
    """The converted model whose interface the module has. peft's, for one, only passes calls on."""
    if isinstance(module, ConvertedModule):
        return module
    if not recording.calls or not isinstance(
        model := recording.calls[0].part.module, ConvertedModule
    ):
        return None
    parameters = inspect.signature(module.forward).parameters.values()
    has_own_names = any(each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters)
    own_ends = [each for each in recording.calls[0].ends if each is not None]
    return model if not has_own_names and [*map(id, ends)] == [*map(id, own_ends)] else None


def _trace_user_code(
    replay: Replay,
    args: tuple[Any, ...],
    inputs: dict[str, Tensor],
    naming: Naming,
    recording: Recording,
) -> tuple[ir.Graph, dict[Dim, tuple[int, int]]]:
    """At the newest opset, and with the constants that the parts' graphs use."""
    received = recording.received
    shapes = free_sizes(inputs, naming)
    for each in received:
        free = [axis for axis, size in enumerate(each.sizes) if not isinstance(size, int)]
        shapes[each.example] = dict.fromkeys(free, torch.export.Dim.AUTO)
    opset = min(max(recording.opset, _OLDEST_TRACED), _NEWEST_TRACED)
    examples = (args, [each.example for each in received])
    program = trace(replay, examples, shapes, opset_version=opset, optimize=False)
    graph = program.model.graph
    for value, name in zip(graph.inputs, inputs, strict=False):
        value.name = name
    arrivals = dict(zip(received, graph.inputs[len(inputs) :], strict=True))
    _read_sizes_early(
        graph, [*graph.inputs[: len(inputs)], *map(arrivals.__getitem__, replay.player.order)]
    )
    # As inputs, weights are not folded into copies of themselves.
    state = dict(replay.named_buffers(remove_duplicate=False))
    state.update(replay.named_parameters(remove_duplicate=False))
    names = [name for name in state if name in graph.initializers]
    weights = {graph.initializers.pop(name): state[name] for name in names}
    for value in weights:
        value.const_value = None
    graph.inputs.extend(weights)
    with quietly():
        program.optimize()
    _raise_to_newest(program.model, weights, recording.tensors)
    return graph, size_limits(program)


def _read_sizes_early(graph: ir.Graph, inputs: list[ir.Value]) -> None:
    """torch reads a size from any input that has it, even one that depends on that size."""
    first: dict[Dim, tuple[ir.Value, int]] = {}
    for value in inputs:
        for axis, size in enumerate(dims(value.shape) or ()):
            first.setdefault(size, (value, axis))
    for node in graph:
        start = attribute(node, "start", -1) if node.op_type == "Shape" else -1
        is_one_size = start >= 0 and attribute(node, "end") == start + 1
        if is_one_size and (read := node.inputs[0]) and read in inputs:
            source, axis = first[(dims(read.shape) or ())[start]]
            node.replace_input_with(0, source)
            set_attribute(node, "start", axis)
            set_attribute(node, "end", axis + 1)


def _raise_to_newest(model: ir.Model, weights: dict[ir.Value, Tensor], tensors: Tensors) -> None:
    graph = model.graph
    pin_outputs(graph)
    for value, tensor in weights.items():
        value.replace_all_uses_with(tensors.constant(tensor))
        graph.inputs.remove(value)
    graph.metadata_props.clear()
    for value in graph.inputs:
        value.metadata_props.clear()
    for node in walk(graph):
        node.version = model.opset_imports.get(node.domain)
        node.metadata_props.clear()
    lift_constants(graph, read_weights=True)
    upgrade_opsets(model)
    remove_identities(graph)
    for node in walk(graph):
        if node.op_type == "Shape" and node.attributes:  # Only opset 15 has these.
            start, end = attribute(node, "start", 0), attribute(node, "end", LONGEST)
            out = Rewrite(node)
            out.replace(out.add("Slice", out.add("Shape", node.inputs[0]), [start], [end]))


def _join(graph: ir.Graph, calls: list[Call], arrivals: dict[Received, ir.Value]) -> Signature:
    """Moves the parts' nodes into the traced graph, and gives the signature of what is left."""
    sent = [each for call in calls for each in call.sent]
    received = list(arrivals)
    input_count, output_count = len(graph.inputs) - len(received), len(graph.outputs) - len(sent)
    departures = dict(zip(sent, graph.outputs[output_count:], strict=True))
    inputs, outputs = list(graph.inputs[:input_count]), list(graph.outputs[:output_count])
    symbols = _declared_symbols(calls, inputs, departures, arrivals)
    for index, value in enumerate(outputs):
        value.name = f"output_{index}"
        if (shape := dims(value.shape)) is not None:
            value.shape = ir.Shape([symbols.get(size, size) for size in shape])
    ends = {each.value for each in sent} | {each.value for each in received}
    for call in calls:
        inputs += [value for value in call.graph.inputs if value not in ends]
        outputs += [value for value in call.graph.outputs if value not in ends]
        _move_nodes(call, graph)
    graph.inputs.clear()
    graph.outputs.clear()
    graph.inputs.extend(inputs)
    graph.outputs.extend(outputs)
    for each, value in departures.items():
        each.value.replace_all_uses_with(value)
    for slot, value in arrivals.items():
        value.replace_all_uses_with(slot.value)
    for end in (*departures.values(), *(each.value for each in received)):
        _bypass(end.producer())
    _sort(graph)
    remove_unused_nodes(graph)
    fold_transposes(graph)
    signature = declared_signature(graph)
    infer_types(graph, follow_sizes=True)
    return signature


def _bypass(node: ir.Node | None) -> None:
    assert node is not None
    node.outputs[0].replace_all_uses_with(node.inputs[0])  # type: ignore[arg-type]
    remove(node)


def _move_nodes(call: Call, graph: ir.Graph) -> None:
    nodes, part = list(call.graph), call.part
    call.graph.inputs.clear()
    call.graph.outputs.clear()
    call.graph.remove(nodes)
    graph.extend(nodes)
    if isinstance(part.module, ConvertedModule) and part.path:
        for node in nodes:
            if node.name and node.name.startswith("/"):  # Such a name is a path in the model.
                node.name = f"/{part.path.replace('.', '/')}{node.name}"


def _sort(graph: ir.Graph) -> None:
    try:
        graph.sort()
    except ValueError as error:
        raise ExportError(
            "The tracer worked out a size from a converted part's result, and needs it before that "
            "part. Fix more sizes, by leaving them out of dynamic_axes."
        ) from error


def _declared_symbols(
    calls: list[Call],
    inputs: list[ir.Value],
    departures: dict[Sent, ir.Value],
    arrivals: dict[Received, ir.Value],
) -> dict[Dim, Dim]:
    """What the signatures call the sizes that the tracer has made up symbols for."""
    known = {size for value in inputs for size in dims(value.shape) or ()}
    symbols: dict[Dim, Dim] = {}
    for call in calls:
        given: dict[tuple[Dim, int], Dim] = {
            (symbol, real): symbols.get(size, size)
            for each in call.sent
            for symbol, real, size in zip(
                each.declared, each.shape, dims(departures[each].shape) or (), strict=False
            )
            if symbol is not None
        }
        for slot in call.received:
            traced = dims(arrivals[slot].shape) or ()
            for symbol, real, size in zip(slot.declared, slot.example.shape, traced, strict=False):
                if isinstance(size, str) and size not in known:
                    symbols[size] = real if symbol == real else given.get((symbol, real), size)
    return symbols
