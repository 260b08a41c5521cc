"""Cuts a graph into regions of nodes, and makes a model of any of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ..ir_tools.editing import subgraphs, walk
from ..reading.protos import restore_maps
from .reference import is_random

# Only one region's values are held at a time. Each region costs a session and two conversions.
_MOST_NODES = 128
_MOST_WEIGHT_BYTES = 1 << 28
_APART = "#isolated"


@dataclass(frozen=True, eq=False)
class SourceNode:
    """A node of the main graph, with what its subgraphs read counted among its inputs."""

    original: ir.Node
    proto: onnx.NodeProto
    inputs: tuple[str, ...]
    constants: tuple[ir.Value, ...]
    outputs: tuple[str, ...]
    """Those that something reads."""
    is_random: bool

    @classmethod
    def of(cls, node: ir.Node) -> "SourceNode":
        inner = [each for graph in subgraphs(node) for each in walk(graph)]
        read = [value for each in (node, *inner) for value in each.inputs if value is not None]
        outer = [value for value in dict.fromkeys(read) if value.graph is node.graph]
        return cls(
            original=node,
            proto=ir.serde.serialize_node(node),
            inputs=tuple(str(value.name) for value in outer if not _is_constant(value)),
            constants=tuple(filter(_is_constant, outer)),
            outputs=tuple(str(v.name) for v in node.outputs if v.uses() or v.is_graph_output()),
            is_random=is_random(node),
        )


def _is_constant(value: ir.Value) -> bool:
    node = value.producer()
    return value.is_initializer() if node is None else _is_constant_node(node)


def _is_constant_node(node: ir.Node) -> bool:
    return node.op_type == "Constant" and not node.domain


def regions_of(graph: ir.Graph) -> list[list[SourceNode]]:
    regions: list[list[SourceNode]] = []
    weight = 0
    for node in (SourceNode.of(each) for each in graph if not _is_constant_node(each)):
        own = sum(v.const_value.nbytes for v in node.constants if v.const_value is not None)
        if not regions or len(regions[-1]) == _MOST_NODES or weight + own > _MOST_WEIGHT_BYTES:
            regions.append([])
            weight = 0
        regions[-1].append(node)
        weight += own
    return regions


class Submodels:
    def __init__(self, model: ir.Model) -> None:
        self.empty = onnx.ModelProto(ir_version=model.ir_version)
        self.empty.graph.name = "region"
        for domain, version in model.opset_imports.items():
            self.empty.opset_import.add(domain=domain, version=version)
        self.empty.functions.extend(map(ir.serde.serialize_function, model.functions.values()))
        declared = onnx.ModelProto()
        declared.graph.input.extend(map(ir.serde.serialize_value, model.graph.inputs))
        restore_maps(declared.graph.input)
        self.types = {value.name: value.type for value in declared.graph.input}
        """Of the values so far. The caller adds those that the reference finds."""

    def model(
        self, nodes: Sequence[SourceNode], values: Mapping[str, Any], *, apart: bool = False
    ) -> onnx.ModelProto:
        """Gives the nodes' outputs, in order. With `apart`, no node feeds another."""
        model = onnx.ModelProto()
        model.CopyFrom(self.empty)
        graph, suffix = model.graph, _APART * apart
        for value in dict.fromkeys(value for node in nodes for value in node.constants):
            if (producer := value.producer()) is not None:
                ir.serde.serialize_node_into(graph.node.add(), producer)
            elif value.const_value is not None:
                ir.serde.serialize_tensor_into(graph.initializer.add(), value.const_value)
                graph.initializer[-1].name = str(value.name)
        made = set() if apart else {name for node in nodes for name in node.outputs}
        for name in dict.fromkeys(name for node in nodes for name in node.inputs):
            if name not in made:
                _declare(graph.input.add(name=name, type=self.types[name]), values[name])
        for node in nodes:
            graph.node.append(node.proto)
            graph.node[-1].output[:] = [name and name + suffix for name in node.proto.output]
            for name in node.outputs:
                output = graph.output.add(name=name + suffix, type=self.types.get(name))
                _declare(output, values.get(name))
        return model


def _declare(info: onnx.ValueInfoProto, value: Any) -> None:
    if isinstance(value, np.ndarray) and info.type.HasField("tensor_type"):
        kind = info.type.tensor_type.elem_type
        info.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, value.shape))
