"""Runs a module on a GPU, real or fake, and finds the submodules at which the host waits."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from .fake_gpu import CUDA, fake_cuda

FAKE, FAKE_WITHOUT_FLOAT64 = "fake", "fake without float64"


@dataclass
class Run:
    outputs: Any = None
    """Brought back to the CPU."""
    ran: set[str] = field(default_factory=set)
    waited: set[str] | None = None
    """The paths of the submodules that read from the device or copied to it. CUDA alone tells."""
    used_float64: bool = False
    """Only the fake device tells."""


def run_on_gpu(module: nn.Module, inputs: Sequence[Any], device: str = FAKE) -> Run:
    """Runs a copy of the module, on one of the two fake devices or on one of torch's."""
    module, run, stack = copy.deepcopy(module), Run(), [""]

    def enter(path: str) -> None:
        stack.append(path)
        run.ran.add(path)

    def leave(*_: Any) -> None:
        stack.pop()

    for path, child in module.named_modules():
        child.register_forward_pre_hook(lambda *_, path=path: enter(path))
        child.register_forward_hook(leave)
    with ExitStack() as contexts:
        contexts.enter_context(torch.inference_mode())
        fake = None
        if device in (FAKE, FAKE_WITHOUT_FLOAT64):
            fake = contexts.enter_context(fake_cuda(has_float64=device == FAKE))
        target = CUDA if fake else torch.device(device)
        module.requires_grad_(False).to(target)
        arguments = tree_map_only(Tensor, lambda tensor: tensor.to(target), list(inputs))
        with ExitStack() as watching:
            if target.type == "cuda" and device != FAKE_WITHOUT_FLOAT64:
                run.waited = waited = set()
                reporting = fake.reporting if fake else _reporting_waits
                watching.enter_context(reporting(lambda: waited.add(stack[-1])))
            outputs = module(*arguments)
        tensors = [each for each in tree_leaves(outputs) if isinstance(each, Tensor)]
        if any(each.device.type != target.type for each in tensors):
            raise RuntimeError("an output is not on the GPU")
        run.outputs = tree_map_only(Tensor, Tensor.cpu, outputs)
        run.used_float64 = bool(fake and fake.has_held_float64)
    return run


@contextmanager
def _reporting_waits(on_wait: Callable[[], None]) -> Iterator[None]:
    def show(message: Any, *_: Any, **__: Any) -> None:
        if "called a synchronizing CUDA operation" in str(message):
            on_wait()

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = show
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
