"""Checks an exported model against the module that it came from."""

from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..compare import Tolerance, compare
from ..errors import ExportError, InputError, NodeError, brief
from ..ir_tools.editing import attribute, element_type, subgraphs, walk
from ..module.converted import ConvertedModule
from ..onnx_export.tracing import evaluating
from ..ops.dtypes import BFLOAT16, FLOAT16
from ..passes.samples import sample_inputs
from ..reading.arrays import torch_inputs
from ..reading.sources import read_model
from ..reading.tensors import to_numpy
from ..reading.value_types import TensorType, ValueType
from .reference import is_random
from .sessions import open_session, require_onnxruntime

# Made-up inputs can be ill-conditioned: on them, Magika in float32 is 4e-4 of its peak away from
# its float64 result, here and in onnxruntime alike.
_FOR_FLOATS = Tolerance(rtol=1e-3, atol=1e-3)
# Runtimes round halves at different steps, and a last bit can move a value to the next level.
_FOR_HALVES = Tolerance(rtol=1e-2, atol=1e-2)
_FOR_QUANTISED = Tolerance(rtol=1e-2, atol=5e-2)
_ROUNDING = ("QuantizeLinear", "DynamicQuantize", "QLinear", "QGemm", "QAttention")


def check_export(
    module: nn.Module, args: tuple[Any, ...] | None, model: Path | onnx.ModelProto
) -> None:
    require_onnxruntime()
    graph = read_model(model).graph
    try:
        feeds, expected = _run_module(module, args)
    except (InputError, NodeError) as error:
        if args is not None:
            raise
        raise ExportError(
            f"The export cannot be checked on made-up inputs, so pass example inputs as args=. "
            f"{error}"
        ) from error
    try:
        session = open_session(model)
        names = [each.name for each in session.get_inputs()]
        actual = session.run(None, dict(zip(names, feeds, strict=False)))
    except Exception as error:
        raise ExportError(f"onnxruntime cannot run the exported model: {brief(error)}") from error
    if len(actual) != len(expected):
        raise ExportError(f"The module gives {len(expected)} outputs, the export {len(actual)}.")
    tolerance, drawn = _tolerance(graph), _drawn_at_random(graph)
    for output, got, wanted in zip(graph.outputs, actual, expected, strict=True):
        if output in drawn:
            got, wanted = _outline(got), _outline(wanted)
        difference = compare(got, wanted, tolerance)
        if not difference.matches:
            raise ExportError(
                f"The exported model does not match the module in {output.name!r}: "
                f"{difference.problem}, by up to {difference.largest_error:.3g}."
            )


def _run_module(module: nn.Module, args: tuple[Any, ...] | None) -> tuple[list[Any], list[Any]]:
    """Its inputs and its outputs, as onnxruntime has them."""
    if isinstance(module, ConvertedModule):
        args = _made_up_for(module) if args is None else args
        feeds = [_fed(*pair) for pair in zip_longest(args, module.signature.inputs.values())]
    else:
        feeds = [_plain(leaf) for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
    assert args is not None
    # The module may write to its inputs, and to the random stream that training goes on with.
    copies = tree_map_only(Tensor, torch.clone, args)
    with evaluating(module), torch.no_grad(), torch.random.fork_rng(devices=[]):
        results = module(*copies)
    if isinstance(module, ConvertedModule):
        return feeds, [_plain(each) for each in (results if type(results) is tuple else [results])]
    return feeds, [np.asarray(_plain(leaf)) for leaf in tree_leaves(results) if leaf is not None]


def _made_up_for(module: ConvertedModule) -> tuple[Any, ...]:
    tensors = chain(module.parameters(), module.buffers(), [torch.empty(0)])
    arrays = sample_inputs(module.signature)
    return tuple(torch_inputs(module.signature, arrays, next(tensors).device).values())


def _fed(value: Any, kind: ValueType | None) -> Any:
    """A converted module also takes lists of strings, and numbers of another width."""
    if isinstance(kind, TensorType) and kind.element_type and value is not None:
        return np.asarray(_plain(value), ir.DataType(kind.element_type).numpy())
    return _plain(value)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {k: v.item() if isinstance(v, Tensor) else v for k, v in value.items()}
    return to_numpy(value)


def _tolerance(graph: ir.Graph) -> Tolerance:
    nodes = list(walk(graph))
    if any(n.op_type.startswith(_ROUNDING) or attribute(n, "accuracy_level") == 4 for n in nodes):
        return _FOR_QUANTISED
    types = {element_type(value) for node in nodes for value in (*node.inputs, *node.outputs)}
    types.update(attribute(node, "to") for node in nodes if node.op_type == "Cast")
    return _FOR_HALVES if types & {FLOAT16, BFLOAT16} else _FOR_FLOATS


def _drawn_at_random(graph: ir.Graph) -> set[ir.Value]:
    drawn: set[ir.Value] = set()
    for node in graph:
        inside = [node, *(inner for body in subgraphs(node) for inner in walk(body))]
        if any(is_random(each) or not drawn.isdisjoint(each.inputs) for each in inside):
            drawn.update(node.outputs)
    return drawn


def _outline(value: Any) -> Any:
    """What two draws have in common: their type and rank."""
    if isinstance(value, np.ndarray):
        return np.zeros((1,) * value.ndim, value.dtype)
    return np.array(type(value).__name__)
