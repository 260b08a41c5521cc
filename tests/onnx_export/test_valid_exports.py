"""What export writes passes onnx's full check, and runs the same in onnxruntime."""

import itertools
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import parser
from onnx.helper import make_node

import onnx2torch_bridge as bridge
from onnx2torch_bridge.compare import Tolerance
from onnx2torch_bridge.errors import ExportError
from onnx2torch_bridge.onnx_export import stock_layers, tracing
from onnx2torch_bridge.ops.base import BRIDGE, Op
from tests.helpers import TIGHT, assert_same, floats, make_model, node_model, run_onnxruntime
from tests.passes.test_fusions import attention, attention_graph

HALF = Tolerance(rtol=5e-3, atol=5e-3)


def check(module, feeds, tolerance=TIGHT, **options):
    """Compares the export with the module, with onnxruntime's optimiser off and on."""
    exported = bridge.export(module, **options)
    onnx.checker.check_model(exported, full_check=True)
    with torch.no_grad():
        results = module(*map(torch.from_numpy, feeds.values()))
    expected = [y.numpy() for y in (results if isinstance(results, tuple) else [results])]
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    optimised = onnxruntime.InferenceSession(exported.SerializeToString(), settings)
    assert_same(optimised.run(None, feeds), expected, tolerance)
    assert_same(run_onnxruntime(exported, feeds), expected, tolerance)
    return exported


def parsed(text, opset):
    return parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> {text}')


@pytest.mark.parametrize("opset", [17, 23])
@pytest.mark.parametrize("q", [(1, 3, 5, 4), (1, 1, 5, 4), (2, 3, 1, 4)])
def test_queries_that_broadcast_do_not_set_the_shape(q, opset):
    g = attention_graph(q=q, mask=(5, 6))
    g.dynamic = False
    y = attention(g)
    rows = g.Reshape(y, g.Concat(g.Shape(y, end=1), np.int64([-1]), axis=0))
    g.nodes.append(make_node("Split", [y], ["first", "second"]))
    exported = check(bridge.convert(g.model(y, rows, "second")), g.feeds, opset=opset)
    sizes = exported.graph.output[0].type.tensor_type.shape.dim
    assert [size.dim_value for size in sizes] == [2, 3, 5, 4]


@pytest.mark.parametrize("condition", ["Identity(going)", "Less(sum, limit)"])
@pytest.mark.parametrize("is_given", [False, True])
def test_a_loop_whose_counts_have_rank_one(condition, is_given):
    inputs = ", int64[1] n, bool[1] go" if is_given else ""
    constants = "" if is_given else ", int64[1] n = {4}, bool[1] go = {1}"
    text = f"""loop (float[1] x{inputs}) => (float[1] y, float[?,1] steps)
        <float[1] limit = {{3}}{constants}> {{
        y, steps = Loop(n, go, x) <body = step (int64[1] i, bool[1] going, float[1] old)
            => (bool[1] again, float[1] sum, float[1] seen) {{
            sum = Add(old, x) again = {condition} seen = Identity(old) }}> }}"""
    feeds = {"x": np.float32([1])} | (
        {"n": np.int64([4]), "go": np.array([True])} if is_given else {}
    )
    check(bridge.convert(parsed(text, 11)), feeds)


def test_a_default_that_the_checker_overlooks_is_written_out():
    model, feeds = node_model("MeanVarianceNormalization", [floats(2, 3, 4, 5)], opset=13)
    check(bridge.convert(model), feeds)


def test_half_attention_scales_before_its_product_can_overflow():
    g = attention_graph()
    g.feeds = {name: x.astype(np.float16) for name, x in g.feeds.items()}
    g.dtype = np.float16
    exported = check(bridge.convert(g.model(attention(g))), g.feeds, HALF)
    assert [node.op_type for node in exported.graph.node][:3] == ["Mul", "Transpose", "MatMul"]


def test_topk_whose_k_was_an_attribute():
    model, feeds = node_model("TopK", [floats(3, 4)], {"k": 2}, outputs=2, opset=8)
    check(bridge.convert(model), feeds)


@pytest.mark.parametrize(("stride", "dilation"), [(1, 2), (1, 3), (2, 3)])
@pytest.mark.parametrize("pads", [(1, 0), (2, 0), (2, 1), (0, 2)])
def test_a_dilated_transposed_convolution_with_uneven_pads(pads, stride, dilation):
    attributes = {"pads": pads, "strides": [stride], "dilations": [dilation]}
    inputs = [floats(1, 2, 5), floats(2, 3, 3)]
    model, feeds = node_model("ConvTranspose", inputs, attributes, constant=[1])
    check(bridge.convert(model), feeds)


