"""Models and inputs for the operators that the standard has no case of one node for."""

import numpy as np
import onnx
from onnx import helper
from onnx.helper import make_node

from tests.helpers import floats, ints, make_model, node_model

MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"


def _node(op_type, shapes, outputs=1, domain=MICROSOFT, **attributes):
    """A tuple stands for random floats of that shape."""
    inputs = [floats(*s, seed=i) if isinstance(s, tuple) else s for i, s in enumerate(shapes)]
    return node_model(op_type, inputs, attributes, outputs=outputs, domain=domain)


def _int32(*values):
    return np.array(values, np.int32)


def _body(nodes, inputs, outputs):
    values = [[onnx.ValueInfoProto(name=name) for name in names] for names in (inputs, outputs)]
    return helper.make_graph(nodes, "body", *values)


def _sequences():
    nodes = [
        make_node("SequenceEmpty", [], ["none"]),
        make_node("SequenceInsert", ["none", "a"], ["one"]),
        make_node("SequenceAt", ["one", "zero"], ["first"]),
        make_node("Optional", ["first"], ["maybe"]),
        make_node("OptionalGetElement", ["maybe"], ["again"]),
        make_node("SequenceConstruct", ["b", "again", "b"], ["three"]),
        make_node("SequenceErase", ["three"], ["two"]),
        make_node("ConcatFromSequence", ["two"], ["y"], axis=0),
    ]
    feeds = {"a": floats(2), "b": floats(3)}
    return make_model(nodes, feeds, ["y"], {"zero": np.array(0)}), feeds


def nested_control_flow(weights_as_inputs):
    """An If in a Loop in a Scan. Both branches run, and each reads an outer tensor of its own."""
    then_branch = _body([make_node("MatMul", ["h", "w"], ["product"])], [], ["product"])
    else_branch = _body([make_node("Mul", ["h", "v"], ["scaled"])], [], ["scaled"])
    in_loop = [
        make_node("Cast", ["i"], ["is_later"], to=onnx.TensorProto.BOOL),
        make_node("If", ["is_later"], ["mixed"], then_branch=then_branch, else_branch=else_branch),
        make_node("Tanh", ["mixed"], ["h_next"]),
    ]
    loop = _body(in_loop, ["i", "go", "h"], ["go", "h_next", "mixed"])
    in_scan = [
        make_node("Add", ["state", "row"], ["start"]),
        make_node("Loop", ["three", "", "start"], ["state_next", "steps"], body=loop),
    ]
    scan = _body(in_scan, ["state", "row"], ["state_next", "steps"])
    node = make_node("Scan", ["first", "rows"], ["last", "all"], body=scan, num_scan_inputs=1)
    feeds = {"first": floats(3), "rows": floats(2, 3, seed=1)}
    weights = {"three": np.array(3)}
    (feeds if weights_as_inputs else weights).update(w=floats(3, 3, seed=2), v=floats(3, seed=3))
    return make_model([node], feeds, ["last", "all"], weights), feeds


def _language_model_cases():
    tokens, gates, state = (1, 3, 4), (1, 3, 2), (1, 2, 2, 2)
    packed = np.arange(32, dtype=np.uint8).reshape(4, 4, 2) * 7
    routing = {"k": 2, "activation_type": "silu"}
    return [
        _node("CausalConvWithState", [tokens, (3, 1, 2), (3,), (1, 3, 1)], 2, activation="silu"),
        _node("GatedAdd", [tokens, tokens, (1, 3, 1)]),
        _node("GatedRMSNorm", [tokens, (2,), tokens]),
        _node("LinearAttentionGate", [gates, (2,), (2,), gates], 2),
        _node(
            "LinearAttention",
            [tokens, tokens, tokens, state, gates, gates],
            2,
            q_num_heads=2,
            kv_num_heads=2,
        ),
        _node(
            "GatedDeltaNet",
            [(1, 3, 12), None, None, None, gates, gates, state, (2,), (2,)],
            2,
            gate_activation="softplus",
            qk_l2_norm=1,
        ),
        _node(
            "MRotaryEmbedding",
            [tokens, np.arange(9).reshape(3, 1, 3), (9, 2), (9, 2)],
            mrope_section=[1, 1, 0],
            num_heads=1,
        ),
        _node("MoE", [tokens, (3, 4), (4, 2, 4), (4, 2), (4, 4, 2), (4, 4)], **routing),
        _node("QMoE", [tokens, (3, 4), *[packed, (4, 4), (4, 4)] * 2], **routing),
    ]


