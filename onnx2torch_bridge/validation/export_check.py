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

from ..errors import ExportError, InputError, brief
from ..module.converted import ConvertedModule
from ..onnx_export.tracing import evaluating
from ..passes.samples import Feeds, candidates, first_accepted
from ..reading.arrays import torch_inputs
from ..reading.sources import opened_model
from ..reading.tensors import to_numpy
from ..reading.value_types import TensorType, ValueType
from .reference import dependents, is_random, read_flat, whole_reference
from .saturation import saturating_nodes
from .sessions import open_session, require_onnxruntime
from .tolerances import Judge, Limits


def check_export(
    module: nn.Module, args: tuple[Any, ...] | None, model: Path | onnx.ModelProto
) -> None:
    require_onnxruntime()
    with opened_model(model, mmap=False) as opened:
        _check(module, args, model, read_flat(opened))


def _check(
    module: nn.Module, args: tuple[Any, ...] | None, file: Path | onnx.ModelProto, model: ir.Model
) -> None:
    if args is None:
        assert isinstance(module, ConvertedModule), "any other module was traced on args"
        feeds, expected = _run_on_made_up(module, model.graph)
    else:
        feeds, expected = _run_module(module, args)
    try:
        session = open_session(file)
        names = [each.name for each in session.get_inputs()]
        named = dict(zip(names, feeds, strict=False))
        actual = session.run(None, named)
    except Exception as error:
        raise ExportError(f"onnxruntime cannot run the exported model: {brief(error)}") from error
    if len(actual) != len(expected):
        raise ExportError(f"The module gives {len(expected)} outputs, the export {len(actual)}.")
    del session
    if saturating_nodes(model.graph):
        with whole_reference(model) as reference:
            results = reference.run(named)
        actual = [results[str(output.name)] for output in model.graph.outputs]
    judge, drawn = Judge(model, lambda: [named], Limits()), dependents(model.graph, is_random)
    for output, got, wanted in zip(model.graph.outputs, actual, expected, strict=True):
        if output in drawn:
            got, wanted = _outline(got), _outline(wanted)
        check = judge.check("", str(output.name), got, wanted)
        if not check.matches:
            raise ExportError(
                f"The exported model does not match the module in {output.name!r}: "
                f"{check.problem}, by up to {check.largest_error:.3g} ({judge.criterion})."
            )


def _run_module(module: nn.Module, args: tuple[Any, ...]) -> tuple[list[Any], list[Any]]:
    """Its inputs and its outputs, as onnxruntime has them."""
    if isinstance(module, ConvertedModule):
        feeds = [_fed(*pair) for pair in zip_longest(args, module.signature.inputs.values())]
    else:
        feeds = [_plain(leaf) for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
    # The module may write to its inputs, and to the random stream that training goes on with.
    copies = tree_map_only(Tensor, torch.clone, args)
    with evaluating(module), torch.no_grad(), torch.random.fork_rng(devices=[]):
        results = module(*copies)
    if isinstance(module, ConvertedModule):
        return feeds, [_plain(each) for each in (results if type(results) is tuple else [results])]
    return feeds, [np.asarray(_plain(leaf)) for leaf in tree_leaves(results) if leaf is not None]


def _run_on_made_up(module: ConvertedModule, graph: ir.Graph) -> tuple[list[Any], list[Any]]:
    device = next(chain(module.parameters(), module.buffers(), [torch.empty(0)])).device

    def run(arrays: Feeds) -> tuple[list[Any], list[Any]]:
        return _run_module(module, tuple(torch_inputs(module.signature, arrays, device).values()))

    try:
        return first_accepted(candidates(module.signature, graph), run)[1]
    except InputError as error:
        raise ExportError(
            f"The export cannot be checked on made-up inputs, so pass example inputs as args=. "
            f"{error}"
        ) from error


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


def _outline(value: Any) -> Any:
    """What two draws have in common: their type and rank."""
    if isinstance(value, np.ndarray):
        return np.zeros((1,) * value.ndim, value.dtype)
    return np.array(type(value).__name__)
