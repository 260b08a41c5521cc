"""The state that pickle and deepcopy keep of a graph module."""

from typing import Any, NamedTuple

from torch import fx

from ..errors import UnsupportedError

FORMAT_VERSION = 1

# What fx derives from the graph.
_DERIVED = ("_graph", "_code", "_lineno_map", "_prologue_start", "_compiled_call_impl")


class Reference(NamedTuple):
    """A node, by position. A flat list pickles at any length, where linked nodes would recurse."""

    position: int


def get_state(module: fx.GraphModule) -> dict[str, Any]:
    positions = {node: Reference(index) for index, node in enumerate(module.graph.nodes)}
    nodes = [
        (
            node.op,
            node.name,
            node.target,
            fx.map_arg(node.args, positions.__getitem__),
            dict(fx.map_arg(node.kwargs, positions.__getitem__)),
            {key: value for key, value in node.meta.items() if key.startswith("onnx")},
        )
        for node in module.graph.nodes
    ]
    attributes = {name: value for name, value in vars(module).items() if name not in _DERIVED}
    return {"format": FORMAT_VERSION, "nodes": nodes, "attributes": attributes}


def set_state(module: fx.GraphModule, state: dict[str, Any]) -> None:
    if state["format"] > FORMAT_VERSION:
        raise UnsupportedError(
            f"This module was saved in format {state['format']}, and the newest known is "
            f"{FORMAT_VERSION}. Upgrade onnx2torch_bridge."
        )
    graph = fx.Graph()
    made: list[fx.Node] = []

    def linked(argument: Any) -> Any:
        if isinstance(argument, Reference):
            return made[argument.position]
        if isinstance(argument, tuple | list):
            return (tuple if isinstance(argument, tuple) else list)(map(linked, argument))
        if isinstance(argument, dict):
            return {key: linked(value) for key, value in argument.items()}
        return argument

    for kind, name, target, args, kwargs, meta in state["nodes"]:
        made.append(graph.create_node(kind, target, linked(args), linked(kwargs), name))
        made[-1].meta.update(meta)
    vars(module).update(state["attributes"])
    module.graph = graph