def extra_cases():
    tokens, angles = (2, 3, 16), (8, 4)
    numbers = floats(6).tolist()
    machine = {"kernel_type": "RBF", "kernel_params": [0.5, 0.0, 3.0], "support_vectors": numbers}
    machine |= {"coefficients": [1.0, -0.5], "rho": [0.1], "domain": ML}
    packed = np.arange(32, dtype=np.uint8).reshape(4, 1, 8) * 7
    mask = _int32([1, 1, 1], [1, 1, 0])
    return [
        _sequences(),
        nested_control_flow(weights_as_inputs=True),
        _node(
            "MaxRoiPool", [(1, 2, 5, 5), np.float32([[0, 0, 1, 3, 4]])], 1, "", pooled_shape=[2, 2]
        ),
        *(_node(name, [(2, 4)]) for name in ("Gelu", "QuickGelu")),
        *(_node(name, [(1, 2, 4), (4,)]) for name in ("BiasGelu", "FastGelu", "BiasSplitGelu")),
        _node("Trilu", [(3, 4)], domain=""),
        _node("CastLike", [(3,), (1,)], domain=""),
        _node("BiasAdd", [tokens, (16,), tokens]),
        _node("FusedConv", [(1, 2, 4, 4), (3, 2, 3, 3), (3,), (1, 3, 2, 2)], activation="Tanh"),
        _node("FusedGemm", [(2, 3), (3, 4), (4,)], activation="Sigmoid"),
        _node("FusedMatMul", [(2, 3, 4), (2, 3, 5)], transA=1, alpha=0.5),
        _node("MatMulNBits", [tokens, packed, (4,)], K=16, N=4, block_size=16),
        _node("MatMulNBits", [tokens, packed, (4,), None, None, (4,)], K=16, N=4, block_size=16),
        *(
            _node("SimplifiedLayerNormalization", [tokens, (16,)], domain=domain, stash_type=1)
            for domain in ("", MICROSOFT)
        ),
        _node("SkipLayerNormalization", [tokens, tokens, (16,), (16,), (16,)]),
        _node("SkipSimplifiedLayerNormalization", [tokens, tokens, (16,), (16,)]),
        _node("EmbedLayerNormalization", [mask, mask, (5, 4), (3, 4), (2, 4), (4,), (4,), mask], 2),
        _node("RotaryEmbedding", [tokens, ints([0, 1, 2], [2, 3, 4]), angles, angles]),
        _node("Attention", [tokens, (16, 12), (12,), mask, None, (2, 2, 3, 3)], num_heads=2),
        _node("Attention", [tokens, (16, 12), (12,), None, (2, 2, 2, 1, 2)], 2, num_heads=2),
        _node("MultiHeadAttention", [tokens, tokens, tokens, (48,), mask], num_heads=2),
        _node(
            "GroupQueryAttention",
            [
                *((1, 1, 32), (1, 1, 16), (1, 1, 16), (1, 1, 2, 16), (1, 1, 2, 16)),
                *(_int32(2), np.int32(3), (8, 8), (8, 8)),
            ],
            3,
            num_heads=2,
            kv_num_heads=1,
            do_rotary=1,
        ),
        *_language_model_cases(),
        _node("GroupNorm", [(1, 2, 2, 4), (4,), (4,)], groups=2, activation=1),
        _node("SkipGroupNorm", [(1, 2, 2, 4), (4,), (4,), (1, 4), (4,)], 2, groups=2, activation=0),
        _node("NhwcConv", [(1, 4, 4, 2), (3, 3, 3, 2), (3,)]),
        _node("LinearRegressor", [(2, 3)], domain=ML, coefficients=numbers, targets=2),
        _node(
            "LinearClassifier",
            [(2, 3)],
            2,
            ML,
            coefficients=numbers,
            intercepts=[0.0, 1.0],
            classlabels_ints=[0, 1],
            post_transform="SOFTMAX",
        ),
        _node("SVMRegressor", [(2, 3)], n_supports=2, **machine),
        _node(
            "SVMClassifier",
            [(2, 3)],
            2,
            vectors_per_class=[1, 1],
            classlabels_ints=[0, 1],
            **machine,
        ),
        _node("FeatureVectorizer", [(2, 3), (2, 1)], domain=ML, inputdimensions=[2, 2]),
        _node("Imputer", [(2, 3)], domain=ML, imputed_value_floats=[1.0]),
        _node("Scaler", [(2, 3)], domain=ML, offset=[1.0], scale=[2.0]),
        *(_node("Normalizer", [(2, 3)], domain=ML, norm=norm) for norm in ("MAX", "L1", "L2")),
    ]
