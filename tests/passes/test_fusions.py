"""Decomposed operators become single nodes, and near misses stay as they are."""

from collections import Counter

import numpy as np
import onnx
import pytest
from torch import nn

import onnx2torch_bridge as bridge
from onnx2torch_bridge.compare import Tolerance
from onnx2torch_bridge.module.inlining import flat_graph
from onnx2torch_bridge.ops import registry
from tests.helpers import (
    MINILM,
    TIGHT,
    assert_matches_onnxruntime,
    assert_same,
    floats,
    hub_file,
    ints,
    make_model,
    run_onnxruntime,
    shared,
)

FUSED = {"LayerNorm", "LayerNormalization", "RMSNorm", "RMSNormalization", "GELU", "Attention"}
HALF = Tolerance(rtol=1e-2, atol=5e-3)


class Graph:
    """Writes nodes as calls: g.Add("x", 1.0). Numbers and arrays become initializers."""

    def __init__(self, dtype=np.float32, **inputs):
        self.dtype, self.nodes, self.weights, self.dynamic = dtype, [], {}, True
        self.feeds = {name: array.astype(dtype) for name, array in inputs.items()}

    def __getattr__(self, op_type):
        def add(*operands, **attributes):
            names = [each if isinstance(each, str) else self.constant(each) for each in operands]
            output = f"v{len(self.nodes)}"
            self.nodes.append(onnx.helper.make_node(op_type, names, [output], **attributes))
            return output

        return add

    def constant(self, value):
        array, name = np.asarray(value), f"c{len(self.weights)}"
        self.weights[name] = array.astype(self.dtype) if array.dtype.kind == "f" else array
        return name

    def model(self, *outputs):
        options = {"opset": 17, "dynamic": self.dynamic}
        return make_model(self.nodes, self.feeds, outputs, self.weights, **options)

    def check(self, *outputs, tolerance=TIGHT):
        """Compares with onnxruntime, and gives the modules that the model calls."""
        model = self.model(*outputs)
        assert_matches_onnxruntime(model, self.feeds, tolerance)
        return called(bridge.convert(model))


def called(module):
    calls = flat_graph(module).find_nodes(op="call_module")
    return [type(module.get_submodule(node.target)).__name__ for node in calls]


X, SCALE, BIAS = floats(2, 4, 4), floats(4, seed=1), floats(4, seed=2)
ROOT_2, SLOPE, CUBIC = 2**0.5, (2 / np.pi) ** 0.5, 0.044715


def erf_gate(g, divisor=ROOT_2, one=1.0):
    return g.Add(g.Erf(g.Div("x", divisor)), one)


def tanh_gate(g, cubic=CUBIC, power=3.0):
    return g.Add(g.Tanh(g.Mul(g.Add("x", g.Mul(g.Pow("x", power), cubic)), SLOPE)), 1.0)


def jax_tanh_gelu(g):
    cube = g.Mul("x", g.Mul("x", g.Mul(CUBIC, "x")))
    return g.Mul("x", g.Mul(0.5, g.Add(1.0, g.Tanh(g.Mul(SLOPE, g.Add("x", cube))))))


def factored_tanh_gelu(g):
    inner = g.Mul(g.Mul("x", SLOPE), g.Add(1.0, g.Mul(g.Mul("x", CUBIC), "x")))
    return g.Mul(g.Mul("x", 0.5), g.Add(1.0, g.Tanh(inner)))


