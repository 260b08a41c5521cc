"""One rule judges verify and export(check=True), and it follows the model's precision."""

import numpy as np
import onnx
import pytest
import torch
from onnx.helper import make_node

import onnx2torch_bridge as bridge
from onnx2torch_bridge.errors import ExportError
from onnx2torch_bridge.validation import saturation
from onnx2torch_bridge.validation.export_check import check_export
from onnx2torch_bridge.validation.reference import read_flat
from onnx2torch_bridge.validation.rounding_noise import Spread
from onnx2torch_bridge.validation.tolerances import Judge, Limits, output_precisions
from tests.data_sets import parsed
from tests.helpers import floats, make_model, node_model, run_onnxruntime, shared

X = floats(32, 64)


def network(precision, depth=1, gain=1.0):
    """Layers that each round their input. `gain` makes the last one wrong."""
    dtype = np.float16 if precision == "float16" else np.float32
    nodes, weights = [], {"gain": np.array(gain, dtype)}
    for i in range(depth):
        weights[f"w{i}"] = (floats(64, 64, seed=i + 1) / 5).astype(dtype)
        if precision == "quantised":
            nodes += [
                make_node("DynamicQuantizeLinear", [f"x{i}"], [f"q{i}", f"s{i}", f"z{i}"]),
                make_node("DequantizeLinear", [f"q{i}", f"s{i}", f"z{i}"], [f"r{i}"]),
            ]
        else:
            nodes.append(make_node("Identity", [f"x{i}"], [f"r{i}"]))
        nodes.append(make_node("MatMul", [f"r{i}", f"w{i}"], [f"m{i}"]))
        nodes.append(make_node("Tanh", [f"m{i}"], [f"x{i + 1}"]))
    nodes.append(make_node("Mul", [f"x{depth}", "gain"], ["y"]))
    return make_model(nodes, {"x0": X.astype(dtype)}, ["y"], weights)


@pytest.mark.parametrize(
    ("precision", "gain"), [("float32", 1.0015), ("float16", 1.01), ("quantised", 1.03)]
)
def test_a_right_export_passes_and_a_slightly_wrong_one_does_not(precision, gain):
    model = network(precision, depth=2)
    assert bridge.verify(model)
    module = bridge.convert(model)
    bridge.export(module, check=True)
    with pytest.raises(ExportError, match="does not match"):
        check_export(module, None, network(precision, depth=2, gain=gain))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("h = Cast<to=10>(x) y = Cast<to=1>(h) z = Neg(x)", ("float16", "float32")),
        ("h = Cast<to=10>(x) y = Cast<to=1>(h) z = Cast<to=16>(y)", ("float16", "bfloat16")),
        ("y, s, o = DynamicQuantizeLinear(x) z = Neg(x)", ("quantised", "float32")),
        (
            "h = Constant<value=float16[1]{15360}>() w = Cast<to=1>(h) y = Mul(x, w) z = Neg(y)",
            ("float32", "float32"),
        ),
    ],
)
def test_only_rounding_on_the_way_to_an_output_counts(body, expected):
    graph = read_flat(parsed("float[4] x", body, "y, z")).graph
    assert tuple(output_precisions(graph).values()) == expected


def test_amplified_rounding_is_allowed_as_far_as_onnxruntime_shows_it():
    model, feeds = network("float16", depth=30), {"x0": X.astype(np.float16)}
    report = bridge.verify(model, inputs=feeds)
    assert report.matches and "onnxruntime by" in report.checks[0].note
    assert not bridge.verify(model, inputs=feeds, atol=4e-3)

    (right,) = run_onnxruntime(model, feeds)
    judge = Judge(read_flat(model), lambda: [feeds], Limits())
    one_wrong = right.copy()
    one_wrong[0, 0] += 1
    for wrong in (right * 1.2, right * 0, right[::-1], right * np.nan, right[1:], one_wrong):
        assert not judge.check("", "y", wrong, right).matches


def test_random_draws_are_not_taken_for_rounding_noise():
    model = parsed("float16[256] x", "r = RandomNormalLike<scale=0.1>(x) y = Add(x, r)")
    x = floats(256, dtype=np.float16)
    judge = Judge(read_flat(model), lambda: [{"x": x}], Limits())
    assert not judge.check("", "y", x * 1.05, x).matches


def test_no_noise_excuses_an_output_that_is_nothing_like_the_expected_one():
    assert not Spread.between(X / 2, X).is_within(Spread(1.0, 1.0))


DATA, WEIGHT = np.full((2, 64), 255, np.uint8), np.full((64, 3), 127, np.int8)
ONE, SCALE, ZEROS = np.ones((), np.float32), np.float32(1e4), (np.uint8(0), np.int8(0))
QLINEAR = [DATA, ONE, ZEROS[0], WEIGHT, ONE, ZEROS[1]]


@pytest.mark.parametrize(
    ("op_type", "domain", "inputs"),
    [
        ("MatMulInteger", "", [DATA, WEIGHT]),
        ("QLinearMatMul", "", [*QLINEAR, SCALE, ZEROS[0]]),
        ("QGemm", "com.microsoft", QLINEAR),
        ("MatMulIntegerToFloat", "com.microsoft", [DATA, WEIGHT, ONE, np.ones(3, np.float32)]),
        ("DynamicQuantizeMatMul", "com.microsoft", [np.float32(DATA), WEIGHT, ONE]),
    ],
)
def test_onnxruntimes_clipped_sums_are_not_blamed_on_us(op_type, domain, inputs, monkeypatch):
    monkeypatch.setattr(saturation, "saturates_here", lambda: True)
    model, feeds = node_model(op_type, inputs, domain=domain, constant=range(1, len(inputs)))
    assert saturation.saturating_nodes(read_flat(model).graph)
    report = bridge.verify(model, inputs=feeds, nodes=True)
    assert report.matches and report.outputs_match
    bridge.export(bridge.convert(model), args=torch.from_numpy(inputs[0]), check=True)


def test_a_float16_bert_from_onnxruntimes_converter():
    folder = shared("exporters/float16-bert")
    assert bridge.verify(folder) and bridge.verify(folder, nodes=True).outputs_match
    module = bridge.convert(onnx.load(folder / "model.onnx"))
    bridge.export(module, check=True)
