"""The standard's node cases on a GPU: a fake one, or a real one with `--device cuda`."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from model_zoo.gpu import run_on_gpu
from onnx2torch_bridge.backend import BridgeBackend
from onnx2torch_bridge.module.device_syncs import waiting_modules
from tests.conformance.suite import cases, parameters


class OnGpu(BridgeBackend):
    fake = True

    @classmethod
    def prepare(cls, model, device="CPU", **kwargs):
        prepared = super().prepare(model, device)
        module = prepared.module

        def checked(*inputs):
            run = run_on_gpu(module, inputs, fake=cls.fake)
            listed = run.ran & waiting_modules(module).keys()
            # There is nothing to wait for in reading an empty list of axes.
            is_empty = any(torch.is_tensor(x) and not x.numel() for x in tree_leaves(inputs))
            assert run.waited <= listed if is_empty else run.waited == listed
            return run.outputs

        prepared.module = checked
        return prepared


CASES = cases(OnGpu, "OnnxBackendNodeModelTest")


@pytest.mark.parametrize("name", parameters(CASES))
def test_case_is_right_and_waits_just_where_listed(name, fake_gpu, monkeypatch, request):
    if fake_gpu and name in ("test_attention_4d_fp16", "test_attention_4d_causal_fp16"):
        reason = "The CPU's float16 attention, which is too coarse, stands in for CUDA's."
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))
    monkeypatch.setattr(OnGpu, "fake", fake_gpu)
    CASES[name]()
