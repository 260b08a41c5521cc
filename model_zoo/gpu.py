"""Runs a module on a GPU, real or fake, and finds the submodules at which the host waits.

A fake CUDA tensor keeps its values on the CPU. So the code that is meant for CUDA runs and can be
judged by its results, also past a branch on data. None of CUDA's own kernels is run.
"""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from onnx2torch_bridge.ops.math.random import Generators

_CUDA, _CPU = torch.device("cuda", 0), torch.device("cpu")

_FLOATS_ONLY = (
    *("mm", "addmm", "bmm", "baddbmm", "dot", "mv", "addmv", "conv", "avg_pool", "max_pool"),
    *("adaptive_", "_adaptive_", "max_unpool", "im2col", "col2im", "grid_sampler"),
)
"""How the names begin of the kernels that CUDA lacks for integers."""
_ASK_THE_DRIVER = (
    *("scaled_dot_product_attention", "batch_norm", "instance_norm", "rms_norm", "grid_sampler"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "dropout", "affine_grid_generator"),
)
"""These choose a kernel by the GPU's properties, so they are not taken apart."""
_HIDE_A_WAIT = ("_linalg_check_errors", "equal", "is_nonzero")


@dataclass
class Run:
    outputs: Any = None
    """Brought back to the CPU."""
    ran: set[str] = field(default_factory=set)
    waited: set[str] = field(default_factory=set)
    """The paths of the submodules that read from the device or copied to it."""


def run_on_gpu(module: nn.Module, inputs: Sequence[Any], *, fake: bool) -> Run:
    """Runs a copy of the module."""
    module, run, stack = copy.deepcopy(module), Run(), [""]

    def enter(path: str) -> None:
        stack.append(path)
        run.ran.add(path)

    def leave(*_: Any) -> None:
        stack.pop()

    for path, child in module.named_modules():
        child.register_forward_pre_hook(lambda *_, path=path: enter(path))
        child.register_forward_hook(leave)
    gpu: _RealCuda | _FakeCuda = _RealCuda()
    with ExitStack() as contexts:
        contexts.enter_context(torch.inference_mode())
        if fake:
            contexts.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
            contexts.enter_context(patch.object(Generators, "on", _cpu_generator))
            gpu = contexts.enter_context(_FakeCuda())  # type: ignore[no-untyped-call]
        module.requires_grad_(False).to(_CUDA)
        arguments = tree_map_only(Tensor, lambda tensor: tensor.to(_CUDA), list(inputs))
        with gpu.reporting(lambda: run.waited.add(stack[-1])):
            outputs = module(*arguments)
        if any(isinstance(each, Tensor) and not each.is_cuda for each in tree_leaves(outputs)):
            raise RuntimeError("an output is not on the GPU")
        run.outputs = tree_map_only(Tensor, Tensor.cpu, outputs)
    return run


_generator_on = Generators.on


def _cpu_generator(generators: Generators, device: torch.device) -> torch.Generator:
    return _generator_on(generators, _CPU)


class _RealCuda:
    @contextmanager
    def reporting(self, on_wait: Callable[[], None]) -> Iterator[None]:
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


class _FakeCuda(TorchDispatchMode):
    """Stands over a FakeTensorMode, which lets tensors claim a device that is not there."""

    _on_wait: Callable[[], None] = staticmethod(lambda: None)

    @contextmanager
    def reporting(self, on_wait: Callable[[], None]) -> Iterator[None]:
        self._on_wait = on_wait
        yield
        del self._on_wait

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:
            return _CUDA if isinstance(args[0], FakeTensor) else _CPU
        kwargs, name = dict(kwargs or {}), func.overloadpacket.__name__
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        from_gpu = any(isinstance(each, FakeTensor) for each in tensors)
        if name not in _ASK_THE_DRIVER:
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        to_gpu = from_gpu
        if kwargs.get("device") is not None:
            to_gpu, kwargs["device"] = kwargs["device"].type == "cuda", _CPU
        if from_gpu:
            _check_kernel(func, name, tensors)
        if _waits(func, name, args, tensors, to_gpu):
            self._on_wait()
        with unset_fake_temporarily() as mode:
            real = tree_map_only(FakeTensor, lambda fake: fake.real_tensor, (args, kwargs))
            result = func(*real[0], **real[1])
            if torch.Tag.inplace in func.tags:
                return args[0]
            return tree_map_only(Tensor, lambda t: _as_fake(mode, t), result) if to_gpu else result


def _as_fake(mode: Any, real: Tensor) -> FakeTensor:
    meta = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device="meta")
    return FakeTensor(mode, meta, _CUDA, real_tensor=real)


def _check_kernel(func: Any, name: str, tensors: list[Tensor]) -> None:
    if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(func.name(), "CUDA"):
        raise RuntimeError(f"CUDA has no kernel for {func}")
    if name.startswith(_FLOATS_ONLY) and not tensors[0].is_floating_point():
        raise RuntimeError(f"CUDA has no kernel for {func} on {tensors[0].dtype}")
    on_host = [each for each in tensors if not isinstance(each, FakeTensor) and each.ndim]
    if on_host and name not in ("copy_", "index", "index_put", "index_put_"):
        raise RuntimeError(f"{func} got tensors on both the CPU and the GPU")


def _waits(func: Any, name: str, args: Any, tensors: list[Tensor], to_gpu: bool) -> bool:
    on_gpu = [isinstance(each, FakeTensor) for each in tensors]
    if name in ("_to_copy", "copy_"):
        return any(each != to_gpu for each in on_gpu)
    if not any(on_gpu):
        return False
    if name in ("index", "index_put", "index_put_"):
        indices = [each for each in args[1] if each is not None]
        return any(not isinstance(i, FakeTensor) or i.dtype == torch.bool for i in indices)
    tags = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)
    return name in _HIDE_A_WAIT or any(tag in func.tags for tag in tags)
