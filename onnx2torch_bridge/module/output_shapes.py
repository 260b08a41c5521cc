"""Finds output shapes by passing tensors that have no data through a module."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import fx

from ..errors import InputError
from ..ops import dtypes
from ..ops.torch_internals import needs_data, without_data
from ..reading.signature import Shape
from ..reading.value_types import TensorType, ValueType
from .inlining import flat_graph
from .origin import ORIGIN

_UNKNOWN = object()


def trace_shapes(
    module: fx.GraphModule, inputs: dict[str, ValueType], shapes: dict[str, tuple[int, ...]]
) -> list[Shape]:
    results = ShapeInterpreter(module).run_on(inputs, shapes)
    return [shape_of(each) for each in (results if isinstance(results, tuple) else (results,))]


def shape_of(result: Any) -> Shape:
    if isinstance(result, _Partial):
        return result.shape
    return tuple(result.shape) if isinstance(result, torch.Tensor) else None


@contextmanager
def _failures_unlogged() -> Iterator[None]:
    """torch prints a traceback for each call that shapes do not fit, and then raises as well."""
    logger, drop_all = logging.getLogger("torch._subclasses.fake_tensor"), logging.Filter("none")
    logger.addFilter(drop_all)
    try:
        yield
    finally:
        logger.removeFilter(drop_all)


class _Partial:
    """A tensor of which only some sizes are known."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape


class ShapeInterpreter(fx.Interpreter):
    """Whatever depends on data is unknown, and so is all that follows from it.

    Afterwards `env` has the value of each node of `graph`, and `inner` the runs of If's branches.
    """

    def __init__(self, module: fx.GraphModule, *, is_strict: bool = True) -> None:
        """Unless `is_strict`, a node that the shapes do not fit has an unknown result too."""
        super().__init__(module, garbage_collect_values=False, graph=flat_graph(module))
        self.extra_traceback = False
        self.is_strict = is_strict
        self.inner: dict[fx.GraphModule, ShapeInterpreter] = {}
        self.failed: fx.Node | None = None

    def run_on(self, inputs: dict[str, ValueType], shapes: Mapping[str, Sequence[int]]) -> Any:
        tensors = chain(self.module.parameters(), self.module.buffers())
        device = next(tensors, torch.empty(0, device="cpu")).device
        with without_data(), torch.no_grad(), _failures_unlogged():
            arguments = [
                torch.empty(
                    shapes[name], dtype=dtypes.torch_dtype(kind.element_type), device=device
                )
                if name in shapes
                and isinstance(kind, TensorType)
                and kind.element_type not in (0, dtypes.STRING)
                else _UNKNOWN
                for name, kind in inputs.items()
            ]
            return self.run(*arguments)

    def run_node(self, n: fx.Node) -> Any:
        if n.op in ("placeholder", "output", "get_attr"):
            return super().run_node(n)
        args, _ = self.fetch_args_kwargs_from_env(n)
        called = self.fetch_attr(str(n.target)) if n.op == "call_module" else None
        if getattr(called, "onnx_op", None) == ("", "If"):
            return self._run_if(called, args)
        is_known = not any(
            self.env[used] is _UNKNOWN or isinstance(self.env[used], _Partial)
            for used in n.all_input_nodes
        )
        if not is_known or getattr(called, "reads_data", False):
            return _UNKNOWN
        try:
            return super().run_node(n)
        except Exception as error:
            if needs_data(error) or not self.is_strict:
                return _UNKNOWN
            self.failed = n
            raise InputError(f"These shapes do not fit {_label(n)}: {error}") from error

    def _run_if(self, branches: Any, args: tuple[Any, ...]) -> Any:
        condition, *captured = args
        candidates = [branches.then_branch, branches.else_branch]
        if condition is not _UNKNOWN:
            candidates = [candidates[0 if condition else 1]]
        outcomes, errors = [], []
        for branch in candidates:
            try:
                self.inner[branch] = run = ShapeInterpreter(branch, is_strict=self.is_strict)
                outcomes.append(run.run(*captured))
            except InputError as error:  # Then only the other branch can be meant.
                errors.append(error)
        if not outcomes:
            raise errors[0]
        merged = tuple(map(_either, outcomes[0], outcomes[-1]))
        return merged[0] if len(merged) == 1 else merged


def _label(node: fx.Node) -> str:
    path = repr(node.target if node.op == "call_module" else node.name)
    return f"{node.meta[ORIGIN]}, at {path}" if ORIGIN in node.meta else path


def _either(a: Any, b: Any) -> Any:
    first, second = shape_of(a), shape_of(b)
    if a is b or (first is not None and first == second):
        return a
    if first is None or second is None or len(first) != len(second):
        return _UNKNOWN
    return _Partial(tuple(x if x == y else None for x, y in zip(first, second, strict=True)))
