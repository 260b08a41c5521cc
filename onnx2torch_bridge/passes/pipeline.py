"""The passes, in order."""

import onnx_ir as ir

from ..reading.signature import Signature
from .constants import lift_constants, mark_weights
from .folding import fold_constants
from .fusions.fuse import fuse
from .inference import infer_types
from .inlining import inline_functions
from .interface import corrected_signature, declared_signature, keep_weights_out_of_inputs
from .layers.recognition import recognise_layers
from .opsets.upgrade import upgrade_opsets
from .support import check_support
from .tidying import pin_outputs, remove_identities, remove_unused_nodes, remove_unused_outputs


def expose(model: ir.Model) -> Signature:
    """Leaves just the nodes that the outputs need. Works whatever their operators are."""
    inline_functions(model)
    keep_weights_out_of_inputs(model.graph)
    declared = declared_signature(model.graph)
    pin_outputs(model.graph)
    remove_unused_nodes(model.graph)
    return declared


def prepare(model: ir.Model, declared: Signature, *, read_weights: bool = True) -> Signature:
    """Takes an exposed model to the form that lowering translates node for node."""
    graph = model.graph
    check_support(model)
    lift_constants(graph, read_weights=read_weights)
    upgrade_opsets(model)
    remove_identities(graph)
    remove_unused_outputs(graph)
    mark_weights(graph)
    fold_constants(graph)
    infer_types(graph)
    signature = corrected_signature(declared, graph)
    fuse(graph)
    remove_unused_nodes(graph)
    recognise_layers(graph)
    remove_unused_nodes(graph)
    return signature