@pytest.mark.parametrize(
    ("op_type", "attributes", "opset"),
    [
        ("MaxPool", {}, 11),
        ("AveragePool", {}, 11),
        ("AveragePool", {"count_include_pad": 1}, 19),
        ("LpPool", {}, 18),
    ],
)
def test_ceil_mode_starts_no_window_in_the_padding(op_type, attributes, opset):
    for kernel, stride, pad in itertools.product((1, 2, 3), (2, 3, 4), (0, 1, 2)):
        window = {
            "kernel_shape": [kernel, 3],
            "strides": [stride, 2],
            "pads": [pad // 2, 0, pad, 1],
        }
        if pad < kernel:
            pool = make_node(op_type, ["x"], ["y"], ceil_mode=1, **window, **attributes)
            feeds = {"x": floats(1, 2, 6, 5)}
            model = make_model([pool, make_node("Shape", ["y"], ["sizes"])], feeds, ["y", "sizes"])
            check(bridge.convert(model), feeds, opset=opset)


def test_a_pool_that_no_padding_can_mend_names_the_opset_that_can():
    window = {"kernel_shape": [2], "strides": [4], "dilations": [2], "ceil_mode": 1}
    module = bridge.convert(node_model("MaxPool", [floats(1, 1, 4)], window)[0])
    assert bridge.export(module).opset_import[0].version == 22
    with pytest.raises(ExportError, match="lowest that can is 22"):
        bridge.export(module, opset=21)


def test_a_range_in_half_keeps_its_length():
    text = """anchors (float[n] x) => (float[n] y) <float start = {0}, float step = {1}> {
        size = Size(x) end = Cast<to=1>(size) grid = Range(start, end, step) y = Add(x, grid) }"""
    check(bridge.convert(parsed(text, 17)).half(), {"x": floats(2049, dtype=np.float16)}, HALF)


@pytest.mark.parametrize(
    "nodes",
    [
        "q = QuantizeLinear(x, scale) y = DequantizeLinear(q, scale)",
        "q = Cast<to=3>(x) y = DequantizeLinear(q, scale)",
        "y = ai.onnx.ml.Imputer<imputed_value_floats=[7.0]>(x)",
        """q = Cast<to=2>(x) zero = Constant<value=uint8 {0}>()
        r = com.microsoft.QLinearAdd(q, scale, zero, q, scale, zero, scale, zero)
        y = Cast<to=1>(r)""",
        "q, s, zero = DynamicQuantizeLinear(x) f = Cast<to=1>(q) y = Mul(f, s)",
        'n = ai.onnx.ml.Normalizer<norm="L1">(x) y = Add(n, x)',
    ],
)
def test_operators_that_take_only_float32_get_casts(nodes):
    model = parsed(f"g (float[1,4] x) => (float[1,4] y) <float scale = {{0.25}}> {{ {nodes} }}", 13)
    for domain in ("ai.onnx.ml", "com.microsoft"):
        model.opset_import.add(domain=domain, version=1)
    check(bridge.convert(model).half(), {"x": np.float16([[0, 1, 2, 5]])}, HALF)


def test_a_sum_too_large_for_half_is_exported_in_float32():
    text = "g (float[512] x) => (float[1] y) <float k = {0.002}> { s = ReduceSum(x) y = Mul(s, k) }"
    exported = check(bridge.convert(parsed(text, 13)).half(), {"x": np.full(512, 300, "e")}, HALF)
    assert [node.op_type for node in exported.graph.node] == ["Cast", "ReduceSum", "Mul", "Cast"]


def test_an_invalid_model_replaces_nothing(tmp_path, monkeypatch):
    model, _ = node_model("MatMul", [floats(2, 4), floats(4, 300)], constant=[1])
    module, path = bridge.convert(model), tmp_path / "model.onnx"
    path.write_bytes(b"old")

    def untransposed(out, layer, x):
        return out.add("MatMul", x, out.weight(layer.weight))

    monkeypatch.setitem(stock_layers._WRITERS, torch.nn.Linear, untransposed)
    with pytest.raises(ExportError, match=r"not be valid.*the_node"):
        bridge.export(module, path)
    assert path.read_bytes() == b"old"


def test_a_traced_model_is_checked_in_full(monkeypatch):
    text = "g (float[2] x) => (float[3] y) { y = Relu(x) }"
    program = SimpleNamespace(model=tracing.ir.from_proto(parsed(text, 20)))
    monkeypatch.setattr(tracing, "trace", lambda *_, **__: program)
    with pytest.raises(ExportError, match="not be valid"):
        bridge.export(torch.nn.ReLU(), args=torch.zeros(2))


def test_onnxruntimes_own_operator_in_the_default_domain_is_exported():
    inputs = [floats(2, 4), floats(4)]
    model, feeds = node_model("SimplifiedLayerNormalization", inputs, constant=[1])
    exported = bridge.export(bridge.convert(model))
    assert_same(run_onnxruntime(exported, feeds), run_onnxruntime(model, feeds))


def test_an_internal_operator_with_no_way_back_is_refused():
    class Doubling(Op):
        onnx_op = (BRIDGE, "Doubling")

        def forward(self, x):
            return 2 * x

    module = bridge.convert(node_model("Abs", [floats(2)])[0])
    module.abs = Doubling()
    with pytest.raises(ExportError, match=r"'the_node'.*Doubling"):
        bridge.export(module)


def test_casts_leave_the_float32_parts_of_a_16_bit_file_alone():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float16[2, 2] x) => (float16[2, 2] y, float[2, 2] z) <float16[1] w = {15360}> {
            scaled = Mul(x, w)  y = Sin(scaled)  wide = Cast<to = 1>(y)  z = Cos(wide) }""")
    exported = onnx.shape_inference.infer_shapes(bridge.export(bridge.convert(model).bfloat16()))
    kinds = [value.type.tensor_type.elem_type for value in exported.graph.output]
    assert kinds == [onnx.TensorProto.BFLOAT16, onnx.TensorProto.FLOAT]
    assert exported.graph.node[-1].op_type == "Cos"
