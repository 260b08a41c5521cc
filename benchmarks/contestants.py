"""The ways to get from an ONNX file to something that can be called."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from torch import nn

import onnx2torch_bridge as bridge
from model_zoo.oracle import Feeds

from .records import Outcome

CONVERT, OPTIMIZE, COMPILED, BFLOAT16 = OURS = ("convert", "optimize", "compiled", "bfloat16")
RIVALS = ("onnx2torch", "onnx2pytorch", "onnx2fx")
RUNTIME = "onnxruntime"
BY_HAND = "torch"
"""The network that the file was exported from."""
EVERYONE = (*OURS, *RIVALS, RUNTIME, BY_HAND)


@dataclass(frozen=True)
class Subject:
    file: Path
    network: Callable[[], nn.Module] | None = None


def check_available(contestant: str, subject: Subject, device: str) -> None:
    if contestant in RIVALS and find_spec(contestant) is None:
        raise Outcome("not run", "not installed")
    if contestant == BY_HAND and subject.network is None:
        raise Outcome("not run", "there is no hand-written model")
    if contestant == RUNTIME and device != "cpu":
        raise Outcome("not run", "compared on the CPU only")
    if contestant == BFLOAT16 and device == "cpu" and not _has_bfloat16():
        raise Outcome("not run", "this CPU has no bfloat16 instructions")


def _has_bfloat16() -> bool:
    return "bf16" in Path("/proc/cpuinfo").read_text()


def load(contestant: str, subject: Subject, device: str = "cpu") -> Any:
    """A module in eval mode, or onnxruntime's session. Each is made as its manual shows."""
    if device != "cpu":  # By default cuDNN rounds to TF32, which misses the float32 tolerance.
        torch.backends.cudnn.allow_tf32 = False
    if contestant == RUNTIME:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4
        return onnxruntime.InferenceSession(str(subject.file), options, ["CPUExecutionProvider"])
    if contestant in OURS:
        module = bridge.convert(subject.file, device=device)
        if contestant == CONVERT:
            return module
        dtype = torch.bfloat16 if contestant == BFLOAT16 else None
        return bridge.optimize(module, compile=contestant != OPTIMIZE, dtype=dtype)
    if contestant == BY_HAND:
        assert subject.network
        return subject.network().to(device).eval()
    rival = import_module(contestant)
    if contestant == "onnx2pytorch":
        return rival.ConvertModel(onnx.load(subject.file)).to(device).eval()
    return rival.convert(str(subject.file)).to(device).eval()


def bind(loaded: Any, feeds: Feeds, device: str = "cpu") -> Callable[[], Any]:
    """A call on these inputs, which are in the graph's order, with no copying left in it."""
    if isinstance(loaded, onnxruntime.InferenceSession):
        return partial(loaded.run, [output.name for output in loaded.get_outputs()], feeds)
    call = partial(loaded, *tensors(feeds, device))
    return call if device == "cpu" else partial(_and_wait, call, device)


def tensors(feeds: Feeds, device: str = "cpu") -> tuple[torch.Tensor, ...]:
    return tuple(torch.tensor(array, device=device) for array in feeds.values())


def _and_wait(call: Callable[[], Any], device: str) -> Any:
    result = call()
    wait_for(device)
    return result


def wait_for(device: str) -> None:
    if device != "cpu":
        torch.accelerator.synchronize(device)


def listed(result: Any) -> list[Any]:
    if isinstance(result, dict):
        return list(result.values())
    return list(result) if isinstance(result, list | tuple) else [result]