GELUS = {
    "torch": lambda g: g.Mul(g.Mul("x", erf_gate(g)), 0.5),
    "half_of_x": lambda g: g.Mul(g.Mul("x", 0.5), erf_gate(g)),
    "half_of_gate": lambda g: g.Mul("x", g.Mul(0.5, erf_gate(g))),
    "paddle": lambda g: g.Div(g.Mul("x", erf_gate(g, [ROOT_2], [1.0])), [2.0]),
    "erfc": lambda g: g.Mul(g.Mul(0.5, "x"), g.Sub(1.0, g.Erf(g.Mul(g.Neg("x"), 1 / ROOT_2)))),
    "torch_tanh": lambda g: g.Mul(g.Mul("x", 0.5), tanh_gate(g)),
    "jax_tanh": jax_tanh_gelu,
    "factored_tanh": factored_tanh_gelu,
}
NOT_GELUS = {
    "rough_root": lambda g: g.Mul(g.Mul("x", erf_gate(g, 1.414)), 0.5),
    "other_offset": lambda g: g.Mul(g.Mul("x", erf_gate(g, one=1.1)), 0.5),
    "other_factor": lambda g: g.Mul(g.Mul("x", erf_gate(g)), 0.6),
    "other_value": lambda g: g.Mul(g.Mul(g.Relu("x"), erf_gate(g)), 0.5),
    "wrong_sign": lambda g: g.Mul(g.Mul("x", erf_gate(g, -ROOT_2)), 0.5),
    "inverted": lambda g: g.Div(0.5, g.Mul("x", erf_gate(g))),
    "adds_an_axis": lambda g: g.Mul(g.Mul("x", erf_gate(g)), [[[[0.5]]]]),
    "adds_an_axis_inside": lambda g: g.Mul(g.Mul("x", erf_gate(g, [[[[ROOT_2]]]])), 0.5),
    "trains": lambda g: g.Mul(g.Mul("x", erf_gate(g)), [0.5] * 4),
    "other_cubic": lambda g: g.Mul(g.Mul("x", 0.5), tanh_gate(g, cubic=0.0447)),
    "square": lambda g: g.Mul(g.Mul("x", 0.5), tanh_gate(g, power=2.0)),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, TIGHT), (np.float16, HALF)])
@pytest.mark.parametrize("name", GELUS)
def test_gelu(name, dtype, tolerance):
    g = Graph(dtype, x=X)
    assert g.check(GELUS[name](g), tolerance=tolerance) == ["GELU"]


@pytest.mark.parametrize("name", NOT_GELUS)
def test_near_gelu(name):
    g = Graph(x=X)
    assert "GELU" not in g.check(NOT_GELUS[name](g))


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("name", ["torch", "torch_tanh"])
def test_gelu_of_extremes(name, size):
    g = Graph(x=np.repeat([np.nan, np.inf, -np.inf, 1e30, -1e30], size))
    assert g.check(GELUS[name](g)) == ["GELU"]


def test_gelu_leaves_its_neighbours():
    g = Graph(x=X)
    assert g.check(g.Mul(GELUS["torch"](g), "x")) == ["GELU", "Mul"]


def mean(g, x, axes=(-1,), keepdims=1):
    return g.ReduceMean(x, axes=axes, keepdims=keepdims)


def root(g, x, axes=(-1,), power=2.0, epsilon=0.1):
    return g.Sqrt(g.Add(mean(g, g.Pow(x, power), axes), epsilon))


def standardised(g, x="x", axes=(-1,), variance_axes=None, **options):
    centred = g.Sub(x, mean(g, x, axes))
    return g.Div(centred, root(g, centred, variance_axes or axes, **options))


def layer_norm(g, scale=SCALE, bias=BIAS, **options):
    return g.Add(g.Mul(standardised(g, **options), scale), bias)


def twice_centred(g):
    middle = mean(g, "x")
    y = g.Div(g.Sub("x", middle), root(g, g.Sub("x", middle)))
    return g.Add(BIAS, g.Mul(SCALE, y))


def tensorflow_layer_norm(g, order=1):
    middle = mean(g, "x", [2])
    centred = g.Sub("x", middle)
    variance = mean(g, g.Mul(centred, centred), [2])
    gain = g.Mul(g.Reciprocal(g.Sqrt(g.Add(variance, 0.1))), SCALE)
    return g.Add(g.Mul("x", gain), g.Sub(*(BIAS, g.Mul(middle, gain))[::order]))


def llama_norm(g, back_to=1):
    x = g.Cast("x", to=1)
    inverse = g.Div(np.float32(1.0), root(g, x))
    return g.Mul(SCALE, g.Cast(g.Mul(x, inverse), to=back_to))


