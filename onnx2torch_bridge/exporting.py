"""export(): from a module back to ONNX."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any, overload

import onnx
import onnx_ir as ir
from torch import nn

from .conversion import converting
from .errors import ExportError
from .module.converted import ConvertedModule
from .onnx_export.emitter import NeedsTracing
from .onnx_export.files import save, to_proto, write_to_stream
from .onnx_export.models import write_model
from .onnx_export.tracing import DynamicAxes, trace_model
from .reading.signature import Signature
from .reading.value_types import TensorType
from .validation.export_check import check_export

_OLDEST_TRACED_OPSET = 18

Target = str | os.PathLike[str] | IO[bytes]


@overload
def export(model: nn.Module, path: None = None, **options: Any) -> onnx.ModelProto: ...
@overload
def export(model: nn.Module, path: Target, **options: Any) -> None: ...
def export(  # type: ignore[misc]
    model: nn.Module,
    path: Target | None = None,
    *,
    args: Any = None,
    opset: int | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: DynamicAxes | None = None,
    check: bool = False,
) -> onnx.ModelProto | None:
    """Returns the module as an ONNX model for inference, or writes that to `path`.

    A converted module writes itself, with its weights as they are now. Any other module, and a
    converted one with edits beyond stock layers, is traced by torch.onnx.export, and needs `args`.

    Args:
        path: A path, or a file that is open for writing bytes.
        args: Example inputs: a tensor, or a tuple of them.
        opset: By default the one that a converted model came with, and 11 at the least.
        input_names, output_names: Names for a traced module's inputs and outputs.
        dynamic_axes: Names for the sizes that may vary in a traced module's inputs, as in
            {"x": {0: "batch"}}.
        check: Runs the result in onnxruntime, and raises if it does not match the module. The
            old file then stays.
    """
    if not (path is None or isinstance(path, str | os.PathLike) or hasattr(path, "write")):
        raise ExportError(f"Export writes to a path or an open file, not a {type(path).__name__}.")
    args = args if args is None or isinstance(args, tuple) else (args,)
    naming = {
        "input_names": input_names,
        "output_names": output_names,
        "dynamic_axes": dynamic_axes,
    }
    written = _write(model, args, opset, naming)
    checker = partial(check_export, model, args) if check else None
    if isinstance(path, str | os.PathLike):
        save(written, Path(path), checker)
        return None
    proto = to_proto(written)
    if checker is not None:
        checker(proto)
    if path is None:
        return proto
    write_to_stream(proto, path)
    return None


def _write(
    model: nn.Module, args: tuple[Any, ...] | None, opset: int | None, naming: dict[str, Any]
) -> ir.Model:
    reason = f"a {type(model).__name__} is not a converted model"
    if isinstance(model, ConvertedModule):
        reason = "input_names, output_names and dynamic_axes apply to tracing"
        try:
            if not any(naming.values()):
                with converting():
                    return write_model(model, opset)
        except NeedsTracing as error:
            reason = str(error)
        own = model.onnx_info.opsets.get("", 0)
        opset = opset or (own if own >= _OLDEST_TRACED_OPSET else None)
        naming = _interface_of(model.signature) | {k: v for k, v in naming.items() if v}
    if args is None:
        raise ExportError(
            f"The module has to be traced, since {reason}. Pass example inputs as args=."
        )
    return trace_model(model, args, opset=opset, **naming)


def _interface_of(signature: Signature) -> dict[str, Any]:
    axes = {
        name: {
            axis: size or f"{name}_{axis}"
            for axis, size in enumerate(kind.shape or ())
            if not isinstance(size, int)
        }
        for name, kind in signature.inputs.items()
        if isinstance(kind, TensorType)
    }
    return {
        "input_names": list(signature.inputs),
        "output_names": list(signature.output_names),
        "dynamic_axes": axes,
    }
