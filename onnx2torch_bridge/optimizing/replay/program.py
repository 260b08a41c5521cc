"""Runs a rewritten graph: segments, and between them the steps that depend on values."""

import operator
from itertools import groupby
from typing import Any

from torch import fx, nn

from ...ops.control_flow.subgraphs import Loop, Scan
from ..graph import calls, has_trait, is_foreign, is_repeatable
from ..options import Options
from .listing import Instruction, Listing, Ref, instruction_of, linked, listing_of, name_of
from .segment import Segment

_SHORTEST_SEGMENT = 3
"""With fewer steps, and none of them heavy, looking up a shortcut costs what it saves."""


class Program(nn.Module):
    def __init__(self, graph: fx.Graph, options: Options) -> None:
        super().__init__()
        steps = [node for node in graph.nodes if node.op == "call_function"]
        # The operator that holds this as a subgraph takes these on.
        self.holds_foreign = any(map(is_foreign, steps))
        self.random = any(has_trait(node, "random") for node in steps)
        self.reads_data = any(map(is_barrier, steps))
        self.listing = _segmented(graph, options)
        self.forward = self.listing.function()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "forward"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.forward = self.listing.function()

    def __call__(self, *args: Any) -> Any:
        return self.forward(*args)

    def steps(self) -> list[Instruction]:
        """In order, with those of segments in their place."""
        return [
            inner
            for step in self.listing.steps
            for inner in (
                step.function.listing.steps if isinstance(step.function, Segment) else [step]
            )
        ]

    def extra_repr(self) -> str:
        return ", ".join(name_of(step.function) for step in self.steps())


def is_barrier(node: fx.Node) -> bool:
    """Whether the torch calls that it makes, or its results' shapes, may differ for one shape."""
    source = node.args[0] if node.target is operator.getitem else None
    if isinstance(source, fx.Node) and source.op == "call_function" and is_barrier(source):
        return True  # A segment takes tensors, and no tuples of them.
    return has_trait(node, "reads_data") or calls(node, Loop, Scan) or not is_repeatable(node)


def _segmented(graph: fx.Graph, options: Options) -> Listing:
    numbers = {node: Ref(number) for number, node in enumerate(graph.nodes)}
    steps: list[Instruction] = []
    for stands_alone, group in groupby(
        (node for node in graph.nodes if node.op == "call_function"), is_barrier
    ):
        nodes = list(group)
        is_light = all(isinstance(node.target, nn.Module) for node in nodes)
        if stands_alone or (is_light and len(nodes) < _SHORTEST_SEGMENT):
            steps += [instruction_of(node, numbers) for node in nodes]
        else:
            listing, *ends = listing_of(nodes)
            inputs, outputs = (linked(tuple(each), numbers) for each in ends)
            steps.append(Instruction(outputs, Segment(listing, options), inputs))
    placeholders = [numbers[node] for node in graph.nodes if node.op == "placeholder"]
    return Listing(placeholders, steps, linked(graph.output_node().args[0], numbers))
