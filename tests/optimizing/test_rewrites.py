"""Each rewrite of optimize(), and what only looks like its pattern."""

import itertools

import numpy as np
import pytest
from onnx.helper import make_node

import onnx2torch_bridge as bridge
from tests.helpers import assert_same, floats, make_model, node_model, run_bridge
from tests.optimizing.support import CALLS, assert_optimizes, run, step_names

WEIGHTS = {
    "k3": floats(16, 16, 3, 3, seed=1) / 12,
    "k1": floats(16, 16, 1, 1, seed=2) / 4,
    "grouped": floats(16, 4, 3, 3, seed=3) / 6,
    "matrix": floats(24, 24, seed=4) / 5,
    "narrow": floats(24, 8, seed=5) / 5,
    "c": floats(16, seed=6),
    "positive": abs(floats(16, seed=7)) + 0.5,
    "channels": floats(16, 1, 1, seed=8),
    "columns": floats(24, seed=9),
    "images": floats(5, 1, 1, 1, seed=10),
    "deep": np.full((1,) * 5, 3, np.float32),
    "inf": np.float32(np.inf),
    **{str(number): np.float32(number) for number in (0, 2, 3, 5, 6)},
}
ATTRIBUTES = {
    "k3": {"pads": [1] * 4},
    "grouped": {"pads": [1] * 4, "group": 4},
    "HardSigmoid": {"alpha": 1 / 6},
}


def text_model(text, outputs, shape):
    """A model written as "a = Conv x k3; y = Relu a", and its feeds."""
    nodes = []
    for line in text.split(";"):
        result, _, op_type, *inputs = line.split()
        given = {k: v for word in (op_type, *inputs) for k, v in ATTRIBUTES.get(word, {}).items()}
        given = given if op_type != "Transpose" else {"perm": [0, 1, 3, 2]}
        nodes.append(make_node(op_type, inputs, [result], **given))
    weights = {name: w for name, w in WEIGHTS.items() if any(name in n.input for n in nodes)}
    feeds = {"x": floats(*shape)}
    return make_model(nodes, feeds, outputs.split(), weights, dynamic=True), feeds


def steps_of(text, outputs="y", shape=(2, 16, 20, 24)):
    """Checks the model, and names the steps that are left."""
    return " ".join(step_names(assert_optimizes(*text_model(text, outputs, shape))))


NORM = "BatchNormalization a c c c positive"
HARDSWISH = "s = Add a 3; g = Clip s 0 6; p = Mul a g; y = Div p 6"


def test_a_hard_sigmoid_of_any_slope_folds_into_its_convolution(monkeypatch):
    monkeypatch.setitem(ATTRIBUTES, "HardSigmoid", {"alpha": 0.2, "beta": 0.4})
    assert steps_of("a = Conv x k3; b = Add a channels; y = HardSigmoid b") == "Convolution"


@pytest.mark.parametrize(
    "text",
    [
        f"a = Conv x k3; y = {NORM}",
        f"a = ConvTranspose x grouped c; y = {NORM}",
        "a = Conv x k3 c; b = Mul channels a; d = Sub 2 b; e = Div d 3; y = Add e channels",
        "a = Mul x 2; y = Conv a k3",
        "w = Mul k1 channels; y = Conv x w c",
        *(f"a = Conv x k3 c; y = {f} a" for f in ("Relu", "Sigmoid", "Tanh", "Gelu", "LeakyRelu")),
        *(f"a = Conv x k1 c; y = {f} a" for f in ("HardSwish", "HardSigmoid", "Gelu")),
        "a = ConvTranspose x k3; y = Relu a",
        "a = Conv x grouped; y = Clip a 0 6",
        f"a = Conv x k3; {HARDSWISH}",
        "a = Conv x k3; s = Add 3 a; g = Clip s 0 6; h = Div g 6; y = Mul h a",
        "a = Conv x k3; g = HardSigmoid a; y = Mul a g",
        "a = Conv x k3; g = Sigmoid a; y = Mul g a",
        "a = Conv x k3; b = Add x a; y = Relu b",
        "a = Conv x k1; b = Sum a x; y = Tanh b",
        "a = ConvTranspose x k3; b = Add a x; y = Relu b",
        "a = Conv x k3; b = Add a columns; y = Relu b",
        "a = Conv x k3; b = Add a deep; y = Relu b",
    ],
)
def test_it_becomes_one_convolution(text):
    assert steps_of(text).removesuffix(" SpreadChannels") == "Convolution"


