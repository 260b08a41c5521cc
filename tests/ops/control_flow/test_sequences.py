import numpy as np
import pytest
import torch

import onnx2torch_bridge as bridge
from tests.helpers import assert_matches_onnxruntime, assert_same, floats, ints, run_bridge
from tests.ops.structure_cases import check, counting, parsed, retyped, run

PARTS = [counting(1), counting(2), counting(3)]


@pytest.mark.parametrize(
    ("output", "node", "positions"),
    [
        ("float[?]", "SequenceAt(s, p)", range(-3, 3)),
        ("seq(float[?])", "SequenceErase(s, p)", range(-3, 3)),
        ("seq(float[?])", "SequenceInsert(s, x, p)", range(-3, 4)),
    ],
)
def test_every_position_and_none_beyond(output, node, positions):
    model = parsed(f"g (seq(float[?]) s, float[4] x, int32 p) => ({output} y) {{ y = {node} }}")
    feeds = {"s": PARTS, "x": counting(4)}
    for position in positions:
        assert_matches_onnxruntime(model, {**feeds, "p": np.array(position, np.int32)})
    for position in (positions.start - 1, positions.stop):
        with pytest.raises(bridge.BridgeError, match="Sequence"):
            run_bridge(model, {**feeds, "p": np.array(position, np.int32)})


def test_a_sequence_is_not_changed_by_its_users():
    model = parsed("""g (float[1] x)
                        => (seq(float[?]) a, seq(float[?]) b, seq(float[?]) s, int64 n) {
        s = SequenceConstruct(x, x)
        a = SequenceInsert(s, x)
        b = SequenceErase(s)
        n = SequenceLength(s)
    }""")
    assert_matches_onnxruntime(model, {"x": counting(1)})


@pytest.mark.parametrize("split", [None, np.int64(2), np.int32([1, 0, 4]), ints(5)])
def test_split_to_sequence(split):
    inputs = [counting(2, 5), split]
    (parts,) = check("SplitToSequence", inputs, {"axis": -1})
    expected = [part[:, 0] for part in parts] if split is None else parts
    assert_same(run("SplitToSequence", inputs, {"axis": -1, "keepdims": 0}), [expected])


def test_an_empty_axis_splits_into_no_parts():
    assert check("SplitToSequence", [counting(0, 2)]) == [[]]


@pytest.mark.parametrize("new_axis", [0, 1])
@pytest.mark.parametrize("kind", ["float", "string"])
def test_concat_from_sequence(kind, new_axis):
    model = parsed(f"""g (seq({kind}[2, 3]) s) => ({kind}[] y) {{
        y = ConcatFromSequence<axis = -1, new_axis = {new_axis}>(s)
    }}""")
    parts = [retyped(counting(2, 3) * i, np.float32 if kind == "float" else object) for i in (1, 2)]
    expected = (np.stack if new_axis else np.concatenate)(parts, -1)
    assert_same(run_bridge(model, {"s": parts}), [expected])


def test_sequence_map_reads_sequences_tensors_and_outer_values():
    model = parsed("""g (seq(float[?]) s, seq(float[?]) t, float[1] x, float[1] outer)
                        => (seq(float[?]) y, seq(int64[1]) z) {
        y, z = SequenceMap(s, x, t) <body = b (float[?] p, float[1] q, float[?] r)
                                        => (float[?] sum, int64[1] shape) {
            sum = Sum(p, q, r, outer)
            shape = Shape(p)
        }>
    }""")
    feeds = {"s": PARTS, "t": PARTS, "x": floats(1), "outer": floats(1, seed=1)}
    assert_matches_onnxruntime(model, feeds)
    assert run_bridge(model, {**feeds, "s": [], "t": []}) == [[], []]
    with pytest.raises(bridge.BridgeError, match="differ in length"):
        run_bridge(model, {**feeds, "t": PARTS[:2]})


def test_lengths_and_presence_are_never_read_back_from_the_device():
    model = bridge.convert(
        parsed("""g (seq(float[?]) s, optional(float[?]) o) => (float[?] y) <int64 one = {1}> {
            given = OptionalHasElement(o)
            count = SequenceLength(s)
            last = Sub(count, one)
            y = If(given) <then_branch = a () => (float[?] p) { p = OptionalGetElement(o) },
                           else_branch = b () => (float[?] q) { q = SequenceAt(s, last) }>
        }""")
    )
    assert not any(getattr(module, "reads_data", False) for module in model.modules())
    parts = [torch.zeros(1), torch.ones(2)]
    assert model(parts).tolist() == [1, 1]
    assert model(parts, torch.zeros(3)).tolist() == [0, 0, 0]


def test_an_empty_optional():
    made = "o = Optional<type = float[2]>()"
    model = parsed(f"g () => (optional(float[2]) o, bool y) {{ {made} y = OptionalHasElement(o) }}")
    assert_same(run_bridge(model, {}), [None, np.array(False)])
    with pytest.raises(bridge.BridgeError, match="optional is empty"):
        run_bridge(parsed(f"g () => (float[2] y) {{ {made} y = OptionalGetElement(o) }}"), {})
