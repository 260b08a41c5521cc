"""Which constants train, and which are in the state_dict."""

import json
import pickle

import numpy as np
import onnx
import pytest
import torch
from onnx.helper import make_node

import onnx2torch_bridge as bridge
from tests.codegen.test_packages import check
from tests.helpers import assert_same, floats, make_model, run_bridge, run_onnxruntime, shared


def program(text, inputs, weights):
    """Lines such as "y Add a b". The last line makes the output."""
    lines = [line.split() for line in text.split(";")]
    nodes = [make_node(op, given, [made]) for made, op, *given in lines]
    return make_model(nodes, inputs, [lines[-1][0]], weights)


def trained(model):
    """The same for the model's export."""
    module = bridge.convert(model)
    sizes = sorted(each.numel() for each in module.parameters())
    again = bridge.convert(bridge.export(module))
    assert sorted(each.numel() for each in again.parameters()) == sizes
    assert len(again.state_dict()) == len(module.state_dict())
    return sizes


NORMS = {
    "keras": "s Add c1 e; r Sqrt s; i Reciprocal r; g Mul i c2; p Mul h g; q Mul c3 g; "
    "t Sub c4 q; y Add p t",
    "plain": "d Sub h c3; s Add c1 e; r Sqrt s; n Div d r; p Mul n c2; y Add p c4",
    "power": "d Sub h c3; s Add e c1; i Pow s half; g Mul i c2; p Mul d g; y Add p c4",
}


@pytest.mark.parametrize("form", NORMS)
def test_the_statistics_of_a_decomposed_batch_norm_do_not_train(form):
    weights = {f"c{i}": abs(floats(3, seed=i)) for i in (1, 2, 3, 4)}
    weights |= {"w": floats(4, 3), "e": np.float32(1e-3), "half": np.float32(-0.5)}
    model = program(f"h MatMul x w; {NORMS[form]}", {"x": floats(2, 4)}, weights)
    assert trained(model) == [3, 3, 12]
    values = [each.detach().numpy() for each in bridge.convert(model).parameters()]
    assert not any(np.array_equal(v, weights[name]) for v in values for name in ("c1", "c3"))


@pytest.mark.parametrize(
    ("text", "shape", "sizes"),
    [
        ("a Mul x c; y Conv a w", (1, 3, 1, 1), [6]),
        ("a Sub x c; y Conv a w", (1, 3, 4, 4), [6]),
        ("a Add x c; y Conv a w", (1, 3, 4, 4), [6, 48]),
        ("r Relu x; a Mul r c; y Conv a w", (1, 3, 1, 1), [3, 6]),
    ],
)
def test_scaling_of_the_input_does_not_train(text, shape, sizes):
    weights = {"c": floats(*shape), "w": floats(2, 3, 1, 1)}
    assert trained(program(text, {"x": floats(1, 3, 4, 4)}, weights)) == sizes


@pytest.mark.parametrize(("offset", "sizes"), [(0, []), (0.25, [16])])
def test_the_weights_of_an_expectation_do_not_train(offset, sizes):
    bins = np.arange(16, dtype=np.float32).reshape(1, 16, 1, 1) + offset
    model = program("p Softmax x; y Conv p w", {"x": floats(1, 16, 4, 5)}, {"w": bins})
    assert trained(model) == sizes


def test_a_keras_network_trains_what_keras_trains():
    folder = shared("exporters/keras-lstm")
    source = json.loads((folder / "source.json").read_text())
    second_bias = 48  # ONNX, like torch, has two for each gate.
    assert sum(trained(folder / "model.onnx")) == source["trainable"] + second_bias
    names = dict(bridge.convert(shared("exporters/keras-cnn/model.onnx")).named_parameters())
    assert not [name for name in names if "rescaling" in name]


CHECKPOINTS = {
    "slope": ("y PRelu x c", (1,), True),
    "temperature": ("s Div x temperature; y Softmax s", (), True),
    "logit_scale": ("s Exp logit_scale; y Mul x s", (), True),
    "unnamed": ("y Mul x c", (), False),
    "folded": ("s Exp c; y Mul x s", (), False),
    "attention": ("k Transpose x; p MatMul x k; s Div p c; a Softmax s; y MatMul a x", (), False),
    "threshold": ("m Greater x c; y Where m x c", (), False),
    "table": ("y Add x anchors", (3,), False),
}


@pytest.mark.parametrize("case", CHECKPOINTS)
def test_another_checkpoint_s_state_dict_gives_its_answers(case):
    text, shape, trains = CHECKPOINTS[case]
    name = next(n for n in ("temperature", "logit_scale", "anchors", "c") if f" {n}" in text)
    feeds = {"x": floats(2, 3, 3) if case == "attention" else floats(3, 3)}
    first, second = (
        program(text, feeds, {name: np.full(shape, value, np.float32)}) for value in (0.37, 0.81)
    )
    if case == "attention":
        for model in (first, second):
            model.graph.node[0].CopyFrom(make_node("Transpose", ["x"], ["k"], perm=[0, 2, 1]))
    module = bridge.convert(first)
    module.load_state_dict(bridge.convert(second).state_dict())
    assert_same(module(torch.tensor(feeds["x"])).detach().numpy(), *run_onnxruntime(second, feeds))
    assert trained(first) == [1] * trains


