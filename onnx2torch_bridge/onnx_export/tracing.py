"""Exports any module through torch.onnx.export."""

import inspect
import io
import logging
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from ..errors import ExportError, brief
from ..module.hooks import has_forward_hooks
from .checking import check_model

DynamicAxes = Mapping[str, Mapping[int, str]]


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    modes = [(each, each.training) for each in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for each, training in modes:
            each.training = training


@contextmanager
def quietly() -> Iterator[None]:
    """torch warns of its own internals, and prints whole graphs when it fails."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def trace_model(
    module: nn.Module,
    args: tuple[Any, ...],
    *,
    opset: int | None,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
    dynamic_axes: DynamicAxes | None,
) -> ir.Model:
    newest = onnx.defs.onnx_opset_version()
    if opset is not None and not 1 <= opset <= newest:
        raise ExportError(f"opset is {opset}, but onnx knows only 1 to {newest}.")
    # One tensor that is given twice would be traced as one input.
    args = pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), args)
    inputs = _named_inputs(module, args, _listed("input_names", input_names))
    outputs, axes = _listed("output_names", output_names), dynamic_axes or {}
    if len({*inputs, *outputs}) != len(inputs) + len(outputs):
        raise ExportError(f"The names of inputs and outputs must differ: {[*inputs, *outputs]}.")
    if unknown := [name for name in axes if name not in inputs and name not in outputs]:
        raise ExportError(
            f"dynamic_axes names {unknown[0]!r}, which is none of {[*inputs, *outputs]}."
        )
    shapes = torch.export.ShapesCollection()
    for name, tensor in inputs.items():
        if free := _free_axes(name, axes, tensor.ndim):
            shapes[tensor] = dict.fromkeys(free, torch.export.Dim.DYNAMIC)
    if isinstance(module, fx.GraphModule) and any(map(has_forward_hooks, module.modules())):
        module = _Caller(module)
    model = _trace(
        module,
        args,
        opset_version=opset,
        input_names=list(inputs),
        output_names=outputs or None,
        dynamic_shapes=shapes.dynamic_shapes(module, args) if len(shapes) else None,
    )
    if len(outputs) > len(model.graph.outputs):
        raise ExportError(
            f"Got {len(outputs)} output_names for {len(model.graph.outputs)} outputs."
        )
    _name_axes(model.graph, axes)
    _check_opset(model, opset)
    return check_model(model)


class _Caller(nn.Module):
    """torch.export reads a GraphModule's graph in place of calling it, and so would miss hooks."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Any) -> Any:
        return self.model(*args)


def _listed(argument: str, names: Sequence[str] | None) -> list[str]:
    if isinstance(names, str) or len(set(names or ())) != len(names or ()):
        raise ExportError(f"{argument}= takes a list of different names, not {names!r}.")
    return list(names or ())


def _named_inputs(module: nn.Module, args: tuple[Any, ...], given: list[str]) -> dict[str, Tensor]:
    """The tensors in `args`. Those that are given no name take their parameter's."""
    try:
        arguments = inspect.signature(module.forward).bind(*args).arguments
    except TypeError as error:
        raise ExportError(f"args does not fit the module's forward: {error}.") from error
    tensors = [
        ("_".join(str(step).strip("[]'.") for step in path), leaf)
        for path, leaf in pytree.tree_flatten_with_path(dict(arguments))[0]
        if isinstance(leaf, Tensor)
    ]
    if len(given) > len(tensors):
        raise ExportError(f"Got {len(given)} input_names, but args holds {len(tensors)} tensors.")
    names = _listed("input_names", [*given, *(name for name, _ in tensors[len(given) :])])
    return {name: tensor for name, (_, tensor) in zip(names, tensors, strict=True)}


def _free_axes(name: str, axes: DynamicAxes, rank: int) -> dict[int, str]:
    free = axes.get(name, {})
    if not isinstance(free, Mapping) or not all(
        isinstance(axis, int) and -rank <= axis < rank and isinstance(size, str)
        for axis, size in free.items()
    ):
        raise ExportError(
            f"dynamic_axes must map some of the {rank} axes of {name!r} to names, as in "
            f"{{0: 'batch'}}, but has {free!r}."
        )
    return {axis % rank: size for axis, size in free.items()}


def _trace(module: nn.Module, args: tuple[Any, ...], **options: Any) -> ir.Model:
    try:
        with quietly(), evaluating(module):
            from .translations import translations  # onnxscript takes a second to import.

            program = torch.onnx.export(
                module,
                (*args, {}),  # A dict at the end is taken for keywords.
                dynamo=True,
                verbose=False,
                custom_translation_table=translations(),
                **options,
            )
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None and isinstance(cause, torch.onnx.OnnxExporterError):
            cause = cause.__cause__
        raise ExportError(f"torch.onnx.export failed: {brief(cause)}") from error
    assert program is not None
    return program.model


def _name_axes(graph: ir.Graph, axes: DynamicAxes) -> None:
    """Puts the given names in place of torch's symbols, also inside sizes such as 2*s0."""
    names: dict[str, str] = {}
    for value in (*graph.inputs, *graph.outputs):
        if value.shape is not None and value.name in axes:
            value.shape = shape = value.shape.copy()
            for axis, name in _free_axes(str(value.name), axes, len(shape)).items():
                if isinstance(shape[axis], int):
                    raise ExportError(
                        f"Axis {axis} of {value.name!r} cannot vary: the module fixes it at "
                        f"{shape[axis]}."
                    )
                names.setdefault(str(shape[axis]), name)
                shape[axis] = name
    given = {name for free in axes.values() for name in free.values()}

    def renamed(size: int | ir.SymbolicDim) -> int | str | None:
        text = size if isinstance(size, int) else size.value
        if not isinstance(text, str) or text in given:
            return text
        return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text)

    for value in (value for node in graph.all_nodes() for value in node.outputs):
        if value.shape is not None:
            value.shape = ir.Shape(list(map(renamed, value.shape)))


def _check_opset(model: ir.Model, wanted: int | None) -> None:
    """torch converts to another opset afterwards, and carries on if that fails."""
    reached = model.opset_imports[""]
    if wanted not in (None, reached):
        raise ExportError(
            f"torch.onnx.export cannot write this module at opset {wanted}. Pass opset={reached}."
        )
