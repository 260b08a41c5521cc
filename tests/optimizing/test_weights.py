"""How optimize() holds weights: in 16 bits where that loses nothing, once, and as its own."""

import gc
import pickle
import sys
import weakref
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx.helper import make_node

import onnx2torch_bridge as bridge
from onnx2torch_bridge import runtime
from onnx2torch_bridge.compare import Tolerance
from onnx2torch_bridge.errors import NodeError
from onnx2torch_bridge.optimizing.backends import fbgemm
from onnx2torch_bridge.optimizing.rewrites import lent_weights
from tests.helpers import assert_same, floats, make_model, run_onnxruntime
from tests.optimizing.support import CALLS, assert_optimizes, run, step_names
from tests.optimizing.test_decoding import block_product

DEPTH, OUTPUTS = 250, 134
with_fbgemm = pytest.mark.skipif(not fbgemm.has_half_product(), reason="FBGEMM is for x86")


def rounded_to(dtype, *shape, seed=0, scale=1 / 16):
    return (torch.from_numpy(floats(*shape, seed=seed)) * scale).to(dtype).float().numpy()


def product(weight, feeds):
    return make_model([make_node("MatMul", ["x", "w"], ["y"])], feeds, ["y"], {"w": weight})


@with_fbgemm
@pytest.mark.parametrize(
    ("dtype", "scale", "one_weight", "is_narrowed"),
    [
        (torch.float16, 1, 65504, True),
        (torch.bfloat16, 1 / 16, 129 * 2**-35, True),
        (torch.bfloat16, 2**-12, 0, True),
        (torch.bfloat16, 1, 129 * 2**-50, False),
        (torch.bfloat16, 1, 2**16, False),
        (torch.bfloat16, 1, 1 + 2**-12, False),
        (torch.float32, 1, 0, False),
    ],
)
def test_no_weight_changes(dtype, scale, one_weight, is_narrowed):
    weight = rounded_to(dtype, DEPTH, OUTPUTS, scale=scale)
    weight[-1, -1] = one_weight
    feeds = {"x": np.eye(DEPTH, dtype=np.float32)}
    fast = bridge.optimize(bridge.convert(product(weight, feeds)))
    assert step_names(fast) == ["HalfLinear" if is_narrowed else "Linear"]
    assert np.array_equal(run(fast, feeds)[0], weight)


@with_fbgemm
@pytest.mark.parametrize("shape", [(DEPTH,), (1, 1, DEPTH), (2, 70, DEPTH), (0, DEPTH)])
def test_narrowed_layer_with_its_epilogue(shape):
    nodes = [
        make_node("MatMul", ["x", "w"], ["product"]),
        make_node("Add", ["product", "b"], ["shifted"]),
        make_node("Add", ["shifted", "other"], ["sum"]),
        make_node("Relu", ["sum"], ["y"]),
    ]
    feeds = {"x": floats(*shape), "other": floats(*shape[:-1], OUTPUTS, seed=1)}
    weights = {"w": rounded_to(torch.bfloat16, DEPTH, OUTPUTS), "b": floats(OUTPUTS)}
    fast = assert_optimizes(make_model(nodes, feeds, ["y"], weights), feeds)
    assert step_names(fast) == ["HalfLinear"]
    assert_same(run(pickle.loads(pickle.dumps(fast)), feeds), run(fast, feeds))


@pytest.mark.parametrize("place", ["x", "w"])
@pytest.mark.parametrize("extreme", [np.nan, np.inf, 2.0**120])
def test_extremes_go_where_they_do_in_the_model(place, extreme):
    values = {"x": floats(3, DEPTH), "w": rounded_to(torch.bfloat16, DEPTH, OUTPUTS)}
    values["w"][0, 0] = 129 * 2**-30
    values[place][1, 5] = extreme
    feeds = {"x": values["x"]}
    model = bridge.convert(product(values["w"], feeds))
    fast = bridge.optimize(model)
    for _ in range(CALLS):
        assert_same(run(fast, feeds), run(model, feeds), Tolerance())


def test_input_of_another_width_is_refused():
    weight = rounded_to(torch.float16, DEPTH, OUTPUTS)
    nodes = [make_node("MatMul", ["x", "w"], ["y"])]
    model = make_model(nodes, {"x": floats(2, DEPTH)}, ["y"], {"w": weight}, dynamic=True)
    with pytest.raises(NodeError, match="MatMul"):
        bridge.optimize(bridge.convert(model))(torch.ones(2, DEPTH + 1))


def products_of_each_kind():
    """Narrowed, plain, packed, and left as MatMulNBits. Two of them merge."""
    packed, some = block_product("a", 64, 256, bias=True)
    unpacked, more = block_product("b", 64, 256, bits=2)
    weights = {name: rounded_to(torch.bfloat16, 256, 128, seed=ord(name)) for name in "uv"}
    weights |= some | more | {"w": floats(128, 256) / 16}
    pairs = (["x", "u"], ["x", "v"], ["u_y", "w"])
    nodes = [*(make_node("MatMul", pair, [f"{pair[1]}_y"]) for pair in pairs), packed, unpacked]
    feeds = {"x": floats(2, 256)}
    return make_model(nodes, feeds, ["v_y", "w_y", "a", "b"], weights), feeds


def test_later_edits_do_not_reach_the_copy():
    proto, feeds = products_of_each_kind()
    model = bridge.convert(proto)
    before = {name: each.clone() for name, each in model.state_dict().items()}
    fast = bridge.optimize(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    for each in model.state_dict().values():
        each.zero_()
    assert_same(run(fast, feeds), run_onnxruntime(proto, feeds))


@with_fbgemm
def test_plain_weights_are_freed_as_they_are_packed(monkeypatch):
    copies, alive = [], []

    def copy(weight):
        made = weight.clone()
        if made.shape == (128, 256):
            copies.append(weakref.ref(made))
        return made

    def pack(weight, plain=fbgemm.pack_half):
        alive.append(sum(each() is not None for each in copies))
        return plain(weight)

    monkeypatch.setattr(lent_weights, "own_copy", copy)
    monkeypatch.setattr(fbgemm, "pack_half", pack)
    bridge.optimize(bridge.convert(products_of_each_kind()[0]))
    assert (len(copies), alive) == (2, [0])  # Only the two merged are left by then.


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("is_external", [False, True])
def test_session_keeps_nothing_in_its_files(is_external, tmp_path):
    proto, feeds = products_of_each_kind()
    expected = run_onnxruntime(proto, feeds)
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=is_external)
    gc.collect()
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    for file in tmp_path.iterdir():
        file.write_bytes(bytes(file.stat().st_size))
    assert_same(session.run(None, feeds), expected)