NORMS = {
    "torch": (layer_norm, ["LayerNorm"]),
    "positive_axis": (lambda g: layer_norm(g, axes=[2]), ["LayerNorm"]),
    "two_axes": (lambda g: layer_norm(g, X[0], X[1], axes=[-1, 1]), ["LayerNorm"]),
    "leading_ones": (lambda g: layer_norm(g, SCALE[None, None], BIAS[None]), ["LayerNorm"]),
    "no_bias": (lambda g: g.Mul(standardised(g), SCALE), ["LayerNorm"]),
    "no_weights": (standardised, ["LayerNormalization"]),
    "residual": (lambda g: layer_norm(g, bias="x"), ["LayerNorm", "Add"]),
    "scale_per_row": (
        lambda g: layer_norm(g, SCALE[:, None]),
        ["LayerNormalization", "Mul", "Add"],
    ),
    "bias_adds_an_axis": (
        lambda g: layer_norm(g, bias=BIAS[None, None, None]),
        ["LayerNorm", "Add"],
    ),
    "twice_centred": (twice_centred, ["LayerNorm"]),
    "tensorflow": (tensorflow_layer_norm, ["LayerNorm"]),
    "rms": (lambda g: g.Mul(g.Div("x", root(g, "x")), SCALE), ["RMSNorm"]),
    "rms_by_reciprocal": (
        lambda g: g.Mul(SCALE, g.Mul(g.Reciprocal(root(g, "x")), "x")),
        ["RMSNorm"],
    ),
    "rms_with_idle_casts": (llama_norm, ["RMSNorm"]),
    "other_axis_for_the_mean": (
        lambda g: layer_norm(g, axes=[1], variance_axes=[2]),
        ["ReduceMean", "Sub", "RMSNorm", "Add"],
    ),
}
NOT_NORMS = {
    "middle_axis": lambda g: layer_norm(g, axes=[1]),
    "axes_with_a_gap": lambda g: layer_norm(g, axes=[0, 2]),
    "fourth_power": lambda g: layer_norm(g, power=4.0),
    "epsilon_per_column": lambda g: layer_norm(g, epsilon=np.abs(SCALE)),
    "epsilon_adds_an_axis": lambda g: layer_norm(g, epsilon=[[[[0.1]]]]),
    "dropped_axis": lambda g: g.Div(
        "square", g.Sqrt(g.Add(mean(g, g.Pow("square", 2.0), keepdims=0), 0.1))
    ),
    "upside_down": lambda g: g.Div(root(g, "x"), "x"),
    "other_dividend": lambda g: g.Div(g.Relu("x"), root(g, "x")),
    "other_numerator": lambda g: g.Mul("x", g.Div(2.0, root(g, "x"))),
    "tensorflow_with_the_shift_reversed": lambda g: tensorflow_layer_norm(g, order=-1),
}


@pytest.mark.parametrize("name", NORMS)
def test_norm(name):
    g, (write, expected) = Graph(x=X), NORMS[name]
    g.dynamic = False
    assert g.check(write(g)) == expected


@pytest.mark.parametrize("name", ["torch", "two_axes", "tensorflow", "rms", "rms_with_idle_casts"])
def test_weights_broadcast_a_width_that_turns_out_to_be_one(name):
    g, (write, expected) = Graph(x=X[..., :1]), NORMS[name]
    y = write(g)
    assert g.check(y) == ["Expand", *expected]
    exported = bridge.export(bridge.convert(g.model(y)))
    assert_same(run_onnxruntime(exported, g.feeds), run_onnxruntime(g.model(y), g.feeds))
    assert called(bridge.convert(exported)) == ["Expand", *expected]


def test_a_gain_that_is_an_input_may_broadcast_too():
    g = Graph(x=X[..., :1], gain=SCALE)
    assert "RMSNormalization" in g.check(g.Mul(g.Div("x", root(g, "x")), "gain"))


@pytest.mark.parametrize("name", NOT_NORMS)
def test_near_norm(name):
    g = Graph(x=X, square=X[0])
    assert FUSED.isdisjoint(g.check(NOT_NORMS[name](g)))


def test_rms_norm_takes_in_its_casts():
    g = Graph(x=X)
    y = llama_norm(g, back_to=onnx.TensorProto.FLOAT16)
    g.feeds["x"], g.dynamic = X.astype(np.float16), False
    g.weights = {k: v.astype(np.float16) if v.ndim else v for k, v in g.weights.items()}
    assert g.check(y, tolerance=HALF) == ["RMSNorm"]


