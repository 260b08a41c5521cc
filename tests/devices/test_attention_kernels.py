"""Before torch 2.14, CUDA's only kernel for shared heads with a mask stores every score."""

import pytest
import torch
from torch.nn import functional

from model_zoo.fake_gpu import CUDA, fake_cuda
from onnx2torch_bridge.ops.attention import scaled_dot_product


@pytest.mark.parametrize("heads", [1, 2])
def test_shared_heads_are_repeated_for_an_older_torch(heads, fake_gpu, monkeypatch):
    inputs = [torch.randn(1, n, 3, 8) for n in (4, heads, heads)] + [torch.ones(3, 3).tril() > 0]
    expected = scaled_dot_product.attend(*inputs, None)
    kernel = functional.scaled_dot_product_attention

    def efficient(q, k, v, *args, **kwargs):
        assert q.shape[1] == k.shape[1] == v.shape[1]
        return kernel(q, k, v, *args, **kwargs)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", efficient)
    monkeypatch.setattr(scaled_dot_product, "_EFFICIENT_KERNEL_SHARES_HEADS", False)
    with fake_cuda():
        actual = scaled_dot_product.attend(*(x.to(CUDA) for x in inputs), None).cpu()
    torch.testing.assert_close(actual, expected)
