"""Files of any size for the scale section. Each builder returns a question about its file."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from .judging import Question


def matmuls(file: Path, layers: int, width: int, external: bool) -> Question:
    """A chain of square MatMuls. External weights are written one by one."""
    random = np.random.default_rng(0)
    weight = random.standard_normal((width, width), np.float32) / np.float32(width**0.5)
    x = y = random.standard_normal((1, width), np.float32)
    weights = []
    for layer in range(layers):
        weight = np.roll(weight, 1, 0)
        y = y @ weight
        if not external:
            weights.append(numpy_helper.from_array(weight, f"w{layer}"))
            continue
        with file.with_suffix(".data").open("ab") as data:
            place = {
                "location": Path(data.name).name,
                "offset": data.tell(),
                "length": weight.nbytes,
            }
            data.write(weight.data)
        tensor = TensorProto(name=f"w{layer}", data_type=TensorProto.FLOAT, dims=weight.shape)
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        weights.append(tensor)
    nodes = [helper.make_node("MatMul", [f"x{k}", f"w{k}"], [f"x{k + 1}"]) for k in range(layers)]
    _save(file, nodes, weights, width)
    return Question({"x0": x}, [y])


def chain(file: Path, count: int) -> Question:
    """Small residual layers of five nodes, each with weights of its own."""
    random = np.random.default_rng(0)
    x = y = random.standard_normal((1, 8), np.float32)
    nodes, weights = [], [numpy_helper.from_array(np.array(0.5, np.float32), "half")]
    for k in range(count // 5):
        w, b = random.standard_normal((8, 8), np.float32) / 4, random.random(8, np.float32)
        y = (np.tanh(y @ w + b) + y) * np.float32(0.5)
        weights += [numpy_helper.from_array(w, f"w{k}"), numpy_helper.from_array(b, f"b{k}")]
        nodes += [
            helper.make_node("MatMul", [f"x{k}", f"w{k}"], [f"product{k}"]),
            helper.make_node("Add", [f"product{k}", f"b{k}"], [f"biased{k}"]),
            helper.make_node("Tanh", [f"biased{k}"], [f"bent{k}"]),
            helper.make_node("Add", [f"bent{k}", f"x{k}"], [f"sum{k}"]),
            helper.make_node("Mul", [f"sum{k}", "half"], [f"x{k + 1}"]),
        ]
    _save(file, nodes, weights, 8)
    return Question({"x0": x}, [y])


def loop(file: Path, trips: int) -> Question:
    """Counts a row upwards, and keeps every step as a scan output."""
    width = 16384  # The outputs must dwarf the freed memory that the process can reuse.
    carried = [helper.make_tensor_value_info(name, TensorProto.BOOL, []) for name in ("go", "on")]
    trip = helper.make_tensor_value_info("trip", TensorProto.INT64, [])
    body = helper.make_graph(
        [
            helper.make_node("Identity", ["go"], ["on"]),
            helper.make_node("Add", ["row", "one"], ["next"]),
            helper.make_node("Identity", ["next"], ["kept"]),
        ],
        "body",
        [trip, carried[0], _floats("row", 1, width)],
        [carried[1], _floats("next", 1, width), _floats("kept", 1, width)],
    )
    constants = {"trips": np.array(trips), "true": np.array(True), "one": np.array(1, np.float32)}
    node = helper.make_node("Loop", ["trips", "true", "x0"], ["last", "steps"], body=body)
    weights = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    _save(file, [node], weights, width, trips)
    x = np.zeros((1, width), np.float32)
    return Question({"x0": x}, [x + np.arange(1, trips + 1, dtype=np.float32)[:, None, None]])


def _floats(name: str, *shape: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def _save(
    file: Path, nodes: list[onnx.NodeProto], weights: list[TensorProto], width: int, *leading: int
) -> None:
    result = _floats(nodes[-1].output[-1], *leading, 1, width)
    graph = helper.make_graph(nodes, "scale", [_floats("x0", 1, width)], [result], weights)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
    file.write_bytes(model.SerializeToString())
