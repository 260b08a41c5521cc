"""Gives values their element types and shapes, from the graph's inputs alone.

What the file declares about other values is dropped first, since files carry stale shapes. Passes
may rely on types and ranks. Sizes are hints: onnx's rules are wrong in places, and calls do not
enforce symbols, so no size is ever folded into the program.
"""

from functools import cache

import onnx
import onnx_ir as ir
import torch

from ..ir_tools.cleanup import is_result
from ..ir_tools.editing import Constant, element_type, graphs, is_custom, rank, walk
from ..ir_tools.schemas import NEWEST_OPSETS, newest_usable_opset
from ..ops import dtypes
from ..reading.protos import restore_maps
from ..reading.tensors import to_numpy
from ..reading.value_types import dims, ir_value
from .defaults import optional_input

_LARGEST_SHAPE_INPUT = 64
_SHAPE_INPUTS = {"Reshape": 1, "Expand": 1, "ConstantOfShape": 0}
_OPAQUE_DOMAIN = "opaque"
_MAIN = "main"
_ELEMENT_TYPES = frozenset(ir.DataType) - {ir.DataType.UNDEFINED}


def infer_types(graph: ir.Graph, *, follow_sizes: bool = False) -> None:
    """With `follow_sizes`, also through the arithmetic between a Shape and a Reshape."""
    skeleton = _Skeleton(graph)
    for each in graphs(graph)[1:]:
        for value in each.inputs:
            value.meta.setdefault("declared_rank", rank(value))
            value.shape = None
        for value in each.outputs:
            value.meta.setdefault("declared_shape", value.shape)
    for node in walk(graph):
        for value in () if optional_input(node) else node.outputs:
            value.shape = None
    try:
        inferred = onnx.shape_inference.infer_shapes(skeleton.model, data_prop=follow_sizes)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return  # Every later step also works with nothing known.
    symbols = {size for value in graph.inputs for size in dims(value.shape) or ()}
    skeleton.read_back(inferred.graph, symbols)


