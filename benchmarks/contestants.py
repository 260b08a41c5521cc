"""The ways to get from an ONNX file to something that can be called."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from torch import nn

import onnx2torch_bridge as bridge
from model_zoo.oracle import Feeds
from onnx2torch_bridge import runtime

from .records import Outcome

OURS = ("session", "optimize", "convert", "compiled", "bfloat16")
SESSION, OPTIMIZE, CONVERT, COMPILED, BFLOAT16 = OURS
BASELINE_OPTIMIZE, BASELINE_CONVERT = BASELINES = ("baseline-optimize", "baseline-convert")
RIVALS = ("onnx2torch", "onnx2pytorch", "onnx2fx")
RUNTIME, OPENVINO = ENGINES = ("onnxruntime", "openvino")
BY_HAND = "torch"
"""The network that the file was exported from."""
EVERYONE = (*OURS, *BASELINES, *RIVALS, *ENGINES, BY_HAND)

# Importing OpenVINO sends a usage report, unless this package is missing.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]


@dataclass(frozen=True)
class Subject:
    file: Path
    network: Callable[[], nn.Module] | None = None
    baseline: Path | None = None
    """Another checkout of this project."""


def check_available(contestant: str, subject: Subject, device: str) -> None:
    if contestant in (*RIVALS, OPENVINO) and find_spec(contestant) is None:
        raise Outcome("not run", "not installed")
    if contestant in BASELINES and subject.baseline is None:
        raise Outcome("not run", "needs --baseline")
    if contestant == BY_HAND and subject.network is None:
        raise Outcome("not run", "there is no hand-written model")
    if contestant in ENGINES and device != "cpu":
        raise Outcome("not run", "compared on the CPU only")
    if contestant == BFLOAT16 and device == "cpu" and not _has_bfloat16():
        raise Outcome("not run", "this CPU has no bfloat16 instructions")


def _has_bfloat16() -> bool:
    return "bf16" in Path("/proc/cpuinfo").read_text()


def load(contestant: str, subject: Subject, device: str = "cpu") -> Any:
    """A module in eval mode, or a session. Each is made as its manual shows."""
    if device != "cpu":  # By default cuDNN rounds to TF32, which misses the float32 tolerance.
        torch.backends.cudnn.allow_tf32 = False
    if contestant in (RUNTIME, SESSION):
        return _open_session(onnxruntime if contestant == RUNTIME else runtime, subject, device)
    if contestant == OPENVINO:
        return _OpenVino(subject.file)
    if contestant in (*OURS, *BASELINES):
        package = _import_checkout(subject.baseline) if contestant in BASELINES else bridge
        module = package.convert(subject.file, device=device)
        if contestant in (CONVERT, BASELINE_CONVERT):
            return module
        dtype = torch.bfloat16 if contestant == BFLOAT16 else None
        return package.optimize(module, compile=contestant in (COMPILED, BFLOAT16), dtype=dtype)
    if contestant == BY_HAND:
        assert subject.network
        return subject.network().to(device).eval()
    rival = import_module(contestant)
    if contestant == "onnx2pytorch":
        return rival.ConvertModel(onnx.load(subject.file)).to(device).eval()
    return rival.convert(str(subject.file)).to(device).eval()


def _open_session(package: Any, subject: Subject, device: str) -> Any:
    options = package.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4
    provider = f"{torch.device(device).type.upper()}ExecutionProvider"
    return package.InferenceSession(str(subject.file), options, [provider])


class _OpenVino:
    def __init__(self, file: Path) -> None:
        options = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "INFERENCE_PRECISION_HINT": "f32",  # Its default is bfloat16, where the CPU has that.
        }
        compiled = import_module("openvino").Core().compile_model(str(file), "CPU", options)
        self._request = compiled.create_infer_request()

    def __call__(self, feeds: Feeds) -> Any:
        return self._request.infer(feeds, share_inputs=True).to_tuple()


@cache
def _import_checkout(checkout: Path) -> Any:
    """Under another name, since the benchmark itself needs this checkout's package."""
    sys.dont_write_bytecode = True
    spec = spec_from_file_location("baseline", checkout / bridge.__name__ / "__init__.py")
    assert spec and spec.loader
    package = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(package)
    return package


def bind(loaded: Any, feeds: Feeds, device: str = "cpu") -> Callable[[], Any]:
    """A call on these inputs, which are in the graph's order, with no copying left in it."""
    return bind_native(loaded, native(loaded, feeds, device), device)


def native(loaded: Any, feeds: Feeds, device: str) -> Feeds:
    """Modules take tensors, and sessions take numpy arrays."""
    if isinstance(loaded, nn.Module):
        return dict(zip(feeds, tensors(feeds, device), strict=True))
    return feeds


def bind_native(loaded: Any, feeds: Feeds, device: str) -> Callable[[], Any]:
    if isinstance(loaded, _OpenVino):
        return partial(loaded, feeds)
    if not isinstance(loaded, nn.Module):
        return partial(loaded.run, [output.name for output in loaded.get_outputs()], feeds)
    call = partial(loaded, *feeds.values())
    return call if device == "cpu" else partial(_and_wait, call, device)


def tensors(feeds: Feeds, device: str = "cpu") -> tuple[torch.Tensor, ...]:
    return tuple(torch.tensor(array, device=device) for array in feeds.values())


def arrays(outputs: Iterable[Any]) -> list[Any]:
    return [each.numpy(force=True) if isinstance(each, torch.Tensor) else each for each in outputs]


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
