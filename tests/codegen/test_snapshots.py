"""The text of generated models. After a change on purpose, run with UPDATE_SNAPSHOTS=1."""

import os
from pathlib import Path

import onnx.parser
import pytest
from onnx import helper

import onnx2torch_bridge as bridge
from onnx2torch_bridge import to_source
from tests.helpers import floats, make_model

HEADER = '<ir_version: 10, opset_import: ["" : 21]>'


def blocks():
    nodes, weights, x = [], {}, "x"
    for index in range(3):
        path, scope = f"layers.{index}.dense", f"/layers.{index}"
        weights[f"{path}.weight"] = floats(4, 4, seed=index)
        weights[f"{path}.bias"] = floats(4, seed=index)
        inputs = [x, f"{path}.weight", f"{path}.bias"]
        nodes += [
            helper.make_node("Gemm", inputs, [f"h{index}"], f"{scope}/dense/Gemm", transB=1),
            helper.make_node("Relu", [f"h{index}"], [f"r{index}"], f"{scope}/Relu"),
            helper.make_node("Add", [f"r{index}", x], [f"y{index}"], f"{scope}/Add"),
        ]
        x = f"y{index}"
    return make_model(nodes, {"x": floats(2, 4)}, [x], weights, dynamic=True)


def sizes():
    return onnx.parser.parse_model(f"""{HEADER}
    g (float[batch, 3, height, width] image) => (float[?, ?] best, int64[?, ?] places)
    <int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] end = {{9223372036854775807}},
     float half = {{0.5}}>
    {{
        batch = Shape<end = 1>(image)
        height = Shape<start = 2, end = 3>(image)
        width = Shape<start = 3>(image)
        rows = Sub(height, one)
        pixels = Mul(rows, width)
        shape = Concat<axis = 0>(batch, pixels)
        cropped = Slice(image, one, end, two)
        grey = ReduceMean(cropped, one)
        dim = Mul(grey, half)
        flat = Reshape(dim, shape)
        best, places = TopK(flat, two)
    }}""")


def branches():
    return onnx.parser.parse_model(f"""{HEADER}
    g (float[n] x, bool negate, int64 steps) => (float[n] total)
    {{
        start = If(negate)<
            then_branch = a () => (float[n] negated) {{ negated = Neg(x) }},
            else_branch = b () => (float[n] positive) {{ positive = Abs(x) }}>
        total = Loop(steps, , start)<
            body = c (int64 step, bool going, float[n] state) => (bool on, float[n] next) {{
                on = Identity(going)
                next = Add(state, x)
            }}>
    }}""")


@pytest.mark.parametrize("model", [blocks, sizes, branches])
def test_snapshot(model, tmp_path):
    to_source(bridge.convert(model()), tmp_path)
    text = (tmp_path / "model.py").read_text()
    snapshot = Path(__file__).parent / "snapshots" / f"{model.__name__}.txt"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        snapshot.write_text(text)
    assert text == snapshot.read_text()
