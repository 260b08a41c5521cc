"""The private torch names that operators use. Any release of torch may drop one.

Each is looked up when it is needed. Without it an operator takes a slower way, or, where there is
none, only the tracing that asked for it fails.
"""

import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


def find(path: str) -> Any:
    """What a path such as "torch.cpu:_is_vnni_supported" names, or None."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


def constant_while_compiling(function: Function) -> Function:
    """As torch.compiler.assume_constant_result, which takes a second to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def has_int8_matmul() -> bool:
    """Without VNNI the kernel is slow."""
    has_vnni = find("torch.cpu:_is_vnni_supported")
    return bool(find("torch:_int_mm") and has_vnni and has_vnni())


def int8_matmul(a: Tensor, b: Tensor) -> Tensor:
    return torch._int_mm(a, b)


def is_this_thread_tracing() -> bool:
    context = find("torch._guards:TracingContext.try_get")
    return context is None or context() is not None


@constant_while_compiling
def is_compiling_full_graph() -> bool:
    translator = find("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx")
    return bool(translator and getattr(translator(), "one_graph", False))


@constant_while_compiling
def admit_recurrent_layers() -> None:
    """Lets the compilation that is under way, and no later one, enter nn.LSTM and its kin."""
    config = find("torch._dynamo:config")
    translator = find("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx")
    if translator and not getattr(config, "allow_rnn", True):
        config.allow_rnn = True
        translator().output.add_cleanup_hook(lambda: setattr(config, "allow_rnn", False))


def assume(condition: bool) -> None:
    """Tells a tracer what it cannot work out."""
    if hasattr(torch, "_check"):
        torch._check(condition)


def scan(combine: Callable[..., Any], state: Any, sources: Any) -> Any:
    from torch._higher_order_ops.scan import scan as torch_scan

    return torch_scan(combine, state, sources)


def is_transforming() -> bool:
    """Whether vmap or grad may be running. The way that suits them is always right."""
    is_active = getattr(torch._C, "_are_functorch_transforms_active", None)
    return is_active is None or bool(is_active())


def without_data() -> Any:
    """A context in which new tensors have shapes and types, and no values."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def needs_data(error: Exception) -> bool:
    """Fake tensors raise types of their own for values, and refuse numpy in so many words."""
    return type(error).__module__.startswith("torch._subclasses") or "numpy" in str(error)
