"""Random programs on sizes give onnxruntime's answers, as converted and as exported."""

import random

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import onnx2torch_bridge as bridge
from tests.helpers import assert_same, floats, make_model, run_bridge, run_onnxruntime


class Program:
    """Grows a graph of int64 vectors, each with its length, from the shape of x."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.nodes, self.weights = [], {}
        self.vectors = [(self.add("Shape", "x"), 3)]
        for _ in range(8):
            self.vectors.append(self.step(*self.rng.choice(self.vectors[-3:])))

    def add(self, op_type, *inputs, **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(make_node(op_type, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value):
        self.weights[name := f"c{len(self.weights)}"] = np.asarray(value)
        return name

    def step(self, vector, length):
        rng, add = self.rng, self.add
        peers = [name for name, size in self.vectors if size in (1, length)]
        other = rng.choice([*peers, rng.randint(-5, 5), [rng.randint(-5, 5)] * length])
        match rng.randrange(10):
            case 0:
                return add(rng.choice(["Add", "Sub", "Min", "Max"]), other, vector), length
            case 1:
                divisor = rng.choice([-3, -1, 2, 5])
                op_type, attributes = rng.choice(
                    [("Div", {}), ("Mul", {}), ("Mod", {}), ("Mod", {"fmod": 1})]
                )
                return add(op_type, vector, divisor, **attributes), length
            case 2:
                indices = [rng.randrange(-length, length) for _ in range(rng.randint(1, 3))]
                return add("Gather", vector, indices), len(indices)
            case 3:
                start, step = rng.randrange(length), rng.choice([1, 2, -1])
                end = 99 if step > 0 else -99
                return add("Slice", vector, [start], [end], [0], [step]), len(
                    range(length)[start::step]
                )
            case 4:
                return add("Concat", vector, [rng.randint(-2, 9)], axis=0), length + 1
            case 5:
                test = add(rng.choice(["Equal", "Less", "GreaterOrEqual"]), vector, other)
                return add("Where", add("Not", test), vector, other), length
            case 6:
                return add("Cast", add("Cast", vector, to=rng.choice([1, 6, 9, 11])), to=7), length
            case 7:
                scaled = add(
                    "Mul", add("Cast", vector, to=1), np.float32(rng.choice([0.7, 0.5, -1.1]))
                )
                return add("Cast", add(rng.choice(["Floor", "Ceil", "Abs"]), scaled), to=7), length
            case 8:
                return add("ReduceProd", add("Mod", vector, 4)), 1
        matrix = add("Expand", add("Unsqueeze", add("Neg", vector), [1]), [1, 2])
        return add("Reshape", add("Transpose", matrix), [-1]), 2 * length

    def model(self):
        """The last vector is used both as sizes and as data."""
        last = self.vectors[-1][0]
        sizes = self.add("Mod", self.add("Slice", last, [0], [3]), 5)
        outputs = [last, self.add("ConstantOfShape", sizes)]
        return make_model(self.nodes, {"x": floats(1, 1, 1)}, outputs, self.weights, dynamic=True)


@pytest.mark.parametrize("first_seed", range(0, 300, 100))
def test_random_programs(first_seed):
    for seed in range(first_seed, first_seed + 100):
        model = Program(seed).model()
        if seed % 3 == 0:
            model.graph.input[0].type.tensor_type.ClearField("shape")
        exported = bridge.export(bridge.convert(model))
        for feeds in ({"x": floats(10, 0, 7)}, {"x": floats(1, 20, 2)}):
            expected = run_onnxruntime(model, feeds)
            try:
                assert_same(run_bridge(model, feeds), expected)
                assert_same(run_onnxruntime(exported, feeds), expected)
            except Exception as error:
                error.add_note(f"seed {seed}\n{onnx.printer.to_text(model)}")
                raise
