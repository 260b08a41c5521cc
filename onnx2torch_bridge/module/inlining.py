"""A converted module as one flat graph, which is what export and optimize work on."""

import operator
from typing import Any

from torch import fx, nn

from .blocks import CHAIN_META, Block, is_transparent
from .steps import Step, run_steps, steps_of


def flat_graph(module: fx.GraphModule) -> fx.Graph:
    """Its targets are paths in `module`. Do not edit it: it may be the module's own graph.

    A block that has hooks, or that was replaced by a module of another class, stays one call.
    """
    calls = module.graph.find_nodes(op="call_module", sort=False)
    if not any(is_transparent(module.get_submodule(node.target)) for node in calls):
        return module.graph
    graph = fx.Graph()
    inputs = [graph.node_copy(node) for node in module.graph.find_nodes(op="placeholder")]
    graph.output(_inlined(graph, module, "", steps_of(module.graph), inputs))
    return graph


def forward_graph(module: nn.Module, inputs: int, meta: dict[str, Any]) -> fx.Graph:
    """As `flat_graph`, for any part of a converted module, and without the part's own hooks.

    A layer is one call, with an empty target, and with `meta` from the node that calls it.
    """
    if isinstance(module, fx.GraphModule):
        return flat_graph(module)
    graph = fx.Graph()
    args = tuple(graph.placeholder(f"input_{index}") for index in range(inputs))
    if isinstance(module, Block):
        graph.output(_inlined(graph, module, "", module.steps, args))
    elif isinstance(module, nn.Sequential):
        graph.output(_chained(graph, module, "", "link", *args))
    else:
        graph.output(_add(graph, Step("call_module", "layer", "", (), {}, meta), args, {}))
    return graph


def _inlined(graph: fx.Graph, owner: nn.Module, prefix: str, steps: Any, inputs: Any) -> Any:
    def run(step: Step, args: Any, kwargs: Any) -> Any:
        if step.target is operator.getitem and isinstance(args[0], tuple):
            return args[0][args[1]]  # One of a block's results.
        if step.op == "call_module":
            called = owner.get_submodule(step.target)
            return _call(graph, called, step._replace(target=prefix + step.target), args, kwargs)
        target = prefix + step.target if step.op == "get_attr" else step.target
        return _add(graph, step._replace(target=target), args, kwargs)

    return run_steps(steps, inputs, run)


def _call(graph: fx.Graph, module: nn.Module, step: Step, args: Any, kwargs: Any) -> Any:
    if kwargs or not is_transparent(module):
        return _add(graph, step, args, kwargs)
    if isinstance(module, Block):
        if len(args) != sum(each.op == "placeholder" for each in module.steps):
            return _add(graph, step, args, kwargs)
        return _inlined(graph, module, f"{step.target}.", module.steps, args)
    if len(args) != 1:
        return _add(graph, step, args, kwargs)
    return _chained(graph, module, f"{step.target}.", step.name, *args)


def _chained(graph: fx.Graph, chain: nn.Module, prefix: str, stem: str, value: Any) -> Any:
    for name, child in chain._modules.items():
        assert child is not None
        meta = getattr(child, CHAIN_META, {})
        link = Step("call_module", f"{stem}_{len(graph.nodes)}", prefix + name, (), {}, meta)
        value = _call(graph, child, link, (value,), {})
    return value


def _add(graph: fx.Graph, step: Step, args: Any, kwargs: Any) -> fx.Node:
    node = graph.create_node(step.op, step.target, args, kwargs, step.name)
    node.meta.update(step.meta)
    return node
