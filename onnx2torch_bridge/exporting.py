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
from .onnx_export.naming import DynamicAxes, Naming
from .onnx_export.splicing import write_mixed
from .validation.export_check import check_export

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

    A converted module writes itself, with its weights as they are now. So does each converted
    part of any other module. The code around and inside those is traced, and needs `args`.

    Args:
        path: A path, or a file that is open for writing bytes.
        args: Example inputs: a tensor, or a tuple of them.
        opset: By default the one that a converted model came with, and 11 at the least.
        input_names, output_names: Names for the inputs and outputs, in their order.
        dynamic_axes: Names for the sizes that may vary, as in {"x": {0: "batch"}}.
        check: Runs the result in onnxruntime, and raises if it does not match the module. The
            old file then stays.
    """
    if not (path is None or isinstance(path, str | os.PathLike) or hasattr(path, "write")):
        raise ExportError(f"Export writes to a path or an open file, not a {type(path).__name__}.")
    args = args if args is None or isinstance(args, tuple) else (args,)
    naming = Naming(input_names or (), output_names or (), dynamic_axes or {})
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
    model: nn.Module, args: tuple[Any, ...] | None, opset: int | None, naming: Naming
) -> ir.Model:
    reason = f"a {type(model).__name__} is not a whole converted model"
    if isinstance(model, ConvertedModule):
        try:
            with converting():
                return write_model(model, opset, naming)
        except NeedsTracing as error:
            reason = str(error)
    if args is None:
        raise ExportError(
            f"Some of the module has to be traced, since {reason}. Pass example inputs as args=."
        )
    return write_mixed(model, args, opset, naming)
