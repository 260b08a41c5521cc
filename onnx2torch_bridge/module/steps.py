"""An fx graph as a flat list of plain values, which is small, and pickles at any length."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import fx


@dataclass(frozen=True, slots=True)
class Reference:
    """The result of a step, by its position."""

    position: int


class Step(NamedTuple):
    """The fields of an fx.Node."""

    op: str
    name: str
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    meta: dict[str, Any]


def swapped(argument: Any, swap: Callable[[Any], Any]) -> Any:
    """In Python's own containers, with `swap` applied to each node or reference."""
    if isinstance(argument, fx.Node | Reference):
        return swap(argument)
    if isinstance(argument, tuple):
        return tuple([swapped(item, swap) for item in argument])
    if isinstance(argument, list):
        return [swapped(item, swap) for item in argument]
    if isinstance(argument, dict):
        return {key: swapped(value, swap) for key, value in argument.items()}
    if isinstance(argument, slice):
        return slice(*swapped((argument.start, argument.stop, argument.step), swap))
    return argument


def steps_of(graph: fx.Graph) -> list[Step]:
    positions = {node: Reference(index) for index, node in enumerate(graph.nodes)}
    return [
        Step(
            node.op,
            node.name,
            node.target,
            swapped(node.args, positions.__getitem__),
            swapped(node.kwargs, positions.__getitem__),
            {key: value for key, value in node.meta.items() if key.startswith("onnx")},
        )
        for node in graph.nodes
    ]


def run_steps(
    steps: Sequence[Step], inputs: Sequence[Any], run: Callable[[Step, Any, Any], Any]
) -> Any:
    """`run` gets each step but the placeholders and the output, with its args and kwargs."""
    values: list[Any] = []
    remaining = iter(inputs)
    for step in steps:
        args, kwargs = swapped((step.args, step.kwargs), lambda each: values[each.position])
        if step.op == "output":
            return args[0]
        values.append(next(remaining) if step.op == "placeholder" else run(step, args, kwargs))
    return None


def graph_of(steps: Sequence[Step]) -> fx.Graph:
    graph = fx.Graph()
    made: list[fx.Node] = []
    for step in steps:
        args, kwargs = swapped((step.args, step.kwargs), lambda each: made[each.position])
        made.append(graph.create_node(step.op, step.target, args, kwargs, step.name))
        made[-1].meta.update(step.meta)
    return graph
