"""The passes, in order."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import onnx_ir as ir

from ..errors import UnsupportedError
from ..ir_tools.cleanup import (
    pin_outputs,
    remove_identities,
    remove_unused_nodes,
    remove_unused_outputs,
)
from ..ir_tools.editing import note_if_flat
from ..opsets.upgrade import upgrade_opsets
from ..reading.signature import Signature
from .constants import lift_constants
from .cutting import TypedNames, cut_inputs, cut_outputs, drop_unused_inputs, named_values
from .defaults import separate_defaults
from .fake_quantization import join_quantization_pairs
from .folding import fold_constants
from .fusions.fuse import fuse
from .gradient_bodies import attach_gradient_bodies
from .idioms.recovery import recover_layers
from .inference import infer_types
from .inlining import inline_functions
from .interface import corrected_signature, declared_signature, keep_weights_out_of_inputs
from .layers.recognition import recognise_layers, recognise_scoped_layers
from .layers.recurrent.replacing import recognise_recurrent_layers
from .layout import guard_normalizations, put_channels_last
from .scopes import assign_scopes, note_symbols
from .shared_memory import copy_shared_results
from .sizes.following import follow_edits
from .support import check_support
from .untying import untie_equal_weights
from .weights import mark_weights, settle_weights


def expose(model: ir.Model, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> Signature:
    """Leaves just the nodes that the outputs need. Works whatever their operators are."""
    inline_functions(model)
    separate_defaults(model)
    keep_weights_out_of_inputs(model.graph)
    attach_gradient_bodies(model.graph)
    note_if_flat(model.graph)
    if inputs:
        cut_inputs(model.graph, _types_of(model, inputs))
    if outputs:
        cut_outputs(model.graph, outputs)
    pin_outputs(model.graph)
    remove_unused_nodes(model.graph)
    if inputs:
        drop_unused_inputs(model.graph, kept=len(set(inputs)))
    return declared_signature(model.graph)


def _types_of(model: ir.Model, names: Sequence[str]) -> TypedNames:
    """Inferred on a copy that ends at these values; as declared if that cannot be converted."""
    values = named_values(model.graph, names)
    probe = model.clone()
    with suppress(UnsupportedError):
        prepare(probe, expose(probe, outputs=names), read_weights=False)
        values = list(probe.graph.outputs)
    return {name: (value.type, value.shape) for name, value in zip(names, values, strict=True)}


def prepare(
    model: ir.Model,
    declared: Signature,
    *,
    read_weights: bool = True,
    resize: Callable[[ir.Graph, Signature], Signature] | None = None,
    trainable: Mapping[str, bool] | None = None,
) -> Signature:
    """Brings an exposed model to the newest opset, with types, fusions and layers with weights.

    `resize` frees sizes that the file has baked in, and gives the signature that results.
    """
    graph = model.graph
    check_support(model)
    note_symbols(graph)
    lift_constants(graph, read_weights=read_weights)
    upgrade_opsets(model)
    remove_identities(graph)
    remove_unused_outputs(graph)
    mark_weights(model, trainable or {})
    fold_constants(graph)
    if resize is not None:
        declared = resize(graph, declared)
    infer_types(graph)
    signature = corrected_signature(declared, graph)
    join_quantization_pairs(graph)
    fuse(graph)
    remove_unused_nodes(graph)
    recognise_layers(graph)
    remove_unused_nodes(graph)
    return signature


def refine(graph: ir.Graph) -> None:
    """The passes after `prepare`. They make weights from others only by `Constant.moved`, so that
    a state_dict of format 1, which ended with `prepare`, can follow."""
    assign_scopes(graph)
    untie_equal_weights(graph)
    recover_layers(graph)
    settle_weights(graph)
    recognise_recurrent_layers(graph)
    recognise_scoped_layers(graph)
    follow_edits(graph)
    put_channels_last(graph)
    guard_normalizations(graph)
    copy_shared_results(graph)
