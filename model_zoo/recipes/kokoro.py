"""Kokoro, cut at the two places where runtimes cannot be expected to agree.

Its vocoder reads the spectrum of a sum of sines, phases included. Most frequencies there are
silent, so rounding alone decides their phase, and the waveform with it. It also rounds each
phoneme's duration to whole frames, and in int8 some fall on the other side. The file made here
takes the spectrum and the frames as inputs, so that the stages between them can be compared.
"""

import json
from pathlib import Path

import numpy as np
import onnx

from onnx2torch_bridge.validation.sessions import open_session

from ..oracle import Feeds, answers
from .hub import hub_file
from .speech import PHONEMES

REPOSITORY = "onnx-community/Kokoro-82M-v1.0-ONNX"
FLOAT, INT8 = "onnx/model.onnx", "onnx/model_quantized.onnx"
CUTS = {
    "/encoder/Round_output_0": "frames",
    "/decoder/decoder/generator/Concat_3_output_0": "spectrum",
}
STAGES = {
    "durations": "/encoder/Div_output_0",
    "pitch": "/encoder/F0_proj/Conv_output_0",
    "energy": "/encoder/N_proj/Conv_output_0",
    "features": "/decoder/decoder/decode.3/Div_4_output_0",
    "sine_angles": "/decoder/decoder/generator/m_source/l_sin_gen/Transpose_3_output_0",
}


def published(name: str) -> Path:
    return hub_file(REPOSITORY, name)


def inputs() -> Feeds:
    numbers = json.loads(hub_file(REPOSITORY, "tokenizer.json").read_bytes())["model"]["vocab"]
    return {
        "input_ids": np.array([[0, *(numbers[symbol] for symbol in PHONEMES), 0]], np.int64),
        "style": np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32),
        "speed": np.ones(1, np.float32),
    }


def cut(name: str, model: Path) -> list[Feeds]:
    proto = onnx.load_model_from_string(published(name).read_bytes())
    graph = proto.graph
    graph.output.extend(map(_floats, CUTS))
    onnx.save(proto, model)
    values = answers(open_session(model), inputs())

    del graph.output[-len(CUTS) :]
    graph.input.extend(map(_floats, CUTS.values()))
    for node in graph.node:
        node.input[:] = [CUTS.get(each, each) for each in node.input]
    for stage, value in STAGES.items():
        graph.node.append(onnx.helper.make_node("Identity", [value], [stage]))
        graph.output.append(_floats(stage))
    onnx.save(proto, model)
    return [inputs() | {given: values[value] for value, given in CUTS.items()}]


def _floats(name: str) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