def test_norm_of_doubles_keeps_its_precision():
    g = Graph(np.float64, x=X)
    assert FUSED.isdisjoint(g.check(layer_norm(g), tolerance=Tolerance(rtol=1e-12, atol=1e-12)))


def attention_graph(q=(2, 3, 5, 4), k=(2, 3, 6, 4), v=None, mask=(2, 1, 1, 6)):
    shapes = {"q": q, "k": k, "v": v or k, "mask": mask}
    return Graph(**{name: floats(*s, seed=i) for i, (name, s) in enumerate(shapes.items())})


def scores(g, q="q"):
    axes = list(range(g.feeds["k"].ndim))
    return g.MatMul(q, g.Transpose("k", perm=[*axes[:-2], axes[-1], axes[-2]]))


def attention(g, factor=2.0, axis=-1):
    return g.MatMul(g.Softmax(g.Add(g.Div(scores(g), factor), "mask"), axis=axis), "v")


def torch_attention(g, fill=0.0):
    columns = g.Mul(g.Transpose("k", perm=[0, 1, 3, 2]), 0.5)
    weights = g.Softmax(g.Add("mask", g.MatMul(g.Mul(0.5, "q"), columns)))
    return g.MatMul(g.Where(g.IsNaN(weights), fill, weights), "v")


