"""verify against onnxruntime: outputs, nodes, and precision flags."""

import json

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx2torch_bridge as bridge
from model_zoo.tf32 import simulated_tf32, to_tf32
from onnx2torch_bridge.compare import Tolerance
from onnx2torch_bridge.ops import registry
from onnx2torch_bridge.ops.nn import activations
from onnx2torch_bridge.passes import pipeline
from onnx2torch_bridge.validation import regions, verification
from onnx2torch_bridge.validation.tf32 import TF32_TOLERANCE, allowed_tf32
from tests.data_sets import parsed
from tests.helpers import assert_same, floats, node_model, shared

CHAIN = parsed(
    "float[n, 8] x",
    """half = Constant<value_float=0.5>() a = Sub(x, half)
    b = LeakyRelu<alpha=0.25>(a) c = Exp(b) y = Add(c, a)""",
)
CUDA = torch.device("cuda")


@pytest.fixture(params=[2, 128])
def run_length(request, monkeypatch):
    monkeypatch.setattr(regions, "_MOST_NODES", request.param)


def override(op_type, function):
    @bridge.register_op(op_type)
    class Wrong(nn.Module):
        def __init__(self, **attributes):
            super().__init__()

        def forward(self, x):
            return function(x)


def test_a_right_model_matches_in_every_node(run_length):
    report = bridge.verify(CHAIN, nodes=True)
    assert report.matches and report.nodes.first_drift is None
    assert [check.outputs for check in report.nodes.checks] == [("a",), ("b",), ("c",), ("y",)]


def test_only_the_wrong_node_is_faulty_though_all_after_it_drift(run_length, tmp_path):
    override("LeakyRelu", torch.relu)
    assert not bridge.verify(CHAIN)
    report = bridge.verify(CHAIN, nodes=True)
    assert not report.matches
    assert [check.op_type for check in report.nodes.faults] == ["LeakyRelu"]
    assert [check.drifts for check in report.nodes.checks] == [False, True, True, True]
    assert "alpha = 0.25" in repr(report) and "a: float32[2, 8]" in repr(report)
    fault = json.loads(json.dumps(report.to_dict(), allow_nan=False))["nodes"]["first_fault"]
    assert fault["attributes"] == {"alpha": "0.25"} and fault["opset"] == 21

    report.nodes.save_fault(tmp_path / "bug")
    assert not bridge.verify(tmp_path / "bug")
    with pytest.raises(bridge.BridgeError, match="not an empty folder"):
        report.nodes.save_fault(tmp_path / "bug")
    registry.CUSTOM.clear()
    assert bridge.verify(tmp_path / "bug")


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda x: x @ x, "it raised: mat1 and mat2"),
        (lambda x: x[:, :3], r"shape [2, 3]"),
        (lambda x: x.double(), "type float64"),
        (lambda x: x * torch.nan, "values differ"),
    ],
)
def test_other_kinds_of_fault(run_length, function, problem):
    override("LeakyRelu", function)
    report = bridge.verify(CHAIN, nodes=True)
    assert not report.matches
    assert [check.op_type for check in report.nodes.faults] == ["LeakyRelu"]
    assert problem in report.nodes.first_fault.problem
    json.dumps(report.to_dict(), allow_nan=False)


def test_a_faulty_node_of_a_domain_that_is_not_imported():
    model, _ = node_model("Gelu", [floats(2, 8)], domain="com.microsoft")
    model.opset_import.remove(next(each for each in model.opset_import if each.domain))

    @bridge.register_op("Gelu", domain="com.microsoft")
    class Wrong(nn.Module):
        def forward(self, x):
            return -x

    report = bridge.verify(model, nodes=True)
    assert "whose domain is not imported" in repr(report)
    assert report.to_dict()["nodes"]["first_fault"]["opset"] is None


def test_amplified_rounding_is_not_a_fault():
    model = parsed(
        "float[64] x", "k = Constant<value_float=1e6>() a = Exp(x) b = Mul(a, k) y = Sin(b)"
    )
    override("Exp", lambda x: x.exp() * (1 + 3e-7))
    assert not bridge.verify(model)
    report = bridge.verify(model, nodes=True)
    assert report.matches and not report.outputs_match
    assert report.nodes.first_drift.op_type == "Sin" and "amplifies rounding" in repr(report)


def test_a_fault_in_a_fusion_is_not_taken_for_rounding(monkeypatch):
    def wrong_fusion(graph):
        for node in graph:
            if node.op_type == "Exp" and [user.op_type for user, _ in node.outputs[0].uses()] == [
                "Add"
            ]:
                node.op_type = "Sin"

    monkeypatch.setattr(pipeline, "fuse", wrong_fusion)
    report = bridge.verify(CHAIN, nodes=True)
    assert not report.matches and not report.nodes.faults and "fusion" in repr(report)
    assert report.summary().startswith("MISMATCH: 0 of 1 results match, though no single node")


