"""The example inputs, as the module and as the file take them."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..errors import InputError
from ..ops import dtypes
from ..reading.signature import Signature, fits
from ..reading.value_types import TensorType, ValueType
from .tracing import tensors_in


@dataclass(frozen=True)
class Example:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, given: Any) -> "Example":
        if isinstance(given, Mapping):
            example = cls((), dict(given))
        else:
            example = cls(tuple(given) if isinstance(given, tuple | list) else (given,), {})
        if not tensors_in((example.args, example.kwargs)):
            raise InputError(
                "args= takes the module's inputs: a tensor, a tuple, or a dict of keywords. "
                f"There is no tensor in this {type(given).__name__}."
            )
        return example

    def copied(self) -> tuple[Any, Any]:
        """The module may write to its inputs."""
        return tree_map_only(Tensor, lambda each: each.detach().clone(), (self.args, self.kwargs))  # type: ignore[no-any-return]

    def varied(self) -> "Example | None":
        """With noise on floats that are all one value. Zeros look alike, and hide most weights."""
        if not any(map(_is_uniform, tensors_in((self.args, self.kwargs)))):
            return None
        generator = torch.Generator().manual_seed(0)

        def vary(tensor: Tensor) -> Tensor:
            noise = torch.rand(tensor.shape, generator=generator).to(tensor)
            return tensor + noise if _is_uniform(tensor) else tensor

        return Example(*tree_map_only(Tensor, vary, (self.args, self.kwargs)))

    @property
    def is_made_up(self) -> bool:
        """Whether an image or a signal among them is noise, or all one value."""
        tensors = tensors_in((self.args, self.kwargs))
        return any(
            _is_noise(each) for each in tensors if each.is_floating_point() and each.ndim > 2
        )

    def feeds(self, module: nn.Module, signature: Signature) -> list[Any]:
        """By name where the file has the names of `forward`, else in order."""
        args, kwargs = self.copied()
        try:
            bound = inspect.signature(module.forward).bind(*args, **kwargs).arguments
        except TypeError as error:
            raise InputError(f"args= does not fit the module's forward: {error}.") from error
        except ValueError:  # TorchScript gives no signature.
            bound = {"": args, **kwargs}
        leaves = list(named_leaves(bound))
        named = {name: value for name, value in leaves if name in signature.inputs}
        rest = [value for name, value in leaves if name not in signature.inputs]
        feeds = []
        for name, kind in signature.inputs.items():
            if name not in named:
                # Exporters drop the inputs that nothing reads.
                ranked = sorted(range(len(rest)), key=lambda index: _misfit(rest[index], kind))
                if not ranked:
                    raise InputError(f"args= has nothing for the file's input {name!r}, {kind}.")
                named[name] = rest.pop(ranked[0])
            feeds.append(_fed(named[name], kind))
        return feeds


def named_leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The tensors and numbers in nested containers, each with the nearest key above it."""
    if isinstance(value, Tensor | int | float):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from named_leaves(item, str(key))
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from named_leaves(item, getattr(value, "_fields", [name] * len(value))[index])
    elif is_dataclass(value):
        yield from named_leaves({each.name: getattr(value, each.name) for each in fields(value)})
    elif hasattr(value, "layers"):  # A cache of transformers.
        for layer in value.layers:
            yield from named_leaves([getattr(layer, part, None) for part in ("keys", "values")])


def _is_uniform(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return False
    return bool(tensor.min() == tensor.max()) and (tensor.numel() > 1 or not tensor.any())


def _is_noise(tensor: Tensor) -> bool:
    """Between independent values, a step's mean square is twice the variance."""
    values = tensor.detach().float()
    return bool(values.diff().square().mean() >= 1.6 * values.var(correction=0))


def _misfit(value: Any, kind: ValueType) -> tuple[bool, ...]:
    if not isinstance(kind, TensorType) or not kind.element_type:
        return ()
    tensor = torch.as_tensor(value)
    dtype = dtypes.torch_dtype(kind.element_type)
    any_batch = kind.shape and (None, *kind.shape[1:])
    return not fits(any_batch, tensor.shape), _family(tensor.dtype) != _family(dtype)


def _family(dtype: torch.dtype) -> tuple[bool, bool]:
    return dtype.is_floating_point, dtype == torch.bool


def _fed(value: Any, kind: ValueType) -> Tensor:
    tensor = torch.as_tensor(value).cpu()
    if isinstance(kind, TensorType) and kind.element_type in dtypes.STANDARD_FLOATS:
        return tensor.to(dtypes.torch_dtype(kind.element_type))
    return tensor
