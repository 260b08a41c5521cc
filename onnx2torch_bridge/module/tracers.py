"""Runs a generated `forward` under torch.fx's tracer, or torch.jit's."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx, nn

from ..ops.base import Op
from ..ops.tracing import call_as_leaf, guarding_sizes
from .origin import ORIGIN
from .steps import Step, run_steps


def call_traced(
    module: nn.Module,
    steps: Callable[[], Sequence[Step]],
    generated: Callable[..., Any],
    inputs: Sequence[Any],
) -> Any:
    proxy = next((value for value in inputs if isinstance(value, fx.Proxy)), None)
    if proxy is None:
        with guarding_sizes():
            return generated(module, *inputs)
    return _recorded(proxy.tracer, module, steps(), inputs)


def _recorded(tracer: Any, module: nn.Module, steps: Sequence[Step], inputs: Sequence[Any]) -> Any:
    """Arithmetic on sizes cannot run on proxies, so each step goes into the trace as it is."""
    path = tracer.path_of_module(module)

    def record(step: Step, args: Any, kwargs: Any) -> Any:
        if step.op != "call_module":
            target = f"{path}.{step.target}" if path and step.op == "get_attr" else step.target
            if isinstance(args[0] if args else None, tuple | list) and target is operator.getitem:
                return target(*args)
            result = tracer.create_proxy(step.op, target, args, kwargs)
        else:
            called, origin = module.get_submodule(step.target), step.meta.get(ORIGIN)
            is_operator = isinstance(called, Op) or (origin and origin.custom_class)
            result = call_as_leaf(tracer, called, args) if is_operator else called(*args, **kwargs)
        if isinstance(result, fx.Proxy):
            result.node.meta.update(step.meta)
        return result

    return run_steps(steps, inputs, record)
