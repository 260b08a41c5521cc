"""What optimize() promises, whatever it rewrites."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper
from onnx.helper import make_node
from torch import nn
from torch.nn.utils import prune

import onnx2torch_bridge as bridge
from onnx2torch_bridge.errors import InputError, NodeError, UnsupportedError
from onnx2torch_bridge.optimizing.optimization import optimize
from onnx2torch_bridge.optimizing.replay.cache import BoundedCache
from onnx2torch_bridge.optimizing.replay.recording import record
from onnx2torch_bridge.optimizing.replay.segment import SHAPES
from tests.helpers import floats, ints, make_model
from tests.optimizing.support import CALLS, assert_optimizes, segments, step_names


def block():
    nodes = [
        make_node("Conv", ["in.1", "w", "b"], ["c"], "/conv/Conv", pads=[1] * 4),
        make_node("Relu", ["c"], ["r"], "/act/Relu"),
        make_node("Conv", ["r", "v"], ["d"], "/last/Conv", pads=[1] * 4),
        make_node("Add", ["d", "r"], ["y"]),
    ]
    weights = {"w": floats(16, 8, 3, 3) / 8, "b": floats(16), "v": floats(16, 16, 3, 3) / 12}
    return bridge.convert(
        make_model(nodes, {"in.1": image().numpy()}, ["y"], weights, dynamic=True)
    )


def image(size=12, seed=0):
    return torch.from_numpy(floats(2, 8, size, size, seed=seed))


def member(model, cls_name):
    return next((n, m) for n, m in model.named_modules() if type(m).__name__ == cls_name)


def assert_agree(fast, model, size=12):
    for seed in range(CALLS):
        x = image(size, seed)
        torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)


def test_it_is_called_like_the_model():
    model = block()
    fast = optimize(model)
    assert torch.equal(fast(**{"in.1": image()}), fast(image()))
    assert fast.signature == model.signature
    with pytest.raises(InputError, match="must be float32"):
        fast(image().long())
    with pytest.raises(InputError, match="is missing"):
        fast()


def test_it_refuses_other_arguments():
    with pytest.raises(InputError, match="not a Linear"):
        optimize(nn.Linear(2, 2))
    with pytest.raises(InputError, match="dtype"):
        optimize(block(), dtype=torch.int8)


def test_the_model_and_its_copy_leave_each_other_alone():
    model = block().train()
    before, code = copy.deepcopy(model), model.code
    fast = optimize(model)
    assert_agree(fast, model)
    assert model.training and model.code == code
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    for parameter in model.parameters():
        parameter.data.zero_()
    model.half()
    assert_agree(fast, before, size=9)


def test_results_are_ordinary_and_the_callers_own():
    fast, x = optimize(block()), image().requires_grad_()
    results = [fast(x.detach() + call) for call in range(CALLS + 1)] + [fast(x)]
    kept = [result.clone() for result in results]
    fast(image(seed=5))
    assert all(map(torch.equal, results, kept))
    assert all(y.is_contiguous() and not y.requires_grad and not y.is_inference() for y in results)
    assert torch.equal(x, image())


def test_results_that_need_no_input_are_copies():
    nodes = [
        make_node("Shape", ["x"], ["s"]),
        make_node("ConstantOfShape", ["s"], ["zeros"]),
        make_node("Relu", ["zeros"], ["a"]),
        make_node("Transpose", ["w"], ["b"]),
        make_node("Slice", ["w", "start", "s"], ["c"]),
    ]
    weights = {"w": floats(3, 3), "start": ints(0, 0)}
    fast = optimize(bridge.convert(make_model(nodes, {"x": floats(2, 3)}, [*"abc"], weights)))
    first = [result.clone() for result in fast(torch.ones(2, 3))]
    for _ in range(CALLS):
        results = fast(torch.ones(2, 3))
        assert all(map(torch.equal, results, first))
        for result in results:
            result.add_(1)


def test_one_tensor_passed_twice_is_still_two_inputs():
    nodes = [make_node("Sub", ["a", "b"], ["d"]), make_node("Relu", ["d"], ["y"])]
    fast = optimize(bridge.convert(make_model(nodes, {"a": floats(3), "b": floats(3)}, ["y"])))
    ones = torch.ones(3)
    for _ in range(CALLS):
        assert not fast(ones, ones).any()
    assert torch.equal(fast(ones * 3, ones), ones * 2)


def test_what_it_keeps_per_shape_is_bounded():
    model = block()
    fast = optimize(model)
    for size in range(3, SHAPES + 6):
        assert_agree(fast, model, size)
    assert [len(segment.shortcuts) for segment in segments(fast)] == [SHAPES]


def test_shapes_that_take_turns_are_recorded_only_once_they_are_common():
    fast = optimize(block())
    counts = []
    for _ in range(8):
        fast(image(5)), fast(image(6))
        counts.append(len(segments(fast)[0].shortcuts))
    assert counts == [0] * 7 + [2]


def test_the_cache_forgets_its_oldest_entry():
    cache = BoundedCache(2)
    assert [cache.fetch(key, lambda key=key: key * 2) for key in (1, 2, 3)] == [2, 4, 6]
    assert (cache.get(1), cache.fetch(2, int), len(copy.deepcopy(cache))) == (None, 4, 0)


def test_threads_share_it():
    model = block()
    fast = optimize(model)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda size: assert_agree(fast, model, size), [5, 8, 11] * 6))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_it_can_be_copied_after_use(clone):
    model = block()
    fast = optimize(model)
    assert_agree(fast, model)
    assert_agree(clone(fast), model)


def test_the_callers_modes_change_nothing():
    model = block()
    with torch.inference_mode():
        fast = optimize(model)
        assert_agree(fast, model)
    assert_agree(fast, model)
    with torch.autocast("cpu"):
        y = fast(image())
    assert torch.equal(y, fast(image()))


def test_the_plain_path_needs_no_onednn(monkeypatch):
    monkeypatch.setattr(
        "onnx2torch_bridge.optimizing.backends.onednn.has_kernels", lambda dtype: False
    )
    model = block()
    assert_agree(optimize(model), model)


def test_other_types_and_devices():
    model = block().double()
    torch.testing.assert_close(optimize(model)(image().double()), model(image().double()))
    fast = optimize(model.float().to("meta"))
    assert [fast(image().to("meta")).shape for _ in range(CALLS)] == [(2, 16, 12, 12)] * CALLS


def test_it_cannot_be_moved_or_cast():
    fast = optimize(block()).to("cpu").float().train()
    assert not fast.training
    with pytest.raises(UnsupportedError, match="first"):
        fast.half()


class Listener:
    def __init__(self):
        self.heard = []

    def hook(self, module, args, result):
        self.heard.append(result)


def test_hooks_fire_on_every_call_and_what_they_keep_stays():
    model, inner, outer = block(), Listener(), Listener()
    layer = member(model, "Conv2d")[1]
    expected = layer(image())
    layer.register_forward_hook(inner.hook)
    model.register_forward_hook(outer.hook)
    fast = optimize(model)
    for _ in range(CALLS):
        fast(image())
    assert len(inner.heard) == len(outer.heard) == CALLS
    assert all(torch.equal(heard, expected) for heard in inner.heard)


class Viewing(nn.Module):
    def forward(self, x):
        return x.view(-1).mul_(2).view(x.shape) if x.sum() > 0 else -x


@pytest.mark.parametrize("stand_in", [nn.ELU(inplace=True), Viewing()])
def test_replaced_modules_run_as_they_are(stand_in):
    model = block()
    model.set_submodule(member(model, "ReLU")[0], stand_in)
    assert_agree(optimize(model), model)


def test_pruned_layers_stay_pruned():
    model = block()
    prune.l1_unstructured(member(model, "Conv2d")[1], "weight", 0.5)
    assert_agree(optimize(model), model)


def test_a_registered_operator_is_not_taken_for_the_built_in_one():
    @bridge.register_op("Relu")
    class Relu(nn.Module):
        def forward(self, x):
            return x.abs()

    model = block()
    assert_agree(optimize(model), model)


def test_nodes_added_to_the_graph_run():
    model = block()
    output = model.graph.output_node()
    with model.graph.inserting_before(output):
        model.graph.call_method("mul_", (output.args[0], 3))
    model.recompile()
    assert_agree(optimize(model), model)


def test_a_failure_names_its_node():
    nodes = [make_node("Gather", ["w", "i"], ["g"], "pick"), make_node("Relu", ["g"], ["y"])]
    fast = optimize(bridge.convert(make_model(nodes, {"i": ints(0)}, ["y"], {"w": floats(3, 2)})))
    for _ in range(CALLS):
        with pytest.raises(NodeError, match="'pick'"):
            fast(torch.tensor([7]))
        fast(torch.tensor([1]))


def test_random_operators_draw_anew():
    nodes = [make_node("RandomNormal", [], ["r"], shape=[4]), make_node("Relu", ["r"], ["s"])]
    nodes += [make_node("RandomNormal", [], ["t"], shape=[4]), make_node("Sub", ["r", "t"], ["y"])]
    fast = optimize(bridge.convert(make_model(nodes, {}, ["y", "s"])))
    assert len({float(fast()[0].sum()) for _ in range(CALLS + 1)}) == CALLS + 1


def subgraph(nodes, inputs, outputs):
    def declared(names):
        kinds = {"i": TensorProto.INT64, "go": TensorProto.BOOL, "on": TensorProto.BOOL}
        return [
            helper.make_tensor_value_info(n, kinds.get(n, 1), [] if n in kinds else None)
            for n in names
        ]

    return helper.make_graph(nodes, "body", declared(inputs), declared(outputs))


def dense(source, result):
    return [make_node("MatMul", [source, "w"], ["m"]), make_node("Tanh", ["m"], [result])]


def test_branches_are_rewritten_and_chosen_on_every_call():
    then = subgraph(dense("x", "a"), [], ["a"])
    otherwise = subgraph([make_node("Neg", ["x"], ["b"])], [], ["b"])
    nodes = [
        make_node("ReduceSum", ["x"], ["sum"], keepdims=0),
        make_node("Greater", ["sum", "zero"], ["c"]),
        make_node("If", ["c"], ["y"], then_branch=then, else_branch=otherwise),
    ]
    feeds, weights = {"x": abs(floats(2, 4))}, {"w": floats(4, 4), "zero": np.float32(0)}
    fast = assert_optimizes(make_model(nodes, feeds, ["y"], weights), feeds)
    branches = fast.program.steps()[step_names(fast).index("If")].function
    assert [type(step.function).__name__ for step in branches.then_branch.steps()] == ["Linear"]


def test_a_loop_keeps_each_steps_results():
    steps = [*dense("h", "t"), make_node("Add", ["t", "x"], ["next"])]
    steps += [make_node("Identity", ["go"], ["on"]), make_node("Relu", ["next"], ["seen"])]
    body = subgraph(steps, ["i", "go", "h"], ["on", "next", "seen"])
    nodes = [make_node("Loop", ["n", "", "x"], ["last", "all"], body=body)]
    feeds = {"x": floats(2, 4), "n": np.array(5)}
    fast = assert_optimizes(make_model(nodes, feeds, ["last", "all"], {"w": floats(4, 4)}), feeds)
    assert "Loop" in step_names(fast)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * float(x.sum()),
        lambda x: x if x.sum() > 0 else -x,
        lambda x: torch.ones(len(x[x > 0])),
        lambda x: torch.ones(len(x.nonzero())),
        lambda x: torch.from_numpy(x.numpy() * 2),
        lambda x: torch.zeros(3).add_(x),
    ],
)
def test_code_that_reads_values_or_writes_to_a_constant_is_not_replayed(function):
    x = torch.tensor([1.0, 0.0, 2.0])
    result, listing = record(function, [x])
    assert listing is None and torch.equal(result, function(x))


def test_a_recording_keeps_only_the_calls_that_need_the_input():
    _, listing = record(lambda x: x.float() + torch.arange(len(x)) * 2, [torch.ones(3)])
    assert len(listing.steps) == 1
    assert listing.function()(torch.zeros(3)).tolist() == [0, 2, 4]
