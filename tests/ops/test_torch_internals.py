"""Operators choose kernels by torch's private names only when they run, and can do without."""

import numpy as np
import pytest
import torch

import onnx2torch_bridge as bridge
from onnx2torch_bridge.ops import torch_internals
from onnx2torch_bridge.ops.quantized import integer_products
from tests.helpers import node_model


@pytest.fixture
def product():
    """A model, its input and its result, with the choice of kernel still to be made."""
    a = np.random.default_rng(0).integers(0, 256, (20, 16), np.uint8)
    b = np.random.default_rng(1).integers(-128, 128, (16, 8), np.int8)
    model, _ = node_model("MatMulInteger", [a, b], constant=[1])
    integer_products._int8_kernel_is_exact.cache_clear()
    yield bridge.convert(model), torch.from_numpy(a), torch.from_numpy(a.astype(np.int32) @ b)
    integer_products._int8_kernel_is_exact.cache_clear()


@pytest.mark.parametrize(("owner", "name"), [(torch.cpu, "_is_vnni_supported"), (torch, "_int_mm")])
def test_a_missing_name_leaves_the_slower_kernel(product, owner, name, monkeypatch):
    monkeypatch.delattr(owner, name)
    model, a, expected = product
    assert torch.equal(model(a), expected)
    assert not integer_products._int8_kernel_is_exact()


@pytest.mark.parametrize(
    "traced",
    [
        lambda model, a: torch.export.export(model, (a,)).module(),
        lambda model, a: torch.compile(model, backend="eager", fullgraph=True),
        lambda model, a: lambda a: torch.vmap(model)(a[None])[0],
    ],
    ids=["export", "compile", "vmap"],
)
def test_the_first_call_may_be_a_traced_one(product, traced, monkeypatch):
    probed = []
    monkeypatch.setattr(integer_products, "has_int8_matmul", lambda: not probed.append(1))
    model, a, expected = product
    assert torch.equal(traced(model, a)(a), expected)
    assert probed == [1]


def test_a_name_is_found_or_none():
    assert torch_internals.find("torch:ops.aten.add") is torch.ops.aten.add
    for path in ("torch:_gone", "torch._gone:name", "torch:ops.mkldnn._gone.default"):
        assert torch_internals.find(path) is None
