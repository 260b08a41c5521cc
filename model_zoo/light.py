"""The nine zoo architectures in the onnx package, given seeded random weights.

As shipped, every weight has one value, so the output hardly depends on the input and a wrong
padding would pass. The weights made here keep the signal's size from layer to layer.
"""

from math import prod, sqrt
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from .oracle import Feeds

NAMES = (
    *("bvlc_alexnet", "densenet121", "inception_v1", "inception_v2", "resnet50"),
    *("shufflenet", "squeezenet", "vgg19", "zfnet512"),
)


def build(name: str, model: Path) -> list[Feeds]:
    proto = onnx.load(Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx")
    graph = proto.graph
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    (image,) = (each for each in graph.input if each.name not in stored)
    shapes = {name: array.shape for name, array in stored.items() if array.dtype == np.float32}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shapes[node.output[0]] = tuple(stored.pop(node.input[0]))
        graph.node.remove(node)

    random = np.random.default_rng(0)
    uses = {name: (node, slot) for node in graph.node for slot, name in enumerate(node.input)}
    del graph.initializer[:]
    for weight in [each for each in {**stored, **shapes} if each in uses]:
        if weight in shapes:
            centre, spread = _range(weight, shapes[weight], uses)
            values = random.random(shapes[weight], np.float32)
            values *= 2 * spread
            values += centre - spread
        else:
            values = stored[weight]
        graph.initializer.append(numpy_helper.from_array(values, weight))
    # Files of this age must list their weights among the inputs.
    declared = [
        onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in graph.initializer
    ]
    del graph.input[:]
    graph.input.extend([image, *declared])
    if graph.node[-1].op_type == "Softmax":
        # Softmax hides errors in all but the highest scores, so check what goes into it too.
        scores = graph.output.add()
        scores.CopyFrom(graph.output[0])
        scores.name = graph.node[-1].input[0]
    onnx.save(proto, model)
    return [{image.name: picture(random)}]


def _range(
    name: str, shape: tuple[int, ...], uses: dict[str, tuple[onnx.NodeProto, int]]
) -> tuple[float, float]:
    """The centre and half width of a weight's uniform distribution, from what it is used for."""
    node, slot = uses[name]
    while node.op_type in ("Reshape", "Unsqueeze"):
        node, slot = uses[node.output[0]]
    match node.op_type, slot:
        case "Conv", 1 if shape[1] == 1:
            return 0, sqrt(3 / prod(shape[1:]))  # ShuffleNet's depthwise layers have no Relu.
        case "Conv", 1:
            return 0, sqrt(6 / prod(shape[1:]))  # He's scale, for a layer before a Relu.
        case "Gemm", 1:
            return 0, sqrt(6 / shape[-1])  # All of these store their weights transposed.
        case "BatchNormalization", 1 if uses[node.output[0]][0].op_type == "Sum":
            return 0.4, 0.1  # Or the signal would double at each residual block.
        case ("BatchNormalization", 1 | 4) | ("Mul", _):
            return 1, 0.2
    return 0, 0.05


def picture(random: np.random.Generator) -> NDArray[np.float32]:
    """Patches of several sizes. Plain noise looks the same everywhere once it is pooled."""
    layers = (
        random.standard_normal((1, 3, 224 // size, 224 // size)).repeat(size, 2).repeat(size, 3)
        for size in (1, 7, 28, 112)
    )
    return np.asarray(sum(layers) / 2, np.float32)
