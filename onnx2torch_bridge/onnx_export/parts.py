"""Finds the parts of a module that came from ONNX, and intercepts the calls of their `forward`."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import fx, nn

from ..module.blocks import CHAIN_META, Block, stands_for_block
from ..module.calling import bind_arguments
from ..module.converted import ConvertedModule
from ..module.origin import ORIGIN
from ..module.steps import steps_of
from ..ops.base import BRIDGE, Op
from .emitter import NeedsTracing

Handler = Callable[["Part", tuple[Any, ...], dict[str, Any]], Any]

_PACKAGE = __name__.partition(".")[0]
_STEPS_WITH_OPERATORS = ("FakeQuantize", "QuantizedWeight")


@dataclass(frozen=True, eq=False)
class Part:
    """A converted model, or a block or layer of one."""

    module: nn.Module
    path: str
    model: ConvertedModule | None
    """None for a block that was taken out of its model."""
    meta: dict[str, Any]
    """That of the node which calls it, or the adapter around it."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """One for each placeholder."""
        module = self.module
        if isinstance(module, ConvertedModule):
            return bind_arguments(module._inputs(), args, kwargs, module._widened)
        bound = inspect.signature(type(module).forward).bind(module, *args, **kwargs)
        if bound.kwargs:
            raise NeedsTracing(f"{self.path!r} is called with keywords")
        return list(bound.args[1:])


class Parts:
    def __init__(self, root: nn.Module) -> None:
        self.all: dict[nn.Module, Part] = {}
        self._metas: dict[nn.Module, dict[str, Any]] = {}
        self._seen: set[nn.Module] = set()
        self._handler: Handler | None = None
        self._search(root, "", None, {})

    def _search(
        self, module: nn.Module, path: str, model: ConvertedModule | None, around: dict[str, Any]
    ) -> None:
        if module in self._seen:
            return
        self._seen.add(module)
        model = module if isinstance(module, ConvertedModule) else model
        own = self._metas.get(module) or getattr(module, CHAIN_META, {})
        meta = own or around
        if "forward" not in vars(module) and _is_part(module, own):
            origin, key = meta.get(ORIGIN), getattr(module, "onnx_op", None)
            is_its_node = own or key is None or (origin and origin.op_type == key[1])
            self.all[module] = Part(module, path, model, meta if is_its_node else {})
        if isinstance(module, Op):
            return  # Its subgraphs run any number of times.
        if isinstance(module, Block | ConvertedModule):
            steps = module.steps if isinstance(module, Block) else steps_of(module.graph)
            for step in steps:
                if step.op == "call_module":
                    with suppress(AttributeError):
                        self._metas.setdefault(module.get_submodule(step.target), step.meta)
        for name, child in module.named_children():
            self._search(child, f"{path}.{name}".lstrip("."), model, meta)

    @contextmanager
    def handled_by(self, handler: Handler | None) -> Iterator[None]:
        """Hooks still run. With None, the modules are as the user gave them."""
        outer = self._handler
        self._install(handler)
        try:
            yield
        finally:
            self._install(outer)

    def _install(self, handler: Handler | None) -> None:
        self._handler = handler
        for module, part in self.all.items():
            vars(module).pop("forward", None)
            if handler is not None:
                vars(module)["forward"] = update_wrapper(
                    partial(_intercept, handler, part), module.forward, updated=()
                )


def _intercept(handler: Handler, part: Part, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():  # In a branch of torch.cond, which may not run.
        return part.forward(*args, **kwargs)
    return handler(part, args, kwargs)


def _is_part(module: nn.Module, meta: dict[str, Any]) -> bool:
    if isinstance(module, ConvertedModule):
        return module.public_class() is ConvertedModule
    if isinstance(module, Op):
        domain, op_type = getattr(module, "onnx_op", (BRIDGE, ""))
        return domain != BRIDGE or op_type in _STEPS_WITH_OPERATORS
    if type(module) is nn.Sequential:
        return any(hasattr(child, CHAIN_META) or stands_for_block(child) for child in module)
    if isinstance(module, Block | nn.Sequential | fx.GraphModule):
        return stands_for_block(module)
    return ORIGIN in meta or type(module).__module__.startswith(f"{_PACKAGE}.ops")
