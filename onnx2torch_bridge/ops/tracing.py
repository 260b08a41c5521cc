"""What operators do under torch.fx.symbolic_trace and torch.jit.trace."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_READS = ("__bool__", "__int__", "__index__", "__float__", "item", "tolist", "numpy", "__array__")
# These would compare or convert their operands out of the trace's sight.
_ON_TENSORS: dict[Any, Callable[..., Tensor]] = {
    torch.sym_max: torch.maximum,
    torch.sym_min: torch.minimum,
    torch.sym_float: Tensor.double,
    torch.sym_sqrt: lambda number: number.double().sqrt(),
}
is_jit_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]
_is_guarding = ContextVar("is_guarding", default=False)


def is_in_onnx_export() -> bool:
    """Asks torch.onnx only while something traces, since importing it takes 0.1 s."""
    return (torch.compiler.is_compiling() or is_jit_tracing()) and torch.onnx.is_in_onnx_export()


def call_as_leaf(tracer: Any, module: nn.Module, args: tuple[Any, ...]) -> Any:
    """fx would trace through any module that is not torch's own."""

    def record(*values: Any) -> Any:
        return tracer.create_proxy("call_module", tracer.path_of_module(module), values, {})

    return tracer.call_module(module, record, args, {})


@contextmanager
def guarding_sizes() -> Iterator[None]:
    """Makes a jit trace raise for inputs on which Python would have decided otherwise.

    Gradients are on, since the trace is checked against a second one that is made without them.
    """
    if _is_guarding.get():
        yield
        return
    token = _is_guarding.set(True)
    try:
        with torch.enable_grad(), _Guards(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Converting a tensor|Using len", Warning)
            yield
    finally:
        _is_guarding.reset(token)


class _Guards(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ON_TENSORS:
            return _ON_TENSORS[func](
                *(a if isinstance(a, Tensor) else torch.full((), a) for a in args)
            )
        name = getattr(func, "__name__", "")
        if name in _READS or name == "__len__":
            read = args[0].size(0) if name == "__len__" else args[0].detach()
            read = read.bool() if name == "__bool__" else read
            _check()(read.reshape(-1).cpu().double(), [float(x) for x in read.reshape(-1).tolist()])
        return func(*args, **(kwargs or {}))


def _require_equal(found: Tensor, traced: list[float]) -> Tensor:
    if not torch.equal(found, torch.tensor(traced, dtype=torch.float64)):
        raise RuntimeError("This trace does not hold for these inputs. Trace the model on them.")
    return found


@cache
def _check() -> Any:
    """A trace keeps a scripted function's `raise`."""
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(_require_equal)
