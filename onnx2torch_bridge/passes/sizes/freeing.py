"""Rewrites a graph so that it runs at other sizes than it was exported with.

The graph runs at the baked sizes and at doubled ones (`probes.py`), node by node. Each Reshape is
made to follow its input, and a baked size that meets a free one is traced to its source. Last, the
numbers that are left must be clear in meaning, and the rows of a batch must stay apart.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from typing import Any

import onnx_ir as ir
import torch

from ...errors import RUN_FAILURES, BridgeError, brief
from ...ir_tools.cleanup import remove_identities, remove_unused_nodes
from ...ir_tools.editing import is_op, label, subgraphs, walk
from ...reading.arrays import torch_inputs
from ...reading.signature import Signature
from ...reading.value_types import Dim, TensorType, ValueType
from ..samples import first_accepted, guessed_shapes, sample_inputs
from .ambiguity import check_numbers, check_scalars, resize_to_input
from .probes import Probes, Refusal, Size
from .request import Request, shape_of, with_symbols
from .reshapes import gather_as_reshape, plan_copies, plan_reshape
from .rows import Rows
from .running import first_step, operands, run_graph, shrunk, with_data
from .squeezes import Squeezes
from .stretching import constants_read_by, free_expand, free_resize, stretch_operands

_MOST_CHANGES = 32
"""For one node: one for each axis of each input would do."""


def made_up_inputs(signature: Signature, sizes: Mapping[str, Any], seed: int = 0) -> list[Any]:
    feeds = sample_inputs(signature, sizes, seed)
    return list(torch_inputs(signature, feeds, torch.device("cpu")).values())


@contextmanager
def probing(request: Request) -> Iterator[None]:
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        try:
            yield
        except Refusal as error:
            raise request.refusal(str(error)) from error.__cause__


def free_sizes(graph: ir.Graph, request: Request) -> Signature:
    signature = request.signature
    for value, kind in zip(graph.inputs, signature.inputs.values(), strict=True):
        if shape := shape_of(kind):
            value.shape = ir.Shape(shape)
    if not request.baked:
        return _with_outputs(request, signature.outputs)
    with probing(request):
        request.shapes.update(_shapes_that_run(graph, request))
        probes = Probes(graph, _probe_inputs(request), len(request.batches))
        _Rewriter(probes).settle()
        remove_unused_nodes(graph)
        for node in filter(probes.order.__contains__, walk(graph) if probes.free_lengths() else ()):
            check_scalars(probes, node)
            if probes.unknown.isdisjoint(node.outputs):
                check_numbers(probes, node)
        for probe in range(len(request.batches)):
            Rows(probes, probe + 1).check(graph)
        outputs = {
            name: _output_type(probes, request, signature.outputs[name], value)
            for name, value in zip(signature.output_names, graph.outputs, strict=True)
        }
    remove_identities(graph)
    return _with_outputs(request, outputs)


def _probe_inputs(request: Request) -> list[list[Any]]:
    """An input that lacks the doubled size is the very same as at the baked sizes."""
    inputs = [made_up_inputs(request.signature, request.shapes)]
    for symbol in request.baked:
        doubled = made_up_inputs(request.signature, request.scaled(symbol, 2))
        choices = zip(request.signature.inputs.values(), inputs[0], doubled, strict=True)
        inputs.append([new if symbol in shape_of(kind) else old for kind, old, new in choices])
    return inputs


def _shapes_that_run(graph: ir.Graph, request: Request) -> dict[str, tuple[int, ...]]:
    """Sizes that the file itself leaves open have to be guessed."""
    signature = request.signature

    def run(shapes: dict[str, Any]) -> None:
        run_graph(graph, list(map(shrunk, made_up_inputs(signature, shapes))), shapes_only=True)

    try:
        guesses = list(guessed_shapes(signature, request.baked))
        made_up_inputs(signature, guesses[0])
        return guesses[0] if len(guesses) == 1 else first_accepted(iter(guesses), run)[0]
    except BridgeError as error:
        raise Refusal(
            f"it does not run on made-up inputs, so there is no check. {error}"
        ) from error


class _Changed(Exception):
    """A node that has already run was rewritten."""


class _Rewriter:
    def __init__(self, probes: Probes) -> None:
        self.probes = probes
        self.squeezes = Squeezes(probes)

    def settle(self) -> None:
        probes = self.probes
        while True:
            try:
                self._visit_all(probes.graph)
                for node, place in probes.order.items():
                    is_known = probes.unknown.isdisjoint(node.outputs)
                    if is_op(node, "Resize") and is_known and resize_to_input(probes, node):
                        self._go_back(node, place)
                return
            except _Changed:
                continue

    def _go_back(self, node: ir.Node, place: int) -> None:
        node.meta["changes"] = node.meta.get("changes", 0) + 1
        if node.meta["changes"] > _MOST_CHANGES:
            raise Refusal(f"the sizes that meet at {label(node)} do not follow one another.")
        self.probes.forget_from(place)
        raise _Changed

    def _visit_all(self, graph: ir.Graph) -> None:
        probes = self.probes
        for node in list(graph):
            if node not in probes.order or node.outputs[0] in probes.results:
                continue
            if self._is_unknown(node):
                if any(value in self.squeezes.kept for value in operands(node)):
                    self.squeezes.adapt(node)
                probes.unknown.update(node.outputs)
                self._skip(*subgraphs(node))
                continue
            try:
                self._visit(node)
            except RUN_FAILURES as error:
                raise Refusal(
                    f"{label(node)}{constants_read_by(node)} fails at another size: {brief(error)}."
                ) from error

    def _is_unknown(self, node: ir.Node) -> bool:
        if is_op(node, "NonZero", "Compress", "Unique", "NonMaxSuppression"):
            return not self.probes.from_data.isdisjoint(node.inputs)
        return not self.probes.unknown.isdisjoint((*operands(node), *node.outputs))

    def _skip(self, *graphs: ir.Graph) -> None:
        self.probes.unknown.update(*(node.outputs for graph in graphs for node in walk(graph)))

    def _visit(self, node: ir.Node) -> None:
        probes, plan = self.probes, []
        self.squeezes.adapt(node)
        if is_op(node, "Gather", "GatherND", "GatherElements"):
            gather_as_reshape(probes, node)
        if is_op(node, "Reshape", "Flatten"):
            plan = plan_reshape(probes, node)
        elif is_op(node, "Expand"):
            free_expand(probes, node)
        elif is_op(node, "Resize"):
            free_resize(probes, node)
        elif (place := stretch_operands(probes, node)) is not None:
            self._go_back(node, place)
        elif is_op(node, "Concat", "Tile"):
            plan = plan_copies(probes, node)
        self._visit_subgraphs(node)
        probes.run(node)
        for size, factors in zip(probes.sizes(node.outputs[0]), plan, strict=False):
            is_whole = [factor.size for factor in factors] == [size]
            # An axis that was cut up is a new one, with no factors.
            if factors and not is_whole and size.baked % prod(f.size.baked for f in factors) == 0:
                probes.merged[node.outputs[0]][size] = factors

    def _visit_subgraphs(self, node: ir.Node) -> None:
        """A loop is followed through its first step, and an If into each branch that can run."""
        probes = self.probes
        for name, given in node.attributes.items():
            if given.type != ir.AttributeType.GRAPH:
                continue
            graph = given.value
            if is_op(node, "If"):
                taken = {bool(with_data(each)) for each in probes[operands(node)[0]]}
                if taken == {name == "then_branch"} or node.inputs[0] in self.probes.from_data:
                    self._visit_all(graph)
                else:
                    self._skip(graph)
                continue
            steps = [first_step(node, probes.lookup(probe)) for probe in range(probes.count)]
            if None in steps:
                self._skip(graph)
            else:
                probes.results.update(zip(graph.inputs, zip(*steps, strict=True), strict=True))
                self._visit_all(graph)


def _output_type(
    probes: Probes, request: Request, declared: ValueType, value: ir.Value
) -> ValueType:
    if not isinstance(declared, TensorType):
        return declared
    old = shape_of(declared)
    if value in probes.unknown:
        return replace(declared, shape=declared.shape and (None,) * len(old))
    sizes = probes.sizes(value)
    if len(old) != len(sizes):
        old = (None,) * len(sizes)

    def named(size: Size, before: Dim) -> Dim:
        """Other sizes than a batch may equal an input's in the probes alone."""
        for probe, symbol in enumerate(request.batches, 1):
            baked = request.baked[symbol]
            if size == tuple(baked * (1 + (each == probe)) for each in range(probes.count)):
                return symbol
        return None if size.varies else before

    return replace(declared, shape=tuple(map(named, sizes, old)))


def _with_outputs(request: Request, outputs: dict[str, ValueType]) -> Signature:
    named = {n: with_symbols(kind, request.output_axes.get(n, {})) for n, kind in outputs.items()}
    return replace(request.signature, outputs=named)