ATTENTIONS = {
    "bert": (attention, ["Expand", "Attention", "NanIfAllMasked"]),
    "torch": (torch_attention, ["Expand", "Attention", "ZeroIfNan"]),
    "scale_first": (
        lambda g: g.MatMul(g.Softmax(scores(g, g.Mul("q", [0.25]))), "v"),
        ["Attention"],
    ),
    "idle_cast": (lambda g: g.MatMul(g.Cast(g.Softmax(scores(g)), to=1), "v"), ["Attention"]),
    "mask_of_finite_constants": (
        lambda g: g.MatMul(g.Softmax(g.Add(scores(g), g.Where(g.IsNaN("mask"), -1e9, 0.0))), "v"),
        ["IsNaN", "Where", "Expand", "Attention"],
    ),
    "constant_mask": (
        lambda g: g.MatMul(g.Softmax(g.Add(scores(g), floats(5, 6))), "v"),
        ["Attention", "Copy"],
    ),
}
NOT_ATTENTIONS = {
    "other_axis": lambda g: attention(g, axis=2),
    "negative_scale": lambda g: attention(g, factor=-2.0),
    "scale_per_head": lambda g: attention(g, factor=[[[1.0]], [[2.0]], [[3.0]]]),
    "scale_after_the_mask": lambda g: g.MatMul(
        g.Softmax(g.Mul(g.Add(scores(g), "mask"), 2.0)), "v"
    ),
    "divides_by_scores": lambda g: g.MatMul(g.Softmax(g.Div(0.1, scores(g))), "v"),
    "weights_on_the_right": lambda g: g.MatMul(
        g.Transpose("q", perm=[0, 1, 3, 2]), g.Softmax(scores(g))
    ),
    "other_fill": lambda g: torch_attention(g, fill=1.0),
    "mask_adds_an_axis": lambda g: g.MatMul(
        g.Softmax(g.Add(scores(g), g.Unsqueeze("mask", ints(0)))), "v"
    ),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(name):
    g, (write, expected) = attention_graph(), ATTENTIONS[name]
    assert g.check(write(g)) == expected


@pytest.mark.parametrize("name", NOT_ATTENTIONS)
def test_near_attention(name):
    g = attention_graph()
    assert "Attention" not in g.check(NOT_ATTENTIONS[name](g))


@pytest.mark.parametrize(
    "shapes",
    [
        *({"mask": mask} for mask in [(), (1,), (6,), (5, 1), (3, 5, 6), (2, 1, 5, 1)]),
        {"q": (1, 3, 5, 4), "k": (1, 3, 6, 4)},
        {"q": (1, 1, 1, 4), "mask": (2, 3, 5, 6)},
        {"q": (1, 1, 5, 4), "mask": (6,)},
        {"k": (1, 1, 6, 4)},
        {"k": (2, 1, 6, 4), "v": (2, 3, 6, 2)},
        {"v": (1, 1, 6, 4)},
        {"q": (2, 3, 0, 4)},
        *({"q": (3, 5, 4), "k": (3, 6, 4), "mask": mask} for mask in [(3, 1, 6), (5, 6)]),
    ],
    ids=str,
)
def test_attention_broadcasts_as_the_nodes_did(shapes):
    g = attention_graph(**shapes)
    assert "Attention" in g.check(attention(g))


@pytest.mark.parametrize(
    ("write", "fused", "values"),
    [
        (GELUS["torch"], "GELU", range(4)),
        (layer_norm, "LayerNorm", range(7)),
        (tensorflow_layer_norm, "LayerNorm", range(11)),
        (attention, "Attention", range(1, 5)),
    ],
)
def test_a_value_that_is_needed_elsewhere_stops_a_fusion(write, fused, values):
    for index in values:
        g = attention_graph()
        g.feeds["x"] = X
        assert fused not in g.check(write(g), f"v{index}"), index


def test_the_guard_for_rows_without_keys_survives_export(tmp_path):
    g = attention_graph()
    g.feeds["mask"][0] = -np.inf
    y = torch_attention(g)
    assert "Attention" in g.check(y)
    bridge.export(bridge.convert(g.model(y)), path := tmp_path / "model.onnx")
    assert_same(run_onnxruntime(path, g.feeds), run_onnxruntime(g.model(y), g.feeds))


def test_a_pattern_does_not_reach_into_a_branch():
    g = Graph(x=X)
    y = GELUS["torch"](g)
    outside, inside = g.nodes[:2], g.nodes[2:]
    result = onnx.helper.make_tensor_value_info(y, onnx.TensorProto.FLOAT, None)
    branch = onnx.helper.make_graph(inside, "branch", [], [result])
    g.nodes = [
        *outside,
        onnx.helper.make_node("If", ["c"], ["y"], then_branch=branch, else_branch=branch),
    ]
    g.feeds["c"] = np.array(True)
    assert g.check("y")[:2] == ["Div", "Erf"]


@pytest.mark.parametrize("op_type", ["Erf", "Gelu"])
def test_an_overridden_operator_stops_a_fusion(op_type, monkeypatch):
    monkeypatch.setitem(registry.CUSTOM, ("", op_type), nn.Identity)
    g = Graph(x=X)
    assert len(called(bridge.convert(g.model(GELUS["torch"](g))))) == 5


def test_minilm_looks_like_the_bert_that_it_came_from():
    model = bridge.convert(hub_file(MINILM))
    in_layer = [
        *(f"attention.self.{name}" for name in ("query", "key", "value")),
        *("attention.output.dense", "attention.output.LayerNorm"),
        *("intermediate.dense", "output.dense", "output.LayerNorm"),
    ]
    layers = [
        "embeddings.LayerNorm",
        *(f"encoder.layer.{i}.{n}" for i in range(6) for n in in_layer),
    ]
    tables = [f"embeddings.{name}_embeddings.weight" for name in ("word", "position", "token_type")]
    keys = {*tables, *(f"{layer}.{name}" for layer in layers for name in ("weight", "bias"))}
    assert len(keys) == 101
    assert set(model.state_dict()) == keys
    assert type(model.encoder.layer[0].attention.self.query) is nn.Linear
    counts = Counter(called(model))
    assert (counts["LayerNorm"], counts["GELU"], counts["Attention"]) == (13, 6, 6)
    assert counts.keys().isdisjoint({"Erf", "Sqrt", "Softmax", "MatMul"})


@pytest.mark.parametrize(
    ("name", "expected"),
    [("ppocr-v4-rec", {"LayerNorm": 5, "Attention": 2}), ("magika", {"GELU": 2})],
)
def test_other_exporters(name, expected):
    model = bridge.convert(shared(f"models/{name}/model.onnx"))
    assert Counter(each for each in called(model) if each in FUSED) == expected
