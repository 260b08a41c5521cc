"""Runs a graph so that the scopes that have hooks are really called.

Exporters write nodes in the order in which they ran, so one call of the original module is one
unbroken stretch of its nodes. Its inputs are the tensors that enter the stretch, in the order of
use, and its outputs those that leave it, the last first.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter, getitem
from typing import Any

import torch
from torch import Tensor, fx, nn

from .origin import ORIGIN
from .scope import RUNNING, Scope


def run_through_scopes(module: Any, generated: Callable[..., Any], values: Sequence[Any]) -> Any:
    watched = module._watched
    watched[:] = filter(_has_hooks, watched)
    return _interpret(module, values) if watched else generated(module, *values)


def _has_hooks(scope: Scope) -> bool:
    forward = scope._forward_hooks or scope._forward_pre_hooks
    return bool(forward or scope._backward_hooks or scope._backward_pre_hooks)


def _interpret(module: Any, values: Sequence[Any]) -> Any:
    if torch.compiler.is_dynamo_compiling():
        # Not a decorator, which would load the compiler along with this package.
        return torch.compiler.disable(_interpret, reason="a group of layers has hooks")(
            module, values
        )
    graph = module.graph
    runner = _Runner(module, dict(zip(graph.find_nodes(op="placeholder"), values, strict=True)))
    steps = [node for node in graph.nodes if node.op.startswith("call_")]
    # Outer scopes come first.
    paths = [path for path, each in module.named_modules() if each in module._watched]
    runner.run_steps(steps, paths)
    return runner.map_nodes_to_values(graph.output_node().args[0], graph.output_node())


class _Runner(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, inputs: dict[fx.Node, Any]) -> None:
        super().__init__(module)
        self.env = inputs
        self.owners = {node: self._owners(node) for node in module.graph.nodes}

    def _owners(self, node: fx.Node) -> list[str]:
        """A call belongs where its module lies, and where its parameters do."""
        if node.op != "call_module":
            return []
        fetched = (str(used.target) for used in node.all_input_nodes if used.op == "get_attr")
        weights = [path for path in fetched if isinstance(self.fetch_attr(path), nn.Parameter)]
        return [path for path in (str(node.target), *weights) if "." in path]

    def _is_in(self, node: fx.Node, scope: str) -> bool:
        return any(path.startswith(scope + ".") for path in self.owners[node])

    def map_nodes_to_values(self, args: Any, n: fx.Node) -> Any:
        # Weights are fetched as they are needed: a hook may just have gathered them.
        return fx.map_arg(
            args,
            lambda used: (
                attrgetter(str(used.target))(self.module)
                if used.op == "get_attr"
                else self.env[used]
            ),
        )

    def run_steps(self, steps: list[fx.Node], scopes: list[str]) -> None:
        start = 0
        while start < len(steps):
            scope = next((path for path in scopes if self._is_in(steps[start], path)), None)
            if scope is None:
                self._step(steps[start])
                start += 1
            else:
                end = self._end_of_call(steps, start, scope)
                self._call(scope, steps[start:end], [path for path in scopes if path != scope])
                start = end

    def _step(self, node: fx.Node) -> None:
        try:
            self.env[node] = self.run_node(node)
        except Exception as error:
            error.add_note(f"While running {node.meta.get(ORIGIN, node.name)}.")
            raise
        for used in self.user_to_last_uses.get(node, ()):
            self.env.pop(used, None)

    def _end_of_call(self, steps: list[fx.Node], start: int, scope: str) -> int:
        """Nodes of no scope do not break a stretch."""
        end = start + 1
        for index, node in enumerate(steps[end:], end):
            is_unpacking = index == end and node.target is getitem and ORIGIN in node.meta
            if is_unpacking or self._is_in(node, scope):
                end = index + 1
            elif self.owners[node]:
                break
        return end

    def _call(self, path: str, steps: list[fx.Node], inner_scopes: list[str]) -> None:
        inside = set(steps)
        read = (used for node in steps if self.owners[node] for used in node.all_input_nodes)
        entering = {n: self.env[n] for n in read if isinstance(self.env.get(n), Tensor)}
        leaving: list[fx.Node] = []

        def compute(*inputs: Any) -> Any:
            self.env.update(zip(entering, inputs, strict=True))
            self.run_steps(steps, inner_scopes)
            # What a hook does to the inputs holds only inside the scope.
            self.env.update((n, value) for n, value in entering.items() if n in self.env)
            leaving.extend(
                node
                for node in reversed(steps)
                if isinstance(self.env.get(node), Tensor) and not inside.issuperset(node.users)
            )
            results = tuple(self.env[node] for node in leaving)
            return results[0] if len(results) == 1 else results

        scope = self.fetch_attr(path)
        token = RUNNING.set((scope, compute))
        try:
            results = scope(*entering.values())
        finally:
            RUNNING.reset(token)
        self.env.update(zip(leaving, [results] if len(leaving) == 1 else results, strict=True))