VIEWS = {
    "Slice": "y Slice w zero size",
    "Expand": "s Shape x; y Expand w s",
    "Reshape": "s Shape x; y Reshape w s",
    "Gather": "y Gather w first",
    "Sum": "y Sum w",
    "Dropout": "y Dropout w",
    "CastLike": "y CastLike w x",
    "Sequence": "q SequenceConstruct w; y SequenceAt q first",
    "Clip": "y Clip w",
}


@pytest.mark.parametrize("case", VIEWS)
def test_writing_to_a_result_leaves_the_weights_alone(case):
    weights = {"w": floats(4, 3), "zero": np.int64([0]), "size": np.int64([2])}
    model = program(VIEWS[case], {"x": floats(4, 3)}, weights | {"first": np.int64(0)})
    module, x = bridge.convert(model), torch.zeros(4, 3)
    with torch.no_grad():
        before = module(x).clone()
        module(x).add_(5)
        assert torch.equal(module(x), before)


def with_default(listed):
    weights = {"w": floats(3, 3), "shift": floats(3), "temperature": np.float32([2])}
    feeds = {"x": floats(2, 3)}
    inputs = feeds | {name: weights[name] for name in listed}
    return program("h MatMul x w; a Add h shift; y Div a temperature", inputs, weights), feeds


@pytest.mark.parametrize(
    ("listed", "optional"),
    [
        (["shift"], ["shift"]),
        (["temperature"], ["temperature"]),
        (["w", "shift", "temperature"], ["temperature"]),
    ],
)
def test_an_input_with_a_default_is_an_optional_keyword(listed, optional):
    model, feeds = with_default(listed)
    module = bridge.convert(model)
    assert list(module.signature.optional_inputs) == optional
    assert trained(model) == [1, 3, 9]
    exported = bridge.export(module)
    for given in ({}, {name: floats(3 if name == "shift" else 1, seed=5) for name in optional}):
        expected = run_onnxruntime(model, feeds | given)
        assert_same(run_bridge(model, feeds | given), expected)
        assert_same(run_onnxruntime(exported, feeds | given), expected)
        tensors = {name: torch.tensor(array) for name, array in (feeds | given).items()}
        assert_same([bridge.optimize(module)(**tensors).numpy()], expected)


def test_default_sizes_and_axes_are_constants_to_tracers(tmp_path):
    file = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        net (float[n, 6] x, int64[3] shape, int64[1] axes) => (float[a, b] y)
        <int64[3] shape = {-1, 2, 3}, int64[1] axes = {1}> {
            split = Reshape(x, shape)
            y = ReduceSum<keepdims = 0>(split, axes)
        }""")
    module, x = bridge.convert(file), torch.randn(5, 6)
    program = torch.export.export(module, (x[:4].clone(),), dynamic_shapes=module.dynamic_shapes)
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    for run in (module, program.module(), compiled):
        torch.testing.assert_close(run(x), x.view(5, 2, 3).sum(1))
    given = {"shape": torch.tensor([-1, 3, 2]), "axes": torch.tensor([2])}
    for run in (pickle.loads(pickle.dumps(module)), bridge.optimize(module)):
        torch.testing.assert_close(run(x, **given), x.view(5, 3, 2).sum(2))
        torch.testing.assert_close(run(x), x.view(5, 2, 3).sum(1))
    feeds = {name: each.numpy() for name, each in (given | {"x": x}).items()}
    assert_same(run_onnxruntime(bridge.export(module), feeds), [x.view(5, 3, 2).sum(2).numpy()])
    check(module, tmp_path, x)


def test_scaling_after_a_mean_that_became_an_input_does_not_train():
    inputs, weights = {"x": floats(2, 3), "m": floats(1, 3)}, {"c": floats(1, 3), "w": floats(3, 2)}
    assert trained(program("d Sub x m; a Mul d c; y MatMul a w", inputs, weights)) == [6]


@pytest.mark.parametrize(("start", "sizes"), [(0, [4]), (1, [2, 4])])
def test_zeros_that_a_loop_starts_from_do_not_train(start, sizes):
    file = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        net (float[1, 2] x) => (float[1, 2] y)
        <float[1, 2] h = {{0, {start}}}, float[2, 2] r = {{1, 2, 3, 4}}, int64 n = {{3}}> {{
            y = Loop(n, , h) <
                body = step (int64 i, bool go, float[1, 2] old) => (bool on, float[1, 2] new) {{
                    on = Identity(go)
                    product = MatMul(old, r)
                    new = Add(product, x)
                }}>
        }}""")
    assert trained(file) == sizes
