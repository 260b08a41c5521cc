import copy
import pickle

import numpy as np
import pytest
import torch

import onnx2torch_bridge as bridge
from tests.helpers import assert_matches_onnxruntime, assert_same, floats, ints, run_bridge
from tests.ops.structure_cases import counting, parsed, retyped

YES, NO = np.array(True), np.array(False)

# The innermost graph reads a weight, an input and a size from the top, and the loop's counter.
NESTED = parsed("""g (int64 trips, float[n, 2] x) => (float[n, 2] y, float[?, n, 2] trail)
<float[2, 2] w = {0.5, -1, 0.25, 2}, int64 two = {2}, int64 zero = {0}> {
    shape = Shape(x)
    y, trail = Loop(trips, "", x) <body = step (int64 i, bool go, float[n, 2] s)
                                        => (bool again, float[n, 2] next, float[n, 2] seen) {
        again = Identity(go)
        seen = Identity(s)
        rest = Mod(i, two)
        even = Equal(rest, zero)
        next = If(even) <
            then_branch = a () => (float[n, 2] summed) {
                total, summed = Scan(i, s) <num_scan_inputs = 1,
                        body = row (int64 c, float[2] r) => (int64 d, float[2] o) {
                    d = Add(c, i)
                    shift = Cast<to = 1>(d)
                    mixed = MatMul(r, w)
                    o = Add(mixed, shift)
                }>
            },
            else_branch = b () => (float[n, 2] scaled) {
                product = MatMul(s, w)
                same = Reshape(product, shape)
                scaled = Mul(same, x)
            }>
    }>
}""")


def test_nested_graphs_read_outer_values():
    assert_matches_onnxruntime(NESTED, {"trips": np.array(4), "x": floats(3, 2)})


def test_gradients_reach_inputs_and_one_shared_weight():
    model = bridge.convert(NESTED).double()
    ((name, weight),) = model.named_parameters()
    x = torch.from_numpy(floats(3, 2, dtype=np.float64)).requires_grad_()

    def function(x, weight):
        return torch.func.functional_call(model, {name: weight}, (torch.tensor(3), x))

    assert torch.autograd.gradcheck(function, (x, weight.detach().clone().requires_grad_()))


def test_copies_keep_their_subgraphs():
    model, inputs = bridge.convert(NESTED), (torch.tensor(3), torch.rand(3, 2))
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(other(*inputs), model(*inputs))


def _countdown(trips, cond):
    return parsed(f"""g (int64 m, bool c, float[2] x) => (float[2] y, float[?, 2] ys, int64[?] is)
    <float one = {{1}}, float zero = {{0}}> {{
        y, ys, is = Loop({trips}, {cond}, x) <body = b (int64 i, bool go, float[2] s)
                                        => (bool again, float[2] next, float[2] seen, int64 j) {{
            next = Sub(s, one)
            least = ReduceMin<keepdims = 0>(next)
            again = Greater(least, zero)
            seen = Identity(next)
            j = Identity(i)
        }}>
    }}""")


@pytest.mark.parametrize(("trips", "cond"), [("m", "c"), ("m", '""'), ('""', "c"), ('""', '""')])
def test_every_way_to_end_a_loop(trips, cond):
    for m, c in [(2, YES), (9, YES), (0, YES), (-1, YES), (2, NO)]:
        feeds = {"m": np.array(m), "c": c, "x": np.float32([3, 5])}
        assert_matches_onnxruntime(_countdown(trips, cond), feeds)


def test_outputs_of_no_steps_follow_the_module():
    model = bridge.convert(_countdown("m", "c")).half()
    _, values, counters = model(torch.tensor(0), torch.tensor(True), torch.ones(2).half())
    assert (values.shape, values.dtype) == ((0, 2), torch.float16)
    assert (counters.shape, counters.dtype) == ((0,), torch.int64)


def test_a_loop_carries_a_sequence_and_a_growing_tensor():
    model = parsed("""g (int64 m, float[1] x) => (float[?] joined, float[?] grown) {
        empty = SequenceEmpty()
        parts, grown = Loop(m, "", empty, x) <
                body = b (int64 i, bool go, seq(float[?]) s, float[?] t)
                    => (bool go, seq(float[?]) s2, float[?] t2) {
            t2 = Concat<axis = 0>(t, x)
            s2 = SequenceInsert(s, t2, i)
        }>
        joined = ConcatFromSequence<axis = 0>(parts)
    }""")
    found = run_bridge(model, {"m": np.array(2), "x": np.float32([7])})
    assert_same(found, [np.full(5, 7, np.float32), np.full(3, 7, np.float32)])