@pytest.mark.parametrize(
    "text",
    [
        "a = MatMul x matrix; b = Mul a columns; d = Add b 2; y = Gelu d",
        "a = MatMul x matrix; b = Add a x; y = Relu b",
        "a = MatMul x matrix; y = Add a channels",
        "w = Mul matrix 2; y = MatMul x w",
    ],
)
def test_it_becomes_one_linear_layer(text):
    assert steps_of(text) == "Linear"


@pytest.mark.parametrize(
    ("text", "outputs"),
    [
        (f"a = Conv x k3; y = {NORM}", "y a"),
        ("a = Conv x k3; y = Relu a", "y a"),
        ("a = Conv x k3; y = Mul a columns", "y"),
        ("a = Conv x k3; y = Mul a deep", "y"),
        ("a = Conv x k3; y = Mul a inf", "y"),
        ("a = Conv x k3; b = Sigmoid a; y = Div 2 b", "y"),
        ("a = Conv x k3; b = Relu a; y = Mul b 2", "y"),
        ("a = Conv x k3; b = Relu a; y = Add b x", "y"),
        ("a = Conv x k3; y = Add a a", "y"),
        ("a = Add x 2; y = Conv a k3", "y"),
        ("a = Sub x 3; y = Conv a k1", "y"),
        ("a = Mul x 2; y = Conv a k3", "y a"),
        ("a = MatMul x matrix; y = Mul a channels", "y"),
        (f"a = Conv x k3; {HARDSWISH.replace('a 3', 'a 2')}", "y"),
        (f"a = Conv x k3; {HARDSWISH.replace('a 3', 'a deep')}", "y"),
        (f"a = Conv x k3; {HARDSWISH.replace('0 6', '0 5')}", "y"),
        (f"a = Conv x k3; {HARDSWISH.replace('p 6', 'p 5')}", "y"),
        (f"a = Conv x k3; {HARDSWISH.replace('a g', 'x g')}", "y"),
        (f"a = Conv x k3; {HARDSWISH}", "y g"),
        ("a = Conv x k3; g = Sigmoid a; y = Mul g x", "y"),
    ],
)
def test_a_near_miss_keeps_its_steps(text, outputs):
    assert len(steps_of(text, outputs).split()) > 1


def test_a_shift_between_two_layers_goes_into_the_second():
    text = "a = Conv x k3; r = Relu a; m = Mul r 2; b = Sub m 3; y = Conv b k1 c"
    assert steps_of(text) == "Convolution Convolution"


def test_layers_on_one_input_are_one_product():
    text = "q = MatMul x matrix; m = MatMul x narrow; k = Add m 2; y = Relu q"
    assert steps_of(text, "y q k").split().count("Linear") == 1
    assert steps_of(text, "y k").split().count("Linear") == 2


def test_equal_steps_run_once():
    assert steps_of("a = Exp x; b = Exp x; y = Max a b") == "Exp Max"
    assert steps_of("a = Pow x 2; b = Pow x 3; y = Max a b") == "Pow Pow Max"


@pytest.mark.parametrize(
    ("text", "outputs", "overwrites"),
    [
        ("a = Mul x x; y = Add x a", "y", True),
        ("a = Mul x x; y = Add a deep", "y", True),
        ("a = Mul x x; y = Sub x a", "y", False),
        ("a = Mul x x; y = Add a 2", "y a", False),
        ("a = Mul x x; v = Transpose a; y = Add a 2", "y v", False),
        ("a = Mul x x; y = Add a 2; z = Exp a", "y z", False),
        ("a = Transpose x; y = Add a 2", "y", False),
        ("a = Conv x k3; b = Relu a; d = Conv b k3; y = Add d b", "y", False),
        ("a = Conv x k3; v = Transpose a; d = Conv x k1; y = Add d a", "y v", False),
    ],
)
def test_only_spent_results_are_overwritten(text, outputs, overwrites):
    assert ("Overwriting" in steps_of(text, outputs)) == overwrites


