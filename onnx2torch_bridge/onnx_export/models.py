"""Assembles the ONNX model of a converted module."""

import json
from collections import Counter
from collections.abc import Callable

import onnx
import onnx_ir as ir

from ..errors import ExportError
from ..ir_tools.cleanup import is_result, remove_unused_nodes
from ..ir_tools.editing import (
    Constant,
    Rewrite,
    Role,
    attribute,
    graphs,
    is_op,
    label,
    remove,
    subgraphs,
    walk,
)
from ..ir_tools.schemas import NEWEST_OPSETS, newest_usable_opset
from ..module.converted import ConvertedModule
from ..module.hooks import has_forward_hooks
from ..module.inlining import flat_graph
from ..module.origin import INPUT, ModelInfo
from ..ops.base import BRIDGE
from ..opsets.downgrade import Inexpressible, downgrade_opsets
from ..passes.fusions.fuse import decompose, unfuse
from ..passes.inference import infer_types
from ..passes.interface import corrected_signature
from ..passes.provenance import ROLES
from ..reading.signature import Signature
from ..reading.value_types import TensorType, ir_value
from .casts import cast_around_float32_operators
from .checking import check_model
from .emitter import NeedsTracing, Tensors
from .graph_writer import GraphWriter
from .naming import Naming
from .operators import DEFAULT, absorb_conv_step
from .sizes import settle_sizes
from .tensors import as_initializer

OLDEST_OPSET = 11
_FIRST_IR_WITHOUT_WEIGHTS_AS_INPUTS = 4


def write_model(module: ConvertedModule, opset: int | None, naming: Naming) -> ir.Model:
    """The model's weights are views of the module's, until it is serialised."""
    info = module.onnx_info
    if has_forward_hooks(module):
        raise NeedsTracing("it has a hook, which may change its result")

    def write(opset: int) -> ir.Model:
        tensors = Tensors(module).within(module)
        writer, inputs = GraphWriter(module, tensors), declared_inputs(module)
        writer.out.graph.inputs.extend(inputs)
        graph = writer.run(flat_graph(module), inputs)
        settle(graph, tensors, {**info.opsets, "": opset})
        fold_transposes(graph)
        settle_sizes(graph, module)
        return assemble(graph, module.signature, naming, info, opset)

    return at_opset(write, own_opset(info) if opset is None else opset, or_later=opset is None)


def own_opset(info: ModelInfo) -> int:
    return max(info.opsets.get("", 0), OLDEST_OPSET)


def check_opset(opset: int) -> None:
    newest = newest_usable_opset()
    if not OLDEST_OPSET <= opset <= newest:
        raise ExportError(f"opset is {opset}, but must be from {OLDEST_OPSET} to {newest}.")


def at_opset(write: Callable[[int], ir.Model], opset: int, *, or_later: bool = False) -> ir.Model:
    check_opset(opset)
    try:
        return check_model(write(opset))
    except Inexpressible as error:
        reason = f"Opset {opset} cannot express {error}."
    for candidate in range(opset + 1 if or_later else OLDEST_OPSET, newest_usable_opset() + 1):
        try:
            model = write(candidate)
        except Inexpressible:
            continue
        if or_later:
            return check_model(model)
        raise ExportError(f"{reason} The lowest that can is {candidate}: pass opset={candidate}.")
    raise ExportError(f"{reason} Nor can any other.")


def declared_inputs(module: ConvertedModule) -> list[ir.Value]:
    signature, inputs = module.signature, []
    for placeholder in module.graph.find_nodes(op="placeholder"):
        if INPUT not in placeholder.meta:
            raise NeedsTracing(f"the input {placeholder.name!r} was added by hand")
        name = placeholder.meta[INPUT][0]
        inputs.append(ir_value(name, (signature.inputs | signature.optional_inputs)[name]))
    return inputs


def settle(
    graph: ir.Graph, tensors: Tensors, opsets: dict[str, int], *, follow_sizes: bool = False
) -> None:
    """Leaves only ONNX's operators in a graph that was just written, and infers their types."""
    unfuse(graph)
    _dissolve_steps(graph)
    remove_unused_nodes(graph)
    infer_types(graph, follow_sizes=follow_sizes)
    if tensors.cast_to or tensors.narrowed_to:
        cast_around_float32_operators(graph, _with_all_domains(graph, opsets), tensors)


def assemble(
    graph: ir.Graph, signature: Signature, naming: Naming, info: ModelInfo, opset: int
) -> ir.Model:
    """Takes a graph whose types are inferred. Raises Inexpressible."""
    opsets = _with_all_domains(graph, {**info.opsets, "": opset})
    _declare_outputs(graph, signature)
    _add_required_outputs(graph)
    decompose(graph, opset)
    downgrade_opsets(graph, opsets)
    remove_unused_nodes(graph)
    naming.apply(graph)
    _unpin_outputs(graph)
    _name_and_store(graph)
    return _model(graph, info, opsets)


def _add_required_outputs(graph: ir.Graph) -> None:
    """The schema calls the statistics optional, but in training mode the checker demands them."""
    for node in walk(graph):
        if is_op(node, "BatchNormalization") and attribute(node, "training_mode"):
            node.resize_outputs(3)


def _with_all_domains(graph: ir.Graph, opsets: dict[str, int]) -> dict[str, int]:
    return opsets | {
        node.domain: NEWEST_OPSETS.get(node.domain, 1)
        for node in walk(graph)
        if node.domain not in opsets
    }


def _dissolve_steps(graph: ir.Graph) -> None:
    for node in walk(graph):
        if node.domain == BRIDGE and not is_result(node):
            result = absorb_conv_step(node)
            if result is None:
                raise NeedsTracing(f"the padding of {label(node)} no longer fits its layer")
            Rewrite(node).replace(result)


