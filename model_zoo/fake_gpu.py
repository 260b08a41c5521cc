"""A GPU that is not there, with the rules of a real one.

A fake CUDA tensor keeps its values on the CPU. So the code that is meant for CUDA runs and can be
judged by its results, also past a branch on data. None of CUDA's own kernels is run.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from onnx2torch_bridge.ops import precision
from onnx2torch_bridge.ops.math.random import Generators

CUDA, _CPU = torch.device("cuda", 0), torch.device("cpu")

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
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_INDEXING = ("index", "gather", "scatter", "embedding", "take")
_DOUBLES = (torch.float64, torch.complex128)


class DeviceAssertion(Exception):
    """What a bad index sets off in a kernel. No real GPU can be used after it."""


@contextmanager
def fake_cuda(*, has_float64: bool = True) -> Iterator["FakeCuda"]:
    """Lets tensors move to `CUDA`. Without float64, it stands for a device such as Apple's."""
    generator_on = Generators.on
    with (
        torch.inference_mode(),
        FakeTensorMode(allow_non_fake_inputs=True),
        patch.object(Generators, "on", lambda self, _: generator_on(self, _CPU)),
        patch.object(nn.RNNBase, "flatten_parameters", _flatten_parameters),
        patch.object(precision, "WITHOUT_FLOAT64", () if has_float64 else (CUDA.type,)),
        FakeCuda() as device,  # type: ignore[no-untyped-call]
    ):
        yield device


def _flatten_parameters(layer: nn.RNNBase) -> None:
    """As cuDNN does for a layer that comes to the GPU."""
    weights: list[Any] = layer._flat_weights
    if all(isinstance(each, FakeTensor) for each in weights):
        block = torch.cat([each.flatten() for each in weights])
        for weight, part in zip(weights, block.split([w.numel() for w in weights]), strict=True):
            weight.real_tensor = part.view(weight.shape).real_tensor


class FakeCuda(TorchDispatchMode):
    """Stands over a FakeTensorMode, which lets tensors claim a device that is not there."""

    _on_wait: Callable[[], None] = staticmethod(lambda: None)
    has_held_float64 = False

    @contextmanager
    def reporting(self, on_wait: Callable[[], None]) -> Iterator[None]:
        self._on_wait = on_wait
        yield
        del self._on_wait

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:
            return CUDA if isinstance(args[0], FakeTensor) else _CPU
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
        if from_gpu and name in _RECURRENT:
            # A packed sequence comes with its batch sizes.
            _check_cudnn_rules(*(args[2:4] if func._overloadname == "data" else args[1:3]))
        if _waits(func, name, args, tensors, to_gpu):
            self._on_wait()
        with unset_fake_temporarily() as mode:
            real = tree_map_only(FakeTensor, lambda fake: fake.real_tensor, (args, kwargs))
            try:
                result = func(*real[0], **real[1])
            except (IndexError, RuntimeError) as error:
                is_bad_index = re.search("out of (range|bounds)|valid range|found idx", str(error))
                if from_gpu and name.lstrip("_").startswith(_INDEXING) and is_bad_index:
                    raise DeviceAssertion(f"{func}: {error}") from error
                raise
            if torch.Tag.inplace in func.tags:
                return args[0]
            return (
                tree_map_only(Tensor, lambda t: self._held(mode, t), result) if to_gpu else result
            )

    def _held(self, mode: Any, real: Tensor) -> FakeTensor:
        if real.dtype in _DOUBLES:
            if not precision.has_float64(CUDA):
                raise TypeError(f"this device has no {real.dtype}")
            self.has_held_float64 = True
        meta = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device="meta")
        return FakeTensor(mode, meta, CUDA, real_tensor=real)


def _check_kernel(func: Any, name: str, tensors: list[Tensor]) -> None:
    if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(func.name(), "CUDA"):
        raise RuntimeError(f"CUDA has no kernel for {func}")
    if name.startswith(_FLOATS_ONLY) and not tensors[0].is_floating_point():
        raise RuntimeError(f"CUDA has no kernel for {func} on {tensors[0].dtype}")
    on_host = [each for each in tensors if not isinstance(each, FakeTensor) and each.ndim]
    if on_host and name not in ("copy_", "index", "index_put", "index_put_", *_RECURRENT):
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


def _check_cudnn_rules(states: Any, weights: list[FakeTensor]) -> None:
    if not all(state.is_contiguous() for state in tree_leaves(states)):
        raise RuntimeError("cuDNN refuses a recurrent state that is not contiguous")
    reals: list[Any] = [each.real_tensor for each in weights]
    if len({each.untyped_storage().data_ptr() for each in reals}) > 1:
        raise RuntimeError("cuDNN copies recurrent weights that are not one block, and warns")
