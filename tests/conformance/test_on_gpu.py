"""The standard's node cases on a GPU: a fake one, or a real one with `--device cuda`."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from model_zoo.gpu import FAKE, FAKE_WITHOUT_FLOAT64, run_on_gpu
from onnx2torch_bridge.backend import BridgeBackend
from onnx2torch_bridge.module.device_syncs import waiting_modules
from onnx2torch_bridge.ops.dtypes import DOUBLE
from onnx2torch_bridge.ops.precision import has_float64
from tests.conformance.suite import cases, parameters

# Apple's GPUs, the ones without float64, have no float8 either.
BEYOND_SUCH_DEVICES = (torch.float64, torch.complex128, torch.float8_e4m3fn, torch.float8_e5m2)


def needs_float64(module, inputs):
    tensors = tree_leaves((inputs, list(module.parameters()), list(module.buffers())))
    asks = any(getattr(each, "softmax_precision", 0) == DOUBLE for each in module.modules())
    return asks or any(torch.is_tensor(x) and x.dtype in BEYOND_SUCH_DEVICES for x in tensors)


class OnGpu(BridgeBackend):
    device = FAKE
    runs_again = False

    @classmethod
    def prepare(cls, model, device="CPU", **kwargs):
        prepared = super().prepare(model, device)
        module = prepared.module

        def checked(*inputs):
            is_limited = not (cls.device.startswith(FAKE) or has_float64(torch.device(cls.device)))
            if is_limited and needs_float64(module, inputs):
                pytest.skip("the device lacks a type that the model has")
            run = run_on_gpu(module, inputs, cls.device)
            cls.runs_again = run.used_float64 and not needs_float64(module, (inputs, run.outputs))
            if run.waited is not None:
                listed = run.ran & waiting_modules(module).keys()
                # There is nothing to wait for in reading an empty list of axes.
                is_empty = any(torch.is_tensor(x) and not x.numel() for x in tree_leaves(inputs))
                assert run.waited <= listed if is_empty else run.waited == listed
            return run.outputs

        prepared.module = checked
        return prepared


CASES = cases(OnGpu, "OnnxBackendNodeModelTest")


@pytest.mark.parametrize("name", parameters(CASES))
def test_case_is_right_and_waits_just_where_listed(name, gpu, monkeypatch, request):
    if gpu == FAKE and name in ("test_attention_4d_fp16", "test_attention_4d_causal_fp16"):
        reason = "The CPU's float16 attention, which is too coarse, stands in for CUDA's."
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))
    monkeypatch.setattr(OnGpu, "device", gpu)
    CASES[name]()
    if OnGpu.runs_again:
        monkeypatch.setattr(OnGpu, "device", FAKE_WITHOUT_FLOAT64)
        CASES[name]()
