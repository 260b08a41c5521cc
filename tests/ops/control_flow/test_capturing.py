"""Control flow and arithmetic on sizes under torch.compile and torch.export."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import onnx2torch_bridge as bridge
from tests.helpers import floats, node_model, run_onnxruntime
from tests.ops.structure_cases import parsed

BRANCH = """g (bool c, float[n, 2] x) => (float[n, 2] y) <float[2, 2] w = {1, 2, 3, 4}> {
    y = If(c) <then_branch = a () => (float[n, 2] p) { p = MatMul(x, w) },
               else_branch = b () => (float[n, 2] q) { q = Identity(x) }>
}"""
WHILE = """g (float[n] x) => (float[n] y) <bool t = {1}, float two = {2}, float top = {50}> {
    y = Loop("", t, x) <body = b (int64 i, bool go, float[n] s) => (bool again, float[n] next) {
        next = Mul(s, two) most = ReduceMax<keepdims = 0>(next) again = Less(most, top)
    }>
}"""
FOR = """g (float[n, 2] x) => (float[2] y, float[n, 2] ys)
<bool t = {1}, float[2] z = {0, 0}, float[2, 2] w = {0.1, 0.2, 0.3, 0.4}, int64 zero = {0}> {
    shape = Shape(x) m = Gather(shape, zero)
    y, ys = Loop(m, t, z) <body = b (int64 i, bool go, float[2] s)
                                    => (bool again, float[2] next, float[2] o) {
        again = Identity(go) r = Gather(x, i) a = MatMul(s, w) next = Add(a, r) o = Neg(next)
    }>
}"""
BREAK = """g (int64 m, bool c, float[2] x) => (float[2] y, float[?, 2] ys)
<float one = {1}, float zero = {0}> {
    y, ys = Loop(m, c, x) <body = b (int64 i, bool go, float[2] s)
                                    => (bool again, float[2] next, float[2] o) {
        next = Sub(s, one) least = ReduceMin<keepdims = 0>(next) again = Greater(least, zero)
        o = Identity(next)
    }>
}"""
SCAN = """g (float[b, 2] h, float[b, n, 2] x) => (float[b, 2] y, float[b, n, 2] ys)
<float[2, 2] w = {0.1, 0.2, 0.3, 0.4}> {
    y, ys = Scan(h, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
        scan_output_axes = [-2], scan_output_directions = [1],
        body = b (float[b, 2] s, float[b, 2] r) => (float[b, 2] next, float[b, 2] o) {
            a = MatMul(s, w) next = Add(a, r) o = Identity(next)
    }>
}"""
NOT = """g (float[n] x) => (float[n] y) <int64 one = {1}> {
    shape = Shape(x) rank = Size(shape) same = Equal(rank, one) other = Not(same)
    y = If(other) <then_branch = a () => (float[n] p) { p = Abs(x) },
                   else_branch = b () => (float[n] q) { q = Neg(x) }>
}"""
GROWING = """g (float[n] x) => (float[?] y) <bool t = {1}> {
    m = Size(x)
    y = Loop(m, t, x) <body = b (int64 i, bool go, float[?] s) => (bool again, float[?] next) {
        again = Identity(go) next = Concat<axis = 0>(s, x)
    }>
}"""
GRU, _ = node_model(
    "GRU",
    [floats(3, 2, 4), floats(1, 9, 4), floats(1, 9, 3)],
    {"hidden_size": 3, "direction": "reverse", "linear_before_reset": 1},
    outputs=2,
    constant=(1, 2),
    dynamic=True,
)


def given(*values):
    """A tuple stands for random floats of that shape."""
    return tuple(torch.tensor(floats(*v) if isinstance(v, tuple) else v) for v in values)


def scaled(steps, factor):
    return parsed(f"""g (float[n] x) => (float[?] y) <float factor = {{{factor}}}> {{
        shape = Shape(x) size = Cast<to = 1>(shape) {steps} count = Cast<to = 7>(whole)
        ones = ConstantOfShape<value = float[1] {{1}}>(count) total = ReduceSum(x)
        y = Mul(ones, total)
    }}""")


LENGTHS = [given((n,)) for n in (9, 10, 20, 21, 30, 49)]
SEVEN_TENTHS = scaled("part = Mul(size, factor) whole = Floor(part)", 0.7)
MODELS = {
    "if": (parsed(BRANCH), [given(True, (3, 2)), given(False, (5, 2))]),
    "while": (parsed(WHILE), [given([1.0, 2.0]), given([70.0, 1.0, 3.0])]),
    "for": (parsed(FOR), [given((n, 2)) for n in (3, 5, 2)]),
    "break": (
        parsed(BREAK),
        [given(m, c, [3.0, 9.0]) for m, c in ((5, True), (2, True), (2, False))],
    ),
    "scan": (parsed(SCAN), [given((b, 2), (b, n, 2)) for b, n in ((3, 4), (5, 7), (2, 2))]),
    "gru": (GRU, [given((5, 6, 4)), given((7, 2, 4))]),
    "not": (parsed(NOT), LENGTHS[:2]),
    "split": (parsed("g (float[n] x) => (y) { a, b, y = Split<num_outputs = 3>(x) }"), LENGTHS),
    "halved": (scaled("part = Mul(size, factor) whole = Floor(part)", 0.5), LENGTHS),
    "sevenths": (scaled("part = Div(size, factor) whole = Ceil(part)", 7), LENGTHS),
}
# Otherwise torch 2.11 takes no tensor into a loop whose size was read from data.
NEEDS_STRICT = torch.__version__ < "2.12"


def check(run, model, calls):
    for inputs in calls:
        feeds = {v.name: x.numpy() for v, x in zip(model.graph.input, inputs, strict=True)}
        results = run(*inputs)
        results = results if isinstance(results, tuple | list) else (results,)
        for actual, expected in zip(results, run_onnxruntime(model, feeds), strict=True):
            np.testing.assert_allclose(actual.detach(), expected, 1e-4, 1e-5, strict=True)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("model", "calls"), [*MODELS.values(), (SEVEN_TENTHS, LENGTHS)], ids=[*MODELS, "seven tenths"]
)
def test_compiles_once(model, calls):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(bridge.convert(model), backend=counter, fullgraph=True, dynamic=True)
    check(compiled, model, calls[:1])
    with torch.compiler.set_stance("fail_on_recompile"):
        check(compiled, model, calls[1:])


@pytest.mark.parametrize("name", ["scan", pytest.param("gru", marks=pytest.mark.exhaustive)])
def test_a_compiled_scan_passes_gradients_through_its_state(name):
    model, calls = MODELS[name]
    module = bridge.convert(model)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)
    actual, expected = (
        torch.autograd.grad(sum(y.square().sum() for y in run(*calls[0])), [*module.parameters()])
        for run in (compiled, module)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_exports(name):
    model, calls = MODELS[name]
    module = bridge.convert(model)
    shapes, strict = module.dynamic_shapes, name == "break" and NEEDS_STRICT
    program = torch.export.export(module, calls[0], dynamic_shapes=shapes, strict=strict)
    check(program.module(), model, calls)


def test_an_exported_loop_can_take_no_steps():
    model, calls = MODELS["break"]
    exported = torch.export.export(bridge.convert(model), calls[0], strict=NEEDS_STRICT).module()
    check(exported, model, [given(0, True, [3.0, 9.0])])


def test_export_fixes_a_size_that_it_cannot_round():
    module = bridge.convert(SEVEN_TENTHS)
    exported = torch.export.export(
        module, LENGTHS[1], dynamic_shapes=module.dynamic_shapes
    ).module()
    assert len(exported(*LENGTHS[1])) == 7
    with pytest.raises(AssertionError, match="Guard failed"):
        exported(*LENGTHS[2])


@pytest.mark.parametrize(
    ("model", "calls"),
    [MODELS["if"], MODELS["while"], MODELS["gru"], (parsed(GROWING), [given((2,)), given((3,))])],
    ids=["if", "while", "gru", "growing"],
)
def test_runs_with_graph_breaks(model, calls):
    check(torch.compile(bridge.convert(model), backend="eager", dynamic=True), model, calls)


def test_a_seeded_operator_keeps_its_stream_under_compile():
    model = parsed("g (float[3] x) => (float[3] y) { y = RandomNormalLike<seed = 3.0>(x) }")
    eager, compiled = bridge.convert(model), torch.compile(bridge.convert(model), backend="eager")
    for _ in range(2):
        assert torch.equal(compiled(torch.ones(3)), eager(torch.ones(3)))


def test_top_k_keeps_its_ties_through_torch_onnx_export():
    x = torch.tensor([[1.0, 3, 1, 3, 2, 1], [0, 0, 0, 5, 0, 0]])
    model, _ = node_model("TopK", [x.numpy(), np.array([4])], outputs=2, constant=(1,))
    check(torch.onnx.export(bridge.convert(model), (x,), verbose=False), model, [(x,)])


@pytest.mark.parametrize(
    ("op_type", "shapes"),
    [("MatMulInteger", [(2, 3), (3, 4)]), ("ConvInteger", [(1, 2, 4, 4), (3, 2, 2, 2)])],
)
def test_an_integer_product_passes_through_torch_onnx_export(op_type, shapes):
    x, w = (np.random.default_rng(0).integers(0, 256, shape, np.uint8) for shape in shapes)
    model, _ = node_model(op_type, [x, w, np.uint8(7), np.uint8(200)], constant=(1, 2, 3))
    inputs = (torch.from_numpy(x),)
    check(torch.onnx.export(bridge.convert(model), inputs, verbose=False), model, [inputs])


def test_a_backward_slice_exports_under_a_named_dim():
    model = parsed("""g (float[n] x) => (float[n] y)
        <int64[1] back = {-1}, int64[1] end = {-9223372036854775807}, int64[1] axis = {0}>
        { y = Slice(x, back, end, axis, back) }""")
    shapes = {"x": {0: torch.export.Dim("n")}}
    program = torch.export.export(bridge.convert(model), LENGTHS[2], dynamic_shapes=shapes)
    check(program.module(), model, LENGTHS)
