"""Exports any module through torch.onnx.export."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import torch
from torch import nn

from ..errors import ExportError, brief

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


def trace_model(
    module: nn.Module,
    args: tuple[Any, ...],
    *,
    opset: int | None,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
    dynamic_axes: DynamicAxes | None,
) -> ir.Model:
    names = list(input_names or inspect.signature(module.forward).parameters)[: len(args)]
    shapes = dynamic_axes and tuple(dict(dynamic_axes.get(name, {})) or None for name in names)
    try:
        with evaluating(module):
            program = torch.onnx.export(
                module,
                args,
                dynamo=True,
                verbose=False,
                opset_version=opset,
                input_names=input_names,
                output_names=output_names,
                dynamic_shapes=shapes or None,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ExportError(f"torch.onnx.export failed: {brief(error.__cause__ or error)}") from error
    assert program is not None
    return program.model
