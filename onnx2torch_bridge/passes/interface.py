"""Reads a model's signature from its graph."""

from dataclasses import replace

import onnx_ir as ir

from ..ir_tools.editing import graphs
from ..reading.signature import Signature
from ..reading.value_types import Dim, TensorType, ValueType, dims, value_type
from .defaults import optional_input


def keep_weights_out_of_inputs(graph: ir.Graph) -> None:
    for each in graphs(graph):
        inputs = [value for value in each.inputs if not value.is_initializer()]
        if len(inputs) < len(each.inputs):
            each.inputs.clear()
            each.inputs.extend(inputs)


def declared_signature(graph: ir.Graph) -> Signature:
    return Signature(
        inputs={str(value.name): value_type(value.type, value.shape) for value in graph.inputs},
        outputs={str(value.name): value_type(value.type, value.shape) for value in graph.outputs},
        output_names=tuple(str(value.name) for value in graph.outputs),
        optional_inputs=dict(filter(None, map(optional_input, graph))),
    )


def corrected_signature(declared: Signature, graph: ir.Graph) -> Signature:
    """Call this once types are inferred."""
    inferred = dict(zip(declared.output_names, graph.outputs, strict=True))
    outputs = {name: _merge(kind, inferred[name]) for name, kind in declared.outputs.items()}
    proven: dict[str, tuple[Dim, ...] | None] = {}
    for name, kind in outputs.items():
        if isinstance(kind, TensorType) and kind.shape is not None:
            proven[name] = dims(inferred[name].shape) or (None,) * len(kind.shape)
    return replace(declared, outputs=outputs, proven=proven)


def _merge(declared: ValueType, value: ir.Value) -> ValueType:
    inferred = value_type(value.type, value.shape)
    if not isinstance(declared, TensorType):
        return declared
    if not isinstance(inferred, TensorType):
        return inferred
    shape = declared.shape if inferred.shape is None else inferred.shape
    if declared.shape and inferred.shape and len(declared.shape) == len(inferred.shape):
        shape = tuple(map(_merge_size, declared.shape, inferred.shape))
    return TensorType(inferred.element_type or declared.element_type, shape)


def _merge_size(declared: Dim, inferred: Dim) -> Dim:
    return declared if inferred is None else inferred
