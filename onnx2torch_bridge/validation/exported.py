"""Checks an exported model against the module that it came from."""

from pathlib import Path
from typing import Any

import onnx
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from ..compare import compare
from ..errors import ExportError, brief
from ..lowering.module import ConvertedModule
from ..reading.arrays import torch_inputs
from ..reading.tensors import to_numpy
from ..writing.tracing import evaluating
from .samples import sample_inputs


def check_export(
    module: nn.Module, args: tuple[Any, ...] | None, model: Path | onnx.ModelProto
) -> None:
    import onnxruntime

    if args is None:
        assert isinstance(module, ConvertedModule)
        device = next(
            (t.device for t in (*module.parameters(), *module.buffers())), torch.device("cpu")
        )
        args = tuple(
            torch_inputs(module.signature, sample_inputs(module.signature), device).values()
        )
    with evaluating(module), torch.no_grad():
        expected = [to_numpy(leaf) for leaf in tree_leaves(module(*args))]
    try:
        session = onnxruntime.InferenceSession(
            model if isinstance(model, Path) else model.SerializeToString()
        )
        names = [each.name for each in session.get_inputs()]
        actual = session.run(None, dict(zip(names, map(to_numpy, tree_leaves(args)), strict=True)))
    except Exception as error:
        raise ExportError(f"onnxruntime cannot run the exported model: {brief(error)}") from error
    difference = compare(tree_leaves(actual), expected)
    if not difference.matches:
        raise ExportError(f"The exported model does not match the module: {difference.problem}.")
