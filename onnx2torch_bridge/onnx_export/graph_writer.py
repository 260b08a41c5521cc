"""Turns an fx graph back into an ONNX graph at the newest opset, node for node, with no tracing."""

import operator
from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir
from torch import fx, nn

from ..errors import ExportError
from ..ir_tools.cleanup import RESULT
from ..ir_tools.editing import Constant, Rewrite, is_op, set_input
from ..module.expansion.in_place import has_own_input
from ..module.hooks import has_forward_hooks
from ..module.inlining import flat_graph
from ..module.origin import ELEMENT_TYPE, ORIGIN, Origin
from ..ops import dtypes
from ..ops.base import BRIDGE, Op, Placed, Slot
from ..ops.registry import convention
from ..opsets.shapes import count_equal_parts
from ..passes.fusions.fuse import is_always_decomposed
from .emitter import Emitter, NeedsTracing, Tensors
from .host_arithmetic import Number, as_tensor, natural_type, with_rank, write_host_call
from .operators import attributes_of, write_bridge_step
from .stock_layers import write_layer

# Runtimes take one number in any shape for these inputs, but onnx's checker does not.
_INPUT_RANKS: dict[tuple[object, int], int] = {
    (("", "Loop"), 0): 0,
    (("", "Loop"), 1): 0,
    (("", "TopK"), 1): 1,
}


