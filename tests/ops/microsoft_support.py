"""Builds models of one of onnxruntime's operators, and checks what every operator must do."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import onnx2torch_bridge as bridge
from onnx2torch_bridge.compare import Tolerance
from tests.helpers import (
    TIGHT,
    assert_matches_onnxruntime,
    assert_same,
    floats,
    node_model,
    run_bridge,
)

MICROSOFT = "com.microsoft"
both_types = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.float32, TIGHT), (np.float16, Tolerance(rtol=1e-2, atol=5e-3))]
)


def int32(*values):
    return np.array(values, np.int32)


def build(op_type, inputs, attributes=None, dtype=np.float32, **options):
    """Tuples among the inputs are the shapes of random tensors."""
    arrays = [
        floats(*each, seed=seed, dtype=dtype) if isinstance(each, tuple) else each
        for seed, each in enumerate(inputs)
    ]
    while arrays[-1] is None:
        arrays.pop()
    return node_model(op_type, arrays, attributes, domain=MICROSOFT, **options)


def check(*arguments, tolerance=TIGHT, **options):
    assert_matches_onnxruntime(*build(*arguments, **options), tolerance)


def call(module, feeds):
    return tree_leaves(module(*map(torch.tensor, feeds.values())))


def assert_trains_optimizes_and_exports(model, feeds, weights, run_export=run_bridge):
    """`weights` is how many parameters it must have."""
    module = bridge.convert(model)
    results = call(module, feeds)
    expected = [result.detach().numpy() for result in results]
    assert len(list(module.parameters())) == weights
    if weights:
        sum(result.square().sum() for result in results).backward()
        assert all(each.grad.any() and each.grad.isfinite().all() for each in module.parameters())
    optimized = bridge.optimize(module)
    for _ in range(3):  # Later calls replay the first.
        assert_same([result.numpy() for result in call(optimized, feeds)], expected)
    assert_same(run_export(bridge.export(module), feeds), expected)
