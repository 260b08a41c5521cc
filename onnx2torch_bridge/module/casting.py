"""What `half()` and the like do to a converted model's tensors, beyond torch's plain cast."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

Cast = Callable[[Tensor], Tensor]
STAYS_FLOAT32 = "_stays_float32"
"""The attribute in which a module names its tensors that a 16-bit file keeps in float32."""


def target_dtype(cast: Cast) -> torch.dtype | None:
    """The type that it gives all floats; None if it only moves them."""
    first, second = (cast(torch.empty(0, dtype=d)).dtype for d in (torch.float32, torch.float16))
    return first if first == second else None


def careful(model: nn.Module, cast: Cast) -> Cast:
    """The cast for `Module._apply` to use on this model."""
    dtype = target_dtype(cast)
    if dtype is None:
        return cast
    wide = {id(each): each for each in _kept_wide(model, dtype)} if dtype.itemsize < 4 else {}
    constants = {id(each): each for each in model.buffers()}

    def cast_one(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or tensor.dtype == dtype:
            return cast(tensor)
        if id(tensor) in wide:
            return tensor.to(cast(tensor).device, torch.float32)
        if tensor.itemsize == 1:  # float8 is a form of quantisation, like int8.
            return tensor.to(cast(tensor).device)
        return cast(within_range(tensor, dtype, keep_nonzero=id(tensor) in constants))

    return cast_one


def within_range(tensor: Tensor, dtype: torch.dtype, *, keep_nonzero: bool = True) -> Tensor:
    """A mask of -3.4e38 must not become -inf, nor an epsilon of 1e-12 zero: either gives NaN."""
    limits = torch.finfo(dtype)
    if limits.max >= torch.finfo(tensor.dtype).max:
        return tensor
    least = limits.tiny * limits.eps if keep_nonzero else 0
    bounded = tensor.abs().clamp(least, limits.max).copysign(tensor)
    return bounded.where(tensor.isfinite() & (tensor != 0), tensor)


def _kept_wide(model: nn.Module, dtype: torch.dtype) -> Iterator[Tensor | None]:
    for layer in model.modules():
        names = getattr(layer, STAYS_FLOAT32, ())
        if _has_large_variances(layer, dtype):  # It stays float32, as in mixed precision.
            names = ("weight", "bias", "running_mean", "running_var")
        for tensor in (getattr(layer, name, None) for name in names):
            yield from (tensor, tensor.grad if isinstance(tensor, nn.Parameter) else None)


def _has_large_variances(layer: nn.Module, dtype: torch.dtype) -> bool:
    variance = layer.running_var if isinstance(layer, nn.modules.batchnorm._BatchNorm) else None
    if dtype != torch.float16 or type(variance) is not Tensor or variance.is_meta:
        return False
    return bool((variance > torch.finfo(dtype).max).any())


def mark_float32(model: nn.Module) -> None:
    """Notes the tensors that are float32 now as ones that are meant to be."""
    for layer in model.modules():
        tensors = (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False))
        if names := tuple(name for name, tensor in tensors if tensor.dtype == torch.float32):
            setattr(layer, STAYS_FLOAT32, names)