class GraphWriter:
    def __init__(self, module: nn.Module, tensors: Tensors) -> None:
        self.module = module
        self.out = Emitter(tensors)
        self.made: dict[fx.Node, Any] = {}
        """An ir.Value, a Number, or a tuple of values for a node with several outputs."""

    def run(self, graph: fx.Graph, arguments: Sequence[Any], host_results: int = 0) -> ir.Graph:
        self.made.update(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in graph.nodes:
            if node.op not in ("placeholder", "output"):
                self.write(node)
        self.write_results(graph.output_node(), host_results)
        return self.out.graph

    def write(self, node: fx.Node) -> None:
        out = self.out
        out.origin = node.meta.get(ORIGIN)
        out.name = out.origin.name if out.origin else node.name
        try:
            self.made[node] = self._write(node)
        finally:
            out.origin, out.name = None, ""

    def write_results(self, output: fx.Node, host_results: int = 0) -> None:
        results = self._looked_up(output.args[0])
        for index, result in enumerate(results if isinstance(results, tuple | list) else [results]):
            if not isinstance(result, ir.Value):
                if index >= host_results:
                    raise NeedsTracing(f"the graph returns a {type(result).__name__}")
                result = as_tensor(self.out, result, dtypes.BOOL)
            self.add_output(result)

    def add_output(self, value: ir.Value) -> ir.Value:
        pinned = self.out.add_node(RESULT, [value], {}, domain=BRIDGE).outputs[0]
        self.out.graph.outputs.append(pinned)
        return pinned

    def _looked_up(self, argument: Any) -> Any:
        return fx.map_arg(argument, self.made.__getitem__)

    def _write(self, node: fx.Node) -> Any:
        args = self._looked_up(node.args)
        if node.op == "get_attr":
            data = operator.attrgetter(str(node.target))(self.module)
            return self.out.tensors.constant(data, node.meta.get(ELEMENT_TYPE))
        if node.kwargs:
            raise NeedsTracing(f"the graph's node {node.name!r} takes keywords")
        if node.op == "call_module":
            results = self._write_module(node, self.module.get_submodule(str(node.target)), args)
            self._name(results)
            if ELEMENT_TYPE in node.meta:
                return Number(results[0], node.meta[ELEMENT_TYPE])
            return results[0] if len(results) == 1 else tuple(results)
        if node.op == "call_method" and node.target in ("clone", "copy"):
            return args[0]
        if node.target is operator.getitem and isinstance(args[0], tuple):
            return args[0][args[1]]
        if ELEMENT_TYPE in node.meta or (
            node.target is operator.getitem and isinstance(args[0], Number)
        ):
            return write_host_call(self.out, node.target, args, node.meta.get(ELEMENT_TYPE, 0))
        raise NeedsTracing(f"the graph's node {node.name!r} was added by hand")

    def _name(self, results: Sequence[ir.Value]) -> None:
        for value, name in zip(
            results, self.out.origin.outputs if self.out.origin else (), strict=False
        ):
            if value.name is None and name and not isinstance(value, Constant):
                value.name = name

    def _write_module(self, node: fx.Node, module: nn.Module, args: Any) -> Sequence[ir.Value]:
        out, origin = self.out, self.out.origin
        if any(has_forward_hooks(each) for each in module.modules() if each is not self.module):
            raise NeedsTracing(f"{node.target!r} has a hook, which may change its result")
        if origin and origin.custom_class == type(module).__qualname__:
            return self._write_custom(module, origin, args)
        # Only a class that was registered itself is known to compute its operator.
        if isinstance(module, Op) and "onnx_op" in vars(type(module)):
            if origin and is_always_decomposed(*module.onnx_op, origin.op_type):
                return self._write_fused(module, origin, args)
            if module.onnx_op == ("", "Range"):
                return [self._write_range(module, args)]
            if module.onnx_op[0] == BRIDGE:
                # The user of a crossing's result gives the origin, and is not this step.
                out.origin = None if module.onnx_op[1].startswith("To") else origin
                return [write_bridge_step(out, module, args)]
            if module.onnx_op[1] == "Gradient":
                raise ExportError(f"{origin} refers to values by name, and cannot be exported.")
            return self._write_node(module, module.onnx_op, args, attributes_of(out, module))
        if not args or not isinstance(args[0], ir.Value):
            raise NeedsTracing(f"{node.target!r} is a {type(module).__name__}")
        name, out.name = out.name, str(node.target)
        start = len(out.graph)
        result = write_layer(out, module, *args, own_input=has_own_input(self.module, node))
        if len(out.graph) > start and name:
            out.graph[-1].name = name
        return [result]

    def _write_fused(self, module: Op, origin: Origin, args: Any) -> Sequence[ir.Value]:
        """The node is decomposed before types are inferred, so it has to say its own."""
        results = self._write_node(module, module.onnx_op, args, attributes_of(self.out, module))
        for value, kind in zip(results, origin.output_types, strict=False):
            if kind:
                value.type = ir.TensorType(ir.DataType(self.out.tensors.following(kind)))
        return results

    def _write_range(self, module: Any, args: Any) -> ir.Value:
        """In a module that was cast to half, rounding the limit would change the length."""
        out, declared = self.out, dtypes.ELEMENT_TYPES[module.declared_dtype]
        made = out.tensors.following(declared)
        kind = made if made == dtypes.DOUBLE else declared
        bounds = []
        for bound in args:
            if not isinstance(bound, ir.Value):
                bound = with_rank(out, bound, kind, 0)
            elif kind != made:
                bound = out.add("Cast", bound, to=kind)
            bounds.append(bound)
        steps = out.add_node("Range", bounds, {}, ready=attributes_of(out, module)).outputs[0]
        return steps if kind == made else out.add("Cast", steps, to=made)

    def _write_custom(self, module: nn.Module, origin: Origin, args: Any) -> Sequence[ir.Value]:
        if next(module.parameters(recurse=False), None) is not None:
            raise NeedsTracing(f"the class for {origin} has parameters of its own")
        protos = map(onnx.AttributeProto.FromString, origin.custom_attributes or ())
        attributes = [ir.serde.deserialize_attribute(proto) for proto in protos]
        return self._write_node(module, (origin.domain, origin.op_type), args, attributes)

    def _write_node(
        self, module: nn.Module, key: tuple[str, str], args: Any, attributes: list[ir.Attr]
    ) -> Sequence[ir.Value]:
        out, origin = self.out, self.out.origin
        branches = {n: m for n, m in module.named_children() if isinstance(m, fx.GraphModule)}
        own = len(args) - self._captures(module, args) if branches else len(args)
        for name, branch in branches.items():
            attributes.append(ir.AttrGraph(name, self._subgraph(module, branch, args[own:])))
        inputs = [self._input(module, index, given) for index, given in enumerate(args[:own])]
        count = len(origin.outputs) if origin else getattr(module, "outputs", None) or 1
        node = out.add_node(key[1], inputs, {}, domain=key[0], outputs=count, ready=attributes)
        if is_op(node, "Split"):
            count_equal_parts(node)
        return node.outputs

    def _captures(self, module: nn.Module, args: Any) -> int:
        """An operator that is not told the number has none but its own inputs in front."""
        takes = convention(type(module).__mro__[0])
        return int(getattr(module, "captures", len(args) - len(takes.slots) + takes.variadic))

    def _input(self, module: nn.Module, index: int, given: Any) -> ir.Value | None:
        origin = self.out.origin
        known = origin.inputs[index] if origin and index < len(origin.inputs) else (0, None)
        wanted = _INPUT_RANKS.get((getattr(module, "onnx_op", None), index), known[1])
        if wanted is not None and wanted != known[1] and isinstance(given, ir.Value):
            return self.out.add("Reshape", given, [1] * wanted)
        if given is None or isinstance(given, ir.Value):
            return given
        kind = known[0] or natural_type(given)
        if origin and origin.op_type in ("Clip", "Pad") and kind == dtypes.FLOAT:
            kind = origin.inputs[0][0] or kind  # As attributes they were floats, whatever the data.
        if (
            isinstance(module, Placed)
            or convention(type(module).__mro__[0]).slot(index) is Slot.INDEX
        ):
            kind = self.out.tensors.following(kind)
        return with_rank(self.out, given, kind, wanted)

    def _subgraph(self, owner: nn.Module, branch: fx.GraphModule, captured: Any) -> ir.Graph:
        inner = GraphWriter(branch, self.out.tensors)
        placeholders = branch.graph.find_nodes(op="placeholder")
        arguments: list[Any] = []
        for placeholder in placeholders[: len(placeholders) - len(captured)]:
            value = ir.Value(name=placeholder.name)
            inner.out.graph.inputs.append(value)
            if kind := placeholder.meta.get(ELEMENT_TYPE):
                value.type, value.shape = ir.TensorType(ir.DataType(kind)), ir.Shape(())
            arguments.append(Number(value, kind) if kind else value)
        is_loop = getattr(owner, "onnx_op", None) == ("", "Loop")
        graph = inner.run(flat_graph(branch), [*arguments, *captured], host_results=int(is_loop))
        hints = list(getattr(owner, "body_shapes", ()))
        if is_loop and hints and hints[0]:  # The body takes its condition as a scalar.
            end, hints[0] = graph.outputs[0].producer(), ()
            assert end is not None
            set_input(end, 0, Rewrite(end).add("Reshape", end.inputs[0], []))
        for value, hint in zip(graph.outputs, hints, strict=False):
            value.meta["declared_shape"] = None if hint is None else ir.Shape(hint)
        return graph
