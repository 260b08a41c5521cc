"""Each trait that an operator declares holds on the standard's cases of that operator."""

import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.loader import load_model_tests
from torch.utils._pytree import tree_leaves

import onnx2torch_bridge as bridge
from onnx2torch_bridge.ops.base import Op, Slot
from onnx2torch_bridge.ops.registry import built_in, convention
from onnx2torch_bridge.reading.arrays import run_on_arrays

CASES = defaultdict(list)
with warnings.catch_warnings(action="ignore"):
    for case in load_model_tests(kind="node"):
        if len(case.model.graph.node) == 1:
            (node,) = case.model.graph.node
            CASES[built_in().get((node.domain, node.op_type))].append(case)
del CASES[None]


def declaring(trait):
    classes = [cls for cls in CASES if getattr(cls, trait)]
    return pytest.mark.parametrize("cls", classes, ids=lambda cls: cls.__name__)


def calls(cls):
    """The wrapper, its arguments and its results, for each case that computes on plain tensors."""
    seen = []
    for case in CASES[cls]:
        model = bridge.convert(case.model)
        for module in model.modules():
            if type(module) is cls:
                module.register_forward_hook(lambda *call: seen.append(call))
        inputs = [
            onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
            for value in case.data_sets[0][0]
        ]
        run_on_arrays(model, model.signature, inputs, torch.device("cpu"))
    return [
        (op.forward, args, tensors(results))
        for op, args, results in seen
        if not any(isinstance(leaf, np.ndarray) for leaf in tree_leaves((args, results)))
    ]


def tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def shares_memory(a, b):
    return a.numel() and a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def numbered(cls, args):
    """The arguments with a number of its own in each element that may move."""
    count = len(args) if convention(cls).variadic else 1
    sizes = [arg.numel() for arg in args[:count]]
    parts = torch.arange(sum(sizes)).split(sizes)
    return [
        *(part.reshape(arg.shape) for part, arg in zip(parts, args, strict=False)),
        *args[count:],
    ]


def assert_equal(a, b):
    torch.testing.assert_close(a.double(), b.double(), equal_nan=True, rtol=1e-3, atol=1e-6)


def test_no_trait_holds_by_default():
    traits = ("elementwise", "moves_elements", "keeps_elements", "fresh", "blocks_gradients")
    assert not any(getattr(Op, trait) for trait in (*traits, "foldable"))


@declaring("elementwise")
def test_elementwise_operators_commute_with_shuffling(cls):
    for forward, args, (result,) in calls(cls):
        order = torch.randperm(result.numel())

        def shuffled(x, shape=result.shape, order=order):
            if not isinstance(x, torch.Tensor) or x.numel() == 1:
                return x
            bits = x.view(
                {1: torch.int8, 2: torch.int16, 4: torch.int32}.get(x.itemsize, torch.int64)
            )
            return bits.expand(shape).flatten()[order].reshape(shape).view(x.dtype)

        assert_equal(forward(*map(shuffled, args)), shuffled(result))


@declaring("moves_elements")
def test_moving_operators_put_any_elements_in_the_same_places(cls):
    for forward, args, results in calls(cls):
        moved = args if convention(cls).variadic else args[:1]
        elements = torch.cat([each.double().flatten() for each in moved])
        for places, result in zip(tensors(forward(*numbered(cls, args))), results, strict=True):
            assert_equal(elements[places], result)


@declaring("keeps_elements")
def test_keeping_operators_move_each_element_once(cls):
    assert cls.moves_elements
    for forward, args, _ in calls(cls):
        assert sorted(forward(*numbered(cls, args)).flatten()) == list(range(args[0].numel()))


@declaring("fresh")
def test_fresh_results_have_memory_of_their_own(cls):
    for _, args, results in calls(cls):
        assert not any(shares_memory(a, b) for a in tensors(args) for b in results)


@pytest.mark.parametrize(
    "cls",
    [cls for cls in CASES if Slot.FIXED in convention(cls).slots],
    ids=lambda cls: cls.__name__,
)
def test_no_result_shares_memory_with_a_fixed_input(cls):
    for _, args, results in calls(cls):
        fixed = [arg for index, arg in enumerate(args) if convention(cls).slot(index) is Slot.FIXED]
        assert not any(shares_memory(a, b) for a in tensors(fixed) for b in results)


@declaring("blocks_gradients")
def test_no_gradient_crosses_a_blocking_operator(cls):
    for forward, args, _ in calls(cls):
        leaves = [x.requires_grad_() for x in tensors(args) if x.is_floating_point()]
        for result in tensors(forward(*args)):
            if result.requires_grad:
                gradients = torch.autograd.grad(result.sum(), leaves, allow_unused=True)
                assert not any(each.any() for each in gradients if each is not None)


@declaring("foldable")
def test_foldable_operators_repeat_their_results(cls):
    assert not cls.random
    for forward, args, (result,) in calls(cls):
        assert_equal(forward(*args), result)
