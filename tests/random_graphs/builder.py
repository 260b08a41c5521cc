"""Builds a random ONNX graph node by node, and spoils a pattern now and then."""

import random
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

FREE_WIDTH = 4
"""The size of the symbol "channels", when it is not 1."""
_ARITHMETIC = ("Add", "Mul", "Sub", "Div")


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple
    """Numbers, symbols of the inputs, and None for other sizes."""
    element_type: int = TensorProto.FLOAT

    @property
    def rank(self):
        return len(self.shape)

    def declared(self):
        return helper.make_tensor_value_info(self.name, self.element_type, self.shape)


class Builder:
    """`g.Add(x, 1.0)` adds a node. Numbers, lists and arrays become initializers."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.opset = self.pick(18, 21, 21, 23)
        self.sloppiness = self.pick(0, 0.02, 0.05, 0.12)
        """The chance that any one detail departs from its pattern."""
        self.scope = ()
        self.nodes, self.values, self.outputs = [], [], []
        self.constants = {}
        self.inputs = {}
        """For each input, the function that makes its data from a generator and a shape."""

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def near(self, right, *wrong):
        return self.pick(*wrong) if self.chance(self.sloppiness) else right

    def input(self, shape, fill=None, element_type=TensorProto.FLOAT):
        sizes = tuple(1 if size is None else size for size in shape)
        value = Value(f"input{len(self.inputs)}", sizes, element_type)
        self.inputs[value] = fill
        return value

    def constant(self, array, role="constant"):
        array = np.asarray(array)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        name = ".".join((*self.scope, role))
        name += f"_{len(self.constants)}" if name in self.constants else ""
        self.constants[name] = numpy_helper.from_array(array, name)
        return Value(name, array.shape, self.constants[name].data_type)

    def weight(self, *shape, role="weight", scale=1.0, offset=0.0):
        """Now and then it is an input, or is tied to an earlier weight."""
        shape = tuple(FREE_WIDTH if size == "channels" else size for size in shape)
        shape = tuple(size if isinstance(size, int) else 1 for size in shape)

        def fill(numbers, shape):
            return numbers.standard_normal(shape) * scale + offset

        kind = self.near("own", "input", "tied")
        if kind == "input":
            return self.input(shape, fill)
        for name, tensor in self.constants.items() if kind == "tied" else ():
            if tuple(tensor.dims) == shape and name.endswith(role):
                return Value(name, shape)
        return self.constant(fill(self.numbers, shape), role)

    def number(self, number, partner):
        """A constant of one element, or nearly."""
        number = self.near(number, number * 1.02, -number, number + 1)
        shape = self.near((), (1,), (1,) * partner.rank, (1,) * min(partner.rank + 1, 5))
        return self.constant(np.full(shape, number))

    def __getattr__(self, op_type):
        return lambda *inputs, **attributes: self.add(op_type, *inputs, **attributes)

    def add(self, op_type, *inputs, outputs=1, domain="", shapes=None, **attributes):
        """`shapes` gives those of the float results, where onnx has no rule for the operator."""
        if op_type in _ARITHMETIC:
            partner = next(each for each in inputs if isinstance(each, Value))
            inputs = [self.number(x, partner) if isinstance(x, float) else x for x in inputs]
            if self.chance({"Add": 0.4, "Mul": 0.4}.get(op_type, self.sloppiness / 3)):
                inputs.reverse()
        inputs = [x if isinstance(x, Value | None) else self.constant(x) for x in inputs]
        label = f"{op_type}_{len(self.nodes)}"
        node = helper.make_node(
            op_type,
            [each.name if each else "" for each in inputs],
            [f"{label}_output_{index}" for index in range(outputs)],
            "/".join(("", *self.scope, label)) if self.scope else label,
            domain=domain,
            **attributes,
        )
        if shapes is None:
            results = self._inferred(node, [each for each in inputs if each])
        else:
            results = list(map(Value, node.output, shapes))
        self.nodes.append(node)
        self.values += results
        return self._spoiled(results[0]) if outputs == 1 else results

    def _inferred(self, node, inputs):
        types = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, self.opset),
            node,
            {each.name: each.declared().type for each in inputs},
            {name: self.constants[name] for name in node.input if name in self.constants},
            [helper.make_opsetid("", self.opset)],
        )
        tensors = [types[name].tensor_type for name in node.output]
        return [
            Value(name, tuple(map(_size, tensor.shape.dim)), tensor.elem_type)
            for name, tensor in zip(node.output, tensors, strict=True)
        ]

    def _spoiled(self, value):
        if value.element_type != TensorProto.FLOAT:
            return value
        match self.near("private", "output", "reader", "cast", "identity"):
            case "output":
                self.outputs.append(value)
            case "reader":
                self.outputs.append(self.add(self.pick("Neg", "Relu", "Abs"), value))
            case "cast":
                return self.Cast(value, to=TensorProto.FLOAT)
            case "identity":
                return self.Identity(value)
        return value

    def model(self):
        graph = helper.make_graph(
            self.nodes,
            "random",
            [each.declared() for each in self.inputs],
            [each.declared() for each in dict.fromkeys(self.outputs)],
            list(self.constants.values()),
        )
        opsets = {node.domain: 1 for node in self.nodes} | {"": self.opset}
        imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
        return helper.make_model(graph, opset_imports=imports, ir_version=11)


def _size(dim):
    return dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None
