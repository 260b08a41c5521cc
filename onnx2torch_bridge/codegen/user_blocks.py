"""Reads the `forward` of a user's module that generated code could not import or build."""

import copy
import inspect
from typing import Any

import torch
from torch import fx, nn

_TYPE_TESTS = {"isinstance", "is_tensor", "hasattr", "type"}
"""A tracer's proxies would answer these otherwise than tensors, and in silence."""


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        if not torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
            raise ValueError("it turns gradients off or autocast on")
        return super().create_node(*args, **kwargs)


def traced(module: nn.Module) -> fx.Graph:
    """Its children stay calls. Raises where one graph would not say all that it does."""
    parameters = inspect.signature(module.forward).parameters.values()
    if any(p.default is not p.empty or p.kind != p.POSITIONAL_OR_KEYWORD for p in parameters):
        raise ValueError("it has optional arguments")
    own = (cls for cls in type(module).__mro__ if not cls.__module__.startswith("torch."))
    methods = (each for cls in own for name, each in vars(cls).items() if name != "__init__")
    if any(_TYPE_TESTS & {*m.__code__.co_names} for m in methods if inspect.isfunction(m)):
        raise ValueError("it tests the types of values")
    graph, in_training = (_traced_in(module, training) for training in (False, True))
    if str(graph) != str(in_training):
        raise ValueError("it does something else in training")
    return graph


def _traced_in(module: nn.Module, training: bool) -> fx.Graph:
    stand_in = copy.copy(module)
    vars(stand_in).update(_buffers=dict(module._buffers), training=training)
    before = _members(stand_in)
    with torch.enable_grad():
        graph = _Tracer().trace(stand_in)
    after = _members(stand_in)
    if before.keys() != after.keys() or any(before[name] is not after[name] for name in before):
        raise ValueError("it sets attributes, or makes tensors from nothing")
    return graph


def _members(module: nn.Module) -> dict[str, Any]:
    return vars(module) | module._buffers