def test_branches_may_differ_in_rank_and_return_outer_values():
    model = parsed("""g (bool[1] c, float[2] x) => (float[] y, int64[?] z) {
        shape = Shape(x)
        y, z = If(c) <
            then_branch = a () => (float[2] p, int64[1] q) { p = Identity(x) q = Identity(shape) },
            else_branch = b () => (float r, int64[2] s) {
                r = Constant<value_float = 3.0>()
                s = Concat<axis = 0>(shape, shape)
            }>
    }""")
    x = counting(2)
    assert_same(run_bridge(model, {"c": YES[None], "x": x}), [x, ints(2)])
    assert_same(run_bridge(model, {"c": NO[None], "x": x}), [np.float32(3), ints(2, 2)])


SCAN_BODY = """num_scan_inputs = 2,
body = b (float[2] a, float[2] p, float[2] q) => (float[2] c, float[2] d, float[2] e) {
    m = Mul(a, p)
    c = Add(m, q)
    d = Identity(c)
    e = Neg(m)
}"""
SCAN = parsed(f"""g (float[2] s, float[?, 2] x, float[2, ?] z)
                    => (float[2] t, float[2, ?] y, float[?, 2] v) {{
    t, y, v = Scan(s, x, z) <scan_input_axes = [0, -1], scan_input_directions = [1, 0],
        scan_output_axes = [-1, 0], scan_output_directions = [0, 1], {SCAN_BODY}>
}}""")


def test_scan_axes_and_directions():
    assert_matches_onnxruntime(SCAN, {"s": floats(2), "x": floats(3, 2), "z": floats(2, 3, seed=1)})


def test_scan_of_no_steps():
    found = run_bridge(SCAN, {"s": floats(2), "x": floats(0, 2), "z": floats(2, 0)})
    assert_same(found, [floats(2), floats(2, 0), floats(0, 2)])


def test_scan_of_no_steps_keeps_sizes_known_only_when_running():
    model = parsed("""g (float[t, n] x) => (float[t, n] y) {
        y = Scan(x) <num_scan_inputs = 1, body = b (float[n] p) => (float[n] q) { q = Neg(p) }>
    }""")
    assert_same(run_bridge(model, {"x": floats(0, 3)}), [floats(0, 3)])


def test_scan_refuses_inputs_of_different_lengths():
    with pytest.raises(bridge.BridgeError, match="differ in length"):
        run_bridge(SCAN, {"s": floats(2), "x": floats(3, 2), "z": floats(2, 4)})


@pytest.mark.parametrize("lengths", ['""', "lengths"])
def test_batched_scan_of_opset_8(lengths):
    model = parsed(
        f"""g (int64[n] lengths, float[n, 2] s, float[n, l, 2] x, float[n, l, 2] z)
                => (float[n, 2] t, float[n, l, 2] y, float[n, l, 2] v) {{
            t, y, v = Scan({lengths}, s, x, z) <directions = [1, 0], {SCAN_BODY}>
        }}""",
        opset=8,
    )
    feeds = {"s": floats(3, 2), "x": floats(3, 4, 2, seed=1), "z": floats(3, 4, 2, seed=2)}
    assert_matches_onnxruntime(model, {"lengths": ints(4, 1, 3), **feeds})


@pytest.mark.parametrize("length", [0, 3])
def test_scan_of_strings(length):
    model = parsed("""g (string[?] x) => (string[?] y) {
        y = Scan(x) <num_scan_inputs = 1, scan_output_directions = [1],
                     body = b (string p) => (string q) { q = Identity(p) }>
    }""")
    texts = retyped(counting(length), object)
    assert_same(run_bridge(model, {"x": texts}), [texts[::-1]])


def test_a_sample_of_length_0_keeps_its_state_and_gives_zeros():
    model = parsed(
        """g (int64[n] lengths, float[n, d] s, float[n, l, d] x)
                => (float[n, d] t, float[n, l, d] y) {
            t, y = Scan(lengths, s, x) <num_scan_inputs = 1,
                body = b (float[d] a, float[d] p) => (float[d] c, float[d] c) { c = Add(a, p) }>
        }""",
        opset=8,
    )
    s, x = counting(2, 1), counting(2, 2, 1)
    found = run_bridge(model, {"lengths": ints(0, 1), "s": s, "x": x})
    assert_same(found, [np.float32([[1], [5]]), np.float32([[[0], [0]], [[5], [0]]])])