class _Skeleton:
    """The graph as a ModelProto without weights. A value's name is its index in `values`."""

    def __init__(self, graph: ir.Graph) -> None:
        self.values: list[ir.Value] = []
        self.names: dict[ir.Value, str] = {}
        self.model = onnx.ModelProto(ir_version=onnx.IR_VERSION)
        opsets = {**NEWEST_OPSETS, "": newest_usable_opset()}
        for domain, version in {**opsets, _OPAQUE_DOMAIN: 1}.items():
            self.model.opset_import.add(domain=domain, version=version)
        self.model.graph.name = _MAIN
        self._write_graph(graph, self.model.graph, with_shapes=True)
        restore_maps(self.model.graph.input[: len(graph.inputs)])

    def _define(self, value: ir.Value) -> str:
        self.names[value] = name = str(len(self.values))
        self.values.append(value)
        return name

    def _declare(self, value: ir.Value, info: onnx.ValueInfoProto, with_shape: bool) -> str:
        info.name = self._define(value)
        if value.type is not None:
            ir.serde.serialize_type_into(info.type, value.type)
            if with_shape and (sizes := dims(value.shape)) is not None and element_type(value):
                ir.serde.serialize_shape_into(info.type, ir.Shape(sizes))
        return info.name

    def _write_graph(self, graph: ir.Graph, proto: onnx.GraphProto, *, with_shapes: bool) -> None:
        for value in graph.inputs:
            self._declare(value, proto.input.add(), with_shapes)
        # onnx does not see the values of an outer graph's initializers, so each graph has its own.
        constants: dict[ir.Value, str] = {}
        for node in graph:
            if declared := optional_input(node):
                node.outputs[0].shape = ir_value(*declared).shape
                self._declare(node.outputs[0], self.model.graph.input.add(), with_shape=True)
                continue
            inputs = []
            for used in node.inputs:
                if isinstance(used, Constant) and used not in constants:
                    constants[used] = self._write_constant(used, proto)
                inputs.append("" if used is None else constants.get(used) or self.names[used])
            self._write_node(node, inputs, proto)
        for value in graph.outputs:
            proto.output.add(name=self.names[value])

    def _write_node(self, node: ir.Node, inputs: list[str], proto: onnx.GraphProto) -> None:
        domain, op_type = ("", "Identity") if is_result(node) else (node.domain, node.op_type)
        if domain not in NEWEST_OPSETS or is_custom(node):
            domain, op_type = _OPAQUE_DOMAIN, "Unknown"
        position = _SHAPE_INPUTS.get(op_type, len(inputs))
        if position < len(inputs) and inputs[position]:
            inputs[position] = self._capped(node.inputs[position], inputs[position], proto)
        outputs = [self._define(value) for value in node.outputs]
        written = proto.node.add(op_type=op_type, domain=domain, input=inputs, output=outputs)
        if domain == _OPAQUE_DOMAIN:
            # Only the file can say which types these make.
            for value, name in zip(node.outputs, outputs, strict=True):
                if isinstance(value.type, ir.TensorType):
                    ir.serde.serialize_type_into(proto.value_info.add(name=name).type, value.type)
            return
        for name, given in node.attributes.items():
            if given.type == ir.AttributeType.GRAPH:
                holder = written.attribute.add(name=name, type=onnx.AttributeProto.GRAPH)
                self._write_graph(given.value, holder.g, with_shapes=False)
            else:
                ir.serde.serialize_attribute_into(written.attribute.add(), given)

    def _capped(self, shape: ir.Value | None, name: str, proto: onnx.GraphProto) -> str:
        """onnx makes an axis for each element of a shape, even if it has billions."""
        if isinstance(shape, Constant) and shape.data.shape <= (_LARGEST_SHAPE_INPUT,):
            return name
        bounds = [self._write_constant(bound, proto) for bound in _rank_bounds()]
        capped = self._define(ir.Value())
        proto.node.add(op_type="Slice", input=[name, *bounds], output=[capped])
        return capped

    def _write_constant(self, constant: Constant, proto: onnx.GraphProto) -> str:
        data = constant.data
        if (
            not isinstance(data, torch.Tensor)
            or data.numel() > _LARGEST_SHAPE_INPUT
            or constant.element_type not in (dtypes.INT64, dtypes.INT32, dtypes.FLOAT)
            or data.is_meta
        ):
            return self._declare(constant, self.model.graph.input.add(), with_shape=True)
        name = self._define(constant)
        proto.initializer.add(
            name=name,
            data_type=constant.element_type,
            dims=data.shape,
            raw_data=to_numpy(data).tobytes(),
        )
        return name

    def read_back(self, proto: onnx.GraphProto, symbols: set[int | str | None]) -> None:
        is_inner = proto.name != _MAIN
        for info in (*(proto.input if is_inner else ()), *proto.value_info, *proto.output):
            value = self.values[int(info.name)]
            if not isinstance(value, Constant):
                _apply(info.type, value, symbols)
        for node in proto.node:
            for given in node.attribute:
                if given.type == onnx.AttributeProto.GRAPH:
                    self.read_back(given.g, symbols)


@cache
def _rank_bounds() -> tuple[Constant, ...]:
    return Constant(torch.tensor([0])), Constant(torch.tensor([_LARGEST_SHAPE_INPUT + 1]))


def _apply(found: onnx.TypeProto, value: ir.Value, symbols: set[int | str | None]) -> None:
    if not found.HasField("tensor_type"):
        if found.sequence_type.elem_type.tensor_type.elem_type:
            value.type = ir.serde.deserialize_type_proto_for_type(found)
        return
    tensor = found.tensor_type
    if tensor.elem_type in _ELEMENT_TYPES:
        value.type = ir.TensorType(ir.DataType(tensor.elem_type))
    if tensor.HasField("shape"):
        value.shape = ir.Shape([_size(size, symbols) for size in tensor.shape.dim])


def _size(
    size: onnx.TensorShapeProto.Dimension, symbols: set[int | str | None]
) -> int | str | None:
    if size.HasField("dim_value"):
        return size.dim_value if size.dim_value >= 0 else None
    return size.dim_param if size.dim_param in symbols else None
