"""Cuts a graph at its foreign steps, and takes each region through the rewrites in order."""

import logging
import operator
from collections.abc import Callable
from itertools import groupby
from typing import Any

from torch import Tensor, fx

from .graph import (
    Region,
    decisive_values,
    insert,
    is_foreign,
    is_fresh,
    is_repeatable,
    moved_inputs,
)
from .kernels.base import Release
from .options import Options
from .replay.listing import linked, mapped, name_of
from .rewrites import (
    activations,
    affine,
    batches,
    block_products,
    constants,
    decoding,
    duplicates,
    dynamic_int8,
    epilogues,
    forests,
    half_weights,
    in_place,
    layouts,
    lent_weights,
    packed_layers,
    precision,
    quantized_values,
    siblings,
    static_int8,
    subpixels,
)
from .value_types import TYPE, infer_types

REWRITES: tuple[Callable[[Region], None], ...] = (
    # Before anything can keep a view of them.
    lent_weights.copy_lent_weights,
    # Early, since these steps stand in the middle of other rewrites' patterns.
    layouts.drop_layout_steps,
    # Before folding, which would turn quantised weights into floats.
    static_int8.gather_before_dequantizing,
    static_int8.recognise_static_layers,
    # All that follow take a weight to be a tensor in `args`, and equal values to be one node.
    constants.fold_constants,
    duplicates.merge_duplicates,
    # It leaves float convolutions, for the next to recognise.
    dynamic_int8.fuse_dynamic_products,
    # These make the kernels that the rest fuse, and depend on nothing but folding.
    packed_layers.recognise_layers,
    block_products.recognise_block_products,
    activations.recognise_activations,
    decoding.shorten_decoding,
    forests.mask_leaves,
    # Once it is known which convolutions stay on torch's own kernel.
    layouts.restore_layouts,
    # An int8 layer takes in its activation before it takes in the rounding after that.
    dynamic_int8.fuse_int8_epilogues,
    quantized_values.keep_values_quantized,
    # Before an activation sets a gate apart from the projection beside it.
    siblings.merge_decoder_products,
    # A scale or shift folds only into a layer that has no activation or residual yet.
    affine.fold_affine_steps,
    epilogues.fuse_epilogues,
    # The layer has taken in all that it can, which would not pass the step that this adds.
    subpixels.untranspose_convolutions,
    # Nothing can be fused across the split that this leaves.
    siblings.merge_sibling_products,
    # Weights are final by now, so they round once, and are judged at their merged size.
    precision.lower_precision,
    # These pack weights, in forms that no other rewrite knows, and let go of the plain ones.
    block_products.pack_block_products,
    half_weights.narrow_weights,
    decoding.shorten_token_products,
    # For the products that no other kernel has taken.
    packed_layers.lay_out_matrices,
    # It relies on the final order of the steps, and on each value's final readers.
    in_place.work_in_place,
    # Last, since it hides a whole chain inside one kernel.
    batches.split_batches,
)

_log = logging.getLogger(__package__)


def rewritten(graph: fx.Graph, options: Options) -> fx.Graph:
    infer_types(graph)
    cuts, decisive = _cuts(graph), decisive_values(graph)
    fixed = _fixed(graph, cuts)
    whole = fx.Graph()
    values: dict[fx.Node, Any] = {}
    steps = (node for node in graph.nodes if node not in fixed)
    for is_outside, group in groupby(steps, lambda n: n in cuts or n.op != "call_function"):
        if is_outside:
            _copy(list(group), whole, values)
            continue
        region, inputs, outputs = _region_of(list(group), fixed)
        region.options, region.decisive_results = options, [each in decisive for each in outputs]
        for rewrite in REWRITES:
            rewrite(region)
            if _log.isEnabledFor(logging.DEBUG):
                _log.debug("After %s:\n%s", rewrite.__name__, _described(region))
        if cuts:
            release_results(region, only_copies=True)
        nodes = list(region.nodes)
        inner = {stand_in: values[each] for stand_in, each in zip(nodes, inputs, strict=False)}
        _copy(nodes[len(inputs) : -1], whole, inner)
        values.update(zip(outputs, linked(nodes[-1].args[0], inner), strict=True))
    return whole


def release_results(graph: fx.Graph, only_copies: bool = False) -> None:
    """Whoever gets a result may write to it, so none shares memory with a constant or another."""
    output = graph.output_node()
    seen: set[int] = set()

    def released(value: Any) -> Any:
        is_part = isinstance(value, fx.Node) and value.target is operator.getitem
        is_own = is_fresh(value.args[0] if is_part else value) and id(value) not in seen
        seen.add(id(value))
        return value if is_own and only_copies else insert(output, Release(not is_own), value)

    output.args = mapped(released, output.args)


def _cuts(graph: fx.Graph) -> set[fx.Node]:
    """Foreign steps, and the views that outlive one, through which its writes must show."""
    cuts: set[fx.Node] = set()
    later: set[fx.Node] = set()  # The next foreign step, and all after it.
    passed: list[fx.Node] = []
    for node in reversed(graph.nodes):
        passed.append(node)
        if is_foreign(node):
            cuts.add(node)
            later.update(passed)
            passed.clear()
        elif moved_inputs(node) and not is_fresh(node):
            is_part = node.target is operator.getitem
            is_view = not is_part or bool(moved_inputs(node.args[0]))
            if is_view and any(user in later or user in cuts for user in node.users):
                cuts.add(node)
    return cuts


def _fixed(graph: fx.Graph, cuts: set[fx.Node]) -> dict[fx.Node, int]:
    """In order, the steps on constants alone. Each region that reads one gets its own copy."""
    fixed: dict[fx.Node, int] = {}
    for node in graph.nodes:
        is_exposed = node in cuts or any(u in cuts or u.op == "output" for u in node.users)
        if is_repeatable(node) and not is_exposed and all(x in fixed for x in node.all_input_nodes):
            fixed[node] = len(fixed)
    return fixed


def _region_of(
    nodes: list[fx.Node], fixed: dict[fx.Node, int]
) -> tuple[Region, list[fx.Node], list[fx.Node]]:
    """A copy of these steps, and the values that they take and give."""
    inside = set(nodes)
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    readers = list(nodes)
    inputs: list[fx.Node] = []
    for reader in readers:
        for source in (each for each in reader.all_input_nodes if each not in inside):
            inside.add(source)
            (readers if source in fixed else inputs).append(source)
    region, values = Region(), {}
    for source in inputs:
        values[source] = region.placeholder("given")
        values[source].meta.update(source.meta)
    _copy([*sorted(readers[len(nodes) :], key=fixed.__getitem__), *nodes], region, values)
    region.output(linked(tuple(outputs), values))
    return region, inputs, outputs


def _copy(nodes: list[fx.Node], graph: fx.Graph, values: dict[fx.Node, Any]) -> None:
    for node in nodes:
        args, kwargs = linked((node.args, node.kwargs), values)
        values[node] = graph.create_node(node.op, node.target, args, kwargs, name="step")
        values[node].meta.update(node.meta)


def _described(region: Region) -> str:
    def line(node: Any) -> str:
        args = mapped(lambda x: list(x.shape) if isinstance(x, Tensor) else x, node.args)
        callee = name_of(node.target) if node.op == "call_function" else node.op
        return f"  {node} = {callee}{args}  {node.meta.get(TYPE, '')}"

    return "\n".join(map(line, region.nodes))