def fold_transposes(graph: ir.Graph) -> None:
    """Stores a Linear's weight as MatMul takes it, if nothing needs it the other way round."""
    for node in walk(graph):
        weight = node.inputs[0] if node.op_type == "Transpose" and not node.domain else None
        if isinstance(weight, Constant) and weight.trainable and weight.tensor.ndim == 2:
            users = [use.node for use in weight.uses()]
            if all(map(_swaps_axes, users)):
                columns = weight.moved(("detach",), ("t",))
                for user in users:
                    user.outputs[0].replace_all_uses_with(columns)
    remove_unused_nodes(graph)


def _swaps_axes(node: ir.Node) -> bool:
    perm = node.attributes.get("perm")
    return node.op_type == "Transpose" and perm is not None and tuple(perm.value) == (1, 0)


def _declare_outputs(graph: ir.Graph, signature: Signature) -> None:
    if len(graph.outputs) != len(signature.output_names):  # The user has edited the graph.
        names = tuple(f"output_{index}" for index in range(len(graph.outputs)))
        signature = Signature(signature.inputs, dict.fromkeys(names, TensorType(0)), names)
    types = corrected_signature(signature, graph).outputs
    for value, name in zip(graph.outputs, signature.output_names, strict=True):
        declared = ir_value(name, types[name])
        value.name, value.type, value.shape = name, declared.type, declared.shape
    for inner in graphs(graph)[1:]:
        for value in inner.inputs:
            if value.meta["declared_rank"] == 0:  # onnxruntime needs it of a Loop's counter.
                value.shape = ir.Shape(())
        for value in inner.outputs:
            value.shape = value.meta["declared_shape"] if value.shape is None else value.shape


def _unpin_outputs(graph: ir.Graph) -> None:
    """An output takes the place of the value that it stands for, or else copies it."""
    inputs = {value.name: value for value in graph.inputs}
    for each in graphs(graph):
        first: dict[str | None, ir.Value] = {}
        for index, pinned in enumerate(list(each.outputs)):
            result = pinned.producer()
            assert result is not None
            (value,) = result.inputs
            assert value is not None
            maker = value.producer()
            if each is graph and pinned.name in first:
                value = first[pinned.name]
            elif each is graph and inputs.get(pinned.name) is value:
                pass
            elif maker is not None and maker.graph is each and not value.is_graph_output():
                value.name = pinned.name or value.name
                value.type, value.shape = pinned.type, pinned.shape
            else:
                result.domain, result.op_type, value = "", "Identity", pinned
            first[pinned.name] = each.outputs[index] = value
            if value is not pinned:
                remove(result)


def _name_and_store(graph: ir.Graph) -> None:
    """Makes names unique, the interface's first, and puts all constants in the main graph."""
    values, nodes = _Names(), _Names()
    interface = dict.fromkeys((*graph.inputs, *graph.outputs))
    for value in interface:
        value.name = values.take(value.name)
    roles = {}
    for value in graph.inputs:
        if (default := value.meta.get(DEFAULT)) is not None:
            value.const_value = as_initializer(default, str(value.name)).const_value
            graph.register_initializer(value)
            roles[value.name] = default.given_role or Role.CONSTANT
    stored: dict[ir.Value, ir.Value] = {}
    for node in walk(graph):
        node.name = nodes.take(node.name or node.op_type)
        for index, used in enumerate(node.inputs):
            if isinstance(used, Constant):
                if used not in stored:
                    stored[used] = as_initializer(used, values.take(used.name or "/constant"))
                    graph.register_initializer(stored[used])
                    roles[stored[used].name] = used.given_role or Role.CONSTANT
                node.replace_input_with(index, stored[used])
        inner_inputs = [value for inner in subgraphs(node) for value in inner.inputs]
        for value in (*inner_inputs, *node.outputs):
            if value not in interface:
                value.name = values.take(value.name or f"{node.name}_output")
                if not (value.is_graph_input() or value.is_graph_output()):
                    value.type = value.shape = None  # Runtimes infer these again.
        for inner in subgraphs(node):
            inner.name = nodes.take(f"{node.name}_graph")
    graph.metadata_props[ROLES] = json.dumps(roles)


class _Names:
    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._suffixes: Counter[str] = Counter()

    def take(self, wish: object) -> str:
        name = stem = str(wish)
        while name in self._taken:
            self._suffixes[stem] += 1
            name = f"{stem}_{self._suffixes[stem]}"
        self._taken.add(name)
        return name


def _model(graph: ir.Graph, info: ModelInfo, opsets: dict[str, int]) -> ir.Model:
    functions = [
        ir.serde.deserialize_function(onnx.FunctionProto.FromString(each))
        for each in info.functions
    ]
    used = {"", *(node.domain for node in walk(graph))}
    used.update(domain for function in functions for domain in function.opset_imports)
    graph.opset_imports.update({domain: opsets[domain] for domain in opsets if domain in used})
    graph.name = info.graph_name or "main"
    imports = [onnx.helper.make_opsetid(*entry) for entry in graph.opset_imports.items()]
    needed = onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True)
    # The runtime that took the source takes its IR version, whatever the opset asks for.
    is_as_given = opsets[""] == info.opsets.get("")
    least = _FIRST_IR_WITHOUT_WEIGHTS_AS_INPUTS if is_as_given else needed
    return ir.Model(
        graph,
        ir_version=max(info.ir_version, least),
        producer_name=info.producer_name,
        producer_version=info.producer_version,
        domain=info.domain,
        model_version=info.model_version,
        doc_string=info.doc_string,
        functions=functions,
        metadata_props=dict(info.metadata),
    )