def _geometries():
    random = np.random.default_rng(0)
    for op_type, axes, _ in itertools.product(("Conv", "ConvTranspose"), (1, 2, 2, 3), range(10)):

        def pick(*choices, count=axes):
            return random.choice(choices, count).tolist()

        (group,), (rows, columns) = pick(1, 1, 2, 8, count=1), pick(1, 1, 3, 16, count=2)
        kernel, strides = pick(1, 1, 2, 3), pick(1, 1, 2)
        attributes = {"group": group, "strides": strides, "dilations": pick(1, 1, 2)}
        attributes["pads"] = [int(size > 1) * pick(0, 1)[0] for size in kernel] * 2
        sizes = [pick(1, 6, 17)[0] if size == 1 else pick(5, 12)[0] for size in kernel]
        channels = (rows if op_type == "ConvTranspose" else columns) * group
        if op_type == "ConvTranspose":
            attributes["output_padding"] = [pick(*range(stride))[0] for stride in strides]
        yield (
            op_type,
            attributes,
            (rows * group, columns, *kernel),
            (pick(1, 3)[0], channels, *sizes),
        )


@pytest.mark.parametrize(("op_type", "attributes", "weight", "shape"), list(_geometries()))
def test_convolutions_of_any_geometry(op_type, attributes, weight, shape):
    nodes = [
        make_node(op_type, ["x", "v"], ["a"], **attributes),
        make_node("Tanh", ["a"], ["skip"]),
        make_node(op_type, ["x", "w"], ["b"], **attributes),
        make_node("Add", ["b", "skip"], ["sum"]),
        make_node("Relu", ["sum"], ["y"]),
    ]
    feeds, weights = {"x": floats(*shape)}, {"w": floats(*weight), "v": floats(*weight, seed=1)}
    fast = assert_optimizes(make_model(nodes, feeds, ["y"], weights), feeds)
    assert [name for name in step_names(fast) if name != "SpreadChannels"] == ["Convolution"] * 2


@pytest.mark.parametrize(
    ("text", "outputs", "steps"),
    [
        ("b = Conv a k1; d = Conv b k3; e = Add d b; y = Conv e k1", "y", "InParts getitem"),
        (
            "b = Conv a k1; m = GlobalAveragePool b; g = Conv m k1; e = Mul g b; y = Conv e k1",
            "y b",
            "InParts getitem getitem",
        ),
        (
            "b = Conv a k1; d = Conv b k3; e = Conv d k1; y = Mul e images",
            "y",
            "InParts getitem Overwriting",
        ),
        (
            "b = Conv a k1; m = ReduceMean b; d = Sub b m; e = Conv d k3; y = Conv e k1",
            "y",
            "Convolution Convolution ReduceMean Sub Convolution Convolution",
        ),
    ],
)
def test_a_batch_goes_in_parts_only_where_images_are_independent(text, outputs, steps, monkeypatch):
    monkeypatch.setattr("onnx2torch_bridge.optimizing.kernels.in_parts._PART_BYTES", 60_000)
    assert steps_of(f"a = Conv x grouped; {text}", outputs, shape=(5, 16, 20, 24)) == steps


def _masks():
    hidden = np.where(floats(2, 1, 96, 100) > 0, -np.inf, 0).astype(np.float32)
    hidden[0, 0, 3] = -np.inf
    lowest = np.maximum(hidden[:, :, :1], np.finfo(np.float32).min)
    yield from (None, hidden, lowest, floats(96, 100), hidden == 0, floats(96, 70))


