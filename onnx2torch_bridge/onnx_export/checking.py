"""onnx's full check of a model that is about to be written, without its weights."""

from collections.abc import Iterable

import onnx
import onnx_ir as ir

from ..errors import ExportError, brief
from ..passes.support import is_known_operator
from ..reading.protos import restore_maps
from .tensors import is_streamed

_UNCHECKED = "unchecked"


def check_model(model: ir.Model) -> ir.Model:
    """Gives the model back, or raises ExportError."""
    proto = _without_weights(model)
    _set_aside_nonstandard(proto.graph.node)
    for function in proto.functions:
        _set_aside_nonstandard(function.node)
        function.opset_import.add(domain=_UNCHECKED, version=1)
    proto.opset_import.add(domain=_UNCHECKED, version=1)
    try:
        # These two calls are what check_model does with full_check=True.
        onnx.checker.check_model(_with_ranks(proto))
        onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ExportError(
            f"The model would not be valid at opset {model.opset_imports['']}, so nothing was "
            f"written. Correct the node, or try another opset. onnx's checker says: {brief(error)}"
        ) from error
    return model


def _without_weights(model: ir.Model) -> onnx.ModelProto:
    """Large initializers become inputs of the same type and shape."""
    initializers = model.graph.initializers
    everything = dict(initializers)
    large = {
        name: value.const_value
        for name, value in everything.items()
        if value.const_value is not None and is_streamed(value.const_value)
    }
    for name in large:
        del initializers[name]
    proto = ir.serde.serialize_model(model)
    initializers.clear()
    initializers.update(everything)
    restore_maps((*proto.graph.input, *proto.graph.output))
    proto.graph.input.extend(
        onnx.helper.make_tensor_value_info(name, tensor.dtype, tensor.shape.numpy())
        for name, tensor in large.items()
        if not everything[name].is_graph_input()
    )
    return proto


def _set_aside_nonstandard(nodes: Iterable[onnx.NodeProto]) -> None:
    """onnxruntime has operators of its own in the default domain, and a user may have too."""
    for node in nodes:
        is_standard = node.domain or onnx.defs.has(node.op_type)
        if not is_standard and is_known_operator("", node.op_type):
            node.domain = _UNCHECKED
        for attribute in node.attribute:
            _set_aside_nonstandard(attribute.g.node)


def _with_ranks(proto: onnx.ModelProto) -> onnx.ModelProto:
    """The checker wants a type and a rank for each input and output, which runtimes do not."""
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    for value in (*copy.graph.input, *copy.graph.output):
        if value.type.WhichOneof("value") in (None, "tensor_type"):
            tensor = value.type.tensor_type
            tensor.elem_type = tensor.elem_type or onnx.TensorProto.FLOAT
            tensor.shape.SetInParent()
    return copy
