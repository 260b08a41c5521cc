"""Exports any module through torch.onnx.export."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from ..errors import ExportError, brief
from ..module.hooks import has_forward_hooks
from ..reading.value_types import Dim, dims
from .checking import check_model
from .naming import Naming

LONGEST = torch.iinfo(torch.int64).max


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    modes = [(each, each.training) for each in module.modules()]
    # A graph that torch.export captured has its mode built in, and may refuse to be given another.
    captured = [each for each in module.modules() if _is_captured(each)]
    for each in captured:
        with suppress(NotImplementedError):
            each.eval()
        _refuse_training_steps(each)
    methods = {each: vars(each).pop("train") for each in captured}
    module.train(False)
    try:
        yield
    finally:
        for each, training in modes:
            each.training = training
        for each, method in methods.items():
            vars(each)["train"] = method


@contextmanager
def running(module: nn.Module) -> Iterator[None]:
    """For inference, and without drawing from the random stream that training goes on with."""
    with (
        evaluating(module),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.random.fork_rng([]),
    ):
        yield


def _is_captured(module: nn.Module) -> bool:
    return isinstance(module, fx.GraphModule) and "train" in vars(module)


def _refuse_training_steps(captured: Any) -> None:
    for node in captured.graph.nodes:
        schema = getattr(node.target, "_schema", None)
        names = [argument.name for argument in schema.arguments] if schema else []
        given = dict(zip(names, node.args, strict=False)) | node.kwargs
        if given.get("train", given.get("training")) is True and given.get("p") != 0:
            raise ExportError(
                f"The graph's node {node.name!r} was captured in training mode. Call torchao's "
                "move_exported_model_to_eval on the model, or capture it after eval()."
            )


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
    module: nn.Module, args: tuple[Any, ...], opset: int | None, naming: Naming
) -> ir.Model:
    newest = onnx.defs.onnx_opset_version()
    if opset is not None and not 1 <= opset <= newest:
        raise ExportError(f"opset is {opset}, but onnx knows only 1 to {newest}.")
    args = copies(args)
    inputs = naming.of_arguments(module, args)
    shapes = free_sizes(inputs, naming)
    if isinstance(module, fx.GraphModule) and any(map(has_forward_hooks, module.modules())):
        module = _Caller(module)
    names = {"input_names": list(inputs), "output_names": naming.output_names or None}
    model = trace(module, args, shapes, opset_version=opset, **names).model
    naming.apply(model.graph)
    _check_opset(model, opset)
    return check_model(model)


def copies(args: Any) -> Any:
    """A module may write to its inputs, and one tensor given twice would be traced as one."""
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), args)


def free_sizes(inputs: dict[str, Tensor], naming: Naming) -> torch.export.ShapesCollection:
    shapes = torch.export.ShapesCollection()
    for name, tensor in inputs.items():
        if free := naming.free_axes(name, tensor.ndim):
            shapes[tensor] = dict.fromkeys(free, torch.export.Dim.DYNAMIC)
    return shapes


class _Caller(nn.Module):
    """torch.export reads a GraphModule's graph in place of calling it, and so would miss hooks."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Any) -> Any:
        return self.model(*args)


def trace(
    module: nn.Module, args: tuple[Any, ...], shapes: torch.export.ShapesCollection, **options: Any
) -> torch.onnx.ONNXProgram:
    try:
        with quietly(), evaluating(module):
            from .translations import translations  # onnxscript takes a second to import.

            program = torch.onnx.export(
                module,
                (*args, {}),  # A dict at the end is taken for keywords.
                dynamo=True,
                verbose=False,
                dynamic_shapes=shapes.dynamic_shapes(module, args) if len(shapes) else None,
                custom_translation_table=translations(),
                **options,
            )
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None and isinstance(cause, torch.onnx.OnnxExporterError):
            cause = cause.__cause__
        if isinstance(cause, ExportError):
            raise cause from None
        raise ExportError(f"torch.onnx.export failed: {brief(cause)}") from error
    assert program is not None
    _write_fixed_sizes(program)
    return program


def size_limits(program: torch.onnx.ONNXProgram) -> dict[Dim, tuple[int, int]]:
    """By its symbol, the least and the greatest value of a size for which the trace holds."""
    assert program.exported_program is not None
    return {
        str(symbol): (int(max(each.lower, 0)), int(min(each.upper, LONGEST)))
        for symbol, each in program.exported_program.range_constraints.items()
    }


def _write_fixed_sizes(program: torch.onnx.ONNXProgram) -> None:
    """torch keeps the symbol of a size that the code has fixed, as by `int(x.shape[0])`."""
    fixed = {symbol: low for symbol, (low, high) in size_limits(program).items() if low == high}
    graph = program.model.graph
    for value in (*graph.inputs, *(each for node in graph.all_nodes() for each in node.outputs)):
        if fixed.keys() & (shape := dims(value.shape) or ()):
            value.shape = ir.Shape([fixed.get(size, size) for size in shape])


def _check_opset(model: ir.Model, wanted: int | None) -> None:
    """torch converts to another opset afterwards, and carries on if that fails."""
    reached = model.opset_imports[""]
    if wanted not in (None, reached):
        raise ExportError(
            f"torch.onnx.export cannot write this module at opset {wanted}. Pass opset={reached}."
        )