@pytest.mark.parametrize("mask", list(_masks()))
@pytest.mark.parametrize(("key_heads", "scale"), [(4, None), (4, 0.3), (2, None)])
def test_attention_in_stages_is_attention(mask, key_heads, scale):
    inputs = [floats(2, 4, 96, 8), floats(2, key_heads, 100, 8), floats(2, key_heads, 100, 5)]
    inputs += [] if mask is None else [mask]
    model, feeds = node_model("Attention", inputs, {"scale": scale}, opset=24)
    fast = bridge.optimize(bridge.convert(model))
    assert step_names(fast) == ["StagedAttention"]
    for _ in range(CALLS):
        assert_same(run(fast, feeds), run_bridge(model, feeds))


def test_adding_zeros_of_a_known_shape_changes_nothing():
    text = "a = Mul x x; s = Shape x; z = ConstantOfShape s; b = Add a z; o = Exp z; y = Sub b o"
    assert steps_of(text).split().count("Overwriting") == 2


@pytest.mark.parametrize("steps", [1, 9])
@pytest.mark.parametrize("given", [3, 4, 7])
@pytest.mark.parametrize(
    ("attributes", "step"),
    [
        ({}, "PackedLSTM"),
        ({"direction": "reverse"}, "PackedLSTM"),
        ({"direction": "bidirectional"}, "PackedLSTM"),
        ({"clip": 0.5}, "LSTM"),
        ({"input_forget": 1}, "LSTM"),
        ({"activations": ["Tanh", "Tanh", "Relu"]}, "LSTM"),
    ],
)
def test_an_ordinary_lstm_is_packed(attributes, step, given, steps):
    ways = 1 + (attributes.get("direction") == "bidirectional")
    weights = [floats(ways, 24, 5) / 2, floats(ways, 24, 6, seed=1) / 2, floats(ways, 48)]
    inputs = [floats(steps, 3, 5), *weights, None, floats(ways, 3, 6), floats(ways, 3, 6, seed=1)]
    model, feeds = node_model(
        "LSTM", inputs[:given], {"hidden_size": 6, **attributes}, outputs=3, constant=(1, 2, 3)
    )
    assert step_names(assert_optimizes(model, feeds))[0] == step


def random_text(random, more_forms=()):
    """Steps that keep the shape, each reading recent values, so that patterns overlap."""
    forms = [
        *(
            "Conv {} k3 c",
            "Conv {} k1",
            "Conv {} grouped",
            "ConvTranspose {} k3",
            "MatMul {} matrix",
        ),
        *("Add {} {}", "Add {} {}", "Sub {} {}", "Mul {} {}", "Add {} 3", "Mul channels {}"),
        *("Div {} 6", "Sub 2 {}", "Add {} columns", "Relu {}", "Sigmoid {}", "Tanh {}"),
        *("Clip {} 0 6", "Identity {}", "Max {}", "BatchNormalization {} c c c positive"),
        *more_forms,
    ]
    names, lines = ["x"], []
    for index in range(14):
        operands = random.choice([*names[-3:], *names[-1:] * 2], 2)
        lines.append(f"t{index} = {random.choice(forms).format(*operands)}")
        names.append(f"t{index}")
    return "; ".join(lines), " ".join({names[-1]: 0, str(random.choice(names[1:])): 0})


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs(seed):
    text, outputs = random_text(np.random.default_rng(seed))
    assert steps_of(text, outputs)


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize(
    ("shape", "weight", "attributes"),
    [
        ((2, 1, 8, 7), (16, 1, 2, 5), {"strides": [1, 3]}),
        ((1, 3, 7, 8), (6, 1, 2, 7), {"strides": [1, 2], "group": 3}),
        ((1, 1, 4, 1), (16, 1, 1, 1), {"strides": [1, 2], "dilations": [1, 2], "pads": [1] * 4}),
    ],
)
def test_strided_convolutions_of_one_column(shape, weight, attributes, constant):
    """oneDNN fails on these when channels are last, as the first layer leaves them."""
    nodes = [
        make_node("Conv", ["x", "v"], ["a"], pads=[1] * 4),
        make_node("Conv", ["a", "w"], ["y"], **attributes),
    ]
    feeds, weights = {"x": floats(*shape)}, {"v": floats(shape[1], shape[1], 3, 3)}
    (weights if constant else feeds)["w"] = floats(*weight)
    assert_optimizes(make_model(nodes, feeds, ["y"], weights), feeds)