def test_subgraphs_sequences_and_unused_outputs_cross_between_runs(run_length):
    body = """a = Relu(x) s = SequenceConstruct(a, x) k = Constant<value_ints=[2]>()
        top, unused = TopK(a, k) n = Neg(a) i = Constant<value_int=1>()
        y = If(c) <then_branch = t () => (float[] p) { p = Abs(n) },
                   else_branch = e () => (float[] q) { r = SequenceAt(s, i) q = Add(r, n) }>"""
    report = bridge.verify(parsed("float[3, 4] x, bool c", body, "y, top"), nodes=True)
    assert report.matches and len(report.nodes.checks) == 5


def test_a_random_model_is_given_onnxruntimes_draws(run_length):
    model = parsed("float[5] x", "a = Abs(x) r = RandomNormalLike(a) b = Exp(r) y = Add(b, x)")
    report = bridge.verify(model, nodes=True)
    assert report.matches and "random" in report.notes[1] and "3 of 3 nodes" in report.summary()
    override("Exp", torch.sin)
    assert not bridge.verify(model)
    with pytest.raises(bridge.BridgeError, match="The model is random"):
        bridge.verify(parsed("float[5] x", "y = RandomNormalLike(x)"))


def test_onnxruntimes_sigmoid_is_allowed_its_own_error_and_no_more():
    model = parsed("float[50] x", "y = Sigmoid(x)")
    inputs = {"x": np.linspace(-17, -15, 50)}
    assert bridge.verify(model, inputs=inputs, nodes=True).outputs_match
    override("Sigmoid", lambda x: x.sigmoid() + 1e-6)
    assert bridge.verify(model, inputs=inputs, nodes=True).nodes.faults


@pytest.mark.parametrize("narrow", ["BFLOAT16", "FLOAT8E4M3FN", "FLOAT8E5M2"])
def test_types_that_numpy_lacks(run_length, narrow):
    to = getattr(onnx.TensorProto, narrow)
    model = parsed("float[7] x", f"a = Neg(x) b = Cast<to={to}>(a) y = Cast<to=1>(b)", "y, b")
    report = bridge.verify(model, nodes=True)
    assert report.outputs_match and report.nodes.largest_isolated == 0


def test_what_onnxruntime_cannot_load_is_refused():
    with pytest.raises(bridge.BridgeError, match="onnxruntime cannot load"):
        bridge.verify(parsed("double[2] x", "y = Celu(x)"))


def test_a_wrong_operator_in_the_middle_of_a_real_model(tmp_path):
    folder = shared("models/ppocr-v2-cls")

    @bridge.register_op("HardSigmoid")
    class TorchsOwn(activations.HardSigmoid):
        def forward(self, x):
            return nn.functional.hardsigmoid(x)  # Its slope is 1/6, and the model's is 0.2.

    nodes = bridge.verify(folder, nodes=True).nodes
    wrong = [check for check in nodes.checks if check.op_type == "HardSigmoid"]
    assert nodes.faults == wrong and nodes.first_drift is wrong[0]
    nodes.save_fault(tmp_path / "bug")
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.*")) < 2000
    assert not bridge.verify(tmp_path / "bug")


@pytest.fixture
def tf32_allowed():
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = "none"


def test_the_tolerance_follows_the_flags(tf32_allowed):
    limits, (note,) = verification.limits_on(CUDA, None, None)
    assert limits.tolerance() == TF32_TOLERANCE and "TF32 in matrix products" in note
    assert verification.limits_on(CUDA, 0, 1e-6)[0].tolerance() == Tolerance(0, 1e-6)
    limits, notes = verification.limits_on(torch.device("cpu"), None, None)
    assert limits.tolerance() == Tolerance() and not notes


@pytest.mark.parametrize("strict", [False, True])
def test_flags_change_only_on_request_and_are_restored(tf32_allowed, strict):
    before, during = allowed_tf32(CUDA), []
    override("Exp", lambda x: during.append(allowed_tf32(CUDA)) or x.exp())
    assert bridge.verify(CHAIN, strict_float32=strict)
    with pytest.raises(bridge.BridgeError):
        bridge.verify("absent.onnx", strict_float32=strict)
    assert during == [[] if strict else before] and allowed_tf32(CUDA) == before
    assert torch.backends.cudnn.allow_tf32


def test_simulated_tf32_keeps_ten_bits_in_products():
    assert to_tf32(torch.tensor([1 + 2**-10, 1 + 2**-12, -1 - 3 * 2**-12])).tolist() == [
        *(1 + 2**-10, 1, -1 - 2**-10)
    ]
    x, w = torch.from_numpy(floats(4, 9)), torch.from_numpy(floats(5, 9))
    with simulated_tf32():
        rounded = nn.functional.linear(x, w)
    assert_same(rounded.numpy(), (to_tf32(x) @ to_tf32(w).T).numpy(), Tolerance(0, 1e-6))
